"""Walks a decoder layer's nodes, and runs each on all calibration tokens before the next.

So a matmul's inputs are all there when it is reached. Its weights are quantized then, and the rest of the
layer sees what the quantized weights give. One pass both calibrates and propagates, for every family.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from shardline.backends.calibration import Float32Kernels, float32_kernels
from shardline.graph import nodes
from shardline.graph.attributes import Experts
from shardline.graph.cache import LayerCache
from shardline.graph.execution import HostNode, Tensors, run_node
from shardline.graph.graph import Graph
from shardline.graph.inputs import Rows, StepInput
from shardline.graph.liveness import Liveness
from shardline.graph.nodes import Node, TensorSpec, Value
from shardline.graph.trace import Tracer
from shardline.models.decoder import Decoder
from shardline.quantize.embedding_rows import look_up
from shardline.quantize.layer_writer import Effect, LayerWriter, Tools
from shardline.quantize.layers import DecoderLayer, dense_slices
from shardline.quantize.spill import Kept
from shardline.weights.handles import Matrix, Vector, Weight

# Samples are worked on together up to so many tokens, and an expert's rows from so many.
CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Chunks:
    """The activations of all calibration tokens. Calling a part gives its `[rows, width]` tensor."""

    parts: Sequence[Kept]


@dataclass
class Carried:
    """What a layer may need beside the last one's results."""

    side: Chunks
    # For each KV cache that later layers read, this has its keys and values, once they are known. For each
    # tensor that they read, it has that alone.
    shared: dict[LayerCache | TensorSpec, list[Chunks]]
    # `[samples, length]`: the token ids.
    tokens: Tensor


def pass_through(
    layer: DecoderLayer, writer: LayerWriter, tools: Tools, x: Chunks, carried: Carried
) -> Chunks:
    """Gives the layer's results. Each chunk of `x` holds whole samples."""
    length = carried.tokens.shape[1]
    samples = len(x.parts[0]()) // length
    kernels = float32_kernels(layer.graph, layer.vectors(), tools.matmuls.device, samples, length)
    return CalibrationPass(layer, kernels, writer, tools, carried).run(x)


