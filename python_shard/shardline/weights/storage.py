"""The arrays that a matrix is kept in. Which slices share one depends on `g_idx`, so it waits for loading."""

import math
import mmap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import torch

from shardline.weights.handles import (
    Buffer,
    Dequantized,
    Matrix,
    PackedLayout,
    Pieces,
    QuantizedSlice,
    Slice,
    Vector,
)

ALIGNMENT = 256


@dataclass
class Submatrix:
    """Neighbouring outputs that are all dense, or all packed in one layout."""

    first: int
    layout: PackedLayout | None
    slices: list[Slice | Dequantized | QuantizedSlice] = field(default_factory=list)
    outputs: int = 0

    def pieces(self, dtype: torch.dtype) -> Pieces:
        for offset, each in self.stacked():
            assert not isinstance(each, QuantizedSlice)
            yield from ((offset + output, first, piece) for output, first, piece in each.pieces(dtype))

    def pack(self, panels: torch.Tensor) -> None:
        """Fills zeros of the layout's shape."""
        for offset, each in self.stacked():
            assert self.layout and isinstance(each, QuantizedSlice)
            each.pack(self.layout, panels.numpy(), offset)

    def stacked(self) -> Iterator[tuple[int, Slice | Dequantized | QuantizedSlice]]:
        offset = 0
        for each in self.slices:
            yield offset, each
            offset += len(each.outputs)


def submatrices_of(matrix: Matrix, by_head: bool) -> list[Submatrix]:
    submatrices: list[Submatrix] = []
    for each in matrix.slices:
        layout = each.layout() if isinstance(each, QuantizedSlice) else None
        if not submatrices or (by_head and matrix.heads) or not _fuse(submatrices[-1].layout, layout):
            submatrices.append(Submatrix(sum(submatrix.outputs for submatrix in submatrices), layout))
        submatrices[-1].slices.append(each)
        submatrices[-1].outputs += len(each.outputs)
    return submatrices


def _fuse(one: PackedLayout | None, other: PackedLayout | None) -> bool:
    return one.matches(other) if one and other else one is other


@dataclass(frozen=True)
class ArraySpec:
    """The array that a back end keeps a submatrix in."""

    submatrix: Submatrix
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_of(specs: Sequence[ArraySpec]) -> int:
    return sum(spec.bytes + -spec.bytes % ALIGNMENT for spec in specs)


def carve(memory: torch.Tensor, specs: Sequence[ArraySpec]) -> list[torch.Tensor]:
    """Gives the arrays as views of these bytes, one after another."""
    starts = accumulate((bytes_of([spec]) for spec in specs), initial=0)
    return [
        memory[start : start + spec.bytes].view(spec.dtype).view(spec.shape)
        for start, spec in zip(starts, specs, strict=False)
    ]


def zero_pages(count: int, dtype: torch.dtype, huge: bool) -> torch.Tensor:
    """Gives zeros that take memory only as they are written."""
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A kernel built without huge pages refuses the advice.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


def allocate(buffer: Buffer, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return zero_pages(buffer.size, buffer.kept_as(dtype), huge=True).view(buffer.rows, -1)
    return torch.zeros(buffer.size, dtype=buffer.kept_as(dtype), device=device).view(buffer.rows, -1)


class Storage(Protocol):
    """How a back end keeps matrices, for one who provides the memory and may take it back."""

    # Two storages with the same name fill their arrays alike.
    layout: str
    # This says whether `hold` reorders what the arrays hold, so that they cannot be a file's own pages.
    changes_arrays: bool
    # This is the dtype of the activations.
    compute_dtype: torch.dtype

    @property
    def vectors(self) -> Mapping[Vector, torch.Tensor]: ...

    def array_specs(self, matrix: Matrix) -> list[ArraySpec]: ...

    def fill(self, spec: ArraySpec, array: torch.Tensor) -> None:
        """`array` starts out as zeros, in the host's memory."""

    def hold(self, matrix: Matrix, specs: Sequence[ArraySpec], arrays: Sequence[torch.Tensor]) -> None:
        """Ops can use the matrix from now on."""

    def drop(self, matrix: Matrix) -> None: ...
