"""A matrix on a device. Quantized weights stay packed, and are dequantized a few outputs at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardline.progress import PROGRESS
from shardline.weights.handles import Matrix
from shardline.weights.packed import PANEL
from shardline.weights.storage import ArraySpec, Submatrix, submatrices_of

# This bounds what a matmul holds beside its inputs and output.
MAX_DEQUANTIZED_WEIGHTS = 1 << 20


def array_specs_of(matrix: Matrix, dtype: torch.dtype) -> list[ArraySpec]:
    return [
        ArraySpec(submatrix, submatrix.layout.shape(submatrix.outputs), torch.int32)
        if submatrix.layout
        else ArraySpec(submatrix, (submatrix.outputs, matrix.inputs), matrix.kept_as(dtype))
        for submatrix in submatrices_of(matrix, by_head=False)
    ]


def fill(spec: ArraySpec, array: Tensor) -> Tensor:
    if spec.submatrix.layout:
        spec.submatrix.pack(array)
    else:
        for row, column, piece in spec.submatrix.pieces(spec.dtype):
            array[row : row + piece.shape[0], column : column + piece.shape[1]] = piece
    return array


def load(spec: ArraySpec) -> Tensor:
    """Gives the array in the host's memory. `upload.py` loads onto a GPU."""
    return fill(spec, (torch.zeros if spec.submatrix.layout else torch.empty)(spec.shape, dtype=spec.dtype))


class Dense:
    def __init__(self, weights: Tensor) -> None:
        self.weights = weights

    def rows(self, indexes: Tensor) -> Tensor:
        return self.weights[indexes]

    def matmuls(self, x: Tensor) -> Iterator[Tensor]:
        step = (
            len(self.weights)
            if self.weights.dtype == x.dtype
            else max(1, MAX_DEQUANTIZED_WEIGHTS // x.shape[1])
        )
        return (functional.linear(x, chunk.to(x.dtype)) for chunk in self.weights.split(step))


class Packed:
    def __init__(self, submatrix: Submatrix, panels: Tensor) -> None:
        assert submatrix.layout
        self.layout = submatrix.layout
        self.outputs = submatrix.outputs
        self.panels = panels
        order = self.layout.order
        self.order = None if order is None else torch.from_numpy(order).to(panels.device)

    def rows(self, indexes: Tensor) -> Tensor:
        rows = self.layout.dequantize(self.panels[indexes // PANEL, :, indexes % PANEL])
        return rows if self.order is None else rows[:, self.order.argsort()]

    def matmuls(self, x: Tensor) -> Iterator[Tensor]:
        x = x if self.order is None else x[:, self.order]
        step = max(1, MAX_DEQUANTIZED_WEIGHTS // x.shape[1] // PANEL) * PANEL
        for first in range(0, self.outputs, step):
            words = self.panels[first // PANEL : (first + step) // PANEL].mT.flatten(0, 1)
            yield functional.linear(x, self.layout.dequantize(words[: self.outputs - first]).to(x.dtype))


class StoredMatrix:
    def __init__(self, specs: Sequence[ArraySpec], arrays: Sequence[Tensor]) -> None:
        self.submatrices = [
            Packed(spec.submatrix, array) if spec.submatrix.layout else Dense(array)
            for spec, array in zip(specs, arrays, strict=True)
        ]

    def rows(self, indexes: Tensor) -> Tensor:
        (table,) = self.submatrices
        return table.rows(indexes)

    def multiply(self, x: Tensor) -> Tensor:
        PROGRESS.count += 1
        results = [result for submatrix in self.submatrices for result in submatrix.matmuls(x)]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def multiply_by_head(self, x: Tensor) -> Tensor:
        """Takes `[rows, heads, inputs]`, and gives `[rows, heads, outputs]`."""
        (heads,) = self.submatrices
        assert isinstance(heads, Dense)
        return torch.einsum("rhi,hoi->rho", x, heads.weights.unflatten(0, (x.shape[1], -1)).to(x.dtype))
