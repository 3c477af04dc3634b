"""Cuts an adapter into the parts that one rank holds. `graph/adapter_parts.py` says what a part computes.

Only shapes are looked at here. A part's arrays are calls, which read the weights when it is loaded.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from shardline.adapters.files import Adapter, Module
from shardline.adapters.pairs import Finder, Pair, read
from shardline.adapters.tables import HIDDEN_LOGIT, Table
from shardline.adapters.targets import Kind, Target
from shardline.graph.adapter_parts import WHOLE
from shardline.weights.checkpoint import OutputShard
from shardline.weights.handles import dense_pieces
from shardline.weights.sources.source import StoredTensor

Array = Callable[[], Tensor]
# A saved module is cut into parts of about so many weights, which threads then share.
WHOLE_PART_WEIGHTS = 1 << 19
EXPERT_MODULE = re.compile(r"(.*)\.(\d+)\.\w+")


@dataclass(frozen=True)
class Dora:
    """DoRA multiplies each output by its magnitude, over the norm of its row of the changed weights."""

    magnitudes: Array
    # Gives this rank's sums of squares, from the part's `A` and `B`.
    squares: Callable[[Tensor, Tensor], Tensor]
    # Whether other ranks have the rest of each row.
    is_split: bool
    base_bias: Array | None


@dataclass(frozen=True)
class Part:
    first: int
    count: int
    rank: int
    # The number of all its arrays' elements.
    elements: int
    a: Array | None = None
    b: Array | None = None
    gain: Array | None = None
    offset: Array | None = None
    dora: Dora | None = None


@dataclass(frozen=True)
class Cut:
    parts: dict[Target, list[Part]]
    # How many token ids the adapter has, or 0 if it changes no table's size.
    vocabulary: int
    # The names of the targets that it changes, on this rank or another.
    names: set[str]

    @property
    def elements(self) -> int:
        return sum(part.elements for parts in self.parts.values() for part in parts)

    @property
    def part_count(self) -> int:
        return sum(map(len, self.parts.values()))

    @property
    def rank(self) -> int:
        return max((sum(max(part.rank, 0) for part in parts) for parts in self.parts.values()), default=0)


def cut(adapter: Adapter, targets: Sequence[Target]) -> Cut:
    """Refuses an adapter that has a tensor with no place in the model."""
    finder, parts, names = Finder(adapter), {}, set()
    tables = {target: Table.of(finder, target) for target in targets if target.kind is not Kind.MATMUL}
    for target in targets:
        table = tables.get(target)
        own = _of_table(target, table) if table else _of_matmul(finder, target)
        if found := list(own):
            parts[target] = found
        if found or (table and table.is_changed):
            names |= target.names
    names |= _check_all_used(finder, targets)
    sizes = {target.kind: table.size for target, table in tables.items() if table.is_changed}
    vocabulary = max(sizes.values(), default=0)
    for target, table in tables.items():
        if table.size < vocabulary and vocabulary > table.base_size and target.kind is not Kind.ADDED_MASK:
            name = target.origin.shards[0].module
            complaint = f"has {vocabulary} tokens, but its `{name}` has rows for only {table.size}"
            raise adapter.problem(name, complaint, "Save it with both its embedding and its head")
    return Cut(parts, vocabulary, names)


def _check_all_used(finder: Finder, targets: Sequence[Target]) -> set[str]:
    """Passes over the experts that other ranks hold, and gives the names of their stacks."""
    local = {(target.expert.stack, target.expert.number) for target in targets if target.expert}
    counts = {target.expert.stack: target.expert.count for target in targets if target.expert}
    stacks = set()
    for name, module in finder.adapter.modules.items():
        expert = EXPERT_MODULE.fullmatch(name)
        if expert and int(expert[2]) < counts.get(expert[1], 0) and (expert[1], int(expert[2])) not in local:
            stacks.add(expert[1])
            continue
        for tensor in module.tensors.values():
            if tensor.name not in finder.used:
                complaint = f"has `{tensor.name}`, which belongs to no module that adapters can change here"
                hint = "Check that this is its base model. If so, merge it with PEFT's `merge_and_unload()`"
                raise finder.adapter.problem(tensor.name, complaint, hint)
    return stacks


def _of_matmul(finder: Finder, target: Target) -> Iterator[Part]:
    """Neighbouring shards of one module, such as a fused one's heads, share their `A`."""
    first, index = 0, 0
    for place, (name, run) in enumerate(groupby(target.origin.shards, lambda shard: shard.module)):
        shards = list(run)
        columns = _Columns(target, shards, first, slice(index, index + len(shards)))
        module = finder.adapter.modules.get(name)
        yield from _of_module(finder, module, columns) if module else _of_stack(finder, columns, place)
        first, index = first + columns.count, index + len(shards)


