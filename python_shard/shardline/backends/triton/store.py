"""This rank's weights on the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardline.backends.reference.backend import ReferenceBackend
from shardline.backends.triton.card import Card
from shardline.backends.triton.matrices import ExpertParts, Part, group_experts, parts_of
from shardline.graph.interface import Experts
from shardline.weights.handles import Matrix, Weight
from shardline.weights.storage import ArraySpec


class Store:
    def __init__(self, reference: ReferenceBackend, card: Card) -> None:
        self._card = card
        self._reference = reference
        self.dtype = reference.dtype
        self.vectors = reference.vectors
        self.layout = reference.layout
        self.compute_dtype = reference.dtype
        self.parts: dict[Matrix, list[Part]] = {}
        self._experts: dict[Experts, tuple[list[ExpertParts], list[ExpertParts]]] = {}

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        """The host holds a piece of a dense matrix at a time, or one packed matrix."""
        for weight in weights:
            self._reference.load([weight], advance)
            if isinstance(weight, Matrix):
                self.parts[weight] = parts_of(self._reference.matrices[weight], weight.inputs, self._card)

    def array_specs(self, matrix: Matrix) -> list[ArraySpec]:
        return self._reference.array_specs(matrix)

    def fill(self, spec: ArraySpec, array: Tensor) -> None:
        self._reference.fill(spec, array)

    def hold(self, matrix: Matrix, specs: Sequence[ArraySpec], arrays: Sequence[Tensor]) -> None:
        self._reference.hold(matrix, specs, arrays)
        self.parts[matrix] = parts_of(self._reference.matrices[matrix], matrix.inputs, self._card)

    def drop(self, matrix: Matrix) -> None:
        self._reference.drop(matrix)
        del self.parts[matrix]

    def experts(self, experts: Experts) -> tuple[list[ExpertParts], list[ExpertParts]]:
        """Their gates and ups, and their downs. The first call copies to the device, and waits."""
        if experts not in self._experts:
            ups, downs = (
                group_experts([self.parts[matrix] for matrix in matrices], self._biases(experts, matrices))
                for matrices in (experts.gates_and_ups, experts.downs)
            )
            self._experts[experts] = ups, downs
        return self._experts[experts]

    def _biases(self, experts: Experts, matrices: Sequence[Matrix]) -> Tensor | None:
        if matrices[0] not in experts.biases:
            return None
        return torch.stack([self.vectors[experts.biases[matrix]] for matrix in matrices])
