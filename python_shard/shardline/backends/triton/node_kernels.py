"""Computes each node by queueing our Triton kernels. Nothing here reads a value on the host."""

import torch
from torch import Tensor

from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.triton import recurrent
from shardline.backends.triton.attention import Attention
from shardline.backends.triton.fusion import AddAndNorm, AllReduceInPlace, RotateAndAttend
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.matmuls import Matmuls
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import Rowwise
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective, Distributed
from shardline.graph import nodes
from shardline.graph.attributes import Experts
from shardline.graph.execution import Tensors
from shardline.graph.inputs import StepInput
from shardline.weights.handles import Matrix, Vector


class TritonKernels:
    """The KV cache and the position tables are the `reference` kernels', so that those can stand in."""

    def __init__(
        self,
        queue: Queue,
        store: Store,
        step: DeviceInputs,
        reference: ReferenceKernels,
        collective: Collective,
    ) -> None:
        self._queue = queue
        self._store = store
        self._step = step
        self._collective = collective
        self._caches = reference.caches
        self._attention = Attention(queue, step, reference.caches, reference.position_tables)
        self.matmuls = Matmuls(queue, store.dtype)
        self.rowwise = Rowwise(queue)

    def adopt(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def read_input(self, name: StepInput) -> Tensor:
        return self._step[name].long()

    def read_vector(self, vector: Vector) -> Tensor:
        return self._store.vectors[vector].to(self._store.dtype)

    def compute(self, node: nodes.Node, tensors: Tensors) -> Tensor:
        store, rowwise = self._store, self.rowwise
        match node:
            case nodes.Linear():
                return self._linear(tensors[node.x], node.matrix, node.bias)
            case AddAndNorm():
                weight, bias = store.vectors[node.weight], store.optional(node.bias)
                total, normed = rowwise.norm(tensors[node.a], tensors[node.b], weight, bias, node.epsilon)
                tensors.held[node.total] = total
                return normed
            case nodes.Attend() | RotateAndAttend():
                return self._attend(node, tensors)
            case nodes.Activate():
                return rowwise.combine(tensors[node.x], node.function, times=tensors.optional(node.times))
            case nodes.Embed():
                (submatrix,) = store.submatrices[node.table]
                return self.matmuls.embed(self._step[node.indexes], submatrix, node.first)
            case nodes.LinearByHead():
                (submatrix,) = store.submatrices[node.matrix]
                return self.matmuls.by_head(tensors[node.x], submatrix, node.matrix.heads)
            case nodes.Add():
                return rowwise.combine(tensors[node.a], plus=tensors[node.b])
            case nodes.Scale():
                return rowwise.combine(
                    tensors[node.x], number=node.number, times=store.optional(node.factors)
                )
            case nodes.RmsNorm() | nodes.LayerNorm():
                bias = store.vectors[node.bias] if isinstance(node, nodes.LayerNorm) else None
                _, normed = rowwise.norm(
                    tensors[node.x], None, store.vectors[node.weight], bias, node.epsilon
                )
                return normed
            case nodes.Rotate():
                return self._attention.rotate(tensors[node.x], node.rotary, node.head_dim, node.first)
            case nodes.Convolve():
                taps, states = store.vectors[node.taps], self._caches[node.state]
                return recurrent.convolve(self._queue, self._step, tensors[node.x], taps, states)
            case nodes.Recur():
                learnt = (store.vectors[node.rates], store.vectors[node.offsets])
                qkv, gates, states = tensors[node.qkv], tensors[node.gates], self._caches[node.state]
                return recurrent.recur(self._queue, self._step, qkv, gates, learnt, states, node.heads)
            case nodes.Route():
                bias, factors = store.optional(node.bias), store.optional(node.routing.factors)
                return rowwise.route(tensors[node.logits], node.routing, bias, factors)
            case nodes.MixExperts():
                return self._mix_experts(tensors[node.x], tensors[node.routes], node.experts)
            case nodes.SelectRows():
                return rowwise.take_rows(tensors[node.x], self._step[node.indexes])
            case AllReduceInPlace():
                return self._all_reduce_in_place(tensors[node.x])
            case nodes.AllReduce():
                copy = rowwise.combine(tensors[node.x])
                return self._all_reduce_in_place(copy)
            case nodes.AllGather():
                return self._all_gather(tensors[node.x], node.local, node.out.width)
        raise NotImplementedError(f"the Triton back end has no kernel for `{type(node).__name__}`")

    def _linear(self, x: Tensor, matrix: Matrix, bias: Vector | None) -> Tensor:
        x = x if matrix.exact else self.rowwise.cast(x, self._store.dtype)
        out = self._queue.empty(len(x), matrix.outputs, dtype=matrix.kept_as(self._store.dtype))
        for submatrix in self._store.submatrices[matrix]:
            columns = slice(submatrix.kind.first, submatrix.kind.first + submatrix.kind.outputs)
            self.matmuls.linear(
                out[:, columns], x, submatrix, self._store.vectors[bias][columns] if bias else None
            )
        return out

    def _attend(self, node: nodes.Attend | RotateAndAttend, tensors: Tensors) -> Tensor:
        q = self.rowwise.cast(tensors[node.q], self._store.dtype)
        if node.k and node.v:
            rotary = node.rotary if isinstance(node, RotateAndAttend) else None
            q = self._attention.write(q, tensors[node.k], tensors[node.v], node.cache, rotary)
        sinks = self._store.optional(node.scoring.sinks)
        return self._attention.attend(q, node.cache, node.heads, node.scoring, sinks)

    def _mix_experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        """Two grouped matmuls, with a row for each pair of a token and one of its experts."""
        ups, downs = self._store.experts(experts)
        members = self.matmuls.sort_by_expert(routes, experts.first, len(experts.downs))
        gate_and_up = self.matmuls.for_pairs(self.rowwise.cast(x, self._store.dtype), ups, members)
        gate, up = gate_and_up.chunk(2, dim=1)
        inner = self.rowwise.combine(gate, experts.activation, times=up)
        return self.matmuls.mix(self.matmuls.for_pairs(inner, downs, members), members)

    def _all_reduce_in_place(self, x: Tensor) -> Tensor:
        collective = self._collective
        if isinstance(collective, Distributed):
            self._queue.call(collective.all_reduce_in_place, x)
        else:
            self._queue.call(lambda: x.copy_(collective.all_reduce(x.float())))
        return x

    def _all_gather(self, x: Tensor, local: range, width: int) -> Tensor:
        collective = self._collective
        out = self._queue.empty(len(x), width, dtype=x.dtype)
        # Shared memory carries float32 only.
        carried = x.dtype if isinstance(collective, Distributed) else torch.float32
        self._queue.call(lambda: out.copy_(collective.all_gather(x.to(carried), local, width)))
        return out
