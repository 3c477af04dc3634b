"""Computes each node by queueing our Triton kernels. Nothing here reads a value on the host."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.triton import latent_attention, recurrent, streams
from shardline.backends.triton.adapters import Adapters, Pairs
from shardline.backends.triton.attention import Attention, Operands
from shardline.backends.triton.fusion import AddAndNorm, AllReduceInPlace, LatentAttend, RotateAndAttend
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.matmuls import Matmuls
from shardline.backends.triton.matrices import DeviceSubmatrix
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.recurrent import Recurrence
from shardline.backends.triton.rowwise import Rowwise
from shardline.backends.triton.sparse import SparseAttention
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective, Distributed
from shardline.graph import nodes
from shardline.graph.attributes import Experts
from shardline.graph.execution import Tensors, run_node
from shardline.graph.inputs import StepInput
from shardline.weights.handles import Matrix, Vector


class Resources(NamedTuple):
    """What all of a runner's candidates work on."""

    store: Store
    step: DeviceInputs
    # The KV cache and the position tables are these kernels', so that they can stand in for any op.
    reference: ReferenceKernels
    collective: Collective
    # See `KernelChoice`.
    small_all_reduce: Callable[[Queue, Tensor], bool] | None


class TritonKernels:
    """The classes in `outside/` each replace one of its public methods."""

    def __init__(self, queue: Queue, resources: Resources) -> None:
        self.queue = queue
        self.store = resources.store
        self.step = resources.step
        self.matmuls = Matmuls(queue, self.store.dtype)
        self.rowwise = Rowwise(queue)
        self._collective = resources.collective
        self._small_all_reduce = resources.small_all_reduce
        self._caches = resources.reference.caches
        self._attention = Attention(queue, self.step, self._caches, resources.reference.position_tables)
        self._tables = resources.reference.position_tables
        self._adapters = Adapters(queue, self.store)
        self._sparse = SparseAttention(queue, self.step, self._caches, self.store.dtype)

    def adopt(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def read_input(self, name: StepInput) -> Tensor:
        return self.step[name].long()

    def read_vector(self, vector: Vector) -> Tensor:
        return self.store.vectors[vector].to(self.store.dtype)

    def compute(self, node: nodes.Node, tensors: Tensors) -> Tensor:
        store, rowwise = self.store, self.rowwise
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
            case LatentAttend():
                return self._attend_to_latents(node, tensors)
            case nodes.Activate():
                return rowwise.combine(tensors[node.x], node.function, times=tensors.optional(node.times))
            case nodes.Embed():
                (submatrix,) = store.submatrices[node.table]
                return self.matmuls.embed(self.step[node.indexes], submatrix, node.first)
            case nodes.LookUp():
                table = self._tables[node.table][:, node.first : node.first + node.out.width]
                found = rowwise.take_rows(table, self.step[node.indexes])
                return found if node.out.float32 else rowwise.cast(found, store.dtype)
            case nodes.Adapt():
                return self._adapt(node, tensors)
            case nodes.Clamp():
                return rowwise.clamp(tensors[node.x], store.vectors[node.bounds])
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
                return self._attention.rotate(node, tensors[node.x])
            case nodes.ScaleByPosition():
                return rowwise.scale_by_position(
                    tensors[node.x], self.step[StepInput.POSITIONS], node.temperature
                )
            case nodes.Concatenate():
                return rowwise.concatenate([tensors[part] for part in node.parts])
            case nodes.DotRuns():
                return streams.dot_runs(self.queue, node, tensors[node.a], tensors[node.b])
            case nodes.NormRuns():
                weight = store.vectors[node.weight]
                return streams.norm_runs(self.queue, node, tensors[node.x], tensors[node.squares], weight)
            case nodes.MixStreams():
                return streams.mix_streams(self.queue, node, tensors[node.x], tensors.optional(node.weights))
            case nodes.StreamWeights():
                scales, bases = store.vectors[node.scales], store.vectors[node.bases]
                return streams.stream_weights(self.queue, node, tensors[node.logits], scales, bases)
            case nodes.Pool():
                return self._sparse.pool(node, tensors[node.x], store.optional(node.biases))
            case nodes.SelectEntries():
                return self._sparse.select(
                    node, tensors[node.q], tensors.optional(node.weights), tensors[node.k]
                )
            case nodes.AttendSparse():
                return self._sparse.attend(node, tensors, store.optional(node.scoring.sinks))
            case nodes.Convolve():
                learnt = (store.vectors[node.taps], self._caches[node.state], store.optional(node.bias))
                return recurrent.convolve(self.queue, self.step, tensors[node.x], *learnt, node.is_activated)
            case nodes.RouteByToken():
                table, token_ids = store.vectors[node.table], self.step[StepInput.TOKEN_IDS]
                return rowwise.route_by_token(tensors[node.logits], node.routing, table, token_ids)
            case nodes.Recur() | nodes.Scan():
                return self._recur(node, tensors[node.qkv], tensors[node.gates])
            case nodes.Route():
                bias, factors = store.optional(node.bias), store.optional(node.routing.factors)
                return rowwise.route(tensors[node.logits], node.routing, bias, factors)
            case nodes.MixExperts(slots=nodes.Value() as slots):
                return self._mix_experts(tensors[node.x], tensors[node.routes], node.experts, tensors[slots])
            case nodes.MixExperts():
                return self.mix_experts(tensors[node.x], tensors[node.routes], node.experts)
            case nodes.SelectRows():
                return rowwise.take_rows(tensors[node.x], self.step[node.indexes], -node.shift)
            case AllReduceInPlace():
                return self._all_reduce_in_place(tensors[node.x])
            case nodes.AllReduce():
                copy = rowwise.combine(tensors[node.x])
                return self._all_reduce_in_place(copy)
            case nodes.AllGather():
                return self._all_gather(tensors[node.x], node.local, node.out.width)
        raise NotImplementedError(f"the Triton back end has no kernel for `{type(node).__name__}`")

    def multiply(self, out: Tensor, x: Tensor, submatrix: DeviceSubmatrix, bias: Tensor | None) -> None:
        self.matmuls.linear(out, x, submatrix, bias)

    def attend_to_prompts(
        self, node: nodes.Attend | RotateAndAttend, operands: Operands, min_count: int
    ) -> None:
        """Serves the spans of at least `min_count` tokens."""
        self._attention.attend_long(operands, min_count)

    def recur_over_prompts(self, recurrence: Recurrence) -> None:
        """Serves the spans of several tokens."""
        recurrent.recur_by_chunk(self.queue, self.step, recurrence)

    def mix_experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        return self._mix_experts(x, routes, experts, None)

    def _mix_experts(self, x: Tensor, routes: Tensor, experts: Experts, slots: Tensor | None) -> Tensor:
        """Two grouped matmuls, with a row for each pair of a token and one of its experts."""
        ups, downs = self.store.experts(experts)
        members = self.matmuls.sort_by_expert(routes, experts.first, len(experts.downs))

        def multiply(x: Tensor, matmul: int) -> Tensor:
            y = self.matmuls.for_pairs(x, (ups, downs)[matmul], members, experts.count)
            if slots is None:
                return y
            site, pairs = experts.sites_of(0)[matmul], Pairs(routes, experts.first, len(experts.downs))
            return self._adapters.after_matmul(y, x, slots, site, y.shape[1], pairs=pairs)

        gate, up = experts.halves(multiply(self.rowwise.cast(x, self.store.dtype), 0))
        inner = self.rowwise.combine(gate, experts.activation, times=up)
        return self.matmuls.mix(multiply(inner, 1), members)

    def _adapt(self, node: nodes.Adapt, tensors: Tensors) -> Tensor:
        slots, y = tensors[node.slots], tensors.optional(node.y)
        if node.x:
            return self._adapters.after_matmul(
                y, tensors[node.x], slots, node.site, node.out.width, node.blank
            )
        assert y is not None
        return self._adapters.after_look_up(y, self.step[StepInput.TOKEN_IDS], slots, node.site)

    def _linear(self, x: Tensor, matrix: Matrix, bias: Vector | None) -> Tensor:
        x = x if matrix.exact else self.rowwise.cast(x, self.store.dtype)
        out = self.queue.empty(len(x), matrix.outputs, dtype=matrix.kept_as(self.store.dtype))
        for submatrix in self.store.submatrices[matrix]:
            columns = slice(submatrix.kind.first, submatrix.kind.first + submatrix.kind.outputs)
            self.multiply(out[:, columns], x, submatrix, self.store.vectors[bias][columns] if bias else None)
        return out

    def _attend(self, node: nodes.Attend | RotateAndAttend, tensors: Tensors) -> Tensor:
        attention = self._attention
        q = self.rowwise.cast(tensors[node.q], self.store.dtype)
        if node.k and node.v:
            rotary = node.rotary if isinstance(node, RotateAndAttend) else None
            q = attention.write(q, tensors[node.k], tensors[node.v], node.cache, rotary)
        sinks = self.store.optional(node.scoring.sinks)
        if node.cache.code_bits:
            q = attention.invert_hadamard(q, node.cache.key_dim)
        operands = attention.operands(q, node.cache, node.heads, node.scoring, sinks)
        if self.step.shape.is_mixed:
            self.attend_to_prompts(node, operands, attention.max_short_count(operands) + 1)
        attention.attend_short(operands)
        if node.cache.code_bits:
            return attention.invert_hadamard(operands.out, node.cache.value_dim)
        return operands.out

    def _attend_to_latents(self, node: LatentAttend, tensors: Tensors) -> Tensor:
        shape = self.step.shape
        if shape.is_mixed and shape.tokens >= latent_attention.MIN_EXPANDED_TOKENS:
            inputs = (tensors[node.q], tensors[node.k], tensors[node.latent])
            return latent_attention.attend_expanded(
                self.queue, self._attention, self.matmuls, self.store, node, *inputs
            )
        absorbed = tensors.copy()
        for member in node.members:
            run_node(member, self, absorbed)
        return absorbed.held[node.out]

    def _recur(self, node: nodes.Recur | nodes.Scan, qkv: Tensor, gates: Tensor) -> Tensor:
        out = self.queue.empty(len(qkv), node.out.width, dtype=qkv.dtype)
        rates, offsets = self.store.vectors[node.rates], self.store.vectors[node.offsets]
        recurrence = Recurrence(out, qkv, gates, rates, offsets, self._caches[node.state], node.heads)
        if isinstance(node, nodes.Scan):
            recurrence = recurrence._replace(skips=self.store.vectors[node.skips], limits=node.limits)
        if self.step.shape.is_mixed:
            recurrent.recur_by_token(
                self.queue, self.step, recurrence, True, self.step[StepInput.STATE_COPIES]
            )
        is_safe = self.queue.card.safe_tiles
        if self.step.shape.is_mixed and not is_safe:
            self.recur_over_prompts(recurrence)
        recurrent.recur_by_token(self.queue, self.step, recurrence, all_spans=is_safe)
        return out

    def _all_reduce_in_place(self, x: Tensor) -> Tensor:
        collective = self._collective
        if self._small_all_reduce and self._small_all_reduce(self.queue, x):
            return x
        if isinstance(collective, Distributed):
            self.queue.call(collective.all_reduce_in_place, x)
        else:
            self.queue.call(lambda: x.copy_(collective.all_reduce(x.float())))
        return x

    def _all_gather(self, x: Tensor, local: range, width: int) -> Tensor:
        collective = self._collective
        out = self.queue.empty(len(x), width, dtype=x.dtype)
        # Shared memory carries float32 only.
        carried = x.dtype if isinstance(collective, Distributed) else torch.float32
        self.queue.call(lambda: out.copy_(collective.all_gather(x.to(carried), local, width)))
        return out
