"""Multi-head and grouped-query attention. Tensor parallelism splits it by whole query heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from shardline.graph.attributes import Rotary, Scoring, Temperature
from shardline.graph.cache import CODE_BITS, CacheGroup, CacheKind, EntryCache, LayerCache
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.cache_scales import CacheScales, find_cache_scales
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.problems import Problem
from shardline.weights.checkpoint import VALUE_BITS, Checkpoint, OutputShard
from shardline.weights.sharding import HeadShare, columns_of


@dataclass(frozen=True)
class AttentionShape:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Interleaved:
    """One module whose outputs are, for each KV head, its queries, its key and its value."""

    module: str


@dataclass(frozen=True)
class Gated:
    """Three modules. In the first, each head's query is followed by a gate for its result."""

    modules: tuple[str, ...]


# A `str` is one fused module, whose outputs are all queries, then all keys, then all values. A tuple has a
# module for each. Where the values have none they come from the keys' module, and where the keys have none
# either, both come from an earlier layer's KV cache.
Projections = Interleaved | Gated | str | tuple[str, ...]
# These are for queries, keys and values.
INT4_BITS = (4, 4, VALUE_BITS)
# A layer that reads an earlier one's cache needs its scales too.
_SCALES: WeakKeyDictionary[LayerCache, CacheScales | None] = WeakKeyDictionary()


def cache_group(window: int | None) -> CacheGroup:
    return CacheGroup(CacheKind.WINDOWED, window) if window else CacheGroup()


def float_cache_dtype(checkpoint: Checkpoint, reason: str) -> torch.dtype | None:
    """Gives `--kv-cache-dtype` for a cache that has no integer form."""
    if checkpoint.cache_dtype in CODE_BITS:
        message = f"`--kv-cache-dtype` cannot be `int8` or `int4` for this model, whose {reason}"
        raise Problem("arguments", "--kv-cache-dtype", message, "Use `--kv-cache-dtype fp8_e4m3fn`")
    return checkpoint.cache_dtype


class Attention:
    """Gives this rank's partial sum, which needs an all-reduce."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        qkv: Projections,
        output: str,
        shape: AttentionShape,
        stored_as: StoredAs,
        *,
        output_stored_as: StoredAs | None = None,
        scoring: Scoring | None = None,
        rotary: Rotary | None = None,
        window: int | None = None,
        head_norms: Sequence[Layer] = (),
        cache: LayerCache | None = None,
        temperature: Temperature | None = None,
        gate: str | None = None,
        indexer: Layer | None = None,
    ) -> None:
        """`head_norms` are for queries, keys and values, as far as they go. `cache` is an earlier layer's.

        `gate` is a module of its own that gates the result. An `indexer` lists the positions to attend to.
        """
        self.heads = checkpoint.plan.heads(shape.heads, shape.kv_heads)
        self.dim = shape.head_dim
        self.qkv = ColumnParallelLinear(checkpoint, _shards(qkv, shape, self.heads), shape.hidden, stored_as)
        local = columns_of(self.heads.queries, self.dim)
        self.output = RowParallelLinear(
            checkpoint, output, shape.heads * self.dim, local, shape.hidden, output_stored_as or stored_as
        )
        kv_heads = len(self.heads.key_values)
        self.cache = cache or LayerCache(
            kv_heads, self.dim, self.dim, cache_group(window), dtype=checkpoint.cache_dtype
        )
        if not cache:
            at = output.rpartition(".")[0]
            _SCALES[self.cache] = find_cache_scales(checkpoint, at, self.heads, shape.kv_heads, self.dim)
        self.scales = _SCALES[self.cache]
        self.indexer = indexer
        if indexer:
            dtype = float_cache_dtype(checkpoint, "attention is sparse")
            self.entries = EntryCache(self.cache.width * kv_heads, dtype=dtype)
        self.gate = None
        if gate:
            own = OutputShard(gate, shape.heads * self.dim, local)
            self.gate = ColumnParallelLinear(checkpoint, [own], shape.hidden, StoredAs())
        self.temperature = temperature
        self.scoring = scoring or Scoring(self.dim**-0.5)
        self.rotary = rotary
        self.head_norms = head_norms
        # These are the projection's outputs, in order. Some of Gemma 4's layers project no values, or no keys
        # either.
        roles = "qkv"[: len(qkv)] if isinstance(qkv, tuple) else "qkv"
        self._widths = {role: len(local) if role == "q" else self.cache.heads * self.dim for role in roles}
        if isinstance(qkv, Gated):
            self._widths["gate"] = len(local)

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, hidden]`. q is `[tokens, heads * dim]`, and k and v have the KV heads."""
        columns = ops.columns(self.qkv(ops, x), list(self._widths.values()))
        projected = dict(zip(self._widths, columns, strict=True))
        if "k" in projected and "v" not in projected:
            projected["v"] = projected["k"]
        for role, norm in zip("qkv", self.head_norms, strict=False):
            projected[role] = norm(ops, projected[role])
        if self.temperature:
            projected["q"] = ops.scale_by_position(projected["q"], self.temperature)
        if scales := self.scales:
            factors = {"q": scales.queries, "k": scales.keys, "v": scales.values}
            projected |= {
                role: ops.scale(projected[role], 1.0, factors[role]) for role in factors if role in projected
            }
        q, k, v = projected["q"], projected.get("k"), projected.get("v")
        if self.rotary:
            q = ops.rotate(q, self.rotary, self.dim)
            k = ops.rotate(k, self.rotary, self.dim) if k else None
        if self.indexer and k and v:
            writes = [(ops.concatenate([k, v]), self.entries)]
            attended = ops.attend_sparse(q, writes, self.indexer(ops, x), self.heads, self.scoring)
        else:
            attended = ops.attend(q, k, v, self.cache, self.heads, self.scoring)
        if scales:
            attended = ops.scale(attended, 1.0, scales.results)
        if gate := self.gate(ops, x) if self.gate else projected.get("gate"):
            attended = ops.activate(gate, "sigmoid", attended)
        return self.output(ops, attended)


