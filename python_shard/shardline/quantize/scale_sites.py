"""Where AWQ's scaling of a product's inputs can be undone for free: in whatever produces them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline.graph.interface import Clamped
from shardline.graph.trace import Node, Value, matrices_of
from shardline.quantize.layers import DecoderLayer
from shardline.weights.handles import Matrix, Vector


@dataclass(frozen=True)
class Outputs:
    matrix: Matrix
    first: int


@dataclass(frozen=True, eq=False)
class ScaleSite:
    """Activations whose channels can be divided, if all their readers' columns are multiplied."""

    readers: Sequence[Matrix]
    # A norm's weight, some outputs of a product, or the name of a divisor that is stored by itself.
    producer: Vector | Outputs | str
    # For each input, the producer's channel that it comes from. Grouped heads share theirs.
    channels: Tensor


def scale_sites_of(block: DecoderLayer, stores_divisors: bool) -> dict[Matrix, ScaleSite]:
    readers = defaultdict(list)
    for node in block.nodes:
        for argument in node.arguments:
            if isinstance(argument, Value):
                readers[argument.producer].append(node)
    sites = [
        site
        for index, node in enumerate(block.nodes)
        for site in _scale_sites(block, node, readers[index], stores_divisors)
    ]
    return {matrix: site for site in sites for matrix in site.readers}


def _scale_sites(
    block: DecoderLayer, node: Node, readers: Sequence[Node], stores_divisors: bool
) -> Iterator[ScaleSite]:
    if node.op == "experts" and not isinstance(node.arguments[2].activation, Clamped):
        experts = node.arguments[2]
        for ups, down in zip(experts.gates_and_ups, experts.downs, strict=True):
            yield ScaleSite([down], Outputs(ups, down.inputs), torch.arange(down.inputs))
    if not readers or any(reader.op not in ("linear", "experts") for reader in readers):
        return
    matrices = [
        matrix
        for reader in readers
        for matrix in (reader.arguments[2].gates_and_ups if reader.op == "experts" else matrices_of(reader))
    ]
    if all(matrix.exact for matrix in matrices):
        return
    channels, scaled = torch.arange(node.shape.width), None
    call: tuple[Any, ...] = (node.op, *node.arguments)
    match call:
        case (("rms_norm" | "layer_norm"), _, Vector(slices=[_]) as weight, *_):
            yield ScaleSite(matrices, weight, channels)
        case "activate", x, function, times if times or function == "relu":
            scaled = times or x
        case "activate", *_ if stores_divisors:
            mlp = block.names.modules(matrices[0])[0].name.rpartition(".")[0]
            yield ScaleSite(matrices, f"{mlp}.act.scales", channels)
        case "attend", _, _, scaled, cache, heads, *_:
            channels = (
                channels // cache.value_dim // heads.group * cache.value_dim + channels % cache.value_dim
            )
    if scaled and block.nodes[scaled.producer].op == "linear":
        yield ScaleSite(matrices, Outputs(block.nodes[scaled.producer].arguments[1], scaled.start), channels)
