"""Cuts a model into blocks, and finds the modules in each that are to be quantized."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from shardline.graph.interface import LayerCache
from shardline.graph.trace import Node, Recorder, matrices_of, vectors_of
from shardline.layers import Layer
from shardline.models.decoder import Decoder, Fed, run_layers
from shardline.weights.handles import Matrix, Slice, Vector, layer_number
from shardline.weights.sources.source import StoredTensor

# Bounds the rows of a module that are worked on together. Each part costs a GPU as many launches.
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
        for part in dense_slices(matrix):
            # A head's matrix is a view, which may be transposed although its module is not.
            name = self.module_of(part.tensor)
            transposed = part.transposed and not matrix.heads
            outputs, inputs = map(range, part.tensor.shape[:: -1 if transposed else 1])
            found[name] = Module(name, Slice(part.tensor, outputs, inputs, transposed))
        return list(found.values())


def dense_slices(matrix: Matrix) -> list[Slice]:
    return [part for part in matrix.slices if isinstance(part, Slice)]


@dataclass
class DecoderLayer:
    number: int
    layers: Sequence[Layer | Fed]
    width: int
    side_width: int
    names: Names

    @cached_property
    def nodes(self) -> list[Node]:
        return _record(self.layers, self.width, self.side_width)

    @cached_property
    def modules(self) -> dict[str, Module]:
        """Routers stay as they are."""
        matrices = (matrix for node in self.nodes for matrix in matrices_of(node) if not matrix.exact)
        return {module.name: module for matrix in matrices for module in self.names.modules(matrix)}

    def vectors(self) -> list[Vector]:
        return [each for node in self.nodes for each in vectors_of(node)]

    def caches(self, written: bool) -> list[LayerCache]:
        """Those that it fills, or those of earlier blocks that it reads."""
        attending = (node.arguments for node in self.nodes if node.op == "attend")
        return [cache for _, k, _, cache, *_ in attending if (k is not None) == written]


def layers_of(model: Decoder, names: Names) -> list[DecoderLayer]:
    embedded = model.embed(recorder := Recorder(1))
    widths = (embedded.width, model.side(recorder, embedded).width)

    def number(layer: Layer | Fed) -> int:
        matrix = next(matrix for node in _record([layer], *widths) for matrix in matrices_of(node))
        return layer_number(dense_slices(matrix)[0].tensor.name) or 0

    return [DecoderLayer(key, list(layers), *widths, names) for key, layers in groupby(model.layers, number)]


def _record(layers: Sequence[Layer | Fed], *widths: int) -> list[Node]:
    recorder = Recorder(1)
    run_layers(
        layers, recorder, *(recorder.from_torch(torch.empty(0, width), picked=False) for width in widths)
    )
    return recorder.nodes