class CalibrationPass:
    def __init__(
        self,
        layer: DecoderLayer,
        kernels: Float32Kernels,
        writer: LayerWriter,
        tools: Tools,
        carried: Carried,
    ) -> None:
        self._layer = layer
        self._kernels = kernels
        self._writer = writer
        self._matmuls = tools.matmuls
        self._keep = tools.spill.keep
        self._shared = carried.shared
        self._side = carried.side
        self._token_ids = carried.tokens.flatten().to(tools.matmuls.device)
        self._held: dict[TensorSpec, Chunks] = {layer.side.tensor: carried.side}
        self._held |= {tensor: carried.shared[tensor][0] for tensor in layer.borrowed()}
        # Under MLA, these are the latent, and the quantized weights of the module that expands it.
        self._latent = Chunks([])
        self._by_head: dict[str, Effect] = {}

    def run(self, x: Chunks) -> Chunks:
        graph = self._layer.graph
        liveness = Liveness(graph)
        self._held[self._layer.x.tensor] = x
        latents = _latents_of(graph)
        for node in graph.nodes:
            self._held[node.out] = self._compute(node)
            if node.out in self._shared:
                self._shared[node.out] = [self._held[node.out]]
            if node.out in latents:
                self._latent = self._held[node.out]
            for dead in liveness.dead_after[node]:
                self._held.pop(dead, None)
        return self._read(graph.entry_points["hidden"].result)

    def _compute(self, node: Node) -> Chunks:
        match node:
            case nodes.Linear():
                return self._linear(self._read(node.x), node.matrix, node.bias)
            case nodes.LinearByHead():
                return self._linear_by_head(self._read(node.x), node.matrix)
            case nodes.MixExperts():
                return self._mix_experts(self._read(node.x), self._read(node.routes), node.experts)
            case nodes.Attend() if node.cache in self._shared:
                return self._attend_to_shared(node)
        return self._on_kernels(node, {value.tensor: self._held[value.tensor] for value in node.inputs})

    def _read(self, value: Value) -> Chunks:
        def columns(part: Kept, first_row: int = 0) -> Tensor:
            return part(first_row).narrow(1, value.start, value.width)

        whole = self._held[value.tensor]
        return (
            whole if value == value.tensor.whole else Chunks([partial(columns, part) for part in whole.parts])
        )

    def _on_kernels(self, node: Node, inputs: dict[TensorSpec, Chunks]) -> Chunks:
        """Runs a node that has no matrix, chunk by chunk."""
        results = []
        # A node without inputs goes by the tokens alone.
        inputs = inputs or {self._layer.side.tensor: self._side}
        all_parts = list(zip(*(chunks.parts for chunks in inputs.values()), strict=True))
        for chunk, parts in enumerate(all_parts):
            tensors = Tensors({tensor: part() for tensor, part in zip(inputs, parts, strict=True)})
            if isinstance(node, nodes.RouteByToken | HostNode):
                self._kernels.named[StepInput.TOKEN_IDS] = self._token_ids.chunk(len(all_parts))[chunk]
            run_node(node, self._kernels, tensors)
            results.append(self._keep(tensors.held[node.out]))
            del tensors
        return Chunks(results)

    def _attend_to_shared(self, node: nodes.Attend) -> Chunks:
        """The cache holds only one chunk, so a layer that reads an earlier one's must write it again."""
        if node.k and node.v:
            self._shared[node.cache] = [self._read(node.k), self._read(node.v)]
        keys, values = self._shared[node.cache]
        k = TensorSpec(Rows.TOKENS, node.cache.heads * node.cache.key_dim)
        v = TensorSpec(Rows.TOKENS, node.cache.heads * node.cache.value_dim)
        writing = replace(node, k=k.whole, v=v.whole)
        return self._on_kernels(writing, {node.q.tensor: self._held[node.q.tensor], k: keys, v: values})

    def _linear(self, x: Chunks, matrix: Matrix, bias: Vector | None) -> Chunks:
        effects = self._writer.quantize(matrix, x.parts)
        names = self._layer.names
        pieces = [(names.module_of(piece.tensor), piece.outputs) for piece in dense_slices(matrix)]

        def multiply(chunk: Tensor) -> Tensor:
            results = {name: self._apply(chunk, effect) for name, effect in effects.items()}
            columns = [results[name][:, outputs.start : outputs.stop] for name, outputs in pieces]
            y = columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)
            return y.add_(self._kernels.read_vector(bias)) if bias else y

        return self._on_each(multiply, x)

    def _linear_by_head(self, x: Chunks, matrix: Matrix) -> Chunks:
        """The heads' matrices come from a module that other engines apply to the latent."""
        (module,) = self._layer.names.modules(matrix)
        if module.name not in self._by_head:
            self._by_head = self._writer.quantize(matrix, self._latent.parts, prepared=False)
        whole = torch.cat([weights() for _, weights in self._by_head[module.name]])
        heads = [
            whole[head.inputs].T if head.transposed else whole[head.outputs] for head in dense_slices(matrix)
        ]
        weights = torch.stack(heads)  # [heads, outputs, inputs]

        def multiply(chunk: Tensor) -> Tensor:
            by_head = chunk.reshape(len(chunk), matrix.heads, -1)
            multiplied = torch.einsum("rhi,hoi->rho", by_head[:, :, : matrix.inputs], weights)
            return torch.cat([multiplied, by_head[:, :, matrix.inputs :]], dim=2).flatten(1)

        return self._on_each(multiply, x)

    def _mix_experts(self, x: Chunks, routes: Chunks, experts: Experts) -> Chunks:
        choices = [part().chunk(2, dim=1) for part in routes.parts]
        # For each chunk and expert, this has the rows that chose it, and where it stands among their choices.
        members = [
            [(chosen == number).nonzero(as_tuple=True) for number in range(len(experts.downs))]
            for chosen, _ in choices
        ]
        # For each chunk and expert, this has first those rows of `x`, and later the expert's results for
        # them.
        shares = [
            [self._keep(chunk[rows]) for rows, _ in own]
            for chunk, own in zip((part() for part in x.parts), members, strict=True)
        ]
        for number in range(len(experts.downs)):
            counts = [len(own[number][0]) for own in members]
            batches = list(_batches(counts))
            taken = Chunks(
                [self._keep(torch.cat([shares[at][number]() for at in batch])) for batch in batches]
            )
            for batch, part in zip(batches, self._expert(taken, experts, number).parts, strict=True):
                for at, rows in zip(batch, part().split([counts[at] for at in batch]), strict=True):
                    shares[at][number] = self._keep(rows.clone())
        totals = []
        for part, (_, weights), own, results in zip(x.parts, choices, members, shares, strict=True):
            total = torch.zeros_like(part())
            for (rows, ranks), result in zip(own, results, strict=True):
                total[rows] += result() * weights[rows, ranks, None]
            totals.append(self._keep(total))
        return Chunks(totals)

    def _expert(self, x: Chunks, experts: Experts, number: int) -> Chunks:
        gate_and_up, down = experts.gates_and_ups[number], experts.downs[number]
        ops = Tracer()
        both = ops.placeholder(gate_and_up.outputs)
        ops.gate(both, experts)
        (gating,) = ops.take_nodes()
        inner = self._on_kernels(
            gating, {both.tensor: self._linear(x, gate_and_up, experts.biases.get(gate_and_up))}
        )
        return self._linear(inner, down, experts.biases.get(down))

    def _apply(self, x: Tensor, effect: Effect) -> Tensor:
        y = x.new_empty(len(x), effect[-1][0].stop)
        for outputs, weights in effect:
            self._matmuls.apply(x, weights(), y[:, outputs.start : outputs.stop])
        return y

    def _on_each(self, function: Callable[[Tensor], Tensor], x: Chunks) -> Chunks:
        return Chunks([self._keep(function(part())) for part in x.parts])


