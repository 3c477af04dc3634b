"""The shared-memory collectives, with a thread standing in for each rank."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardline.backends.native.library import Machine
from shardline.backends.native.self_test import candidates
from shardline.backends.shared_memory import SharedMemory
from shardline.distributed.collectives import Alone, SharedMemoryFile, check_collective
from shardline.problems import Problem
from shardline.weights.sharding import ShardPlan


@pytest.mark.parametrize("crowded", [False, True])
@pytest.mark.parametrize("ranks", [2, 5])
def test_every_rank_gets_the_sum_in_rank_order_and_the_whole(ranks, crowded):
    generator = torch.Generator().manual_seed(0)
    # The last shape takes several rounds.
    shapes = [(1, 7), (3, 101)] * 50 + [(700, 2003)]
    parts = [torch.randn(ranks, *shape, generator=generator) for shape in shapes]

    def run(rank):
        plan = ShardPlan(rank, ranks)
        collective = SharedMemory(SharedMemoryFile(plan, memory.fileno(), crowded), Machine("portable", 1))
        results = []
        for part in parts:
            ours = plan.share(part.shape[2], "columns")
            gathered = collective.all_gather(part[0, :, ours.start : ours.stop], ours, part.shape[2])
            results.append((collective.all_reduce(part[rank]), gathered))
        return results

    with os.fdopen(os.memfd_create("test")) as memory, ThreadPoolExecutor(ranks) as pool:
        for results in pool.map(run, range(ranks)):
            for part, (total, whole) in zip(parts, results, strict=True):
                assert torch.equal(total, sum(part))
                assert torch.equal(whole, part[0])


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_a_fused_residual_is_added_last(ranks):
    # These rows take two rounds.
    *parts, residual = torch.randn(ranks + 1, 140, 2003, generator=torch.Generator().manual_seed(0))

    def run(rank):
        machine, total = Machine(candidates()[0], 1), torch.empty_like(residual)
        SharedMemory(SharedMemoryFile(ShardPlan(rank, ranks), memory.fileno(), crowded=True), machine)
        machine.run_once("all_reduce", [total, parts[rank], residual], rows=len(total))
        return total

    with os.fdopen(os.memfd_create("test")) as memory, ThreadPoolExecutor(ranks) as pool:
        for total in pool.map(run, range(ranks)):
            assert torch.equal(total, sum(parts) + residual)


def test_a_collective_that_gives_wrong_sums_is_caught():
    class Lossy(Alone):
        def all_reduce(self, part):
            return 0 * part

    with pytest.raises(Problem, match="the collective gives wrong results"):
        check_collective(Lossy(), torch.device("cpu"))
