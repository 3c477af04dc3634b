"""Runs a block op by op, each op on all calibration tokens before the next.

So a product's inputs are all there when it is reached. Its weights are rounded then, and the rest of the
block sees what the rounded weights give. One pass does it all, for every family.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.reference.backend import ReferenceBackend
from shardline.distributed.collectives import Alone
from shardline.graph.interface import (
    BLOCK_TOKENS,
    RECURRENT,
    Capacity,
    Experts,
    LayerCache,
    Ops,
    Rows,
    StepInputs,
)
from shardline.graph.trace import Recorder, Trace, matrices_of, vectors_of
from shardline.layers import Layer
from shardline.models.decoder import Decoder, Fed, run_layers, unchanged
from shardline.quantize.embedding_rows import look_up
from shardline.quantize.layer_writer import Effect, LayerWriter, Tools
from shardline.quantize.layers import DecoderLayer, dense_slices
from shardline.quantize.spill import Kept
from shardline.weights.handles import Matrix, Vector, Weight

# Samples are worked on together up to so many tokens, and an expert's rows from so many.
CHUNK_TOKENS = 512


@dataclass(frozen=True)
class Chunks:
    """The activations of all calibration tokens."""

    parts: Sequence[Kept]


@dataclass
class Carried:
    """What a block may need beside the last one's results."""

    side: Chunks
    # For each cache that later blocks read: its keys and values, once they are known.
    shared: dict[LayerCache, list[Chunks]]


class CalibrationPass:
    """`Ops` over `Chunks`. An op that has no matrix runs on each chunk as the reference does it."""

    def __init__(
        self, plain: Ops, block: DecoderLayer, writer: LayerWriter, tools: Tools, carried: Carried
    ) -> None:
        self._plain = plain
        self._block = block
        self._writer = writer
        self._shared = carried.shared
        self._matmuls, self._keep = tools.matmuls, tools.spill.keep
        self._has_latent = any(node.op == "linear_by_head" for node in block.nodes)
        self._latent, self._by_head = Chunks([]), dict[str, Effect]()

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._on_each, getattr(self._plain, op))

    def all_reduce(self, x: Chunks) -> Chunks:
        return x

    def columns(self, x: Chunks, widths: Sequence[int]) -> list[Chunks]:
        def view(part: Kept, index: int, first_row: int = 0) -> Tensor:
            return part(first_row).narrow(1, sum(widths[:index]), widths[index])

        return [Chunks([partial(view, part, index) for part in x.parts]) for index in range(len(widths))]

    def rms_norm(self, x: Chunks, weight: Vector, epsilon: float) -> Chunks:
        normed = self._on_each(self._plain.rms_norm, x, weight, epsilon)
        if self._has_latent:
            self._latent = normed
        return normed

    def attend(
        self, q: Chunks, k: Chunks | None, v: Chunks | None, cache: LayerCache, *others: object
    ) -> Chunks:
        if k and v and cache in self._shared:
            self._shared[cache] = [k, v]
        return self._on_each(self._plain.attend, q, *self._shared.get(cache, (k, v)), cache, *others)

    def linear(self, x: Chunks, matrix: Matrix, bias: Vector | None) -> Chunks:
        effects = self._writer.round(matrix, x.parts)
        names = self._block.names
        pieces = [(names.module_of(part.tensor), part.outputs) for part in dense_slices(matrix)]

        def product(x: Tensor) -> Tensor:
            results = {name: self._apply(x, effect) for name, effect in effects.items()}
            columns = [results[name][:, rows.start : rows.stop] for name, rows in pieces]
            y = columns[0] if len(columns) == 1 else torch.cat(columns, dim=1)
            return y if bias is None else y.add_(self._plain.to_torch(bias))

        return self._on_each(product, x)

    def linear_by_head(self, x: Chunks, matrix: Matrix) -> Chunks:
        """The heads' matrices come from a module that others apply to the latent, the last thing normed."""
        (module,) = self._block.names.modules(matrix)
        if module.name not in self._by_head:
            self._by_head = self._writer.round(matrix, self._latent.parts, prepared=False)
        whole = torch.cat([weights() for _, weights in self._by_head[module.name]])
        weights = torch.stack(
            [
                whole[part.inputs].T if part.transposed else whole[part.outputs]
                for part in dense_slices(matrix)
            ]
        )

        def product(x: Tensor) -> Tensor:
            heads = x.reshape(len(x), matrix.heads, -1)
            matmuls = torch.einsum("rhi,hoi->rho", heads[:, :, : matrix.inputs], weights)
            return torch.cat([matmuls, heads[:, :, matrix.inputs :]], dim=2).flatten(1)

        return self._on_each(product, x)

    def experts(self, x: Chunks, routes: Chunks, experts: Experts) -> Chunks:
        choices = [part().chunk(2, dim=1) for part in routes.parts]
        # For each chunk and expert: the rows that chose it, and where it stands among their choices.
        places = [
            [(chosen == number).nonzero(as_tuple=True) for number in range(len(experts.downs))]
            for chosen, _ in choices
        ]
        shares = [
            [self._keep(whole[rows]) for rows, _ in own]
            for whole, own in zip((part() for part in x.parts), places, strict=True)
        ]
        for number, (ups, down) in enumerate(zip(experts.gates_and_ups, experts.downs, strict=True)):
            counts = [len(own[number][0]) for own in places]
            batches = list(_batches(counts))
            taken = Chunks(
                [self._keep(torch.cat([shares[at][number]() for at in batch])) for batch in batches]
            )
            gate, up = self.columns(self.linear(taken, ups, experts.biases.get(ups)), [down.inputs] * 2)
            given = self.linear(self.activate(gate, experts.activation, up), down, experts.biases.get(down))
            for batch, part in zip(batches, given.parts, strict=True):
                for at, rows in zip(batch, part().split([counts[at] for at in batch]), strict=True):
                    shares[at][number] = self._keep(rows.clone())
        totals = []
        for part, (_, weights), own, results in zip(x.parts, choices, places, shares, strict=True):
            total = torch.zeros_like(part())
            for (rows, ranks), result in zip(own, results, strict=True):
                total[rows] += result() * weights[rows, ranks, None]
            totals.append(self._keep(total))
        return Chunks(totals)

    def _apply(self, x: Tensor, effect: Effect) -> Tensor:
        y = x.new_empty(len(x), effect[-1][0].stop)
        for rows, weights in effect:
            self._matmuls.apply(x, weights(), y[:, rows.start : rows.stop])
        return y

    def _on_each(self, op: Callable[..., Tensor], x: Chunks, *others: object, **named: object) -> Chunks:
        def arguments(index: int) -> Iterator[object]:
            return (each.parts[index]() if isinstance(each, Chunks) else each for each in (x, *others))

        return Chunks([self._keep(op(*arguments(index), **named)) for index in range(len(x.parts))])


