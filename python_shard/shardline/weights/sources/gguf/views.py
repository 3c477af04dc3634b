"""Views that undo what llama.cpp's converter does to a tensor. Moving its rows keeps it quantized."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.weights.sources.ggml_tensor import GgmlTensor
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import Excerpt, Pieces, View, batches, read_matrix, width_of

Places = NDArray[np.int64]
# Given rows or columns of the original tensor, this gives where the file has them.
Order = Callable[[Places], Places]
# Rows that lie this close are read together.
MAX_GAP = 4


def excerpt(tensor: StoredTensor, first_row: int, shape: tuple[int, ...]) -> StoredTensor:
    """Gives whole rows from `first_row` on, in this shape."""
    return _by_rows(tensor, shape, lambda base, own: Excerpt(tensor.name, own, base, first_row))


def reorder_outputs(tensor: StoredTensor, order: Order) -> StoredTensor:
    """Reorders a matrix's rows, or a vector's values."""
    if len(tensor.shape) == 1:
        return ColumnsReordered(tensor.name, tensor.shape, tensor, order)
    return _by_rows(tensor, tensor.shape, lambda base, own: RowsReordered(tensor.name, own, base, order))


def reorder_inputs(tensor: StoredTensor, order: Order) -> StoredTensor:
    if isinstance(tensor, GgmlTensor):
        return replace(tensor, column_order=order(np.arange(tensor.shape[-1])).astype(np.int32))
    return ColumnsReordered(tensor.name, tensor.shape, tensor, order)


def _by_rows(
    tensor: StoredTensor,
    shape: tuple[int, ...],
    view: Callable[[StoredTensor, tuple[int, ...]], StoredTensor],
) -> StoredTensor:
    if isinstance(tensor, GgmlTensor):
        return replace(
            tensor, shape=shape, blocks=view(tensor.blocks, (*shape[:-1], width_of(tensor.blocks)))
        )
    return view(tensor, shape)


@dataclass(frozen=True)
class RowsReordered(View):
    order: Order

    def read(self, rows: range, columns: range) -> Pieces:
        for first, some in batches(rows, MAX_GAP * len(columns) * self.dtype.itemsize):
            stored = self.order(np.arange(some.start, some.stop))
            ascending = np.argsort(stored)
            piece = torch.empty(len(some), len(columns), dtype=self.dtype)
            for run in np.split(ascending, np.flatnonzero(np.diff(stored[ascending]) > MAX_GAP) + 1):
                span = range(int(stored[run[0]]), int(stored[run[-1]]) + 1)
                piece[run] = read_matrix(self.base, span, columns)[stored[run] - span.start]
            yield first, piece


@dataclass(frozen=True)
class ColumnsReordered(View):
    order: Order

    def read(self, rows: range, columns: range) -> Pieces:
        stored = torch.from_numpy(self.order(np.arange(columns.start, columns.stop)))
        for first, piece in self.base.read(rows, range(width_of(self.base))):
            yield first, piece[:, stored]


@dataclass(frozen=True)
class Computed(View):
    """A function of each of `base`'s values."""

    function: Callable[[torch.Tensor], torch.Tensor]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def read(self, rows: range, columns: range) -> Pieces:
        return ((first, self.function(piece.float())) for first, piece in self.base.read(rows, columns))


@dataclass(frozen=True)
class LatentExpansion(View):
    """MLA's `kv_b_proj`, `[heads * (nope_dim + value_dim), rank]`, from the converter's two halves.

    `base` is the keys' half, `[heads, rank, nope_dim]`, and `values` is `[heads, value_dim, rank]`.
    """

    values: StoredTensor

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def read(self, rows: range, columns: range) -> Pieces:
        (rank, nope_dim), value_dim = self.base.shape[-2:], self.values.shape[-2]
        size = nope_dim + value_dim
        for head in range(rows.start // size, (rows.stop - 1) // size + 1):
            keys = read_matrix(self.base, range(head * rank, (head + 1) * rank))
            values = read_matrix(self.values, range(head * value_dim, (head + 1) * value_dim))
            whole = torch.cat([keys.T.float(), values.float()])
            start = max(rows.start - head * size, 0)
            yield (
                head * size + start - rows.start,
                whole[start : rows.stop - head * size, columns.start : columns.stop],
            )
