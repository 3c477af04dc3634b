"""One layer's attention in a decode step, with its indexer and without, at 8 times the index's size."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from in_memory import Formula, Weights, attention, fill_step, indexed_attention, loaded
from shardline.backends.native import self_test as isa
from shardline.graph.inputs import Capacity
from shardline.graph.trace import trace
from shardline.weights.sharding import ShardPlan
from tables import table

INDEX, RANK, ROTARY_DIM, INDEX_DIM = 2048, 512, 64, 128
CONTEXT, ROUNDS = 8 * INDEX, 41
# These are the published models' query heads and index heads.
HEADS = {"DeepSeek-V3.2": (128, 64), "GLM-5": (64, 32)}


def decode_step(weights: Weights, hidden: Any) -> Callable[[], object]:
    """Gives a step at the context's last position, over a cache of random values."""
    model: Any = Formula(hidden)
    graph = trace(model)
    backend = loaded(weights, isa.candidates()[0], torch.bfloat16, len(os.sched_getaffinity(0)))
    blocks = CONTEXT // 16
    runner = backend.compile(graph, Capacity(1, 1, CONTEXT), dict.fromkeys(graph.groups, blocks))
    for cache in runner._lowering.cache.layers.values():
        cache.normal_()
    for block_table in runner.inputs.block_tables.values():
        block_table[0] = torch.arange(blocks)
    fill_step(runner.inputs, [(0, CONTEXT - 1, 1)], [1])
    return partial(runner.step, 1, 1)


def main() -> None:
    rows = []
    for name, (heads, index_heads) in HEADS.items():
        share = ShardPlan(0, 1).heads(heads, 1)
        all_keys, chosen_keys = Weights(), Weights()
        steps = [
            decode_step(all_keys, attention(all_keys, share, ROTARY_DIM, RANK, latent=True)),
            decode_step(
                chosen_keys,
                indexed_attention(chosen_keys, heads, RANK, ROTARY_DIM, index_heads, INDEX_DIM, INDEX),
            ),
        ]
        seconds: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for step, own in zip(steps, seconds, strict=True):
                began = time.perf_counter()
                step()
                own.append(time.perf_counter() - began)
        dense, sparse = map(statistics.median, seconds)
        rows.append([name, f"{1e3 * dense:.1f}", f"{1e3 * sparse:.1f}", f"{sparse / dense:.2f}"])
    print(table(["", "Dense, ms", "Indexer and sparse, ms", "Ratio"], rows))


if __name__ == "__main__":
    main()
