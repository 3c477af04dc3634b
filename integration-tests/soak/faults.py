"""Kills and freezes the server's shards."""

import os
import signal
from collections import Counter
from contextlib import suppress

from harness import wait_until

SECONDS_BETWEEN = (5, 18)
STEP_TIMEOUT = 4
# How often each is drawn. A pause is too short for a restart, and is not counted as a fault.
WEIGHTS = {"killed": 3, "crashed": 2, "frozen": 3, "killed again while restarting": 1, "paused": 1}
SIGNALS = {"crashed": signal.SIGSEGV, "frozen": signal.SIGSTOP, "paused": signal.SIGSTOP}


class Faults:
    def __init__(self, server):
        self.server, self.counts = server, Counter()

    @property
    def survived(self):
        return self.counts.total() - self.counts["paused"]

    def inflict(self, random, stop):
        while not stop.wait(random.uniform(*SECONDS_BETWEEN)):
            (kind,), rank = random.choices(list(WEIGHTS), WEIGHTS.values()), random.randrange(2)
            restarts = self._wait_until_serving(0)
            victim = self._shard(rank, restarts)
            self._signal(victim, SIGNALS.get(kind, signal.SIGKILL))
            if kind == "paused":
                stop.wait(STEP_TIMEOUT / 4)
                self._signal(victim, signal.SIGCONT)
            else:
                if kind == "killed again while restarting":
                    self._signal(self._shard(1 - rank, restarts + 1), signal.SIGKILL)
                self._wait_until_serving(restarts + 1 + kind.endswith("restarting"))
            self.counts[kind] += 1

    def _wait_until_serving(self, restarts):
        def status():
            found = self.server.status()
            return found["state"] == "ready" and found["restarts"] >= restarts and found

        return wait_until(status)["restarts"]

    def _shard(self, rank, restarts):
        def pid():
            found = self.server.status()
            return found["restarts"] >= restarts and found["shards"] and found["shards"][rank]["pid"]

        return wait_until(pid)

    def _signal(self, pid, how):
        if pid in self.server.descendants():
            with suppress(ProcessLookupError):
                os.kill(pid, how)
