"""Each op in plain torch. `graph/nodes.py` gives their meanings and shapes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.reference import attention, recurrent
from shardline.backends.reference.attention import Span
from shardline.backends.reference.store import TorchStore
from shardline.distributed.collectives import Collective
from shardline.graph import nodes
from shardline.graph.attributes import Activation, Clamped, Experts
from shardline.graph.cache import RECURRENT, CacheGroup, CacheSpec, LayerCache, LayerState
from shardline.graph.execution import Tensors
from shardline.graph.graph import Graph
from shardline.graph.inputs import Rows, StepInput, StepInputs
from shardline.graph.positions import PositionTables, follows_length
from shardline.weights.handles import Matrix, Vector

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


class ReferenceKernels:
    """It allocates the KV cache and the position tables, which Triton's kernels use too."""

    def __init__(
        self,
        store: TorchStore,
        collective: Collective,
        graph: Graph,
        inputs: StepInputs,
        blocks: Mapping[CacheGroup, int],
    ) -> None:
        # cuDNN's attention builds a plan for each new length, and every decode step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = store.device
        self._store = store
        self._collective = collective
        self._inputs = inputs
        self.caches = {cache: self.empty_cache(cache, blocks[cache.group]) for cache in graph.caches}
        self.position_tables = PositionTables(graph.position_tables, inputs, store.device)
        # The current step's named inputs on the device, each int64 `[rows]`.
        self.named: dict[StepInput, Tensor] = {}

    def empty_cache(self, cache: CacheSpec, blocks: int) -> Tensor:
        if isinstance(cache, LayerCache):
            shape: tuple[int, ...] = (blocks * self._inputs.block_size, cache.heads, cache.stored_width)
        else:
            shape = (blocks, *cache.shape)
        return torch.empty(shape, dtype=cache.kept_as(self._store.dtype), device=self._store.device)

    def begin_step(self, tokens: int, logits_rows: int) -> None:
        """Copies all inputs now, since a later copy to a GPU would wait for the work before it."""
        self.copy_inputs(Rows.TOKENS, tokens)
        self.copy_inputs(Rows.LOGITS, logits_rows)
        self.position_tables.refill(tokens)
        self._spans: list[Span] = []
        while tokens > 0:
            self._spans.append(Span(*self._inputs.spans[len(self._spans)].tolist()))
            tokens -= self._spans[-1].tokens
        self._cache_rows = {
            group: [self._cache_rows_of(table, span) for span in self._spans]
            for group, table in self._inputs.block_tables.items()
            if group != RECURRENT
        }

    def copy_inputs(self, kind: Rows, rows: int) -> None:
        for name, buffer in self._inputs.named.items():
            if name.rows is kind:
                self.named[name] = buffer[:rows, 0].to(self._store.device, torch.int64)

    def copy_state(self, source: int, target: int) -> None:
        for cache, states in self.caches.items():
            if isinstance(cache, LayerState):
                states[target] = states[source]

    def adopt(self, x: Tensor) -> Tensor:
        return x

    def read_input(self, name: StepInput) -> Tensor:
        return self.named[name]

    def read_vector(self, vector: Vector) -> Tensor:
        return self._store.vectors[vector].to(self._store.compute_dtype)

    def compute(self, node: nodes.Node, tensors: Tensors) -> Tensor:
        vectors = self._store.vectors
        match node:
            case nodes.Embed():
                return self._embed(node)
            case nodes.Linear():
                return self._linear(tensors[node.x], node.matrix, node.bias)
            case nodes.LinearByHead():
                return self._linear_by_head(tensors[node.x], node.matrix)
            case nodes.Add():
                return tensors[node.a] + tensors[node.b]
            case nodes.Scale():
                x = tensors[node.x]
                scaled = x * node.number
                return (scaled * vectors[node.factors]).to(x.dtype) if node.factors else scaled
            case nodes.RmsNorm():
                x = tensors[node.x]
                runs = x.float().reshape(len(x), -1, node.weight.size)
                normed = functional.rms_norm(runs, [node.weight.size], vectors[node.weight], node.epsilon)
                return normed.flatten(1).to(x.dtype)
            case nodes.LayerNorm():
                x = tensors[node.x]
                weight, bias = vectors[node.weight], vectors[node.bias]
                return functional.layer_norm(x.float(), [len(weight)], weight, bias, node.epsilon).to(x.dtype)
            case nodes.Activate():
                return activate(tensors[node.x], node.function, tensors.optional(node.times))
            case nodes.Rotate():
                return self._rotate(node, tensors[node.x])
            case nodes.Attend():
                return self._attend(node, tensors)
            case nodes.Convolve():
                return self._convolve(node, tensors[node.x])
            case nodes.Recur():
                return self._recur(node, tensors[node.qkv], tensors[node.gates])
            case nodes.Route():
                return self._route(node, tensors[node.logits])
            case nodes.MixExperts():
                return self._mix_experts(tensors[node.x], tensors[node.routes], node.experts)
            case nodes.SelectRows():
                return tensors[node.x][self.named[node.indexes]]
            case nodes.AllReduce():
                return self._collective.all_reduce(tensors[node.x])
            case nodes.AllGather():
                return self._collective.all_gather(tensors[node.x], node.local, node.out.width)
        raise NotImplementedError(f"the reference back end has no kernel for `{type(node).__name__}`")

    def _cache_rows_of(self, block_tables: Tensor, span: Span) -> Tensor:
        length = span.start + span.tokens
        rows = attention.cache_rows_of(block_tables[span.slot], length, self._inputs.block_size)
        return rows.to(self._store.device)

    def _embed(self, node: nodes.Embed) -> Tensor:
        indexes = self.named[node.indexes] - node.first
        is_local = (indexes >= 0) & (indexes < node.table.outputs)
        rows = self._store.matrices[node.table].rows(indexes * is_local)
        return (rows * is_local[:, None]).to(self._store.compute_dtype)

    def _linear(self, x: Tensor, matrix: Matrix, bias: Vector | None) -> Tensor:
        y = self._store.matrices[matrix].multiply(x.float() if matrix.exact else x)
        return y if bias is None else y.add_(self._store.vectors[bias])

    def _linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = x.reshape(len(x), matrix.heads, -1)
        multiplied = self._store.matrices[matrix].multiply_by_head(heads[:, :, : matrix.inputs])
        return torch.cat([multiplied, heads[:, :, matrix.inputs :]], dim=2).flatten(1)

    def _rotate(self, node: nodes.Rotate, x: Tensor) -> Tensor:
        rows = slice(len(x)) if follows_length(node.rotary) else self.named[StepInput.POSITIONS]
        cos, sin = self.position_tables[node.rotary][rows, None].chunk(2, dim=2)  # [tokens, 1, pairs]
        heads = x.reshape(len(x), -1, node.head_dim).clone()
        turned = heads[:, :, node.first : node.first + 2 * cos.shape[2]]
        if node.rotary.adjacent:
            low, high = turned[:, :, ::2], turned[:, :, 1::2]
        else:
            low, high = turned.chunk(2, dim=2)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin
        return heads.flatten(1)

    def _attend(self, node: nodes.Attend, tensors: Tensors) -> Tensor:
        cache = self.caches[node.cache]
        cache_rows = self._cache_rows[node.cache.group]
        if node.k and node.v:
            attention.write_cache(node, tensors[node.k], tensors[node.v], cache, self._spans, cache_rows)
        alibi = self.position_tables[node.scoring.alibi] if node.scoring.alibi else None
        sinks = self._store.optional(node.scoring.sinks)
        return attention.paged_attention(node, tensors[node.q], cache, self._spans, cache_rows, alibi, sinks)

    def _convolve(self, node: nodes.Convolve, x: Tensor) -> Tensor:
        taps = self._store.vectors[node.taps]
        results = [recurrent.convolve(x[rows], state, taps) for rows, state in self._states(node.state)]
        return torch.cat(results).to(x.dtype)

    def _recur(self, node: nodes.Recur, qkv: Tensor, gates: Tensor) -> Tensor:
        rates = self._store.vectors[node.rates]
        offsets = self._store.vectors[node.offsets]
        results = [
            recurrent.recur(qkv[rows], gates[rows], state, rates, offsets, node.heads)
            for rows, state in self._states(node.state)
        ]
        return torch.cat(results).to(qkv.dtype)

    def _states(self, spec: LayerState) -> Iterator[tuple[slice, Tensor]]:
        """Gives each sequence's rows, and its state before them."""
        row = 0
        for span in self._spans:
            state = self.caches[spec][int(self._inputs.block_tables[RECURRENT][span.slot, 0])]
            yield slice(row, row + span.tokens), state if span.start else state.zero_()
            row += span.tokens

    def _route(self, node: nodes.Route, logits: Tensor) -> Tensor:
        routing = node.routing
        scores = logits.float().sigmoid() if routing.sigmoid else logits.float().softmax(1)
        merits = scores + self._store.vectors[node.bias] if node.bias else scores
        merits = merits.view(len(scores), routing.groups, -1)  # [rows, groups, experts in a group]
        best_groups_first = merits.topk(routing.ranked_by).values.sum(2).argsort(1, descending=True)
        dropped = best_groups_first[:, routing.groups_kept :, None].expand(-1, -1, merits.shape[2])
        chosen = merits.scatter(1, dropped, -torch.inf).flatten(1).topk(routing.chosen).indices
        weights = scores.gather(1, chosen)
        if routing.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        if routing.factors:
            weights *= self._store.vectors[routing.factors][chosen]
        return torch.cat([chosen, weights * routing.factor], dim=1)

    def _mix_experts(self, x: Tensor, routes: Tensor, experts: Experts) -> Tensor:
        chosen, weights = routes.chunk(2, dim=1)
        total = torch.zeros_like(x, dtype=torch.float32)
        for number in chosen.long().unique().tolist():
            if 0 <= (local := number - experts.first) < len(experts.downs):
                rows, choices = (chosen == number).nonzero(as_tuple=True)
                gate_and_up, down = experts.gates_and_ups[local], experts.downs[local]
                gate, up = self._linear(x[rows], gate_and_up, experts.biases.get(gate_and_up)).chunk(2, dim=1)
                result = self._linear(activate(gate, experts.activation, up), down, experts.biases.get(down))
                total[rows] += result * weights[rows, choices, None]
        return total.to(x.dtype)


def activate(x: Tensor, function: Activation, times: Tensor | None) -> Tensor:
    if isinstance(function, Clamped):
        assert times is not None
        x = x.clamp(max=function.limit)
        times = times.clamp(-function.limit, function.limit)
        return x * (function.slope * x).sigmoid() * (times + 1)
    y = ACTIVATIONS[function](x)
    return y if times is None else (y * times).to(times.dtype)
