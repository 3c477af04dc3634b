"""Weights and one-op models that need no checkpoint."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from shardline.arithmetic import ceil_div
from shardline.backends.host_sampler import HostSampler
from shardline.backends.native.backend import NativeBackend
from shardline.backends.native.library import Machine
from shardline.backends.native.sampler import SamplingKernel
from shardline.backends.reference.backend import ReferenceBackend
from shardline.backends.reference.sampler import sample_tokens
from shardline.distributed.collectives import Alone
from shardline.graph.attributes import Scoring
from shardline.graph.cache import RECURRENT, EntryCache, LayerCache, LayerState
from shardline.graph.inputs import Capacity, StepInput
from shardline.graph.sampling import SampleRow, SamplingParams
from shardline.graph.trace import trace
from shardline.layers.attention import cache_group
from shardline.proto.shard_pb2 import Token
from shardline.weights.handles import Matrix, QuantizedSlice, Slice, Vector
from shardline.weights.quantized import CodeTile, CodeType, Quantized
from shardline.weights.sharding import ShardPlan


@dataclass(frozen=True, eq=False)
class Stored:
    values: torch.Tensor
    name = "stored"
    path = Path("memory")

    def read(self, rows, columns):
        # Pieces of an odd height, so that they start in the middle of panels and pairs.
        for first in range(0, len(rows), 7):
            some = rows[first : first + 7]
            yield first, self.values[some.start : some.stop, columns.start : columns.stop]


class Drawn(Quantized):
    """Random codes in groups of `size`, which act-order scatters."""

    def __init__(self, outputs, inputs, coding, size, scattered):
        size, scattered = coding.fp4_group or size, scattered and not coding.fp4_group
        super().__init__(Stored(None), coding.bits, size)
        random, self._coding = np.random.default_rng(outputs * inputs), coding
        self._groups = (random.permutation(inputs) if scattered else np.arange(inputs)).astype(
            np.int32
        ) // size
        grid, top = (outputs, -(-inputs // size)), 1 << coding.bits
        self.codes, self.zeros = (
            random.integers(top, size=each, dtype=np.uint8) for each in ((outputs, inputs), grid)
        )
        if coding.code_type is CodeType.FP8:
            self.codes[self.codes & 0x7F == 0x7F] = 0
        self.scales = ((random.random(grid) + 0.5) / top).astype(np.float16).astype(np.float32)
        self.factors = self.scales[:, 0] / 256
        if coding.fp4_group:
            small = torch.from_numpy(self.scales * 256).to(torch.float8_e4m3fn).float().numpy()
            self.scales = small * self.factors[:, None] * 16
            self.factors *= 16

    def groups_in_a_run(self):
        return 4 if self._coding.fp4_group else 1

    def coding(self):
        return self._coding

    def groups(self, inputs):
        return self._groups[inputs]

    def read(self, outputs, inputs, groups):
        return CodeTile(
            self.codes[outputs][:, inputs],
            self.scales[outputs][:, groups],
            self.zeros[outputs][:, groups],
            self.factors[outputs],
        )

    def meant(self):
        zeros = self.zeros[:, self._groups] if self._coding.zero is None else self._coding.zero
        return torch.from_numpy(
            (self._coding.values().numpy()[self.codes] - zeros) * self.scales[:, self._groups]
        )


class Weights:
    def __init__(self, seed=0):
        self.generator = torch.Generator().manual_seed(seed)
        self.all = []

    def matrix(self, outputs, inputs, transposed=False, scale=1.0):
        values = scale * torch.randn(outputs, inputs, generator=self.generator)
        whole = Slice(Stored(values.T if transposed else values), range(outputs), range(inputs), transposed)
        self.all.append(Matrix((whole,), outputs, inputs))
        return self.all[-1]

    def quantized(self, module):
        outputs, inputs = module.codes.shape
        self.all.append(Matrix((QuantizedSlice(module, range(outputs), range(inputs)),), outputs, inputs))
        return self.all[-1]

    def vector(self, size, scale=1.0):
        values = scale * torch.randn(1, size, generator=self.generator)
        self.all.append(Vector((Slice(Stored(values), range(1), range(size)),), size))
        return self.all[-1]


@dataclass
class Formula:
    """A model whose "logits" are whatever `hidden` computes."""

    hidden: object

    def logits(self, ops, hidden):
        return ops.select_rows(hidden)


def attention(weights, heads, key_dim, value_dim, window=0, latent=False, kept_as=None, **scoring):
    """For a latent cache, `key_dim` is what follows the values."""
    kv_heads, query_dim = len(heads.key_values), key_dim + latent * value_dim
    widths = [len(heads.queries) * query_dim, kv_heads * key_dim, kv_heads * value_dim]
    table, scoring = weights.matrix(97, sum(widths)), Scoring(query_dim**-0.5, **scoring)
    cache = LayerCache(kv_heads, query_dim, value_dim, cache_group(window), latent, kept_as)
    return lambda ops: ops.attend(*ops.columns(ops.embed(table, 0), widths), cache, heads, scoring)


def latent_attention(weights, heads, rank, nope_dim, rotary_dim, value_dim):
    """MLA with the matrices on both of its sides."""

    def by_head(outputs, inputs):
        slices = tuple(weights.matrix(outputs, inputs, scale=inputs**-0.5).slices[0] for _ in range(heads))
        weights.all[-heads:] = [Matrix(slices, heads * outputs, inputs, heads=heads)]
        return weights.all[-1]

    widths = [heads * (nope_dim + rotary_dim), rotary_dim, rank]
    table, keys, values = weights.matrix(97, sum(widths)), by_head(rank, nope_dim), by_head(value_dim, rank)
    cache, share = LayerCache(1, rank + rotary_dim, rank, latent=True), ShardPlan(0, 1).heads(heads, 1)

    def hidden(ops):
        q, k, latent = ops.columns(ops.embed(table, 0), widths)
        attended = ops.attend(ops.linear_by_head(q, keys), k, latent, cache, share, Scoring(rank**-0.5))
        return ops.linear_by_head(attended, values)

    return hidden


def recurrence(weights, heads, key_dim, value_dim, taps=4):
    count = len(heads.queries)
    widths = [2 * len(heads.key_values) * key_dim + count * value_dim, 2 * count]
    table, learnt = weights.matrix(97, sum(widths)), (weights.vector(count), weights.vector(count))
    learnt[0].slices[0].tensor.values.abs_()
    latest, state = LayerState((taps - 1, widths[0])), LayerState((count, key_dim, value_dim))
    taps = weights.vector(taps * widths[0])

    def hidden(ops):
        qkv, gates = ops.columns(ops.embed(table, 0), widths)
        return ops.recur(ops.convolve(qkv, taps, latest), gates, *learnt, state, heads)

    return hidden


def loaded(weights, isa=None, dtype=torch.float32, threads=2):
    """The native back end on this instruction set, or else the reference."""
    if isa:
        backend = NativeBackend(Machine(isa, threads), dtype, Alone())
    else:
        backend = ReferenceBackend(torch.device("cpu"), dtype, Alone())
    backend.load(weights.all, lambda count: None)
    return backend


def sample(sampler, logits, requests):
    """Each request is a `Sampling` message and the tokens so far."""
    rows = [
        SampleRow(slot, SamplingParams.of(message), np.array(tokens, np.int32), len(tokens))
        for slot, (message, tokens) in enumerate(requests)
    ]
    for row in rows:
        sampler.admit(row.slot, row.params, row.tokens)
    read = sampler.sample(logits, rows)
    sampler.fence()()
    return [Token(id=each) if isinstance(each, int) else each for each in read()]


def host_sampler(isa=None):
    """The native back end's on this instruction set, or else the reference's."""
    return HostSampler(SamplingKernel(Machine(isa, 2)) if isa else sample_tokens)


def fill_step(inputs, spans, token_ids):
    """Each span is a slot, a first position and a token count. Every token gets logits."""
    positions = [start + offset for _, start, count in spans for offset in range(count)]
    inputs.spans[: len(spans)] = torch.tensor(spans)
    inputs.named[StepInput.TOKEN_IDS][: len(positions), 0] = torch.tensor(token_ids)
    inputs.named[StepInput.POSITIONS][: len(positions), 0] = torch.tensor(positions)
    inputs.named[StepInput.LOGITS_INDICES][: len(positions), 0] = torch.arange(len(positions))


def run_steps(backend, hidden, sequences, steps, window=0):
    """Each step gives each sequence some more of its tokens. Returns every sequence's rows.

    `window` may be `RECURRENT`.
    """
    longest, group = max(map(len, sequences)), window if window is RECURRENT else cache_group(window)
    max_tokens = max(map(sum, steps))
    # There are enough blocks for any block size down to 8.
    blocks = len(sequences) * ceil_div(longest, 8)
    graph = trace(Formula(hidden), backend.collective.plan.ranks)
    runner = backend.compile(
        graph, Capacity(max_tokens, max(max_tokens, len(sequences)), longest), {group: blocks}
    )
    table = runner.inputs.block_tables[group][: len(sequences)]
    table[:] = torch.randperm(table.numel(), generator=torch.Generator().manual_seed(1)).view(table.shape)
    results = [[] for _ in sequences]
    for counts in steps:
        spans = [(slot, len(results[slot]), count) for slot, count in enumerate(counts) if count]
        places = [(slot, start + offset) for slot, start, count in spans for offset in range(count)]
        fill_step(runner.inputs, spans, [sequences[slot][at] for slot, at in places])
        for (slot, _), row in zip(places, runner.step(len(places), len(places)).clone(), strict=True):
            results[slot].append(row)
    return [torch.stack(rows) if rows else None for rows in results]


def indexed_attention(weights, heads, rank, rotary_dim, index_heads, index_dim, count):
    """DeepSeek-V3.2's attention, between the matrices on its two sides."""
    widths = [heads * (rank + rotary_dim), rank + rotary_dim, index_heads * index_dim, index_heads, index_dim]
    table, share = weights.matrix(97, sum(widths)), ShardPlan(0, 1).heads(heads, 1)
    entries, keys = EntryCache(rank + rotary_dim), EntryCache(index_dim)

    def hidden(ops):
        q, new, *index = ops.columns(ops.embed(table, 0), widths)
        selected = ops.select_entries(*index, keys, count)
        return ops.attend_sparse(q, [(new, entries)], selected, share, Scoring(rank**-0.5), rank)

    return hidden
