"""Compares a candidate for small all-reduces with NCCL's. All ranks call these together."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from shardline.backends.triton.arena import Arena
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.self_test.errors import TOLERANCES, have_same_bits, worst_error
from shardline.distributed.collectives import Distributed

# A decode step of 8 sequences has about this many elements in each all-reduce.
SHAPE = (8, 8192)
TIMED_CALLS = 50


def all_reduce_fault(
    all_reduce: Callable[[Queue, Tensor], object], queue: Queue, collective: Distributed, dtype: torch.dtype
) -> str:
    seeded = torch.Generator().manual_seed(collective.plan.rank)
    local = torch.randn(SHAPE, generator=seeded).to(queue.device, dtype)
    found = local.clone()
    all_reduce(queue, found)
    error = worst_error(found, collective.all_reduce(local))
    rank, ranks = collective.plan.rank, collective.plan.ranks
    columns = range(rank * SHAPE[1], (rank + 1) * SHAPE[1])
    of_each_rank = collective.all_gather(found, columns, ranks * SHAPE[1]).chunk(ranks, dim=1)
    if not error <= TOLERANCES[dtype]:
        return f"it is off by {error:.2g} of NCCL's result"
    return "" if all(have_same_bits(each, found) for each in of_each_rank) else "the ranks get different sums"


def all_reduce_seconds(
    all_reduce: Callable[[Queue, Tensor], object], queue: Queue, dtype: torch.dtype
) -> float:
    """Times it in a CUDA graph, since Python would take longer than the card."""
    x = torch.zeros(SHAPE, dtype=dtype, device=queue.device)
    with queue.recording(Arena(queue.device)) as launches:
        for _ in range(TIMED_CALLS):
            all_reduce(queue, x)
    (replay,) = queue.capture([launches])
    times = []
    for _ in range(3):
        began = time.perf_counter()
        replay()
        queue.mark()()
        times.append(time.perf_counter() - began)
    return min(times) / TIMED_CALLS
