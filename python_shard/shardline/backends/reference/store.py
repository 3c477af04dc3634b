"""This rank's weights as plain tensors on its device."""

from collections.abc import Callable, Sequence
from itertools import chain, islice

import torch
from torch import Tensor

from shardline.progress import PROGRESS
from shardline.weights import torch_matrix
from shardline.weights.handles import Buffer, Matrix, Vector, Weight
from shardline.weights.storage import ArraySpec, allocate
from shardline.weights.torch_matrix import StoredMatrix
from shardline.weights.upload import upload


class TorchStore:
    layout = "reference"
    changes_arrays = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        # Most CPUs multiply 16-bit floats several times slower than 32-bit ones.
        self.compute_dtype = torch.float32 if device.type == "cpu" else dtype
        # This says whether matrices take the GPUs' way to the device.
        self.uploads = device.type != "cpu"
        self.vectors: dict[Vector, Tensor] = {}
        self.matrices: dict[Matrix, StoredMatrix] = {}

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        for vector in (weight for weight in weights if isinstance(weight, Vector)):
            if isinstance(vector, Buffer):
                self.vectors[vector] = allocate(vector, self.dtype, self.device)
            else:
                self.vectors[vector] = vector.load().to(self.device)
            advance(vector.bytes(self.dtype))
        matrices = [weight for weight in weights if isinstance(weight, Matrix)]
        if self.uploads:
            return self._upload(matrices, advance)
        for matrix in matrices:
            specs = self.array_specs(matrix)
            self.hold(matrix, specs, [torch_matrix.load(spec) for spec in specs])
            advance(matrix.bytes(self.dtype))

    def _upload(self, matrices: Sequence[Matrix], advance: Callable[[int], None]) -> None:
        specs = [self.array_specs(matrix) for matrix in matrices]
        arrays = iter(upload(list(chain.from_iterable(specs)), self.device, torch.get_num_threads(), advance))
        for matrix, own in zip(matrices, specs, strict=True):
            self.hold(matrix, own, list(islice(arrays, len(own))))

    def optional(self, vector: Vector | None) -> Tensor | None:
        return self.vectors[vector] if vector else None

    def array_specs(self, matrix: Matrix) -> list[ArraySpec]:
        PROGRESS.count += 1
        return torch_matrix.array_specs_of(matrix, self.dtype)

    def fill(self, spec: ArraySpec, array: Tensor) -> None:
        torch_matrix.fill(spec, array)

    def hold(self, matrix: Matrix, specs: Sequence[ArraySpec], arrays: Sequence[Tensor]) -> None:
        PROGRESS.count += 1
        self.matrices[matrix] = StoredMatrix(specs, arrays)

    def drop(self, matrix: Matrix) -> None:
        del self.matrices[matrix]
