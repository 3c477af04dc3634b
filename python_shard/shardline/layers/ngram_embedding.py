"""Qwen4's n-gram embedding: each token's latest few tokens are hashed into a table of billions of weights.

The table is never loaded. Each step reads its few rows from the checkpoint, on the host.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, takewhile

import torch
from torch import Tensor

from shardline.graph.cache import LayerState
from shardline.graph.execution import HostNode, Tensors
from shardline.graph.inputs import Rows, StepInput
from shardline.graph.nodes import Node, TensorSpec, Value
from shardline.graph.ops import Ops
from shardline.graph.trace import Tracer
from shardline.layers.hyper_connections import StreamNorm, Streams
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.problems import Problem
from shardline.weights.checkpoint import Checkpoint, OutputShard
from shardline.weights.handles import Vector
from shardline.weights.sources.rows import RowReader
from shardline.weights.sources.stored import read_matrix
from shardline.weights.tensor_index import FLOATS, OTHER_MODEL


@dataclass(frozen=True)
class NgramShape:
    # There are so many heads for each length of an n-gram, from 2 to the longest.
    longest: int
    heads_of_a_length: int
    # This is of all heads' rows together.
    width: int
    # Each head has a prime number of rows, from this on. The table is padded to a multiple of `padding`.
    min_rows: int
    padding: int
    # An n-gram does not reach back across this token, which also stands for those that it lacks.
    end_token: int
    taps: int

    @property
    def heads(self) -> int:
        return (self.longest - 1) * self.heads_of_a_length

    def rows(self, earlier_tables: int) -> int:
        primes = (n for n in count(max(2, self.min_rows)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
        total = sum(islice(primes, earlier_tables * self.heads, (earlier_tables + 1) * self.heads))
        return total + -total % self.padding


class NgramTable:
    def __init__(self, checkpoint: Checkpoint, at: str, shape: NgramShape, earlier_tables: int) -> None:
        self._shape, index = shape, checkpoint.tensor_index
        module, rows, dim = f"{at}.ngram_embedding", shape.rows(earlier_tables), shape.width // shape.heads
        shards = takewhile(checkpoint.has, (f"{module}.shard_{number}.weight" for number in count()))
        heights = {name: index.shape(name)[:1] for name in shards} or {f"{module}.weight": (rows,)}
        dtypes = (*FLOATS, torch.float8_e4m3fn)
        found = [index.find(name, (*height, dim), dtypes) for name, height in heights.items()]
        parts = [part for part in found if part]
        self._reader = RowReader(parts)
        if len(parts) == len(found) and (self._reader.rows != rows or len({x.dtype for x in parts}) > 1):
            message = f"the parts of `{module}` are not {rows} rows of one type, as the config implies"
            index.refuse(module, message, OTHER_MODEL)
        is_fp8 = any(part.dtype.itemsize == 1 for part in parts)
        self._scale = index.find(f"{module}.weight_scale", (1,)) if is_fp8 else None
        lengths = {
            "layer_multipliers": shape.longest,
            "ngram_heads_vocab_sizes": shape.heads,
            "ngram_heads_offsets": shape.heads,
        }
        self._hashing = [index.find(f"{at}.{name}", (size,), [torch.int64]) for name, size in lengths.items()]

    def look_up(self, tokens: Tensor) -> Tensor:
        """Takes `[rows, longest]`: each token and those before it, with -1 for none.

        Gives `[rows, width]`.
        """
        shape, (multipliers, sizes, offsets, scale) = self._shape, self._constants
        is_cut_off = ((tokens == shape.end_token) | (tokens < 0))[:, 1:].cumsum(1) > 0
        terms = (
            torch.cat([tokens[:, :1], tokens[:, 1:].masked_fill(is_cut_off, shape.end_token)], 1)
            * multipliers
        )
        for earlier in range(1, shape.longest):
            terms[:, earlier] ^= terms[:, earlier - 1]
        indexes = terms[:, 1:].repeat_interleave(shape.heads_of_a_length, dim=1) % sizes + offsets
        return self._reader.read(indexes.flatten()).view(len(tokens), -1) * scale

    @cached_property
    def _constants(self) -> tuple[Tensor, Tensor, Tensor, float]:
        multipliers, sizes, offsets = (read_matrix(each)[0] for each in self._hashing if each)
        if sizes.min() < 1 or offsets.min() < 0 or (offsets + sizes).max() > self._reader.rows:
            name = next(each.name for each in self._hashing[1:] if each)
            raise Problem("tensor", name, f"`{name}` and its offsets name rows that the table lacks")
        return multipliers, sizes, offsets, float(read_matrix(self._scale)) if self._scale else 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class EmbedNgrams(HostNode):
    """The earlier tokens are a convolution's state, so they follow snapshots and restarts too."""

    table: NgramTable
    # Column c of this convolution gives its input c + 1 tokens earlier.
    delays: Vector
    state: LayerState

    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        ids = ops.read_input(StepInput.TOKEN_IDS)[:, None]
        # A state starts as zeros, so ids count from 1 there. Float32 holds them exactly.
        counted = ops.from_torch((ids + 1).float().repeat(1, self.state.shape[1]))
        earlier = ops.to_torch(ops.convolve(counted, self.delays, self.state, is_activated=False)).long() - 1
        return self.table.look_up(torch.cat([ids, earlier], dim=1).cpu()).to(ops.read_vector(self.delays))

    def stubs(self) -> Sequence[Node]:
        ops, counted = Tracer(), TensorSpec(Rows.TOKENS, self.state.shape[1], float32=True)
        ops.convolve(counted.whole, self.delays, self.state, is_activated=False)
        return ops.take_nodes()


