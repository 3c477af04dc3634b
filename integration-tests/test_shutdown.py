"""However the launcher ends, it leaves nothing behind."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from harness import Server, Stream, completion, in_parallel, injecting, process_table, wait_until


@pytest.fixture
def temporary():
    """Not pytest's own folder, whose path may be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def assert_stops_cleanly(server, descendants, temporary):
    assert server.wait_for_exit().status == 0
    assert not set(descendants) & set(process_table())
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_accepted_work_is_finished_even_through_a_crash(llama, temporary, how):
    with Server(llama, "--num-shard", 2, "--max-batch-size", 4, env={"TMPDIR": temporary}) as server:
        expected, victim = server.stream("Hello", 200).choices(), server.shard_pid(1)
        os.kill(victim, signal.SIGSTOP)
        streams, descendants = [server.stream("Hello", 200) for _ in range(8)], server.descendants()
        server.process.send_signal(how)
        server.wait_for_log(f"Received {how.name}")
        late = server.request("/v1/completions", completion("Hello", 1))
        assert (server.request("/live").status, server.request("/health").status, late.status) == (
            200,
            503,
            503,
        )
        os.kill(victim, signal.SIGCONT if how == signal.SIGTERM else signal.SIGKILL)
        assert in_parallel(Stream.choices, streams) == [expected] * 8
        assert all(stream.done for stream in streams)
        assert_stops_cleanly(server, descendants, temporary)


@pytest.mark.parametrize("by", ["deadline", "second signal"])
def test_what_is_left_ends_with_an_explicit_error(llama, temporary, by):
    with Server(llama, "-g", 0.5 if by == "deadline" else 3600, env={"TMPDIR": temporary}) as server:
        os.kill(server.shard_pid(0), signal.SIGSTOP)
        stream, descendants = server.stream("Hello", 200), server.descendants()
        server.process.terminate()
        server.wait_for_log("Received SIGTERM")
        if by == "second signal":
            server.process.terminate()
        (event,) = stream.all()
        assert "told to shut down" in event["error"]["message"]
        assert_stops_cleanly(server, descendants, temporary)


def start_until(phase, llama, temporary):
    """Returns a server that has reached this phase, with rank 1 frozen if there is one."""
    faults = injecting(load_waits_while=temporary) if phase == "loading" else {}
    server = Server(llama, "--num-shard", 2, env=faults | {"TMPDIR": temporary}, ready=phase == "serving")
    if phase == "importing":
        wait_until(server.descendants)
    else:
        server.wait_for_phase(phase, ranks=2)
        os.kill(server.shard_pid(1), signal.SIGSTOP)
    return server


@pytest.mark.parametrize("phase", ["importing", "loading"])
def test_a_signal_during_start_up(llama, temporary, phase):
    with start_until(phase, llama, temporary) as server:
        descendants = server.descendants()
        server.process.terminate()
        assert_stops_cleanly(server, descendants, temporary)


@pytest.mark.parametrize("rounds", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_killing_the_launcher_leaves_no_process_and_piles_nothing_up(llama, temporary, rounds):
    bystander = temporary / "shardline-notes"
    bystander.mkdir()
    shared_memory = set(Path("/dev/shm").iterdir())
    for turn in range(rounds):
        with start_until(["serving", "importing", "loading"][turn % 3], llama, temporary) as server:
            descendants = set(server.descendants())
            server.process.kill()
            wait_until(lambda left=descendants: not left & set(process_table()))
        assert len(list(temporary.iterdir())) <= 2, "the bystander's folder, and the last launcher's"
    assert set(Path("/dev/shm").iterdir()) <= shared_memory
    with Server(llama, env={"TMPDIR": temporary}):
        pass
    assert list(temporary.iterdir()) == [bystander]
