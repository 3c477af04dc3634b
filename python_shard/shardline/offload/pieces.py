"""The groups of weights that the plan places, and the pieces in which they travel."""

from collections.abc import Container, Iterator
from dataclasses import replace

import torch

from shardline.arithmetic import ceil_div
from shardline.graph.graph import Graph
from shardline.graph.nodes import Embed, MixExperts, Node
from shardline.weights.handles import Dequantized, Matrix, QuantizedSlice, Slice, layer_number
from shardline.weights.packed import GROUP

# Experts in the last of these tiers are in RAM too, and are computed there.
RAM, DISK, CPU = "ram", "disk", "cpu"
HEAD, EMBEDDING = "head", "embedding"
# This is large enough for a disk's and a GPU link's full speed, and small beside any budget.
PIECE_BYTES = 32 << 20
# One piece is computed with while the others arrive.
STAGING_BUFFERS = 4


def groups_of(graph: Graph) -> dict[str, list[Matrix]]:
    """Gives `layer N`, `experts N`, the head and the embedding, with the most deserving of fast memory first.

    A step reads all of a layer, only some of its experts, and only a few rows of an embedding.
    """
    names: dict[Matrix, str] = {}
    for node in sorted(graph.nodes, key=lambda node: (isinstance(node, Embed), isinstance(node, MixExperts))):
        for matrix in node.matrices:
            names.setdefault(matrix, EMBEDDING if isinstance(node, Embed) else _group(matrix, node))
    groups: dict[str, list[Matrix]] = {}
    for matrix, name in names.items():
        groups.setdefault(name, []).append(matrix)
    return groups


def is_experts(group: str) -> bool:
    return group.startswith("experts")


def offloaded_tables(graph: Graph, offloaded: Container[str]) -> list[Matrix]:
    """Gives the tables that are looked up, in these groups. A tied embedding is in the head's group."""
    tables = {node.table for node in graph.nodes if isinstance(node, Embed)}
    groups = (group for name, group in groups_of(graph).items() if name in offloaded)
    return [matrix for group in groups for matrix in group if matrix in tables]


def _group(matrix: Matrix, node: Node) -> str:
    tensors = [part.tensor if isinstance(part, Slice) else part.module.tensor for part in matrix.slices[:1]]
    number = layer_number(tensors[0].name) if tensors else None
    if isinstance(node, MixExperts):
        return f"experts {number or 0}"
    return HEAD if number is None else f"layer {number}"


def pieces_of(matrix: Matrix, dtype: torch.dtype) -> list[Matrix]:
    """Cuts between outputs, which changes no bit of a native matmul."""
    size = matrix.bytes(dtype)
    if matrix.heads or size <= PIECE_BYTES:
        return [matrix]
    count = ceil_div(size, PIECE_BYTES)
    step = ceil_div(ceil_div(matrix.outputs, count), GROUP) * GROUP
    spans = (range(matrix.outputs)[first : first + step] for first in range(0, matrix.outputs, step))
    return [replace(matrix, slices=tuple(slices_in(matrix, span)), outputs=len(span)) for span in spans]


def slices_in(matrix: Matrix, outputs: range) -> Iterator[Slice | Dequantized | QuantizedSlice]:
    first = 0
    for part in matrix.slices:
        if local := part.outputs[max(0, outputs.start - first) : max(0, outputs.stop - first)]:
            yield replace(part, outputs=local)
        first += len(part.outputs)
