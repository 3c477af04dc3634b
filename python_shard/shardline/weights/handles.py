"""Handles describe a rank's weights and hold none. A back end reads each once and keeps the result."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from shardline.problems import Problem
from shardline.weights.packed import Layout, planned_bytes
from shardline.weights.quantized import Indexes, Quantized
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import READ_BYTES
from shardline.weights.superblocks import SuperblockLayout, SuperblockQuantized

# Each piece is its first output, its first input, and its `[outputs, inputs]` values.
Pieces = Iterator[tuple[int, int, torch.Tensor]]
# There are two packed layouts, and each has its kind of module.
PackedLayout = Layout | SuperblockLayout
QuantizedModule = Quantized | SuperblockQuantized


@dataclass(frozen=True, slots=True)
class Slice:
    """Some outputs and inputs of a tensor, which is `[outputs, inputs]` unless transposed."""

    tensor: StoredTensor
    outputs: range
    inputs: range
    transposed: bool = False

    def bytes(self, dtype: torch.dtype) -> int:
        return len(self.outputs) * len(self.inputs) * dtype.itemsize

    def pieces(self, dtype: torch.dtype) -> Pieces:
        rows, columns = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        for first, stored in self.tensor.read(rows, columns):
            piece = (stored.T if self.transposed else stored).to(dtype).contiguous()
            if not _is_finite(piece):
                raise self._not_finite(stored, dtype)
            yield (0, first, piece) if self.transposed else (first, 0, piece)

    def read(self, dtype: torch.dtype) -> torch.Tensor:
        whole = torch.empty(len(self.outputs), len(self.inputs), dtype=dtype)
        for row, column, piece in self.pieces(dtype):
            whole[row : row + piece.shape[0], column : column + piece.shape[1]] = piece
        return whole

    def _not_finite(self, stored: torch.Tensor, dtype: torch.dtype) -> Problem:
        if not stored.float().isfinite().all():
            return not_finite(self.tensor)
        name = self.tensor.name
        message = f"`{name}` holds values too large for {str(dtype).removeprefix('torch.')}"
        return Problem("tensor", name, message, "Use `--dtype bfloat16` or `--dtype float32`")


def not_finite(tensor: StoredTensor) -> Problem:
    message = f"`{tensor.name}` in `{tensor.path.name}` holds NaN or infinite values"
    return Problem(
        "tensor", tensor.name, message, "The file is damaged, or was saved so: fetch or export it again"
    )


def _is_finite(values: torch.Tensor) -> bool:
    # Comparing bit patterns is several times faster than torch's `isfinite`.
    integer, sign = (torch.int32, 1 << 31) if values.dtype.itemsize == 4 else (torch.int16, 1 << 15)
    infinity = torch.tensor(torch.inf, dtype=values.dtype).view(integer).item()
    return bool((values.view(integer).numpy() & (sign - 1)).max() < infinity)


@dataclass(frozen=True, slots=True)
class QuantizedSlice:
    module: QuantizedModule
    outputs: range
    inputs: range

    def bytes(self, dtype: torch.dtype) -> int:
        if isinstance(self.module, SuperblockQuantized):
            return self.module.planned_bytes(len(self.outputs), self.inputs)
        return planned_bytes(self.module, len(self.outputs), self.inputs)

    def layout(self) -> PackedLayout:
        if isinstance(self.module, SuperblockQuantized):
            return self.module.layout(self.inputs)
        return Layout.of(self.module, self.inputs)

    def tiles(self) -> Iterator[tuple[int, range]]:
        """Gives a few outputs at a time, with their offset. Reading may hold a weight as several floats."""
        step = max(64, READ_BYTES // 4 // len(self.inputs) // 64 * 64)
        return ((first, self.outputs[first : first + step]) for first in range(0, len(self.outputs), step))

    def pack(self, layout: PackedLayout, panels: Indexes, offset: int) -> None:
        """Adds the slice to panels that started out as zeros, from their output `offset` on."""
        for first, outputs in self.tiles():
            if isinstance(self.module, SuperblockQuantized):
                assert isinstance(layout, SuperblockLayout)
                layout.write(panels, offset + first, self.module.read(outputs, self.inputs))
            else:
                assert isinstance(layout, Layout)
                tile = self.module.read(outputs, self.inputs, layout.group_range())
                layout.write(panels, offset + first, tile)


@dataclass(frozen=True, slots=True)
class Dequantized:
    """A slice of a quantized module as dense weights, for where it is needed transposed or head by head."""

    module: QuantizedModule
    outputs: range
    inputs: range
    transposed: bool

    def bytes(self, dtype: torch.dtype) -> int:
        return len(self.outputs) * len(self.inputs) * dtype.itemsize

    def pieces(self, dtype: torch.dtype) -> Pieces:
        rows, columns = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        whole = QuantizedSlice(self.module, rows, columns)
        layout = whole.layout()
        for first, some in whole.tiles():
            panels = torch.zeros(layout.shape(len(some)), dtype=torch.int32)
            QuantizedSlice(self.module, some, columns).pack(layout, panels.numpy(), 0)
            values = layout.dequantize(panels.mT.flatten(0, 1)[: len(some)])
            if layout.order is not None:
                values = values[:, layout.order.argsort()]
            piece = (values.T if self.transposed else values).to(dtype).contiguous()
            yield (0, first, piece) if self.transposed else (first, 0, piece)


def dense_pieces(part: Slice | Dequantized | QuantizedSlice) -> Pieces:
    """Gives the weights that a slice stands for, in float32."""
    if isinstance(part, QuantizedSlice):
        part = Dequantized(part.module, part.outputs, part.inputs, transposed=False)
    return part.pieces(torch.float32)


@dataclass(frozen=True, eq=False, slots=True)
class Matrix:
    """Slices with the same number of inputs, stacked by output."""

    slices: tuple[Slice | Dequantized | QuantizedSlice, ...]
    outputs: int
    inputs: int
    # An exact matrix is kept in float32, whatever the model's dtype.
    exact: bool = False
    # If set, each slice is one head's own matrix.
    heads: int = 0
    # Whether it is one diagonal block of its module, whose other blocks have other inputs.
    is_grouped: bool = False

    @property
    def stays_dense(self) -> bool:
        """`shardline quantize` calibrates a module on one input, and spares routers."""
        return self.exact or self.is_grouped

    @property
    def has_superblocks(self) -> bool:
        modules = (each.module for each in self.slices if isinstance(each, QuantizedSlice))
        return any(isinstance(module, SuperblockQuantized) for module in modules)

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.exact else dtype

    def bytes(self, dtype: torch.dtype) -> int:
        return sum(each.bytes(self.kept_as(dtype)) for each in self.slices)


@dataclass(frozen=True, eq=False)
class Vector:
    """Slices end to end, row by row. Vectors are small, and always kept in float32."""

    slices: tuple[Slice, ...]
    size: int
    adjust: Callable[[torch.Tensor], torch.Tensor] | None = None

    def bytes(self, dtype: torch.dtype) -> int:
        return self.size * torch.float32.itemsize

    def load(self) -> torch.Tensor:
        values = torch.cat([each.read(torch.float32).flatten() for each in self.slices])
        return self.adjust(values) if self.adjust else values


@dataclass(frozen=True, eq=False)
class Constant(Vector):
    """A vector of one value, for a model that has no such weight."""

    value: float = 0.0

    def load(self) -> torch.Tensor:
        values = torch.full([self.size], self.value)
        return self.adjust(values) if self.adjust else values


@dataclass(frozen=True, eq=False)
class Buffer(Vector):
    """`[rows, size // rows]` zeros that the engine fills between steps: int32, or in the model's dtype."""

    rows: int = 1
    is_integer: bool = False

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.int32 if self.is_integer else dtype

    def bytes(self, dtype: torch.dtype) -> int:
        return self.size * self.kept_as(dtype).itemsize


Weight = Matrix | Vector


def total_bytes(weights: Iterable[Weight], dtype: torch.dtype) -> int:
    return sum(weight.bytes(dtype) for weight in weights)


def layer_number(name: str) -> int | None:
    """Gives the decoder layer that a tensor belongs to, which is the first number in its name."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)
