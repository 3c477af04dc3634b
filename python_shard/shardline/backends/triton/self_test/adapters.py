"""A made-up adapter for the self-test, in the first slot. A real one later overwrites it."""

from collections.abc import Sequence

import torch

from shardline.backends.triton.store import Store
from shardline.graph.adapter_parts import ABSENT, WHOLE, PartRecord, directory_row
from shardline.graph.attributes import AdapterSite
from shardline.graph.nodes import Adapt, MixExperts


def plant_adapter(node: Adapt | MixExperts, store: Store, generator: torch.Generator) -> None:
    """Its parts are as large as the slot allows. All their arrays start at the slot's beginning."""
    if isinstance(node, MixExperts):
        experts, last = node.experts, len(node.experts.downs) - 1
        matrices = (experts.gates_and_ups[last], experts.downs[last])
        shapes = [(matrix.inputs, matrix.outputs) for matrix in matrices]
        _plant(experts.sites_of(last), shapes, store, generator)
    else:
        _plant([node.site], [(node.x.width if node.x else 0, node.out.width)], store, generator)


def _plant(
    sites: Sequence[AdapterSite], shapes: Sequence[tuple[int, int]], store: Store, generator: torch.Generator
) -> None:
    directory, pool = store.vectors[sites[0].directory], store.vectors[sites[0].pool]
    parts: list[list[PartRecord]] = [[] for _ in range(sites[-1].number + 1)]
    for site, (inputs, outputs) in zip(sites, shapes, strict=True):
        rank = min(site.max_rank, pool.shape[1] // max(inputs, outputs))
        if not inputs:
            parts[site.number] = [PartRecord(0, pool.shape[1] // outputs, WHOLE, 0, ABSENT, ABSENT, ABSENT)]
        elif outputs > 1:
            count = min(outputs - 1, pool.shape[1])
            low_rank = PartRecord(0, count, rank, 0, 0, 0, 0)
            parts[site.number] = [low_rank, PartRecord(count, 1, WHOLE, 0, ABSENT, ABSENT, 0)]
    row = directory_row(parts)
    directory[1, : len(row)] = torch.tensor(row, dtype=torch.int32)
    pool[0].normal_(std=0.05, generator=generator)
