"""This rank's weights as plain tensors on its device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardline.weights import torch_matrix
from shardline.weights.handles import Matrix, Vector, Weight
from shardline.weights.storage import ArraySpec
from shardline.weights.torch_matrix import StoredMatrix


class TorchStore:
    layout = "reference"
    changes_arrays = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # Most CPUs multiply 16-bit floats several times slower than 32-bit ones.
        self.compute_dtype = torch.float32 if device.type == "cpu" else dtype
        self.vectors: dict[Vector, Tensor] = {}
        self.matrices: dict[Matrix, StoredMatrix] = {}

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        """The host holds a piece of a dense matrix at a time, or one packed matrix."""
        for weight in weights:
            if isinstance(weight, Vector):
                self.vectors[weight] = weight.load().to(self.device)
            else:
                specs = self.array_specs(weight)
                self.hold(weight, specs, [torch_matrix.load(spec, self.device) for spec in specs])
            advance(weight.bytes(self.dtype))

    def optional(self, vector: Vector | None) -> Tensor | None:
        return self.vectors[vector] if vector else None

    def array_specs(self, matrix: Matrix) -> list[ArraySpec]:
        return torch_matrix.array_specs_of(matrix, self.dtype)

    def fill(self, spec: ArraySpec, array: Tensor) -> None:
        torch_matrix.fill(spec, array)

    def hold(self, matrix: Matrix, specs: Sequence[ArraySpec], arrays: Sequence[Tensor]) -> None:
        self.matrices[matrix] = StoredMatrix(specs, arrays)

    def drop(self, matrix: Matrix) -> None:
        del self.matrices[matrix]
