"""Turns a node into the kernels' own ops. Their builders in `kernels/src/ops` list each one's arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline.backends.native.fusion import NO_EPILOGUE, AllReduceWithResidual, LinearWithEpilogue
from shardline.backends.native.kv_cache import KvCache
from shardline.backends.native.library import Machine, Program
from shardline.backends.native.store import Packed, Store
from shardline.graph import nodes
from shardline.graph.attributes import Activation, AdapterSite, Clamped
from shardline.graph.cache import EntryCache, LayerState
from shardline.graph.execution import Tensors
from shardline.graph.inputs import Rows, StepInput, StepInputs
from shardline.graph.positions import PositionTables, is_by_row
from shardline.weights.handles import Matrix, Vector


class Emitter:
    """Appends ops to a program. When it runs, they take its count of these `rows`."""

    def __init__(self, program: Program, store: Store, rows: Rows) -> None:
        self._program = program
        self._store = store
        self._rows = rows

    def push(
        self,
        op: str,
        arrays: Sequence[Tensor | Vector | None],
        numbers: Sequence[float] = (),
        programs: Sequence[Program] = (),
    ) -> None:
        """Optional arrays that are `None` are left out."""
        given = [array for array in arrays if array is not None]
        tensors = [self._store.vectors[array] if isinstance(array, Vector) else array for array in given]
        self._program.push(op, tensors, numbers, self._rows is Rows.LOGITS, programs)

    def linear(self, out: Tensor, x: Tensor, matrix: Matrix, bias: Vector | None) -> None:
        for packed in self._store.matrices[matrix]:
            columns = slice(packed.first, packed.first + packed.outputs)
            self.matmul(packed, [out[:, columns], x, self._store.vectors[bias][:, columns] if bias else None])

    def matmul(
        self, packed: Packed, operands: Sequence[Tensor | Vector | None], epilogue: int = NO_EPILOGUE
    ) -> None:
        if packed.is_quantized:
            may_quantize_activations = self._store.dtype != torch.float32
            numbers = [*packed.numbers, may_quantize_activations, epilogue]
            self.push(f"linear{packed.op_suffix}", [*packed.arrays, *operands], numbers)
        else:
            self.push("linear", [*packed.arrays, *operands], [epilogue])

    def adapt(
        self, out: Tensor, y: Tensor | None, x: Tensor, slots: Tensor, site: AdapterSite, blank: float = 0.0
    ) -> None:
        self.push("adapt", [site.pool, site.directory, out, slots, x, y], [site.number, blank])

    def activate(self, out: Tensor, x: Tensor, function: Activation, times: Tensor | None) -> None:
        if isinstance(function, Clamped):
            self.push("clamped", [out, x, times], [function.slope, function.limit, function.offset])
        else:
            self.push(function, [out, x, times])


class Lowering:
    """Holds what ops use beside their nodes: the weights, the KV cache, position tables and step inputs."""

    def __init__(
        self, machine: Machine, store: Store, cache: KvCache, tables: PositionTables, inputs: StepInputs
    ) -> None:
        self.machine = machine
        self.store = store
        self.cache = cache
        self.position_tables = tables
        self.inputs = inputs
        self._row_numbers = torch.arange(inputs.capacity.tokens, dtype=torch.int32).view(-1, 1)

    def lower(self, node: nodes.Node, tensors: Tensors, program: Program) -> None:
        """`tensors` must hold the node's outputs and temporaries too, since the program writes into them."""
        emit = Emitter(program, self.store, node.out.rows)
        out = tensors.held[node.out]
        match node:
            case nodes.Embed():
                (packed,) = self.store.matrices[node.table]
                arrays = [*packed.arrays, out, self.inputs.named[node.indexes]]
                numbers = [*packed.numbers, node.first, node.table.outputs]
                emit.push(f"embed{packed.op_suffix}", arrays, numbers)
            case nodes.LookUp():
                table = self.position_tables[node.table][:, node.first : node.first + node.out.width]
                emit.push("pick", [out, table, self.inputs.named[node.indexes]])
            case nodes.Adapt():
                x = tensors[node.x] if node.x else self.inputs.named[StepInput.TOKEN_IDS]
                emit.adapt(out, tensors.optional(node.y), x, tensors[node.slots], node.site, node.blank)
            case nodes.Clamp():
                emit.push("clamp", [out, tensors[node.x], node.bounds])
            case nodes.Linear():
                emit.linear(out, tensors[node.x], node.matrix, node.bias)
            case LinearWithEpilogue():
                (packed,) = self.store.matrices[node.matrix]
                operands = [out, tensors[node.x], tensors.optional(node.residual)]
                emit.matmul(packed, [*operands, node.bias], node.epilogue)
            case nodes.LinearByHead():
                self._linear_by_head(emit, out, tensors[node.x], node.matrix)
            case nodes.Add():
                emit.push("add", [out, tensors[node.a], tensors[node.b]])
            case nodes.Scale():
                emit.push("scale", [out, tensors[node.x], node.factors], [node.number])
            case nodes.ScaleByPosition():
                how, arrays = node.temperature, [out, tensors[node.x], self.inputs.named[StepInput.POSITIONS]]
                emit.push("scale_by_position", arrays, [how.growth, how.period, how.shift])
            case nodes.Concatenate():
                for part, columns in zip(
                    node.parts, out.split([x.width for x in node.parts], 1), strict=True
                ):
                    # Scaling by 1 is a copy.
                    emit.push("scale", [columns, tensors[part]], [1])
            case nodes.DotRuns():
                emit.push("dot_runs", [out, tensors[node.a], tensors[node.b]], [node.run, node.first])
            case nodes.NormRuns():
                operands = [out, tensors[node.x], tensors[node.squares]]
                emit.push("norm_runs", [*operands, node.weight], [node.run, node.first, node.epsilon])
            case nodes.MixStreams():
                emit.push("mix_streams", [out, tensors[node.x], tensors.optional(node.weights)], [node.dim])
            case nodes.StreamWeights():
                numbers = [node.streams, node.iterations, node.epsilon]
                emit.push("stream_weights", [out, tensors[node.logits], node.scales, node.bases], numbers)
            case nodes.RmsNorm():
                emit.push("rms_norm", [out, tensors[node.x], node.weight], [node.epsilon])
            case nodes.LayerNorm():
                emit.push("layer_norm", [out, tensors[node.x], node.weight, node.bias], [node.epsilon])
            case nodes.Activate():
                emit.activate(out, tensors[node.x], node.function, tensors.optional(node.times))
            case nodes.Rotate():
                by_row = is_by_row(node.rotary)
                table_rows = self._row_numbers if by_row else self.inputs.named[StepInput.POSITIONS]
                arrays = [out, tensors[node.x], table_rows, self.position_tables[node.rotary]]
                numbers = [node.head_dim, node.first, node.rotary.adjacent, node.shift, node.backwards]
                emit.push("rotate", arrays, numbers)
            case nodes.Attend():
                self._attend(emit, node, tensors)
            case nodes.Pool():
                arrays, numbers = self._entries(tensors[node.x], node.earlier)
                emit.push("pool", [out, *arrays, node.biases], [*numbers, node.ratio, node.halves])
            case nodes.SelectEntries():
                arrays, numbers = self._entries(tensors[node.k], node.cache)
                operands = [out, *arrays, tensors[node.q], tensors.optional(node.weights)]
                emit.push("select_entries", operands, [*numbers, node.count, node.as_tokens])
            case nodes.AttendSparse():
                self._attend_sparse(emit, node, tensors)
            case nodes.Convolve():
                arrays = [*self._state(node.state), out, tensors[node.x]]
                emit.push("convolve", [*arrays, node.taps, node.bias], [node.is_activated])
            case nodes.Recur():
                arrays = [*self._state(node.state), out, tensors[node.qkv], tensors[node.gates]]
                numbers = [node.heads.group, node.heads.skipped]
                emit.push("recur", [*arrays, node.rates, node.offsets], numbers)
            case nodes.Scan():
                arrays = [*self._state(node.state), out, tensors[node.qkv], tensors[node.gates]]
                numbers = [node.heads.group, node.heads.skipped, *node.limits]
                emit.push("scan", [*arrays, node.rates, node.offsets, node.skips], numbers)
            case nodes.RouteByToken():
                arrays = [out, tensors[node.logits], self.inputs.named[StepInput.TOKEN_IDS]]
                numbers = [node.routing.scores, node.routing.normalize, node.routing.factor]
                emit.push("route_by_token", [*arrays, node.table], numbers)
            case nodes.Route():
                routing = node.routing
                numbers = [node.bias is not None, routing.scores, routing.groups, routing.groups_kept]
                numbers += [routing.ranked_by, routing.normalize, routing.factor]
                emit.push("route", [out, tensors[node.logits], node.bias, routing.factors], numbers)
            case nodes.MixExperts():
                self._mix_experts(emit, node, tensors)
            case nodes.SelectRows():
                emit.push("pick", [out, tensors[node.x][node.shift :], self.inputs.named[node.indexes]])
            case nodes.AllReduce():
                emit.push("all_reduce", [out, tensors[node.x]])
            case AllReduceWithResidual():
                emit.push("all_reduce", [out, tensors[node.x], tensors[node.residual]])
            case nodes.AllGather():
                emit.push("all_gather", [out, tensors[node.x]], [node.local.start])
            case _:
                raise NotImplementedError(f"the native back end has no kernel for `{type(node).__name__}`")

    def _linear_by_head(self, emit: Emitter, out: Tensor, x: Tensor, matrix: Matrix) -> None:
        heads = x.chunk(matrix.heads, 1)
        results = out.chunk(matrix.heads, 1)
        for packed, head, result in zip(self.store.matrices[matrix], heads, results, strict=True):
            emit.matmul(packed, [result[:, : packed.outputs], head[:, : matrix.inputs]])
            if head.shape[1] > matrix.inputs:
                # Scaling by 1 copies the remaining columns.
                emit.push("scale", [result[:, packed.outputs :], head[:, matrix.inputs :]], [1])

    def _attend(self, emit: Emitter, node: nodes.Attend, tensors: Tensors) -> None:
        cache, heads, scoring = node.cache, node.heads, node.scoring
        qkv = [tensors[node.q], tensors.optional(node.k), tensors.optional(node.v)]
        block_tables = self.inputs.block_tables[cache.group]
        alibi = self.position_tables[scoring.alibi] if scoring.alibi else None
        arrays = [self.cache.layers[cache], tensors.held[node.out], *qkv, self.inputs.spans]
        numbers: list[float] = list(cache.code_bits or ())
        numbers += [len(heads.queries), cache.heads, heads.group, heads.skipped]
        numbers += [scoring.scale, cache.group.window, scoring.cap, cache.latent, scoring.chunked]
        reaches = [self.inputs.named[name] for name in (scoring.ahead, scoring.behind) if name]
        emit.push("attend", [*arrays, scoring.sinks, block_tables, alibi, *reaches], numbers)

    def _attend_sparse(self, emit: Emitter, node: nodes.AttendSparse, tensors: Tensors) -> None:
        heads, sinks = node.heads, node.scoring.sinks
        arrays = [tensors.held[node.out], tensors[node.q], tensors.optional(node.selected), sinks]
        numbers: list[float] = [node.selected is not None, sinks is not None, len(node.writes)]
        numbers += [len(heads.queries), heads.group, heads.skipped, node.scoring.scale, node.latent]
        for new, cache in node.writes:
            more_arrays, more_numbers = self._entries(tensors[new], cache)
            arrays += more_arrays
            numbers += more_numbers
        emit.push("attend_sparse", arrays, numbers)

    def _entries(self, new: Tensor, cache: EntryCache) -> tuple[list[Tensor], list[float]]:
        """The arguments by which a sparse op writes and reads a cache."""
        arrays = [self.cache.layers[cache], new, self.inputs.spans, self.inputs.block_tables[cache.group]]
        return arrays, [cache.ratio, cache.group.window]

    def _state(self, state: LayerState) -> list[Tensor]:
        """The arrays by which a recurrent op finds each sequence's state."""
        tables, copies = self.inputs.block_tables[state.group], self.inputs.named[StepInput.STATE_COPIES]
        return [self.cache.layers[state], self.inputs.spans, tables, copies]

    def _mix_experts(self, emit: Emitter, node: nodes.MixExperts, tensors: Tensors) -> None:
        """Each expert is a small program of its own, which the op runs on the rows that chose it."""
        experts = node.experts
        x, gate_and_up, inner, result = (tensors.held[tensor] for tensor in node.scratch)
        gate, up = experts.halves(gate_and_up)
        programs = []
        # Without adapters, the matmuls' results are final.
        slots, projected, unadapted = None, gate_and_up, result
        if node.adapted:
            slots, projected, unadapted = (tensors.held[tensor] for tensor in node.adapted)
        for index, (up_matrix, down_matrix) in enumerate(
            zip(experts.gates_and_ups, experts.downs, strict=True)
        ):
            programs.append(Program(self.machine))
            expert = Emitter(programs[-1], self.store, Rows.TOKENS)
            expert.linear(projected, x, up_matrix, experts.biases.get(up_matrix))
            if slots is not None:
                expert.adapt(gate_and_up, projected, x, slots, experts.sites_of(index)[0])
            expert.activate(inner, gate, experts.activation, up)
            expert.linear(unadapted, inner, down_matrix, experts.biases.get(down_matrix))
            if slots is not None:
                expert.adapt(result, unadapted, inner, slots, experts.sites_of(index)[1])
        arrays = [tensors.held[node.out], tensors[node.x], tensors[node.routes], x, result]
        emit.push("experts", [*arrays, tensors.optional(node.slots), slots], [experts.first], programs)
