"""This rank's weights on the device. They are the reference's own tensors, so its kernels can stand in."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline.backends.reference.store import TorchStore
from shardline.backends.triton.card import Card
from shardline.backends.triton.matrices import (
    DeviceSubmatrix,
    ExpertSubmatrices,
    device_submatrices,
    group_experts,
)
from shardline.graph.attributes import Experts
from shardline.weights.handles import Matrix
from shardline.weights.storage import ArraySpec


class Store(TorchStore):
    # 4-bit codes are put into the order in which the kernels decode them.
    changes_arrays = True

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card) -> None:
        super().__init__(device, dtype)
        # These hold under the interpreter too, so that it loads and rounds as a card does.
        self.uploads = True
        self.compute_dtype = dtype
        self._card = card
        self.submatrices: dict[Matrix, list[DeviceSubmatrix]] = {}
        self._experts: dict[Experts, tuple[list[ExpertSubmatrices], list[ExpertSubmatrices]]] = {}

    def hold(self, matrix: Matrix, specs: Sequence[ArraySpec], arrays: Sequence[Tensor]) -> None:
        super().hold(matrix, specs, arrays)
        self.submatrices[matrix] = device_submatrices(self.matrices[matrix], matrix.inputs, self._card)

    def drop(self, matrix: Matrix) -> None:
        super().drop(matrix)
        self.submatrices.pop(matrix, None)

    def experts(self, experts: Experts) -> tuple[list[ExpertSubmatrices], list[ExpertSubmatrices]]:
        """Gives their gates and ups, and their downs. The first call copies to the device, and waits."""
        if experts not in self._experts:
            ups, downs = (
                group_experts(
                    [self.submatrices[matrix] for matrix in matrices], self._biases(experts, matrices)
                )
                for matrices in (experts.gates_and_ups, experts.downs)
            )
            self._experts[experts] = ups, downs
        return self._experts[experts]

    def _biases(self, experts: Experts, matrices: Sequence[Matrix]) -> Tensor | None:
        if matrices[0] not in experts.biases:
            return None
        return torch.stack([self.vectors[experts.biases[matrix]] for matrix in matrices])
