"""The first failure is reported once, as the last line."""

import json
import os
import signal
from pathlib import Path

import pytest

from harness import Server, Stream, completion, injecting, model_flags, run, wait_until


def test_a_shard_killed_while_it_loads(llama, tmp_path):
    gate, termination_log = tmp_path / "gate", tmp_path / "termination-log"
    gate.touch()
    termination_log.touch()
    variables = injecting(rank=1, load_waits_while=gate) | {"SHARDLINE_TERMINATION_LOG": termination_log}
    with Server(llama, "--num-shard", 2, env=variables, ready=False) as server:
        wait_until(lambda: [shard["phase"] for shard in server.status()["shards"]] == ["loaded", "loading"])
        health, early = server.request("/health"), server.request("/v1/completions", completion("Hi", 1))
        assert (server.request("/live").status, health.status, early.status) == (200, 503, 503)
        assert health.json["error"] == "starting: loading the weights"
        os.kill(server.shard_pid(1), signal.SIGKILL)
        ended = server.wait_for_exit()
    assert (ended.status, ended.last_line) == (
        1,
        "Error: ShardCannotStart: rank 1 was killed by SIGKILL while loading",
    )
    assert "memory" not in ended.stderr
    assert "hint: " in ended.stderr.splitlines()[-3]
    assert termination_log.read_text().endswith(ended.last_line + "\n")


@pytest.mark.parametrize("collective", ["shm", "gloo"])
def test_without_restarts_open_requests_end_in_errors(llama, collective):
    with Server(llama, "--num-shard", 2, "--collective", collective, "--max-restarts", 0) as server:
        whole = server.send("/v1/completions", completion("Hi", 4000))
        tgi = Stream(
            server.send("/generate_stream", {"inputs": "Hi", "parameters": {"logit_bias": {"70": 100}}})
        )
        stream = server.stream("Hi", 4000).read(3)
        os.kill(server.shard_pid(1), signal.SIGKILL)
        cause = "rank 1 was killed by SIGKILL while serving"
        assert cause in stream.all()[-1]["error"]["message"]
        assert tgi.all()[-1]["error_type"] == "incomplete_generation"
        assert whole.getresponse().status == 503
        whole.close()
        ended = server.wait_for_exit()
    assert (ended.status, ended.last_line) == (1, f"Error: ShardFailed: {cause}")
    assert "Traceback" not in ended.stderr, "rank 0's broken collective is only a knock-on"


def test_an_exception_is_the_shards_own_and_not_blamed_on_memory(llama):
    faults = injecting(rank=1, warm_up_raises="no kernel image is available")
    ended = run(*model_flags(llama, "--num-shard", 3, "--collective", "gloo", "--json-output"), env=faults)
    *_, report = map(json.loads, ended.stderr.splitlines())
    cause = "rank 1 failed while warming up: RuntimeError: no kernel image is available"
    assert (ended.status, report["message"]) == (1, f"Error: ShardCannotStart: {cause}")
    error = report["error"]
    assert (error["name"], error["rank"], error["phase"], error["signal"]) == (
        "ShardCannotStart",
        1,
        "warming_up",
        None,
    )
    assert error["details"][0].startswith("Traceback")
    assert "memory" not in error["hint"]


def test_a_failed_allocation_is_blamed_on_memory(llama):
    ended = run(*model_flags(llama), env=injecting(load_takes_bytes=2**60))
    assert ended.last_line.startswith("Error: ShardCannotStart: rank 0 failed while loading: out of memory")


def test_a_rank_that_is_stuck_in_loading_is_named(llama, tmp_path):
    faults = injecting(rank=1, load_waits_while=tmp_path)
    ended = run(*model_flags(llama, "--num-shard", 3, "--step-timeout", 3), env=faults)
    assert ended.last_line == "Error: ShardCannotStart: rank 1 made no progress for 3 s while loading"


def test_the_rank_that_the_others_wait_for_is_named(llama):
    flags = ["--num-shard", 3, "--step-timeout", 3, "--max-restarts", 0]
    with Server(llama, *flags, env=injecting(rank=2, hang_on_token=200)) as server:
        assert server.request("/v1/completions", completion([200], 1)).status == 503
        assert (
            server.wait_for_exit().last_line
            == "Error: ShardFailed: rank 2 made no progress for 3 s while serving"
        )


@pytest.fixture
def small_cgroup():
    """A command prefix that runs its command in a cgroup of 1.5 GB, inside our own."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller = "memory" if "memory" in own else ""
    group = Path("/sys/fs/cgroup", controller, own[controller].lstrip("/"), f"shardline-test-{os.getpid()}")
    limit = group / ("memory.limit_in_bytes" if controller else "memory.max")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"no cgroup can be made here: {error}")
    try:
        if not limit.exists() or len(Path("/proc/swaps").read_text().splitlines()) > 1:
            pytest.skip("cgroups cannot make a process run out of memory here")
        limit.write_text("1500000000")
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


@pytest.mark.slow
def test_the_kernels_out_of_memory_kill_is_recognised(llama, small_cgroup):
    ended = run(
        *model_flags(llama, "--num-shard", 2),
        env=injecting(rank=1, load_takes_bytes=2 * 10**9),
        prefix=small_cgroup,
    )
    assert "of a budget of 1." in ended.stderr
    assert ended.last_line.endswith(
        "rank 1 was killed by SIGKILL while loading: the kernel ran out of memory and chose it"
    )
