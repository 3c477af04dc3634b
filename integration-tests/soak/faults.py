"""What the soak does to the server. It signals only the server's own processes."""

import os
import shutil
import signal
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import PATIENCE, process_table, wait_until
from soak.models import MAX_FILES, SHARDS, STEP_TIMEOUT

# How often each is drawn. The rare ones wait for `--step-timeout` or for an import of torch.
WEIGHTS = {
    "shard_killed": 60,
    "shard_crashed": 20,
    "all_shards_killed": 12,
    "shard_killed_while_restarting": 8,
    "shard_killed_without_private_folder": 20,
    "shard_killed_without_descriptors": 10,
    "grammar_process_killed": 30,
    "grammar_parent_killed": 10,
    "launcher_paused": 20,
    "launcher_paused_past_step_timeout": 2,
    "shard_frozen": 4,
    "fork_parent_killed": 3,
    "fork_parent_frozen": 1,
}
# A server has recovered when it has given so many answers. Faults without progress would rightly end it.
ANSWERS_BETWEEN = 3


def schedule(random, count, kinds=tuple(WEIGHTS)):
    """Every kind comes at least once, if there are that many faults."""
    drawn = [*kinds, *random.choices(kinds, [WEIGHTS[kind] for kind in kinds], k=count)][:count]
    random.shuffle(drawn)
    return drawn


class Faults:
    """Each kind is a method that inflicts it, and returns when the server is ready again."""

    def __init__(self, server, traffic, temporary, random):
        self.server, self.traffic, self.temporary, self.random = server, traffic, temporary, random
        self.counts, self.seconds = Counter(), Counter()

    def inflict(self, kinds, stop):
        for kind in kinds:
            if stop.is_set():
                return
            began = time.monotonic()
            wait_until(lambda: self._status()["state"] == "ready" and self.server.open_generations())
            getattr(self, kind)()
            enough = self.traffic.counts["right"] + ANSWERS_BETWEEN
            wait_until(lambda enough=enough: stop.is_set() or self.traffic.counts["right"] >= enough)
            self.counts[kind] += 1
            self.seconds[kind] += time.monotonic() - began

    def shard_killed(self):
        self._restart_by(signal.SIGKILL, self._any_shard())

    def shard_crashed(self):
        self._restart_by(signal.SIGSEGV, self._any_shard())

    def shard_frozen(self):
        self._restart_by(signal.SIGSTOP, self._any_shard())

    def all_shards_killed(self):
        self._restart_by(signal.SIGKILL, *self._shards())

    def shard_killed_while_restarting(self):
        old = self._shards()
        self._signal(signal.SIGKILL, self.random.choice(old))
        wait_until(lambda: not set(self._shards()) & set(old))
        self.shard_killed()

    def shard_killed_without_private_folder(self):
        for folder in self.temporary.iterdir():
            shutil.rmtree(folder, ignore_errors=True)
        self.shard_killed()

    def shard_killed_without_descriptors(self):
        victim = self._any_shard()
        with ExitStack() as idle:
            for _ in range(MAX_FILES + 50):
                idle.enter_context(
                    socket.create_connection((self.server.address, self.server.port), PATIENCE)
                )
            self._restart_by(signal.SIGKILL, victim)

    def fork_parent_killed(self):
        self._restart_by(signal.SIGKILL, self._fork_parent())

    def fork_parent_frozen(self):
        """Nothing shows it until a restart needs it."""
        victim = self._any_shard()
        self._signal(signal.SIGSTOP, self._fork_parent())
        self._restart_by(signal.SIGKILL, victim)

    def launcher_paused(self):
        self._pause(self.random.uniform(0.05, 0.3))

    def launcher_paused_past_step_timeout(self):
        self._pause(1.25 * STEP_TIMEOUT)

    def grammar_process_killed(self):
        self._kill_grammar(lambda parent: parent != self.server.process.pid)

    def grammar_parent_killed(self):
        self._kill_grammar(lambda parent: parent == self.server.process.pid)

    def _kill_grammar(self, has_right_parent):
        """A request's grammar process lives only as long as the request."""

        def kill_one():
            table = process_table()
            found = [pid for pid in self.server.descendants() if _is_grammar(pid) and pid in table]
            found = [pid for pid in found if has_right_parent(table[pid])]
            return found and self._signal(signal.SIGKILL, self.random.choice(found))

        wait_until(kill_one)

    def _pause(self, seconds):
        self.server.process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(seconds)
        finally:
            self.server.process.send_signal(signal.SIGCONT)

    def _restart_by(self, how, *victims):
        """It follows the log, since a server without descriptors need not answer `/status`."""
        seen = len(self.server.lines)
        self._signal(how, *victims)

        def is_serving_again():
            self._check_alive()
            return any("Serving again" in line for line in self.server.lines[seen:])

        wait_until(is_serving_again)

    def _signal(self, how, *victims):
        """Whether any of them was still there."""
        own, delivered = self.server.descendants(), False
        for pid in victims:
            with suppress(ProcessLookupError):
                if pid in own:
                    os.kill(pid, how)
                    delivered = True
        return delivered

    def _check_alive(self):
        assert self.server.process.poll() is None, "the server has ended"

    def _status(self):
        self._check_alive()
        return self.server.status()

    def _shards(self):
        def pids():
            found = [shard["pid"] for shard in self._status()["shards"] if shard["pid"]]
            return len(found) == SHARDS and found

        return wait_until(pids)

    def _any_shard(self):
        return self.random.choice(self._shards())

    def _fork_parent(self):
        return wait_until(lambda: process_table().get(self._any_shard()))


def _is_grammar(pid):
    with suppress(OSError):
        return b"grammar-parent" in Path(f"/proc/{pid}/cmdline").read_bytes()
