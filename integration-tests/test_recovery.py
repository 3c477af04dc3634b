"""A shard dies, and the client never knows."""

import os
import signal

import pytest

from harness import SMOL, Server, Stream, completion, in_parallel, injecting, process_table, wait_until

SIGNALS = [signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP]
SEEDED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.2}


def sixteen_streams(server, tokens):
    """Greedy and seeded, with prompts of all lengths, and a stop string that keeps almost matching."""
    with server.held():
        return [
            server.stream(
                "Once upon a time, " * (1 + index),
                tokens,
                stop=" the zq",
                **(SEEDED | {"seed": index} if index % 2 else {}),
            )
            for index in range(16)
        ]


def assert_unnoticed(server, tokens, expected, victim, how):
    restarts = server.status()["restarts"]
    streams = sixteen_streams(server, tokens)
    streams[0].read(3)
    os.kill(victim, how)
    assert in_parallel(Stream.choices, streams) == expected
    server.wait_for_restarts(restarts + 1)


@pytest.fixture(
    scope="module",
    params=["tiny", pytest.param(SMOL, marks=[pytest.mark.slow, pytest.mark.hub])],
)
def busy(request, llama):
    """With steps this small, a fault finds requests queued, in prefill and streaming."""
    model, tokens = (llama, 150) if request.param == "tiny" else (SMOL, 40)
    limits = ["--max-batch-size", 12, "--max-batch-prefill-tokens", 48]
    with Server(model, "--num-shard", 2, "--step-timeout", 3, *limits) as server:
        yield server, tokens, in_parallel(Stream.choices, sixteen_streams(server, tokens))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("how", SIGNALS, ids=lambda how: how.name)
def test_every_stream_is_as_if_undisturbed(busy, how, rank):
    server, tokens, expected = busy
    old = [server.shard_pid(0), server.shard_pid(1)]
    assert_unnoticed(server, tokens, expected, old[rank], how)
    assert not set(old) & set(process_table())
    cause = "was frozen" if how == signal.SIGSTOP else f"was killed by {how.name}"
    server.wait_for_log(f"Restarting the shards .* because rank {rank} {cause}")
    assert server.metric("shardline_restarts_total") == server.status()["restarts"]


def test_the_fork_parents_death_is_survived_too(busy):
    server, tokens, expected = busy
    assert_unnoticed(server, tokens, expected, server.descendants()[0], signal.SIGKILL)
    assert len(server.descendants()) == 3


def test_recovery_over_gloo(llama):
    with Server(llama, "--num-shard", 2, "--collective", "gloo") as server:
        expected = in_parallel(Stream.choices, sixteen_streams(server, 60))
        assert_unnoticed(server, 60, expected, server.shard_pid(0), signal.SIGKILL)


def test_a_frozen_shard_fails_health_long_before_the_step_timeout(llama):
    with Server(llama, "--num-shard", 2, "--step-timeout", 3600) as server:
        with server.held():
            wait_until(lambda: server.request("/health").status == 503)
            assert server.request("/health").json["error"] == "rank 0 has stopped answering"
            assert server.request("/live").status == 200
        wait_until(lambda: server.request("/health").status == 200)
        assert server.status()["restarts"] == 0


def test_a_hung_step_fails_health_though_heartbeats_go_on(llama):
    with Server(llama, "--step-timeout", 3600, env=injecting(hang_on_token=200)) as server:
        stream = server.stream([200], 1)
        wait_until(lambda: server.request("/health").status == 503)
        assert server.request("/health").json["error"] == "a step is making no progress"
        stream.close()


def test_during_a_long_reload_streams_stay_open_and_new_requests_are_turned_away(llama, tmp_path):
    gate = tmp_path / "gate"
    with Server(llama, "--recovery-timeout", 1, env=injecting(load_waits_while=gate)) as server:
        expected = server.stream("Hello", 50).choices()
        gate.touch()
        victim = server.shard_pid(0)
        os.kill(victim, signal.SIGSTOP)
        stream = server.stream("Hello", 50)
        os.kill(victim, signal.SIGKILL)
        server.wait_for_phase("loading")
        late = server.request("/v1/completions", completion("Hello", 1, stream=True))
        assert (late.status, late.headers["Retry-After"]) == (503, "5")
        assert "rank 0 was killed by SIGKILL" in server.request("/health").json["error"]
        assert stream.response.readline().startswith(b":")
        gate.unlink()
        assert stream.choices() == expected


def test_a_request_that_arrives_during_a_restart_waits_for_it(llama, tmp_path):
    gate = tmp_path / "gate"
    with Server(llama, "--recovery-timeout", 3600, env=injecting(load_waits_while=gate)) as server:
        gate.touch()
        os.kill(server.shard_pid(0), signal.SIGKILL)
        server.wait_for_phase("loading")
        waiting = server.send("/v1/completions", completion("Hello", 5, stream=True))
        wait_until(lambda: server.metric("tgi_queue_size") == 1)
        gate.unlink()
        assert len(Stream(waiting).choices()) == 5


@pytest.mark.parametrize("fault", ["crash_on_token", "raise_on_token"])
def test_a_request_that_keeps_crashing_shards_fails_alone(llama, fault):
    with Server(llama, "--num-shard", 2, env=injecting(rank=1, **{fault: 262})) as server:
        unable = {"logit_bias": {"262": -100}}
        expected = [server.stream([index], 100, **unable).choices() for index in range(4)]
        with server.held():
            streams = [server.stream(prompt, 100, **unable) for prompt in ([0], [1], [5, 262], [2], [3])]
        (error,) = streams.pop(2).all()
        assert error["error_type"] == "generation"
        assert "crashed twice on this request" in error["error"]["message"]
        assert in_parallel(Stream.choices, streams) == expected
        assert server.status()["restarts"] <= 4, "twice in company, and twice alone"


def test_restarts_that_make_no_progress_run_out(llama, tmp_path):
    broken = tmp_path / "broken"
    with Server(llama, "--max-restarts", 3, env=injecting(load_dies_while=broken)) as server:
        broken.touch()
        stream = server.stream("Hello", 4000).read(1)
        os.kill(server.shard_pid(0), signal.SIGKILL)
        assert "error" in stream.all()[-1]
        ended = server.wait_for_exit()
    assert ended.status == 1
    assert ended.last_line == (
        "Error: ShardFailed: rank 0 was killed by SIGABRT while loading "
        "(3 of 3 restarts made no progress, after rank 0 was killed by SIGKILL while serving)"
    )
    assert all(f"after {pause}" in ended.stderr for pause in ("250 ms", "500 ms"))


def test_a_gpu_that_vanished_ends_the_restarts(llama):
    with Server(llama, env=injecting(lose_gpu=True)) as server:
        os.kill(server.shard_pid(0), signal.SIGKILL)
        ended = server.wait_for_exit()
    assert ended.last_line.startswith("Error: ShardFailed: rank 0 failed while joining: a GPU has vanished")
    assert ended.stderr.count("Restarting the shards") == 1
