"""One model across hosts."""

import json
import os
import re
import signal
import socket
from contextlib import ExitStack, contextmanager

import pytest

from harness import (
    PATIENCE,
    Server,
    Stream,
    completion,
    free_port,
    in_parallel,
    injecting,
    model_flags,
    run,
    wait_until,
)
from namespaces import ServerOn, two_hosts
from tiny_models import edit_tensors

TOKEN = {"SHARDLINE_CLUSTER_TOKEN": "open sesame"}
TOKENS = 60
SEEDED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1}
DRAFTED = [completion("Once upon a time", TOKENS, **fields) for fields in ({}, SEEDED | {"seed": 1})]


def open_streams(server):
    with server.held():
        return [
            server.stream(
                "Once upon a time, " * (1 + index), TOKENS, **(SEEDED | {"seed": index}) if index else {}
            )
            for index in range(4)
        ]


def answers(streams):
    return in_parallel(Stream.choices, streams)


@contextmanager
def in_mid_answer(leader, gate):
    """Streams that have begun, and cannot end before the block does."""
    gate.touch()
    streams = open_streams(leader)
    streams[0].read(3)
    yield streams
    gate.unlink()


def unready(server):
    reply = server.request("/health")
    return reply.json["error"] if reply.status == 503 else ""


class Loopback:
    """Starts the hosts of one model on this one, and ends them with the test."""

    def __init__(self, stack, model):
        self.stack, self.model, self.port = stack, model, free_port()

    def flags(self, host, *more):
        return ["--nnodes", 2, "--node-rank", host, "--master-port", self.port, *more]

    def start(self, host, *more, env=None, model=None):
        server = Server(model or self.model, *self.flags(host, *more), env=TOKEN | (env or {}), ready=False)
        return self.stack.enter_context(server)

    def serve(self, *more):
        leader, worker = self.start(0, *more), self.start(1, *more)
        leader.wait_for_log("Ready at")
        return leader, worker

    def run(self, host, *more, env=None, model=None):
        return run(*model_flags(model or self.model, *self.flags(host, *more)), env=TOKEN | (env or {}))


@pytest.fixture
def hosts(llama):
    with ExitStack() as stack:
        yield Loopback(stack, llama)


