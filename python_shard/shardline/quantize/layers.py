"""Cuts a model into decoder layers, and finds the modules in each that are to be quantized."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardline.graph.cache import LayerCache
from shardline.graph.graph import Graph
from shardline.graph.nodes import Attend, TensorSpec, Value
from shardline.graph.trace import Tracer
from shardline.models.decoder import Decoder, run_sublayers
from shardline.weights.handles import Matrix, Slice, Vector, layer_number
from shardline.weights.sources.source import StoredTensor

# This bounds the rows of a module that are worked on together. Each range of rows costs a GPU as many
# launches.
WEIGHTS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 26}


@dataclass(frozen=True)
class Module:
    name: str
    whole: Slice

    @property
    def outputs(self) -> int:
        return len(self.whole.outputs)

    @property
    def inputs(self) -> int:
        return len(self.whole.inputs)

    def parts(self, device: torch.device) -> Iterator[range]:
        step = max(64, WEIGHTS_AT_ONCE[device.type] // self.inputs // 64 * 64)
        return (self.whole.outputs[first : first + step] for first in range(0, self.outputs, step))

    def read(self, rows: range, device: torch.device) -> Tensor:
        weights = torch.empty(len(rows), self.inputs, device=device)
        some = Slice(self.whole.tensor, rows, self.whole.inputs, self.whole.transposed)
        for row, column, piece in some.pieces(torch.float32):
            weights[row : row + piece.shape[0], column : column + piece.shape[1]] = piece
        return weights


class Names:
    """A tensor's name in the output, which lacks any wrapper's prefix and has experts one by one."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self.tensors = tensors
        self._names = {id(tensor): name for name, tensor in tensors.items()}

    def module_of(self, tensor: StoredTensor) -> str:
        return self._names[id(tensor)].rpartition(".")[0]

    def modules(self, matrix: Matrix) -> list[Module]:
        found = {}
        for piece in dense_slices(matrix):
            # A head's matrix is a view, which may be transposed although its module is not.
            name = self.module_of(piece.tensor)
            transposed = piece.transposed and not matrix.heads
            shape = piece.tensor.shape[::-1] if transposed else piece.tensor.shape
            outputs, inputs = map(range, shape)
            found[name] = Module(name, Slice(piece.tensor, outputs, inputs, transposed))
        return list(found.values())


def dense_slices(matrix: Matrix) -> list[Slice]:
    return [piece for piece in matrix.slices if isinstance(piece, Slice)]


@dataclass
class DecoderLayer:
    number: int
    graph: Graph
    # These are the graph's inputs: the residual stream, and the decoder's side input.
    x: Value
    side: Value
    names: Names

    @property
    def width(self) -> int:
        return self.x.width

    @cached_property
    def modules(self) -> dict[str, Module]:
        """Gives the modules to be quantized. Routers stay as they are."""
        matrices = (matrix for node in self.graph.nodes for matrix in node.matrices if not matrix.stays_dense)
        return {module.name: module for matrix in matrices for module in self.names.modules(matrix)}

    def vectors(self) -> list[Vector]:
        return [vector for node in self.graph.nodes for vector in node.vectors]

    def tensors(self) -> list[TensorSpec]:
        return [node.out for node in self.graph.nodes]

    def borrowed(self) -> list[TensorSpec]:
        """Gives the tensors that it reads from inside earlier layers, such as an indexer's selection."""
        own = {self.x.tensor, self.side.tensor, *self.tensors()}
        return [x.tensor for node in self.graph.nodes for x in node.inputs if x.tensor not in own]

    def caches(self, written: bool) -> list[LayerCache]:
        """Gives the KV caches that it fills, or else those of earlier layers that it reads."""
        attending = (node for node in self.graph.nodes if isinstance(node, Attend))
        return [node.cache for node in attending if (node.k is not None) == written]


def layers_of(model: Decoder, names: Names) -> list[DecoderLayer]:
    """Traces the sublayers in turn. Those whose weights have the same number in their names make a layer."""
    ops = Tracer()
    x = model.embed(ops)
    side = ops.placeholder(model.side(ops, x).width)
    ops.take_nodes()
    layers: list[DecoderLayer] = []
    for sublayer in model.sublayers:
        result = run_sublayers([sublayer], ops, x, side)
        nodes = ops.take_nodes()
        matrix = next(matrix for node in nodes for matrix in node.matrices)
        number = layer_number(dense_slices(matrix)[0].tensor.name) or 0
        if layers and layers[-1].number == number:
            layers[-1].graph = Graph.of_nodes((*layers[-1].graph.nodes, *nodes), result)
        else:
            layers.append(DecoderLayer(number, Graph.of_nodes(nodes, result), x, side, names))
        x = result
    return layers
