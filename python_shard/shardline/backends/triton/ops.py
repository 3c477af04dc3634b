"""`Ops` that queue kernels. None of them reads a value on the host."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from shardline.backends.reference.backend import ReferenceRunner
from shardline.backends.triton import recurrent
from shardline.backends.triton.attention import Attention
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.matmuls import Matmuls
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import Rowwise
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective, Distributed
from shardline.graph.interface import Activation, Experts, LayerCache, LayerState, Rotary, Routing, Scoring
from shardline.weights.handles import Matrix, Vector
from shardline.weights.sharding import HeadShare


class TritonOps:
    """The cache and the position tables are `reference`'s, so that its ops can stand in for these."""

    def __init__(
        self,
        queue: Queue,
        store: Store,
        step: DeviceInputs,
        reference: ReferenceRunner,
        collective: Collective,
    ) -> None:
        self._queue = queue
        self._store = store
        self._step = step
        self._collective = collective
        self.matmuls = Matmuls(queue, store.dtype)
        self.rowwise = Rowwise(queue)
        self._attention = Attention(queue, step, reference.caches, reference.tables)
        self._states = reference.states

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Tensor:
        (part,) = self._store.parts[table]
        return self.matmuls.embed(self._indexes(by), part, first)

    def linear(self, x: Tensor, matrix: Matrix, bias: Vector | None) -> Tensor:
        x = x if matrix.exact else self.rowwise.cast(x, self._store.dtype)
        out = self._queue.empty(len(x), matrix.outputs, dtype=matrix.kept_as(self._store.dtype))
        for part in self._store.parts[matrix]:
            local = slice(part.kind.first, part.kind.first + part.kind.outputs)
            self.matmuls.linear(out[:, local], x, part, self._store.vectors[bias][local] if bias else None)
        return out

    def linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        (part,) = self._store.parts[matrix]
        return self.matmuls.by_head(x, part, matrix.heads)

    def columns(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), dim=1)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.rowwise.combine(a, plus=b)

    def scale(self, x: Tensor, number: float, factors: Vector | None = None) -> Tensor:
        return self.rowwise.combine(x, number=number, times=self._vector(factors))

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        return self.add_and_norm(x, None, weight, None, epsilon)[1]

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor:
        return self.add_and_norm(x, None, weight, bias, epsilon)[1]

    def add_and_norm(
        self, a: Tensor, b: Tensor | None, weight: Vector, bias: Vector | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        return self.rowwise.norm(a, b, self._store.vectors[weight], self._vector(bias), epsilon)

    def activate(self, x: Tensor, function: Activation, times: Tensor | None = None) -> Tensor:
        return self.rowwise.combine(x, function, times=times)

    def rotate(self, x: Tensor, rotary: Rotary, head_dim: int, first: int = 0) -> Tensor:
        return self._attention.rotate(x, rotary, head_dim, first)

    def attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: LayerCache,
        heads: HeadShare,
        scoring: Scoring,
    ) -> Tensor:
        return self.rotate_and_attend(q, k, v, cache, heads, scoring, None)

    def rotate_and_attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        cache: LayerCache,
        heads: HeadShare,
        scoring: Scoring,
        rotary: Rotary | None,
    ) -> Tensor:
        q = self.rowwise.cast(q, self._store.dtype)
        if k is not None and v is not None:
            q = self._attention.write(q, k, v, cache, rotary)
        return self._attention.attend(q, cache, heads, scoring, self._vector(scoring.sinks))

    def convolve(self, x: Tensor, taps: Vector, state: LayerState) -> Tensor:
        return recurrent.convolve(self._queue, self._step, x, self._store.vectors[taps], self._states[state])

    def recur(
        self, qkv: Tensor, gates: Tensor, rates: Vector, offsets: Vector, state: LayerState, heads: HeadShare
    ) -> Tensor:
        learnt = (self._store.vectors[rates], self._store.vectors[offsets])
        return recurrent.recur(self._queue, self._step, qkv, gates, learnt, self._states[state], heads)

    def route(self, logits: Tensor, routing: Routing, bias: Vector | None) -> Tensor:
        return self.rowwise.route(logits, routing, self._vector(bias), self._vector(routing.factors))

    def experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        ups, downs = self._store.experts(experts)
        members = self.matmuls.sort_by_expert(routes, experts.first, len(experts.downs))
        gate, up = self.matmuls.for_pairs(self.rowwise.cast(x, self._store.dtype), ups, members).chunk(
            2, dim=1
        )
        results = self.matmuls.for_pairs(self.activate(gate, experts.activation, up), downs, members)
        return self.matmuls.mix(results, members)

    def pick(self, x: Tensor) -> Tensor:
        return self.rowwise.take_rows(x, self._step.picked)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x if self._collective.plan.ranks == 1 else self.all_reduce_in_place(self.rowwise.combine(x))

    def all_reduce_in_place(self, x: Tensor) -> Tensor:
        collective = self._collective
        if isinstance(collective, Distributed):
            self._queue.call(collective.all_reduce_in_place, x)
        else:
            self._queue.call(lambda: x.copy_(collective.sum(x.float())))
        return x

    def all_gather(self, x: Tensor, local: range, width: int) -> Tensor:
        collective = self._collective
        if collective.plan.ranks == 1:
            return x
        out = self._queue.empty(len(x), width, dtype=x.dtype)
        # Shared memory carries float32 only.
        carried = x.dtype if isinstance(collective, Distributed) else torch.float32
        self._queue.call(lambda: out.copy_(collective.gather(x.to(carried), local, width)))
        return out

    def from_torch(self, x: Tensor, picked: bool) -> Tensor:
        return x.contiguous()

    def to_torch(self, x: Tensor | Vector | Literal["token", "position"]) -> Tensor:
        if isinstance(x, Vector):
            return self._store.vectors[x].to(self._store.dtype)
        return self._indexes(x).long() if isinstance(x, str) else x

    def _indexes(self, by: Literal["token", "position"]) -> Tensor:
        return self._step.token_ids if by == "token" else self._step.positions

    def _vector(self, vector: Vector | None) -> Tensor | None:
        return self._store.vectors[vector] if vector else None