class NgramLayer:
    """Adds the embedding to each stream, by how well their keys agree. Every rank computes all of it."""

    def __init__(
        self, checkpoint: Checkpoint, at: str, shape: NgramShape, streams: Streams, earlier_tables: int
    ) -> None:
        self._shape, self._streams, earlier = shape, streams, shape.longest - 1
        self._table = NgramTable(checkpoint, f"{at}.ple_embedding", shape, earlier_tables)
        delays = torch.eye(shape.longest)[:, 1:].flip(0).flatten()
        self._delays = checkpoint.constant(len(delays), 1.0, delays.mul)
        self._tokens = LayerState((earlier, earlier))
        keys = OutputShard(f"{at}.key_proj", streams.width, range(streams.width))
        values = OutputShard(f"{at}.value_proj", streams.hidden, range(streams.hidden))
        self._project = ColumnParallelLinear(checkpoint, [keys, values], shape.width, StoredAs())
        self._norms = [
            StreamNorm(checkpoint, f"{at}.norm_{name}", streams) for name in ("key", "query", "conv")
        ]
        channels = OutputShard(f"{at}.conv1d", streams.width, range(streams.width))
        self._taps = checkpoint.taps([channels], shape.taps, dilation=shape.longest)
        self._state = LayerState(((shape.taps - 1) * shape.longest, streams.width))

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, streams * hidden]`, and gives the same shape."""
        streams, (norm_keys, norm_queries, norm_values) = self._streams, self._norms
        out = TensorSpec(Rows.TOKENS, self._shape.width)
        embedded = ops.on_host(
            EmbedNgrams(out=out, table=self._table, delays=self._delays, state=self._tokens)
        )
        keys, value = ops.columns(self._project(ops, embedded), [streams.width, streams.hidden])
        agreements = ops.dot_runs(
            norm_keys(ops, keys), norm_queries(ops, x), streams.hidden, 0, streams.count
        )
        gates = ops.activate(ops.scale(agreements, streams.hidden**-0.5), "root_sigmoid")  # [tokens, streams]
        values = ops.mix_streams(value, gates, streams.hidden, streams.count)
        return ops.add(x, ops.add(values, ops.convolve(norm_values(ops, values), self._taps, self._state)))