def test_every_host_sleeps_and_finds_its_own_blocks_on_its_own_disk(hosts, tmp_path):
    leader, worker = (hosts.start(host, "--kv-cache-dir", tmp_path / str(host)) for host in range(2))
    leader.wait_for_log("Ready at")
    body = completion(list(range(5, 45)), 8)
    first = leader.ok("/v1/completions", body)
    assert leader.request("/sleep", b"").status == 200
    wait_until(lambda: not worker.status()["shards"])
    again = leader.ok("/v1/completions", body)
    assert (
        again["choices"] == first["choices"]
        and again["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    )
    assert all(list((tmp_path / host).rglob("*.block")) for host in "01")


@pytest.mark.slow
def test_every_host_runs_its_part_of_a_draft_model(hosts, llama):
    with Server(llama, "--num-shard", 2) as alone:
        expected = [alone.ok("/v1/completions", body)["choices"] for body in DRAFTED]
    leader, _ = hosts.serve("--draft-model", llama, "--speculate", 3)
    assert [leader.ok("/v1/completions", body)["choices"] for body in DRAFTED] == expected
    assert leader.metric("shardline_accepted_guesses_total") > TOKENS


def test_two_namespaces_answer_as_one_host_through_a_lost_launcher_and_a_cut_cable(llama, tmp_path):
    gate = tmp_path / "gate"
    with two_hosts() as (first, second), ExitStack() as stack:

        def start(host, rank, env=TOKEN):
            flags = ["--nnodes", 2, "--node-rank", rank, "--master-addr", first.address, "--num-shard", 2]
            # With no restart to use up, anything that counted as one would end the leader.
            patience = ["--max-restarts", 0, "--step-timeout", 8]
            return stack.enter_context(ServerOn(host, llama, *flags, *patience, env=env, ready=False))

        # Only the first stream's answer passes this position.
        leader = start(first, 0, TOKEN | injecting(position=30, position_waits_while=gate))
        impostor = start(second, 1, {"SHARDLINE_CLUSTER_TOKEN": "barley"})
        with Server(llama, "--num-shard", 2) as alone:
            expected = answers(open_streams(alone))
        refused = impostor.wait_for_exit()
        assert refused.status == 1
        assert refused.last_line.endswith("it does not hold the same `SHARDLINE_CLUSTER_TOKEN`")
        leader.wait_for_log(f"Refused a caller from {second.address}: .*SHARDLINE_CLUSTER_TOKEN")
        leader.wait_for_log("Waiting for host 1")
        assert (unready(leader), leader.request("/live").status) == ("starting: waiting for host 1", 200)
        assert leader.metric("shardline_missing_hosts") == 1

        worker = start(second, 1)
        leader.wait_for_log("Ready at")
        assert answers(open_streams(leader)) == expected
        assert [(shard["host"], shard["pid"]) for shard in leader.status()["shards"]] == [
            (0, leader.descendants()[-1]),
            (1, worker.descendants()[-1]),
        ]

        with in_mid_answer(leader, gate) as streams:
            worker.process.kill()
            worker.process.wait()
        leader.wait_for_log(rf"host 1 \({second.address}\) was lost with rank 1: it closed the connection")
        wait_until(lambda: "waiting for host 1" in unready(leader))
        worker = start(second, 1)
        assert answers(streams) == expected

        with in_mid_answer(leader, gate) as streams:
            second.plug("down")
        leader.wait_for_log("was lost with rank 1: it was silent")
        worker.wait_for_log("Lost the leader")
        second.plug("up")
        assert answers(streams) == expected
        assert "sesame" not in leader.log + worker.log

        leader.process.terminate()
        assert (leader.wait_for_exit().status, worker.wait_for_exit().status) == (0, 0)


def test_a_worker_may_start_first_and_its_shards_faults_are_the_leaders_to_report(hosts):
    flags = ["--num-shard", 4, "--max-restarts", 1, "--json-output"]
    worker = hosts.start(1, *flags)
    worker.wait_for_log("Waiting for the leader")
    assert unready(worker).startswith(f"starting: waiting for the leader at 127.0.0.1:{hosts.port}")
    leader = hosts.start(0, *flags)
    leader.wait_for_log("Ready at")
    wait_until(lambda: not unready(worker))
    assert worker.status()["shards"] == leader.status()["shards"][2:]
    assert "--node-rank 0" in worker.request("/generate", {"inputs": "Hello"}).json["error"]

    expected = leader.stream("Hello", 10).choices()
    os.kill(worker.shard_pid(1), signal.SIGSEGV)
    assert leader.stream("Hello", 10).choices() == expected
    leader.wait_for_log(r"because rank 3 on host 1 \(127.0.0.1\) was killed by SIGSEGV while serving")

    # That answer has reset the count, so it takes two more.
    for restarts in (1, 2):
        leader.wait_for_restarts(restarts)
        os.kill(leader.shard_pid(2), signal.SIGKILL)
    error = json.loads(leader.wait_for_exit().last_line)["error"]
    assert (error["name"], error["host"], error["rank"], error["signal"]) == ("ShardFailed", 1, 2, "SIGKILL")
    ended = worker.wait_for_exit()
    assert (ended.status, json.loads(ended.last_line)["error"]["cause"]) == (
        1,
        f"the leader gave up: {error['cause']}",
    )


@pytest.mark.slow
def test_a_host_that_differs_is_refused_by_name_and_the_leader_waits_on(hosts, own_llama, tmp_path):
    leader = hosts.start(0)
    edit_tensors(own_llama / "model.safetensors", lambda all: all["lm_head.weight"].mul_(1.01))
    for change, named in [
        (
            {"model": own_llama},
            r"the digest of the checkpoint's weights is \w+ on host 1 and \w+ on the leader",
        ),
        ({"more": ["--dtype", "float16"]}, "`--dtype` is float16 on host 1 and float32 on the leader"),
        ({"more": ["--nnodes", 3]}, "`--nnodes` is 3 on host 1 and 2 on the leader; `--num-shard` is 3 .*"),
        (
            {"more": ["--max-total-tokens", 99]},
            "`--max-total-tokens` is 99 on host 1 and unset on the leader",
        ),
    ]:
        ended = hosts.run(1, *change.pop("more", ()), **change)
        assert re.fullmatch(
            f"Error: ShardCannotStart: the leader refused this host: {named}", ended.last_line
        )
        assert re.fullmatch(f"starting: waiting for host 1, which was refused: {named}", unready(leader))

    assert hosts.run(1, model=tmp_path / "nowhere").status == 1
    assert unready(leader).endswith(f"could not start: the folder `{tmp_path}/nowhere` does not exist")

    hosts.start(1)
    leader.wait_for_log("Ready at")
    assert hosts.run(1).last_line.endswith("`--node-rank 1` is taken by 127.0.0.1")
    assert (unready(leader), leader.status()["restarts"]) == ("", 0)


@pytest.mark.slow
def test_hosts_whose_handshakes_differ_both_name_the_version(hosts):
    cause = "it runs another version of Shardline, which cannot talk to this one"
    with socket.create_server(("127.0.0.1", hosts.port)) as other_leader:
        other_leader.settimeout(PATIENCE)
        worker = hosts.start(1)
        with other_leader.accept()[0] as link:
            link.sendall(b"shardline leader" + bytes(32))
            ended = worker.wait_for_exit()
    assert (ended.status, ended.last_line.endswith(cause)) == (1, True), ended.stderr

    leader = hosts.start(0)
    leader.wait_for_log("Listening for the other hosts")
    with socket.create_connection(("127.0.0.1", hosts.port), PATIENCE) as other_worker:
        other_worker.sendall(b"shardline worker" + bytes(32))
        assert other_worker.recv(64).startswith(b"shardline link ")
    leader.wait_for_log(f"Refused a caller from 127.0.0.1: {cause}")


def test_an_interface_that_this_host_lacks_is_found_by_the_check(hosts):
    flags = model_flags(hosts.model, *hosts.flags(1), "--collective", "gloo", "--json")
    ended = run("check", *flags, env=TOKEN | {"GLOO_SOCKET_IFNAME": "lo,eth77"})
    (problem,) = json.loads(ended.stdout)["problems"]
    assert re.fullmatch("`GLOO_SOCKET_IFNAME` names `eth77`, but .* are .*`lo`.*", problem["message"])
    assert problem["hint"].startswith("Unset `GLOO_SOCKET_IFNAME`")


@pytest.mark.slow
def test_an_interface_that_leads_nowhere_is_blamed_on_the_network(llama):
    with two_hosts() as both, ExitStack() as stack:
        flags = ["--nnodes", 2, "--master-addr", both[0].address, "--collective", "gloo"]
        env = TOKEN | {"GLOO_SOCKET_IFNAME": "lo"}
        leader, _ = (
            stack.enter_context(ServerOn(host, llama, *flags, "--node-rank", rank, env=env, ready=False))
            for rank, host in enumerate(both)
        )
        ended = leader.wait_for_exit()
    assert "gloo could not connect the ranks through `lo`" in ended.last_line
    assert "`GLOO_SOCKET_IFNAME`" in ended.stderr
    assert "may be a bug" not in ended.stderr


@pytest.mark.slow
def test_a_workers_failure_to_load_ends_the_first_start(hosts):
    worker = hosts.start(1, env=injecting(warm_up_raises="planted"))
    ended = hosts.run(0)
    assert ended.last_line == (
        "Error: ShardCannotStart: rank 1 on host 1 (127.0.0.1) failed while warming up: RuntimeError: planted"
    )
    assert "Traceback" in ended.stderr
    assert worker.wait_for_exit().status == 1


@pytest.mark.slow
def test_a_host_lost_while_loading_is_waited_for_and_may_keep_its_files_elsewhere(hosts, own_llama):
    leader, worker = hosts.start(0), hosts.start(1, env=injecting(load_waits_while=own_llama))
    wait_until(lambda: [shard["phase"] for shard in leader.status()["shards"]] == ["loaded", "loading"])
    worker.process.kill()
    hosts.start(1, model=own_llama)
    leader.wait_for_log("Ready at")
    assert len(leader.complete("Hello", 5)["token_ids"]) == 5


@pytest.mark.slow
def test_a_frozen_rank_is_named_with_its_host(hosts):
    leader, _ = hosts.serve("--step-timeout", 4)
    expected = leader.stream("Hello", 10).choices()
    os.kill(leader.shard_pid(1), signal.SIGSTOP)
    assert leader.stream("Hello", 10).choices() == expected
    leader.wait_for_log(r"because rank 1 on host 1 \(127.0.0.1\) was frozen")


@pytest.mark.slow
def test_a_worker_told_to_stop_first_finishes_the_open_answers(hosts):
    leader, worker = hosts.serve()
    expected = answers(open_streams(leader))
    with leader.held():
        streams = [leader.stream("Once upon a time, ", TOKENS)]
        worker.process.terminate()
        wait_until(
            lambda: unready(leader) in ("host 1 is shutting down", "rank 0 on host 0 has stopped answering")
        )
    assert answers(streams) == expected[:1]
    assert worker.wait_for_exit().status == 0
    wait_until(lambda: "waiting for host 1" in unready(leader))


@pytest.mark.slow
def test_a_worker_outlives_a_killed_leader_and_serves_a_batch_for_the_next(hosts, tmp_path):
    leader, worker = hosts.serve()
    expected = leader.complete("Hello", 5)["text"]
    leader.process.kill()
    worker.wait_for_log("Lost the leader")
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"prompt": "Hello", "max_tokens": 5, "temperature": 0, "ignore_eos": True}))
    files = ["--input", source, "--output", target]
    assert run("generate", *model_flags(hosts.model, *hosts.flags(0), *files), env=TOKEN).status == 0
    assert json.dumps(expected)[1:-1] in json.dumps(json.loads(target.read_text()))
    assert worker.wait_for_exit().status == 0


