"""What this machine can do at most. Native loops measure it, since torch may reach neither limit."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from serving import cpu_name
from shardline.backends.native import self_test as isa
from shardline.backends.native.library import Machine
from shardline.weights.storage import zero_pages

READ_BYTES = 1 << 30
SECONDS = 1.5


class Limits:
    def __init__(self) -> None:
        self.cores = len(os.sched_getaffinity(0))
        self.machine = Machine(isa.candidates()[0], self.cores)
        self._memory = zero_pages(READ_BYTES // 4, torch.float32, huge=True).view(256, -1).fill_(1)
        self._rates: dict[str, list[float]] = {"read": [], "floats": [], "bytes": []}

    def measure(self) -> None:
        """Call it in each round: a shared machine's limits move."""
        works: list[Callable[[], int]] = [
            self._read,
            self.machine.spend_flops,
            partial(self.machine.spend_flops, True),
        ]
        for rates, work in zip(self._rates.values(), works, strict=True):
            rates.append(_sustained_rate(work))

    @property
    def bandwidth(self) -> float:
        return statistics.median(self._rates["read"])

    def peak(self, in_bytes: bool) -> float:
        return statistics.median(self._rates["bytes" if in_bytes else "floats"])

    def __str__(self) -> str:
        read, floats, integers = (each / 1e9 for each in (self.bandwidth, self.peak(False), self.peak(True)))
        return (
            f"{self.cores} cores of {cpu_name()}, {self.machine.isa}. Memory reads at {read:.1f} GB/s, "
            f"and the peak is {floats:.0f} GFLOP/s, or {integers:.0f} GOP/s in 8 bits."
        )

    def _read(self) -> int:
        self.machine.run_once("read", [self._memory], rows=len(self._memory))
        return READ_BYTES


def _sustained_rate(work: Callable[[], int]) -> float:
    """A shared machine allows short bursts that no model's steps could keep up."""
    start, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS:
        done += work()
    return done / seconds
