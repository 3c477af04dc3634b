"""Tensors in files, and views that re-cut them without reading anything."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from shardline import pinned
from shardline.arithmetic import ceil_div
from shardline.problems import Problem, unreadable
from shardline.progress import PROGRESS
from shardline.weights.sources.source import StoredTensor

READ_BYTES = 2 << 20
# Reading across a shorter gap between rows costs less than another system call.
GAP_BYTES = 8 << 10

Pieces = Iterator[tuple[int, torch.Tensor]]


@dataclass(frozen=True, slots=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int
    # This counts elements. It is set if rows do not follow each other directly.
    row_stride: int | None = None

    def read(self, rows: range, columns: range) -> Pieces:
        at_once = min(len(rows), max(1, READ_BYTES // self.row_bytes(columns)))
        buffer = torch.empty(at_once * self.row_bytes(columns), dtype=torch.uint8)
        for first in range(0, len(rows), at_once):
            yield first, self.read_into(buffer, rows[first : first + at_once], columns)[:, : len(columns)]

    def row_bytes(self, columns: range) -> int:
        """Gives what `read_into` needs for each row, which may include the gap to the next."""
        whole = (self.row_stride or width_of(self)) * self.dtype.itemsize
        wanted = len(columns) * self.dtype.itemsize
        return whole if whole - wanted < GAP_BYTES else wanted

    def read_into(self, buffer: torch.Tensor, rows: range, columns: range) -> torch.Tensor:
        """Gives the start of these bytes as `[rows, width]`. Each row begins with the wanted columns."""
        size, stride = self.dtype.itemsize, self.row_stride or width_of(self)
        row_bytes = self.row_bytes(columns)
        piece = buffer[: len(rows) * row_bytes].view(len(rows), row_bytes)
        memory, gap = piece.numpy(), row_bytes - len(columns) * size
        spans = [memory.ravel()[: memory.size - gap]] if row_bytes == stride * size else memory
        try:
            with pinned.open_file(self.path, buffering=0) as file:
                for row, span in enumerate(spans, rows.start):
                    start = self.offset + (row * stride + columns.start) * size
                    if os.preadv(file.fileno(), [span.data], start) != len(span):
                        message = f"`{self.path.name}` was cut short while `{self.name}` was being read"
                        raise Problem("file", self.path.name, message)
        except OSError as error:
            raise unreadable(self.path, "file", error) from error
        PROGRESS.count += 1
        return piece.view(self.dtype)


@dataclass(frozen=True)
class View:
    name: str
    shape: tuple[int, ...]
    base: StoredTensor

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    @property
    def path(self) -> Path:
        return self.base.path


@dataclass(frozen=True)
class Excerpt(View):
    """As much of `base` as `shape` holds, from this row and column on."""

    row: int = 0
    column: int = 0

    def read(self, rows: range, columns: range) -> Pieces:
        return self.base.read(shifted(rows, self.row), shifted(columns, self.column))


@dataclass(frozen=True)
class Transposed(View):
    def read(self, rows: range, columns: range) -> Pieces:
        for first, some in batches(rows, len(columns) * self.dtype.itemsize):
            yield first, read_matrix(self.base, columns, some).T


@dataclass(frozen=True)
class Alternate(View):
    """Every second row or column of `base`, from the `first` on."""

    first: int
    by_column: bool

    def read(self, rows: range, columns: range) -> Pieces:
        if self.by_column:
            for at, piece in self.base.read(rows, range(2 * columns.start, 2 * columns.stop)):
                yield at, piece[:, self.first :: 2]
            return
        for at, some in batches(rows, 2 * len(columns) * self.dtype.itemsize):
            yield at, read_matrix(self.base, range(2 * some.start, 2 * some.stop), columns)[self.first :: 2]


@dataclass(frozen=True)
class Flattened(View):
    """`base` with its last two dimensions as one."""

    def read(self, rows: range, columns: range) -> Pieces:
        lines = self.base.shape[-2]
        for at, some in batches(rows, self.shape[-1] * self.dtype.itemsize):
            whole = read_matrix(self.base, range(some.start * lines, some.stop * lines)).view(len(some), -1)
            yield at, whole[:, columns.start : columns.stop]


@dataclass(frozen=True)
class Reshaped(View):
    """A small `base`, which is read whole."""

    def read(self, rows: range, columns: range) -> Pieces:
        whole = read_matrix(self.base).view(-1, self.shape[-1])
        yield 0, whole[rows.start : rows.stop, columns.start : columns.stop]


@dataclass(frozen=True)
class RepeatedRows(View):
    """Each row of a narrow `base`, so many times."""

    times: int

    def read(self, rows: range, columns: range) -> Pieces:
        which = torch.arange(rows.start, rows.stop) // self.times
        stored = read_matrix(self.base, range(int(which[0]), int(which[-1]) + 1), columns)
        yield 0, stored.view(torch.uint8)[which - which[0]].view(self.dtype)


@dataclass(frozen=True)
class Retyped(View):
    """The bytes of `base` as another type of the same size."""

    as_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.as_dtype

    def read(self, rows: range, columns: range) -> Pieces:
        return ((first, piece.view(self.as_dtype)) for first, piece in self.base.read(rows, columns))


@dataclass(frozen=True)
class Joined(View):
    """`parts`, all shaped as `base`, one below the other or side by side."""

    parts: tuple[StoredTensor, ...]
    side_by_side: bool

    def read(self, rows: range, columns: range) -> Pieces:
        if not self.side_by_side:
            for offset, part, wanted in self._overlaps(rows, self.base.shape[0]):
                yield from ((offset + first, piece) for first, piece in part.read(wanted, columns))
            return
        for first, some in batches(rows, len(columns) * self.dtype.itemsize):
            overlaps = self._overlaps(columns, self.base.shape[-1])
            yield first, torch.cat([read_matrix(part, some, wanted) for _, part, wanted in overlaps], dim=1)

    def _overlaps(self, wanted: range, size: int) -> Iterator[tuple[int, StoredTensor, range]]:
        """Gives each part that `wanted` touches: where in `wanted` it starts, and its own range."""
        for index in range(wanted.start // size, ceil_div(wanted.stop, size)):
            inside = range(max(wanted.start, index * size), min(wanted.stop, (index + 1) * size))
            yield inside.start - wanted.start, self.parts[index], shifted(inside, -index * size)


def shifted(some: range, by: int) -> range:
    return range(some.start + by, some.stop + by)


def width_of(tensor: StoredTensor) -> int:
    return tensor.shape[-1] if tensor.shape else 1


def read_matrix(
    tensor: StoredTensor, rows: range | None = None, columns: range | None = None
) -> torch.Tensor:
    """Reads these rows and columns as one matrix. Without ranges, it reads the whole tensor."""
    rows = range(math.prod(tensor.shape[:-1])) if rows is None else rows
    columns = range(width_of(tensor)) if columns is None else columns
    matrix = torch.empty(len(rows), len(columns), dtype=tensor.dtype)
    for first, piece in tensor.read(rows, columns):
        matrix[first : first + len(piece)] = piece
    return matrix


def batches(rows: range, row_bytes: int) -> Iterator[tuple[int, range]]:
    """Cuts rows into bounded runs, each with its offset in `rows`."""
    step = max(1, READ_BYTES // row_bytes)
    return ((first, rows[first : first + step]) for first in range(0, len(rows), step))