@dataclass(frozen=True)
class _Columns:
    """The outputs of a target that come from one module."""

    target: Target
    shards: Sequence[OutputShard]
    first: int
    # These are their places among the matrix's slices.
    slices: slice

    @property
    def rows(self) -> list[range]:
        return [shard.local for shard in self.shards]

    @property
    def count(self) -> int:
        return sum(map(len, self.rows))

    def low_rank(self, pair: Pair, rows: Sequence[range], offset: Array | None, dora: Dora | None) -> Part:
        inputs = self.target.origin.local
        vectors = 2 if dora else 1 if offset else 0
        elements = pair.rank * len(inputs) + (pair.rank + vectors) * self.count
        a, b = partial(pair.down, inputs), partial(pair.up, rows)
        return Part(self.first, self.count, pair.rank, elements, a, b, offset=offset, dora=dora)

    def entries(self, vector: StoredTensor) -> Tensor:
        return torch.cat([read(vector, columns=rows)[0] for rows in self.rows])

    def base_bias(self) -> Tensor:
        bias = self.target.bias
        return bias.load()[self.first :][: self.count] if bias else torch.zeros(self.count)

    def squares(self, a: Tensor, b: Tensor) -> Tensor:
        squares, done = torch.zeros(self.count), 0
        for base in self.target.matrix.slices[self.slices]:
            for output, first_input, piece in dense_pieces(base):
                rows = slice(done + output, done + output + len(piece))
                changed = piece + b[:, rows].T @ a[:, first_input : first_input + piece.shape[1]]
                squares[rows] += changed.square().sum(1)
            done += len(base.outputs)
        return squares


def _of_module(finder: Finder, module: Module, columns: _Columns) -> Iterator[Part]:
    origin, outputs = columns.target.origin, columns.shards[0].size
    pair = finder.pair(module, outputs, origin.inputs)
    saved_bias = finder.take(module, "bias", (outputs,))
    pair_bias = finder.take(module, "B bias", (outputs,)) if pair else None
    # Of the ranks that share a module's inputs, the first adds its bias.
    adds_bias = origin.local.start == 0

    if not pair and (saved := finder.take(module, "weight", (outputs, origin.inputs))):
        yield from _saved_module(columns, saved, saved_bias if adds_bias else None)
        return

    def offset() -> Tensor:
        change = (
            columns.entries(saved_bias) - columns.base_bias() if saved_bias else torch.zeros(columns.count)
        )
        return change + pair.scale * columns.entries(pair_bias) if pair and pair_bias else change

    own_offset = offset if adds_bias and (saved_bias or pair_bias) else None
    if not pair:
        if own_offset:
            yield Part(columns.first, columns.count, 0, columns.count, offset=own_offset)
        return
    dora = None
    if magnitude := finder.magnitude(module, outputs):
        base_bias = columns.base_bias if columns.target.bias else None
        is_split = len(origin.local) < origin.inputs
        dora = Dora(partial(columns.entries, magnitude), columns.squares, is_split, base_bias)
    yield columns.low_rank(pair, columns.rows, own_offset, dora)


def _saved_module(columns: _Columns, saved: StoredTensor, bias: StoredTensor | None) -> Iterator[Part]:
    inputs, first = columns.target.origin.local, columns.first
    for rows in (some for whole in columns.rows for some in _pieces(whole, len(inputs))):
        offset = partial(read, bias, columns=rows) if bias else None
        elements = len(rows) * (len(inputs) + 1)
        yield Part(first, len(rows), WHOLE, elements, partial(read, saved, rows, inputs), offset=offset)
        first += len(rows)


def _of_stack(finder: Finder, columns: _Columns, place: int) -> Iterator[Part]:
    """`place` is 1 for the up projection that follows a gate."""
    expert, origin, shard = columns.target.expert, columns.target.origin, columns.shards[0]
    if not expert:
        return
    is_gated = columns.target.node.experts.is_gated  # type: ignore[attr-defined]
    inner, hidden = (origin.inputs, shard.size) if expert.is_down else (shard.size, origin.inputs)
    if pair := finder.stacked_pair(expert, is_gated, inner, hidden):
        start, stop = shard.local.start, shard.local.stop
        rows = range(place * inner + start, place * inner + stop)
        if expert.is_interleaved and not expert.is_down:
            rows = range(2 * start + place, 2 * stop - 1 + place, 2)
        yield columns.low_rank(pair, [rows], None, None)


def _of_table(target: Target, table: Table) -> Iterator[Part]:
    local, width, base_size = target.origin.shards[0].local, target.origin.inputs, table.base_size
    added = range(base_size, table.size)
    if target.kind is Kind.ADDED_MASK:
        yield from [_constant(0, len(added), 0.0)] if added else []
        return
    if target.kind is Kind.ADDED_LOGITS:
        local = added
    elif target.kind is Kind.EMBEDDING and local.stop == base_size:
        # The last rank has the added tokens.
        local = range(local.start, max(base_size, table.size))
    # A matmul counts its own outputs, and a look-up all tokens.
    start = 0 if target.kind is Kind.EMBEDDING else local.start
    for run in table.replaced:
        for rows in _pieces(range(max(run.start, local.start), min(run.stop, local.stop)), width):
            yield Part(rows.start - start, len(rows), WHOLE, len(rows) * width, partial(table.rows, rows))
    if (pair := table.pair) and not table.replaced and local:
        elements = pair.rank * (len(local) + width)
        down, up = partial(pair.down, range(width)), partial(pair.up, [local])
        a, b = (lambda: up().T, down) if target.kind is Kind.EMBEDDING else (down, up)
        yield Part(local.start - start, len(local), pair.rank, elements, a, b)
    # A padded vocabulary may have been cut down to the tokenizer's size.
    if target.kind is Kind.HEAD and (dropped := range(max(table.size, local.start), local.stop)):
        yield _constant(dropped.start - start, len(dropped), HIDDEN_LOGIT)


def _constant(first: int, count: int, value: float) -> Part:
    gain, offset = (partial(torch.full, [count], each) for each in (-1.0, value))
    return Part(first, count, 0, 2 * count, gain=gain, offset=offset)


def _pieces(rows: range, width: int) -> Iterator[range]:
    step = max(1, WHOLE_PART_WEIGHTS // width)
    return (rows[first : first + step] for first in range(0, len(rows), step))
