"""Lets a GPU's self-test meet the products of an offloaded model, on a few resident rows of each kind."""

from collections.abc import Container, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal

import torch

from shardline.graph.interface import Backend, Experts, Ops, Rows
from shardline.graph.trace import Trace
from shardline.models.loader import ServedModel
from shardline.offload.pieces import slices_in
from shardline.weights.handles import Matrix, Vector
from shardline.weights.packed import GROUP


class Specimen:
    """A model that can only be traced."""

    def __init__(self, model: ServedModel, offloaded: Container[Matrix]) -> None:
        self._model, self.offloaded = model, offloaded
        self.vocabulary = model.vocabulary
        self.context = model.context
        self.context_is_fixed = model.context_is_fixed
        self.samples: dict[Hashable, Matrix] = {}

    def hidden(self, ops: Ops) -> Rows:
        return self._model.hidden(_Sampling(ops, self))

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        return self._model.logits(_Sampling(ops, self), hidden)

    def sample(self, matrix: Matrix) -> Matrix:
        outputs = matrix.outputs // matrix.heads if matrix.heads else min(matrix.outputs, GROUP)
        few = replace(
            matrix,
            slices=tuple(slices_in(matrix, range(outputs))),
            outputs=outputs,
            heads=min(matrix.heads, 1),
        )
        return self.samples.setdefault((few.outputs, few.inputs, few.heads, few.bytes(torch.float16)), few)

    @contextmanager
    def loaded(self, backend: Backend) -> Iterator[None]:
        Trace(self, backend.collective.plan.ranks)
        backend.load(list(self.samples.values()), lambda count: None)
        yield
        for sample in self.samples.values():
            backend.storage.drop(sample)


class _Sampling:
    def __init__(self, ops: Ops, specimen: Specimen) -> None:
        self._ops = ops
        self._offloaded = specimen.offloaded
        self._sample = specimen.sample

    def __getattr__(self, op: str) -> Any:
        return getattr(self._ops, op)

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Rows:
        return self._any(table.inputs) if table in self._offloaded else self._ops.embed(table, first, by)

    def linear(self, x: Rows, matrix: Matrix, bias: Vector | None) -> Rows:
        if matrix not in self._offloaded:
            return self._ops.linear(x, matrix, bias)
        self._ops.linear(x, self._sample(matrix), None)
        return self._any(matrix.outputs, x.picked)

    def linear_by_head(self, x: Rows, matrix: Matrix) -> Rows:
        if matrix not in self._offloaded:
            return self._ops.linear_by_head(x, matrix)
        return self._any(
            matrix.heads
            * self._ops.linear_by_head(self._any(x.width // matrix.heads), self._sample(matrix)).width
        )

    def experts(self, x: Rows, routes: Rows, experts: Experts) -> Rows:
        ups, down = experts.gates_and_ups[0], experts.downs[0]
        if ups not in self._offloaded:
            return self._ops.experts(x, routes, experts)
        gate, up = self._ops.columns(self.linear(x, ups, None), [down.inputs] * 2)
        return self.linear(self._ops.activate(gate, experts.activation, up), down, None)

    def _any(self, width: int, picked: bool = False) -> Rows:
        return self._ops.from_torch(torch.empty(0, width), picked)
