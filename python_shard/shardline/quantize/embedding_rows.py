"""Reads a few rows of an embedding table straight from the checkpoint."""

from dataclasses import replace

import torch
from torch import Tensor

from shardline.offload.pieces import slices_in
from shardline.offload.tables import gather_rows
from shardline.weights import torch_matrix
from shardline.weights.handles import Matrix


def look_up(table: Matrix, indexes: Tensor) -> Tensor:
    """Gives float32 `[indexes, width]`. An index outside the table gives zeros."""

    def read(rows: Tensor) -> Tensor:
        slices = [piece for row in rows.tolist() for piece in slices_in(table, range(row, row + 1))]
        specs = torch_matrix.array_specs_of(
            replace(table, slices=tuple(slices), outputs=len(rows)), torch.float32
        )
        arrays = [torch_matrix.load(spec).to(rows.device) for spec in specs]
        return torch_matrix.StoredMatrix(specs, arrays).rows(torch.arange(len(rows)))

    return gather_rows(table, indexes, torch.float32, read)
