"""Gives a model handles to this rank's part of the modules that it asks for."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from shardline.problems import Problems
from shardline.weights.formats import Formats
from shardline.weights.formats.on_load import QuantizedOnLoad
from shardline.weights.formats.quantization_config import QuantizationConfig
from shardline.weights.handles import Constant, Dequantized, Matrix, QuantizedSlice, Slice, Vector, Weight
from shardline.weights.quantized import Quantized
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.source import Source
from shardline.weights.tensor_index import FLOATS, TensorIndex


@dataclass(frozen=True, slots=True)
class Part:
    """Some outputs of a linear module that has `size` in all."""

    module: str
    size: int
    local: range
    # Attention's values keep 8 bits under `--quantize int4`. They are few, and cause a quarter of its error.
    is_delicate: bool = False


class Role(Enum):
    """Decides what `--quantize` makes of a dense module."""

    LINEAR = auto()
    # Embedding and head keep 8 bits.
    VOCABULARY = auto()
    POSITIONS = auto()
    # Stays in float32, since a small error can change which experts run, or what a state forgets.
    GATE = auto()


class Checkpoint:
    """One rank's view of a source. With `on_load_bits` bits, dense modules are quantized as they load."""

    def __init__(
        self,
        source: Source,
        plan: ShardPlan,
        problems: Problems,
        quantization: QuantizationConfig,
        on_load_bits: int | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self.plan = plan
        self.problems = problems
        self._on_load_bits = on_load_bits
        self.cache_dtype = cache_dtype
        self.tensor_index = TensorIndex(source, problems)
        self.formats = Formats(self.tensor_index, quantization)
        self.weights: list[Weight] = []
        self._dense_elements: Counter[torch.dtype] = Counter({torch.float32: 0})

    def has(self, name: str) -> bool:
        return name in self.tensor_index.tensors

    def prefix(self, usual: str) -> str:
        """A base model is saved without the prefix that its causal wrapper adds."""
        names = [*self.tensor_index.tensors, *self.tensor_index.source.promised]
        return usual if not names or any(name.startswith(usual) for name in names) else ""

    def matrix(
        self,
        parts: Sequence[Part],
        size: int,
        local: range,
        transposed: bool = False,
        role: Role = Role.LINEAR,
    ) -> Matrix:
        """The parts, each with `size` inputs, of which we take `local`."""
        bits = self._on_load_bits and {Role.LINEAR: self._on_load_bits, Role.VOCABULARY: 8}.get(role)
        slices: list[Slice | Dequantized | QuantizedSlice] = []
        for part in parts:
            found = self.formats.open(part.module, part.size, size, transposed, role is Role.LINEAR)
            if isinstance(found, Quantized):
                slices.append(QuantizedSlice(found, part.local, local))
            elif found:
                self._dense_elements[found.dtype] += math.prod(found.shape)
                if bits:
                    rounded = QuantizedOnLoad.of(found, transposed, 8 if part.is_delicate else bits)
                    slices.append(QuantizedSlice(rounded, part.local, local))
                else:
                    slices.append(Slice(found, part.local, local, transposed))
        outputs = sum(len(part.local) for part in parts)
        self.weights.append(matrix := Matrix(tuple(slices), outputs, len(local), exact=role is Role.GATE))
        return matrix

    def head_matrices(
        self, module: str, shape: tuple[int, int], rows: Sequence[range], transposed: bool
    ) -> Matrix:
        """A dense matrix for each head, from these rows of a module."""
        found = self.formats.open(module, *shape)
        columns = range(shape[1])
        ranges = [(columns, some) if transposed else (some, columns) for some in rows]
        slices = tuple(
            Dequantized(found, *both, transposed)
            if isinstance(found, Quantized)
            else Slice(found, *both, transposed)
            for both in ranges
            if found
        )
        outputs, inputs = map(len, ranges[0])
        self.weights.append(matrix := Matrix(slices, len(rows) * outputs, inputs, heads=len(rows)))
        return matrix

    def vector(
        self, parts: Sequence[Part], name: str, adjust: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> Vector:
        found = [(self.tensor_index.find(f"{part.module}.{name}", (part.size,)), part) for part in parts]
        slices = tuple(Slice(tensor, range(1), part.local) for tensor, part in found if tensor)
        self.weights.append(vector := Vector(slices, sum(len(part.local) for part in parts), adjust))
        return vector

    def whole(self, name: str, shape: tuple[int, ...]) -> Vector:
        """A tensor of any shape, flattened."""
        tensor = self.tensor_index.find(name, shape)
        ranges = (range(math.prod(shape[:-1])), range(math.prod(shape[-1:])))
        self.weights.append(vector := Vector((Slice(tensor, *ranges),) if tensor else (), math.prod(shape)))
        return vector

    def constant(self, size: int, value: float) -> Vector:
        self.weights.append(vector := Constant((), size, value=value))
        return vector

    def repeated(self, name: str, size: int) -> Vector:
        """A tensor of one number, so many times."""
        slices = (
            (Slice(tensor, range(1), range(1)),) if (tensor := self.tensor_index.find(name, (1,))) else ()
        )
        self.weights.append(vector := Vector(slices, size, lambda number: number.repeat(size)))
        return vector

    def taps(self, parts: Sequence[Part], count: int) -> Vector:
        """Of a convolution that keeps its channels apart, as `[taps, channels]`."""
        found = [
            (self.tensor_index.find(f"{part.module}.weight", (part.size, 1, count)), part) for part in parts
        ]
        slices = tuple(Slice(tensor, part.local, range(count)) for tensor, part in found if tensor)
        size = count * sum(len(part.local) for part in parts)
        self.weights.append(vector := Vector(slices, size, lambda taps: taps.view(-1, count).T.flatten()))
        return vector

    def dtype(self) -> torch.dtype:
        """The type that most of the dense weights are stored in."""
        return max(FLOATS[:3], key=lambda dtype: self._dense_elements[dtype])