@pytest.mark.slow
def test_the_host_with_the_least_memory_sets_the_limits_and_plans_only_its_own_ranks(hosts):
    def plan(host, *flags):
        flags = model_flags(hosts.model, *hosts.flags(host, *flags), "--json")
        return json.loads(run("check", *flags, env=TOKEN | resting).stdout)

    resting = injecting(resting_bytes=400 << 20)
    roomy = plan(1)
    (rank,) = roomy["plan"]["ranks"]
    tight = ["--max-cpu-memory", roomy["plan"]["total_bytes"] - rank["cache_bytes"] + 500_000]
    fits = plan(1, *tight)["settings"]["max_total_tokens"]
    assert fits < roomy["settings"]["max_total_tokens"]
    leader, _ = hosts.start(0), hosts.start(1, *tight, env=resting)
    leader.wait_for_log("Ready at")
    assert leader.ok("/info")["max_total_tokens"] == fits
    assert len(leader.complete([5] * (fits - 2), 2)["token_ids"]) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--node-rank 1", "`--node-rank` is 1, but must be below `--nnodes` (1)"),
        ("--nnodes 0", "`--nnodes` is 0"),
        ("--nnodes 2", "needs a secret in the variable `SHARDLINE_CLUSTER_TOKEN`"),
        ("--nnodes 2 --num-shard 3", "must be a multiple of `--nnodes` (2)"),
        ("--nnodes 2 --collective shm", "`--collective shm` works within one host"),
        ("--nnodes 2 --shards-only", "`--shards-only` offers the sockets of one host"),
        ("--nnodes 2 --master-addr localhost:29500", "without a port"),
        ("--nnodes 2 --master-addr [::1]:29500", "without a port"),
        ("--nnodes 2 --node-rank 1 --master-port 0", "must be told the port"),
    ],
)
def test_bad_flags_are_named(llama, flags, cause):
    ended = run(*model_flags(llama, *flags.split()))
    assert ended.last_line.startswith("Error: ArgumentValidation: ")
    assert cause in ended.last_line
