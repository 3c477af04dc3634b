"""Reads a few rows of a table straight from the checkpoint, for the quantizer."""

from dataclasses import replace

import torch
from torch import Tensor

from shardline.backends.reference.backend import ReferenceBackend
from shardline.distributed.collectives import Alone
from shardline.offload.pieces import slices_in
from shardline.weights.handles import Matrix

# Bounds what is held beside the result.
ROWS_AT_ONCE = 64


def look_up(table: Matrix, indexes: Tensor, kept_as: torch.dtype, dtype: torch.dtype) -> Tensor:
    """Rounded as a resident table's rows are. An index outside the table gives zeros."""
    distinct, places = indexes.unique(return_inverse=True)
    rows = torch.zeros(len(distinct), table.inputs, dtype=dtype)
    held = ((distinct >= 0) & (distinct < table.outputs)).nonzero()[:, 0]
    for some in held.split(ROWS_AT_ONCE) if len(held) else ():
        slices = [part for row in distinct[some].tolist() for part in slices_in(table, range(row, row + 1))]
        few = replace(table, slices=tuple(slices), outputs=len(some))
        backend = ReferenceBackend(rows.device, kept_as, Alone())
        backend.load([few], lambda count: None)
        rows[some] = backend.matrices[few].rows(torch.arange(len(some))).to(dtype)
    return rows[places]
