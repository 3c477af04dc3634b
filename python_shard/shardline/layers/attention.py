"""The attention half of a block."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from shardline.layers import Layer
from shardline.layers.linear import SplitInputs, SplitOutputs, Storage
from shardline.ops.interface import CacheGroup, CacheKind, LayerCache, Ops, Rotary, Rows, Scoring
from shardline.weights.checkpoint import Checkpoint, Part
from shardline.weights.plan import HeadShare, columns_of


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


# Or three modules, or one whose outputs are all queries, then all keys, then all values.
Projections = Interleaved | tuple[str, str, str] | str


def cache_group(window: int | None) -> CacheGroup:
    return CacheGroup(CacheKind.WINDOWED, window) if window else CacheGroup()


class Attention:
    """Gives this rank's part of the result: the ranks' parts must be summed."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        qkv: Projections,
        output: str,
        shape: AttentionShape,
        storage: Storage,
        *,
        output_storage: Storage | None = None,
        scoring: Scoring | None = None,
        rotary: Rotary | None = None,
        window: int | None = None,
        head_norms: tuple[Layer, Layer] | None = None,
    ) -> None:
        self.heads, self.dim = checkpoint.plan.heads(shape.heads, shape.kv_heads), shape.head_dim
        self.qkv = SplitOutputs(checkpoint, _parts(qkv, shape, self.heads), shape.hidden, storage)
        ours = columns_of(self.heads.queries, self.dim)
        self.output = SplitInputs(
            checkpoint, output, shape.heads * self.dim, ours, shape.hidden, output_storage or storage
        )
        self.cache = LayerCache(len(self.heads.key_values), self.dim, self.dim, cache_group(window))
        self.scoring, self.rotary, self.head_norms = scoring or Scoring(self.dim**-0.5), rotary, head_norms

    def __call__(self, ops: Ops, x: Rows) -> Rows:
        kv_width = self.cache.heads * self.dim
        q, k, v = ops.columns(self.qkv(ops, x), [len(self.heads.queries) * self.dim, kv_width, kv_width])
        if self.head_norms:
            q, k = self.head_norms[0](ops, q), self.head_norms[1](ops, k)
        if self.rotary:
            q, k = ops.rotate(q, self.rotary, self.dim), ops.rotate(k, self.rotary, self.dim)
        return self.output(ops, ops.attend(q, k, v, self.cache, self.heads, self.scoring))


def _parts(qkv: Projections, shape: AttentionShape, heads: HeadShare) -> Sequence[Part]:
    dim, group = shape.head_dim, heads.group
    sizes = (shape.heads * dim, shape.kv_heads * dim, shape.kv_heads * dim)
    ours = (heads.queries, heads.key_values, heads.key_values)
    if isinstance(qkv, tuple):
        return [Part(qkv[i], sizes[i], columns_of(ours[i], dim)) for i in range(3)]
    if isinstance(qkv, str):
        return [Part(qkv, sum(sizes), columns_of(ours[i], dim, sum(sizes[:i]))) for i in range(3)]
    places = [head // group * (group + 2) + head % group for head in heads.queries]
    places += [head * (group + 2) + role for role in (group, group + 1) for head in heads.key_values]
    runs = (
        [place for _, place in run] for _, run in groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    )
    return [Part(qkv.module, sum(sizes), columns_of(range(run[0], run[-1] + 1), dim)) for run in runs]