def _shards(qkv: Projections, shape: AttentionShape, heads: HeadShare) -> Sequence[OutputShard]:
    """Says which rows of the stored modules are the local queries, keys, values and gates, in that order."""
    if isinstance(qkv, Interleaved):
        return _interleaved_shards(qkv.module, shape, heads)
    if isinstance(qkv, Gated):
        return _gated_shards(qkv.modules, shape, heads)
    dim = shape.head_dim
    sizes = (shape.heads * dim, shape.kv_heads * dim, shape.kv_heads * dim)
    local = (heads.queries, heads.key_values, heads.key_values)
    if isinstance(qkv, str):
        return [
            OutputShard(qkv, sum(sizes), columns_of(local[i], dim, sum(sizes[:i])), int4_bits=INT4_BITS[i])
            for i in range(3)
        ]
    return [
        OutputShard(module, sizes[i], columns_of(local[i], dim), int4_bits=INT4_BITS[i])
        for i, module in enumerate(qkv)
    ]


def _gated_shards(modules: tuple[str, ...], shape: AttentionShape, heads: HeadShare) -> list[OutputShard]:
    dim = shape.head_dim
    size = 2 * shape.heads * dim
    queries = [OutputShard(modules[0], size, _head_columns(2 * head, dim)) for head in heads.queries]
    gates = [OutputShard(modules[0], size, _head_columns(2 * head + 1, dim)) for head in heads.queries]
    keys_and_values = _shards(modules, shape, heads)[1:]
    return [*queries, *keys_and_values, *gates]


def _interleaved_shards(module: str, shape: AttentionShape, heads: HeadShare) -> list[OutputShard]:
    dim, group = shape.head_dim, heads.group
    size = (shape.heads + 2 * shape.kv_heads) * dim
    # These count the module's heads. Each KV head has `group` queries, then its key, then its value.
    queries = [head // group * (group + 2) + head % group for head in heads.queries]
    keys = [head * (group + 2) + group for head in heads.key_values]
    values = [key + 1 for key in keys]
    shards = [OutputShard(module, size, columns_of(run, dim)) for run in _consecutive_runs(queries + keys)]
    shards += [OutputShard(module, size, _head_columns(value, dim), int4_bits=VALUE_BITS) for value in values]
    return shards


def _head_columns(head: int, dim: int) -> range:
    return range(head * dim, (head + 1) * dim)


def _consecutive_runs(numbers: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for number in numbers:
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
