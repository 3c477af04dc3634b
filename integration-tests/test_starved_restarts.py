"""A restart finds something missing or frozen, and still ends: in an answer, or in the real cause."""

import os
import resource
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import Server, injecting, process_table, wait_until
from test_hosts import hosts  # noqa: F401


@pytest.fixture(scope="module")
def home():
    """Not pytest's own folder, whose path may be too long for a socket."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("tmp", "cwd"):
            Path(folder, name).mkdir()
        yield Path(folder)


@pytest.fixture(scope="module")
def server(llama, home):
    """One counted restart is allowed, so a test fails if a passing shortage uses that up."""
    flags = ["--num-shard", 2, "--collective", "gloo", "--max-restarts", 1]
    with Server(llama, *flags, env={"TMPDIR": home / "tmp"}, cwd=home / "cwd") as server:
        yield server


def fork_parent(server):
    return server.descendants()[0]


@contextmanager
def answer_survives(server):
    """The block must end the shards, of which rank 0 is frozen."""
    expected = server.stream("Hello", 20).choices()
    os.kill(server.shard_pid(0), signal.SIGSTOP)
    stream = server.stream("Hello", 20)
    yield
    assert stream.choices() == expected


@contextmanager
def no_descriptor_left(server):
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    yield
    if server.process.poll() is None:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)


def test_the_temporary_folder_and_the_working_directory_may_be_removed(server, home):
    for find_victim in (lambda: server.shard_pid(1), lambda: fork_parent(server)):
        victim = find_victim()
        with answer_survives(server):
            for name in ("tmp", "cwd"):
                shutil.rmtree(home / name, ignore_errors=True)
            os.kill(victim, signal.SIGKILL)


def test_a_shortage_is_named_and_waited_out(server):
    victim = server.shard_pid(1)
    with answer_survives(server), no_descriptor_left(server):
        os.kill(victim, signal.SIGKILL)
        server.wait_for_log("Starting the shards again in 500 ms, because .*Too many open files")


@pytest.mark.slow
def test_a_frozen_old_fork_parent_is_replaced(server):
    victim, parent = server.shard_pid(0), fork_parent(server)
    with answer_survives(server):
        os.kill(parent, signal.SIGSTOP)
        os.kill(victim, signal.SIGKILL)
    assert parent not in process_table()


@pytest.mark.slow
def test_a_shortage_that_lasts_is_the_last_line(llama):
    with Server(llama) as server:
        victim = server.shard_pid(0)
        with no_descriptor_left(server):
            os.kill(victim, signal.SIGKILL)
            ended = server.wait_for_exit()
    assert "Too many open files" in ended.last_line and "SIGKILL" not in ended.last_line
    assert "ulimit -n" in ended.stderr.splitlines()[-3]


@pytest.mark.slow
def test_a_new_fork_parent_that_freezes_is_replaced_and_in_the_end_named(llama, tmp_path):
    frozen = tmp_path / "frozen"
    flags = ["--step-timeout", 3, "--max-restarts", 2]
    with Server(llama, *flags, env=injecting(import_freezes_if=frozen)) as server:
        cause = "the fork parent was frozen, and made no progress for 3 s while starting"
        with answer_survives(server):
            frozen.touch()
            os.kill(fork_parent(server), signal.SIGKILL)
            wait_until(lambda: frozen.read_text() == "frozen")
            frozen.unlink()
        assert cause in server.log
        frozen.touch()
        os.kill(fork_parent(server), signal.SIGKILL)
        assert server.wait_for_exit().last_line.startswith(f"Error: ShardFailed: {cause} (2 of 2 restarts")


@pytest.mark.slow
def test_a_frozen_probe_is_named(llama):
    with Server(llama, "--step-timeout", 1, env=injecting(probe_freezes=True), ready=False) as server:
        assert server.wait_for_exit().last_line == (
            "Error: ShardCannotStart: a helper process was frozen, and made no progress for 1 s "
            "while checking the model"
        )


@pytest.mark.slow
def test_a_workers_slow_fork_parent_is_not_taken_for_a_frozen_shard(hosts):  # noqa: F811
    flags = ["--step-timeout", 4, "--max-restarts", 1]
    leader, worker = hosts.start(0, *flags), hosts.start(1, *flags, env=injecting(import_takes_seconds=6))
    leader.wait_for_log("Ready at")
    with answer_survives(leader):
        os.kill(fork_parent(worker), signal.SIGKILL)
    assert leader.status()["restarts"] == 1