def _latents_of(graph: Graph) -> set[TensorSpec]:
    """Gives MLA's latents. Under sparse attention, one is the first part of a cache's entry."""
    entries = {node.new.tensor for node in graph.nodes if isinstance(node, nodes.AttendSparse)}
    return {
        *(x.v.tensor for x in graph.nodes if isinstance(x, nodes.Attend) and x.cache.latent and x.v),
        *(x.parts[0].tensor for x in graph.nodes if isinstance(x, nodes.Concatenate) and x.out in entries),
    }


def _batches(counts: Sequence[int]) -> Iterator[list[int]]:
    """Gives the indexes of the counts that are not zero, gathered until they make a chunk."""
    batch, rows = [], 0
    for index, count in enumerate(counts):
        if count:
            batch.append(index)
            rows += count
        if batch and (rows >= CHUNK_TOKENS or index == len(counts) - 1):
            yield batch
            batch, rows = [], 0


def embeddings(model: Decoder, tools: Tools, samples: Tensor) -> tuple[Chunks, Chunks]:
    """Gives the first layer's input and the side input. Both are computed whenever they are read."""
    ops = Tracer()
    embedded = model.embed(ops)
    embedding_nodes = ops.take_nodes()
    side = model.side(ops, embedded)
    all_nodes = (*embedding_nodes, *ops.take_nodes())
    # The tables stay in the checkpoint.
    computed = [node for node in all_nodes if not isinstance(node, nodes.Embed)]
    weights: list[Weight] = [matrix for node in computed for matrix in node.matrices]
    weights += [vector for node in computed for vector in node.vectors]
    count, length = samples.shape
    device = tools.matmuls.device
    graph = Graph.of_nodes(all_nodes, side)
    kernels = float32_kernels(graph, weights, device, 1, length)
    liveness = Liveness(graph)

    def compute(wanted: Sequence[Node], result: Value, chunk: Tensor, first_row: int = 0) -> Tensor:
        positions = torch.arange(length).repeat(len(chunk))
        indexes = {StepInput.TOKEN_IDS: chunk.flatten(), StepInput.POSITIONS: positions}
        tensors = Tensors()
        for node in wanted:
            if isinstance(node, nodes.Embed):
                tensors.held[node.out] = look_up(node.table, indexes[node.indexes]).to(device)
            else:
                run_node(node, kernels, tensors)
            for dead in liveness.dead_after[node]:
                if dead is not result.tensor:
                    del tensors.held[dead]
        return tensors[result][first_row:]

    chunks = samples.split(_samples_in_a_chunk(count, length))
    return (
        Chunks([partial(compute, embedding_nodes, embedded, chunk) for chunk in chunks]),
        Chunks([partial(compute, all_nodes, side, chunk) for chunk in chunks]),
    )


def _samples_in_a_chunk(samples: int, length: int) -> int:
    """Gives a divisor of their number, so that one step's positions serve every chunk."""
    return max(count for count in range(1, max(1, CHUNK_TOKENS // length) + 1) if samples % count == 0)
