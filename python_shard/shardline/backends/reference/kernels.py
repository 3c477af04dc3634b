"""Each op in plain torch. `graph/nodes.py` gives their meanings and shapes."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardline.backends.reference import adapters, attention, recurrent, routing, sparse, streams
from shardline.backends.reference.attention import Span
from shardline.backends.reference.store import TorchStore
from shardline.distributed.collectives import Collective
from shardline.graph import nodes
from shardline.graph.attributes import Activation, AdapterSite, Clamped, Experts
from shardline.graph.backend import Borrowed
from shardline.graph.cache import RECURRENT, CacheGroup, CacheSpec, EntryCache, LayerCache, LayerState
from shardline.graph.execution import Tensors
from shardline.graph.graph import Graph
from shardline.graph.inputs import Rows, StepInput, StepInputs
from shardline.graph.positions import PositionTables, is_by_row
from shardline.weights.handles import Matrix, Vector

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "root_sigmoid": lambda x: (x.abs().clamp(min=1e-6).sqrt() * x.sign()).sigmoid(),
    "identity": lambda x: x,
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
        borrowed: Borrowed = None,
    ) -> None:
        # cuDNN's attention builds a plan for each new length, and every decode step has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.device = store.device
        self._store = store
        self._collective = collective
        self._inputs = inputs
        self.caches = dict(borrowed or {})
        for cache in (cache for cache in graph.caches if cache not in self.caches):
            own = self.empty_cache(cache, blocks[cache.group])
            self.caches[cache] = own if borrowed is None else own.zero_()
        self.position_tables = PositionTables(graph.position_tables, inputs, store.device)
        # The current step's named inputs on the device, each int64 `[rows]`.
        self.named: dict[StepInput, Tensor] = {}

    def empty_cache(self, cache: CacheSpec, blocks: int) -> Tensor:
        if isinstance(cache, LayerCache):
            shape: tuple[int, ...] = (blocks * self._inputs.block_size, cache.heads, cache.stored_width)
        elif isinstance(cache, EntryCache):
            shape = (blocks * cache.entries_in(self._inputs.block_size), cache.width)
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
            case nodes.LookUp():
                rows = self.position_tables[node.table][:, node.first : node.first + node.out.width]
                found = rows[self.named[node.indexes]]
                return found if node.out.float32 else found.to(self._store.compute_dtype)
            case nodes.Adapt():
                x = tensors[node.x] if node.x else self.named[StepInput.TOKEN_IDS]
                y = tensors[node.y] if node.y else x.new_full((len(x), node.out.width), node.blank)
                return self._adapt(y, x, tensors[node.slots], node.site)
            case nodes.Clamp():
                x = tensors[node.x]
                return x.float().clamp(*vectors[node.bounds]).to(x.dtype)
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
            case nodes.ScaleByPosition():
                x, how = tensors[node.x], node.temperature
                periods = (self.named[StepInput.POSITIONS][:, None] + how.shift) // how.period
                return (x * (1 + how.growth * periods.float().log1p())).to(x.dtype)
            case nodes.Concatenate():
                return torch.cat([tensors[part] for part in node.parts], dim=1)
            case nodes.DotRuns():
                return streams.dot_runs(node, tensors[node.a], tensors[node.b])
            case nodes.NormRuns():
                return streams.norm_runs(node, tensors[node.x], tensors[node.squares], vectors[node.weight])
            case nodes.MixStreams():
                return streams.mix_streams(
                    tensors[node.x], tensors.optional(node.weights), node.dim, node.out.width
                )
            case nodes.StreamWeights():
                return streams.stream_weights(
                    node, tensors[node.logits], vectors[node.scales], vectors[node.bases]
                )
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
            case nodes.Pool() | nodes.SelectEntries() | nodes.AttendSparse():
                return self._sparse(node, tensors)
            case nodes.Convolve():
                return self._convolve(node, tensors[node.x])
            case nodes.Recur():
                return self._recur(node, tensors[node.qkv], tensors[node.gates])
            case nodes.Scan():
                return self._scan(node, tensors[node.qkv], tensors[node.gates])
            case nodes.Route():
                correction, factors = map(self._store.optional, (node.bias, node.routing.factors))
                return routing.route(tensors[node.logits], node.routing, correction, factors)
            case nodes.RouteByToken():
                token_ids = self.named[StepInput.TOKEN_IDS]
                return routing.route_by_token(
                    tensors[node.logits], node.routing, vectors[node.table], token_ids
                )
            case nodes.MixExperts():
                return self._mix_experts(
                    tensors[node.x], tensors[node.routes], node.experts, tensors.optional(node.slots)
                )
            case nodes.SelectRows():
                return tensors[node.x][self.named[node.indexes] + node.shift]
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

    def _adapt(self, y: Tensor, x: Tensor, slots: Tensor, site: AdapterSite) -> Tensor:
        directory, pool = self._store.vectors[site.directory], self._store.vectors[site.pool]
        return adapters.adapt(y, x, slots, directory, pool, site.number)

    def _linear_by_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = x.reshape(len(x), matrix.heads, -1)
        multiplied = self._store.matrices[matrix].multiply_by_head(heads[:, :, : matrix.inputs])
        return torch.cat([multiplied, heads[:, :, matrix.inputs :]], dim=2).flatten(1)

    def _rotate(self, node: nodes.Rotate, x: Tensor) -> Tensor:
        positions = (self.named[StepInput.POSITIONS] - node.shift).clamp(min=0)
        rows = slice(len(x)) if is_by_row(node.rotary) else positions
        cos, sin = self.position_tables[node.rotary][rows, None].chunk(2, dim=2)  # [tokens, 1, pairs]
        sin = -sin if node.backwards else sin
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
        ahead, behind = (
            self.named[name] if name else None for name in (node.scoring.ahead, node.scoring.behind)
        )
        q = tensors[node.q]
        return attention.paged_attention(node, q, cache, self._spans, cache_rows, alibi, sinks, ahead, behind)

    def _convolve(self, node: nodes.Convolve, x: Tensor) -> Tensor:
        taps, bias = self._store.vectors[node.taps], self._store.optional(node.bias)
        results = [
            recurrent.convolve(x[rows], state, taps, bias, node.is_activated)
            for rows, state in self._states(node.state)
        ]
        return torch.cat(results).to(x.dtype)

    def _recur(self, node: nodes.Recur, qkv: Tensor, gates: Tensor) -> Tensor:
        rates = self._store.vectors[node.rates]
        offsets = self._store.vectors[node.offsets]
        results = [
            recurrent.recur(qkv[rows], gates[rows], state, rates, offsets, node.heads)
            for rows, state in self._states(node.state)
        ]
        return torch.cat(results).to(qkv.dtype)

    def _scan(self, node: nodes.Scan, qkv: Tensor, gates: Tensor) -> Tensor:
        learnt = [self._store.vectors[each] for each in (node.rates, node.offsets, node.skips)]
        results = [
            recurrent.scan(node, qkv[rows], gates[rows], state, learnt)
            for rows, state in self._states(node.state)
        ]
        return torch.cat(results).to(qkv.dtype)

    def _states(self, spec: LayerState) -> Iterator[tuple[slice, Tensor]]:
        """Gives runs of each sequence's rows, and the state before them, which the caller then advances."""
        first, copies = 0, self._inputs.named[StepInput.STATE_COPIES].numpy()[:, 0]
        for span in self._spans:
            state = self.caches[spec][int(self._inputs.block_tables[RECURRENT][span.slot, 0])]
            if not span.start:
                state.zero_()
            end = first + span.tokens
            for last in sorted({end - 1, *(first + copies[first:end].nonzero()[0]).tolist()}):
                yield slice(first, last + 1), state
                if block := int(copies[last]):
                    self.caches[spec][block] = state
                first = last + 1

    def _sparse(
        self, node: nodes.Pool | nodes.SelectEntries | nodes.AttendSparse, tensors: Tensors
    ) -> Tensor:
        results, first_row = [], 0
        for span in self._spans:
            own = Tensors({x.tensor: tensors.held[x.tensor][first_row:][: span.tokens] for x in node.inputs})
            results.append(self._sparse_of_span(node, own, span))
            first_row += span.tokens
        return torch.cat(results).to(torch.float32 if node.out.float32 else self._store.compute_dtype)

    def _sparse_of_span(
        self, node: nodes.Pool | nodes.SelectEntries | nodes.AttendSparse, tensors: Tensors, span: Span
    ) -> Tensor:
        def history(new: nodes.Value, spec: EntryCache) -> sparse.History:
            table = self._inputs.block_tables[spec.group][span.slot]
            return sparse.History.after_writing(
                tensors[new], spec, self.caches[spec], span, table, self._inputs.block_size
            )

        own = range(span.start, span.start + span.tokens)
        if isinstance(node, nodes.Pool):
            return sparse.pool(node, history(node.x, node.earlier), own, self._store.optional(node.biases))
        positions, q = torch.arange(own.start, own.stop, device=self.device), tensors[node.q]
        if isinstance(node, nodes.SelectEntries):
            weights = tensors.optional(node.weights)
            return sparse.select_entries(node, history(node.k, node.cache), positions, q, weights)
        histories = [history(*each) for each in node.writes]
        sinks = self._store.optional(node.scoring.sinks)
        return sparse.attend_sparse(node, histories, positions, q, tensors.optional(node.selected), sinks)

    def _mix_experts(self, x: Tensor, routes: Tensor, experts: Experts, slots: Tensor | None) -> Tensor:
        chosen, weights = routes.chunk(2, dim=1)
        total = torch.zeros_like(x, dtype=torch.float32)
        for number in chosen.long().unique().tolist():
            if 0 <= (local := number - experts.first) < len(experts.downs):
                rows, choices = (chosen == number).nonzero(as_tuple=True)
                gate_and_up, down = experts.gates_and_ups[local], experts.downs[local]
                projected = self._linear(x[rows], gate_and_up, experts.biases.get(gate_and_up))
                if slots is not None:
                    projected = self._adapt(projected, x[rows], slots[rows], experts.sites_of(local)[0])
                gate, up = experts.halves(projected)
                inner = activate(gate, experts.activation, up)
                result = self._linear(inner, down, experts.biases.get(down))
                if slots is not None:
                    result = self._adapt(result, inner, slots[rows], experts.sites_of(local)[1])
                total[rows] += result * weights[rows, choices, None]
        return total.to(x.dtype)


def activate(x: Tensor, function: Activation, times: Tensor | None) -> Tensor:
    if isinstance(function, Clamped):
        assert times is not None
        x = x.clamp(max=function.limit)
        times = times.clamp(-function.limit, function.limit)
        return x * (function.slope * x).sigmoid() * (times + function.offset)
    y = ACTIVATIONS[function](x)
    return y if times is None else (y * times).to(times.dtype)