def _batches(counts: Sequence[int]) -> Iterator[list[int]]:
    """The indexes of the counts that are not zero, gathered until they make a chunk."""
    batch, rows = [], 0
    for index, count in enumerate(counts):
        if count:
            batch.append(index)
            rows += count
        if batch and (rows >= CHUNK_TOKENS or index == len(counts) - 1):
            yield batch
            batch, rows = [], 0


def _samples_in_a_chunk(samples: int, length: int) -> int:
    """A divisor of their number, so that one step's positions serve every chunk."""
    return max(count for count in range(1, max(1, CHUNK_TOKENS // length) + 1) if samples % count == 0)


@dataclass
class _Stage:
    """A model that is only traced. Its runner lends the reference's ops, and a cache for one chunk."""

    layers: Sequence[Layer | Fed]
    widths: tuple[int, int] = (1, 1)

    def hidden(self, ops: Ops) -> Rows:
        x, side = (ops.from_torch(torch.empty(0, width), picked=False) for width in self.widths)
        return run_layers(self.layers, ops, x, side)

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        return hidden


def _plain_ops(
    stage: _Stage, weights: Sequence[Weight], device: torch.device, samples: int, length: int
) -> Ops:
    backend = ReferenceBackend(device, torch.float32, Alone())
    backend.load(weights, lambda count: None)
    blocks = ceil_div(length, BLOCK_TOKENS)
    groups = Trace(stage, 1).groups
    inputs = StepInputs(Capacity(samples * length, samples, length), groups)
    inputs.positions[:, 0] = torch.arange(length).repeat(samples)
    inputs.spans[:] = torch.tensor([[slot, 0, length] for slot in range(samples)])
    pools = {group: samples * (1 if group == RECURRENT else blocks) for group in groups}
    for group, table in inputs.tables.items():
        table[:] = torch.arange(pools[group]).view(samples, -1)
    runner = backend.bind(stage, inputs, pools)
    runner.read_inputs(samples * length, 0)
    return runner


def pass_through(
    block: DecoderLayer, writer: LayerWriter, tools: Tools, x: Chunks, carried: Carried, length: int
) -> Chunks:
    """Each chunk of `x` holds whole samples of this length."""
    stage = _Stage(block.layers, (block.width, block.side_width))
    samples = len(x.parts[0]()) // length
    plain = _plain_ops(stage, block.vectors(), tools.matmuls.device, samples, length)
    result: Chunks = run_layers(
        block.layers, CalibrationPass(plain, block, writer, tools, carried), x, carried.side
    )
    return result


class _Embedding:
    """`Ops` for what precedes the first block. Tables stay in the checkpoint."""

    def __init__(self, plain: Ops, samples: Tensor, device: torch.device) -> None:
        positions = torch.arange(samples.shape[1]).repeat(len(samples))
        self._plain = plain
        self._device = device
        self._indexes = {"token": samples.flatten(), "position": positions}

    def __getattr__(self, op: str) -> Any:
        return getattr(self._plain, op)

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Tensor:
        return look_up(table, self._indexes[by], torch.float32, torch.float32).to(self._device)


def embeddings(model: Decoder, tools: Tools, samples: Tensor) -> tuple[Chunks, Chunks]:
    """And the side input, which is large. Both are computed whenever they are read."""
    recorder = Recorder(1)
    device = tools.matmuls.device
    (count, length) = samples.shape
    model.side(recorder, model.embed(recorder))
    nodes = [node for node in recorder.nodes if node.op != "embed"]
    weights: list[Weight] = [*chain(*map(matrices_of, nodes)), *chain(*map(vectors_of, nodes))]
    plain = _plain_ops(_Stage([]), weights, device, 1, length)

    def compute(layer: Layer, some: Tensor, first_row: int = 0) -> Tensor:
        ops = _Embedding(plain, some, device)
        rows: Tensor = layer(ops, model.embed(ops))
        return rows[first_row:]

    chunks = samples.split(_samples_in_a_chunk(count, length))
    embedded, side = ([partial(compute, layer, some) for some in chunks] for layer in (unchanged, model.side))
    return Chunks(embedded), Chunks(side)
