"""Offloaded embedding tables, of which a step reads only the rows that it needs.

They are copied to a file of the rank's own, in the layout of `weights/torch_matrix.py`. The checkpoint may be
overwritten while it is served, so no step reads from there.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import BinaryIO

import torch
from torch import Tensor

from shardline.offload import store
from shardline.offload.pieces import slices_in
from shardline.weights.handles import Matrix
from shardline.weights.packed import GROUP, PANEL
from shardline.weights.sources.stored import READ_BYTES
from shardline.weights.torch_matrix import StoredMatrix, array_specs_of, load

# This bounds what a look-up holds beside its result.
ROWS_AT_ONCE = 64


def gather_rows(
    table: Matrix, indexes: Tensor, dtype: torch.dtype, read: Callable[[Tensor], Tensor]
) -> Tensor:
    """Gives `[indexes, width]`, reading each distinct row once. An index outside the table gives zeros."""
    distinct, which = indexes.unique(return_inverse=True)
    rows = torch.zeros(len(distinct), table.inputs, dtype=dtype)
    local = ((distinct >= 0) & (distinct < table.outputs)).nonzero()[:, 0]
    for some in local.split(ROWS_AT_ONCE) if len(local) else ():
        rows[some] = read(distinct[some].long()).to(dtype)
    return rows[which]


def stored_bytes(table: Matrix, dtype: torch.dtype) -> int:
    return sum(spec.bytes for spec in array_specs_of(table, dtype))


def stored_pieces(table: Matrix, dtype: torch.dtype) -> Iterator[Tensor]:
    """Gives the table's bytes, a bounded number of rows at a time."""
    step = max(1, READ_BYTES // (table.inputs * dtype.itemsize) // GROUP) * GROUP
    for first in range(0, table.outputs, step):
        rows = range(table.outputs)[first : first + step]
        (spec,) = array_specs_of(
            replace(table, slices=tuple(slices_in(table, rows)), outputs=len(rows)), dtype
        )
        yield load(spec).flatten().view(torch.uint8)


class StoredTable:
    """The file holds one record for each dense row, or for each panel of quantized rows."""

    def __init__(
        self,
        table: Matrix,
        dtype: torch.dtype,
        compute_dtype: torch.dtype,
        files: store.Files,
        file: BinaryIO,
        offset: int,
    ) -> None:
        (self._spec,) = array_specs_of(table, dtype)
        self._table = table
        self._compute_dtype = compute_dtype
        self._files = files
        self._file = file
        self._offset = offset
        self._rows_per_record = PANEL if self._spec.submatrix.layout else 1

    def look_up(self, indexes: Tensor) -> Tensor:
        rows = gather_rows(self._table, indexes, self._compute_dtype, self._read)
        self._files.check_unchanged(self._file)
        return rows

    def _read(self, indexes: Tensor) -> Tensor:
        numbers, places = (indexes // self._rows_per_record).unique(return_inverse=True)
        records = torch.empty(len(numbers), *self._spec.shape[1:], dtype=self._spec.dtype)
        for number, record in zip(numbers.tolist(), records.flatten(1).view(torch.uint8), strict=True):
            store.read(self._file, self._offset + number * len(record), record)
        rows = places * self._rows_per_record + indexes % self._rows_per_record
        return StoredMatrix([self._spec], [records]).rows(rows)
