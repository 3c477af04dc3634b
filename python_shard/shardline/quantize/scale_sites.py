"""AWQ's scale sites: where scaling a matmul's inputs can be undone for free, in whatever produces them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.graph import nodes
from shardline.graph.attributes import Clamped
from shardline.graph.nodes import Node, TensorSpec, Value
from shardline.quantize.layers import DecoderLayer
from shardline.weights.handles import Matrix, Vector


@dataclass(frozen=True)
class Outputs:
    """A matrix's outputs from the `first` on."""

    matrix: Matrix
    first: int


@dataclass(frozen=True, eq=False)
class ScaleSite:
    """Activations whose channels can be divided, if all their readers' columns are multiplied."""

    readers: Sequence[Matrix]
    # This is a norm's weight, some outputs of a matmul, or the name of a divisor that is stored by itself.
    producer: Vector | Outputs | str
    # For each input, this has the producer's channel that it comes from. Grouped heads share theirs.
    channels: Tensor


def scale_sites_of(layer: DecoderLayer, stores_divisors: bool) -> dict[Matrix, ScaleSite]:
    producers = {node.out: node for node in layer.graph.nodes}
    readers = defaultdict(list)
    for node in layer.graph.nodes:
        for value in node.inputs:
            readers[value.tensor].append(node)
    sites: list[ScaleSite] = []
    for node in layer.graph.nodes:
        if isinstance(node, nodes.MixExperts):
            sites += _inside_experts(node)
        if matrices := _matrices_that_read(readers[node.out]):
            sites += filter(None, [_site_at(node, matrices, producers, layer, stores_divisors)])
    return {matrix: site for site in sites for matrix in site.readers}


def _inside_experts(node: nodes.MixExperts) -> Iterator[ScaleSite]:
    """Each expert's `down` reads its own `up`, unless that is clamped on the way."""
    if node.experts.is_gated and not isinstance(node.experts.activation, Clamped):
        for gate_and_up, down in zip(node.experts.gates_and_ups, node.experts.downs, strict=True):
            yield ScaleSite([down], Outputs(gate_and_up, down.inputs), torch.arange(down.inputs))


def _matrices_that_read(readers: Sequence[Node]) -> list[Matrix]:
    """It gives none if anything but a matmul reads the tensor, or if only routers do."""
    matrices: list[Matrix] = []
    for reader in readers:
        if isinstance(reader, nodes.Linear):
            matrices.append(reader.matrix)
        elif isinstance(reader, nodes.MixExperts):
            matrices += reader.experts.gates_and_ups
        else:
            return []
    return [] if all(matrix.stays_dense for matrix in matrices) else matrices


def _site_at(
    node: Node,
    matrices: Sequence[Matrix],
    producers: Mapping[TensorSpec, Node],
    layer: DecoderLayer,
    stores_divisors: bool,
) -> ScaleSite | None:
    channels = torch.arange(node.out.width)
    # This is the input in which the node is linear, so that a scale passes through it.
    scaled: Value | None = None
    match node:
        case nodes.RmsNorm() | nodes.LayerNorm() if len(node.weight.slices) == 1:
            return ScaleSite(matrices, node.weight, channels)
        case nodes.Activate() if isinstance(node.function, Clamped):
            return None
        case nodes.Activate() if node.times or node.function == "relu":
            scaled = node.times or node.x
        case nodes.Activate() if stores_divisors:
            mlp = layer.names.modules(matrices[0])[0].name.rpartition(".")[0]
            return ScaleSite(matrices, f"{mlp}.act.scales", channels)
        case nodes.Attend():
            scaled = node.v
            value_dim = node.cache.value_dim
            kv_head = channels // value_dim // node.heads.group
            channels = kv_head * value_dim + channels % value_dim
    if scaled and isinstance(producer := producers.get(scaled.tensor), nodes.Linear):
        return ScaleSite(matrices, Outputs(producer.matrix, scaled.start), channels)
    return None
