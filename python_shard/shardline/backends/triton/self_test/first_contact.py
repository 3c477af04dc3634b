"""The least that the back end needs of a card: one launch, one CUDA graph, and NCCL inside a graph."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace

import torch
import triton

from shardline.backends.triton.arena import Arena
from shardline.backends.triton.queue import Queue, queue_for
from shardline.backends.triton.rowwise import Rowwise
from shardline.backends.triton.verdicts import driver_version
from shardline.distributed.collectives import Distributed
from shardline.weights.sharding import ShardPlan

# Each kernel of a chain reads what the one before it wrote, so one that starts too early spoils the sum.
CHAIN, CHAIN_INTERPRETED = 200, 3


def first_contact(device: torch.device) -> Iterator[str]:
    queue = queue_for(device)
    card = queue.card
    if card.interpreted:
        yield f"Triton {triton.__version__} interprets the kernels, and a launch list stands for a CUDA graph"
    else:
        versions = f"Triton {triton.__version__}, driver {driver_version()}"
        yield f"{versions}, sm_{card.capability}, {card.multiprocessors} SMs"
    with tempfile.TemporaryDirectory() as folder:
        transport = "nccl" if device.type == "cuda" else "gloo"
        collective = None
        for dependent_launch in (False, True) if card.overlaps else (False,):
            own = queue.with_card(replace(card, dependent_launch=dependent_launch))
            manner = f"{'with' if dependent_launch else 'without'} dependent launch"
            _check_chain(own, None, as_graph=False)
            yield f"Bound launches are right, {manner}"
            _check_chain(own, None, as_graph=True)
            yield f"A CUDA graph is right, {manner}"
            collective = collective or Distributed(ShardPlan(0, 1), transport, f"{folder}/store", device)
            _check_chain(own, collective, as_graph=True)
            yield f"A CUDA graph with a one-rank all-reduce over {transport} is right, {manner}"


def _check_chain(queue: Queue, collective: Distributed | None, as_graph: bool) -> None:
    length = CHAIN_INTERPRETED if queue.card.interpreted else CHAIN
    rowwise, ones = Rowwise(queue), torch.ones(64, 4096, device=queue.device)
    total = rowwise.combine(ones, number=2.0)
    with queue.recording(Arena(queue.device)) as launches:
        for link in range(length):
            total = rowwise.combine(total, plus=ones)
            if collective and link == length // 2:
                queue.call(collective.all_reduce_in_place, total)
    replay = queue.capture([launches])[0] if as_graph else launches
    for _ in range(3):
        total.zero_()
        replay()
        if wrong := int((total != length + 2).sum()):
            raise RuntimeError(f"{wrong} of {total.numel()} sums are wrong after a chain of {length} kernels")
