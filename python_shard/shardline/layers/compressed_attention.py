"""DeepSeek-V4's attention: a sliding window, and beyond it entries that each compress several tokens.

All heads share one key, which is also the value. So the result carries the keys' rotation, and is turned
back.
"""

from dataclasses import dataclass

from shardline.graph.attributes import Rotary, Scoring
from shardline.graph.cache import EntryCache
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.attention import cache_group, float_cache_dtype
from shardline.layers.indexers import IndexQueries, IndexShape
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.layers.norm import RmsNorm, UnweightedRmsNorm
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role
from shardline.weights.sharding import columns_of
from shardline.weights.sources.stored import shifted


@dataclass(frozen=True)
class CompressedShape:
    hidden: int
    heads: int
    head_dim: int
    query_rank: int
    # Each group of heads is projected to `output_rank` by a matrix of its own.
    output_groups: int
    output_rank: int
    window: int
    epsilon: float


class Compressor:
    """Gives `[tokens, dim]`, with an entry at the last of each `ratio` tokens."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        at: str,
        shape: CompressedShape,
        dim: int,
        ratio: int,
        halves: int,
        rotary: Rotary,
    ) -> None:
        """With two `halves`, an entry also covers the tokens of the one before."""
        self._dim, self._ratio, self._halves, self._rotary = dim, ratio, halves, rotary
        width = halves * dim
        modules = [OutputShard(f"{at}.{name}", width, range(width)) for name in ("wkv", "wgate")]
        self._project = ColumnParallelLinear(checkpoint, modules, shape.hidden, StoredAs())
        self._biases = checkpoint.whole(f"{at}.ape", (ratio, width))
        self._norm = RmsNorm(checkpoint, f"{at}.norm", dim, shape.epsilon)
        self._latest = EntryCache(2 * width, group=cache_group(halves * ratio))

    def __call__(self, ops: Ops, x: Value) -> Value:
        pooled = ops.pool(self._project(ops, x), self._latest, self._ratio, self._halves, self._biases)
        # An entry has the position of its first own token.
        first = self._dim - self._rotary.width
        return ops.rotate(self._norm(ops, pooled), self._rotary, self._dim, first, shift=self._ratio - 1)


class EntryIndexer:
    """Gives `[tokens, count]`: the numbers of the entries to attend to."""

    def __init__(
        self, checkpoint: Checkpoint, at: str, shape: CompressedShape, index: IndexShape, rotary: Rotary
    ) -> None:
        self._index, self._rotary = index, rotary
        self._queries = IndexQueries(checkpoint, at, index, shape.query_rank)
        self._keys = Compressor(checkpoint, f"{at}.compressor", shape, index.head_dim, index.ratio, 2, rotary)
        self._cache = EntryCache(index.head_dim, index.ratio)

    def __call__(self, ops: Ops, x: Value, compressed_q: Value) -> Value:
        q, weights = self._queries(ops, x, compressed_q)
        q = ops.rotate(q, self._rotary, self._index.head_dim, self._index.head_dim - self._rotary.width)
        return ops.select_entries(q, weights, self._keys(ops, x), self._cache, self._index.count)


class CompressedAttention:
    """Gives this rank's partial sum. Every rank computes and caches all keys."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        at: str,
        shape: CompressedShape,
        rotary: Rotary,
        ratio: int,
        index: IndexShape | None,
    ) -> None:
        """A `ratio` of 0 leaves only the window. Without an `index`, a token attends to every entry."""
        self._shape, self._rotary = shape, rotary
        self._heads = checkpoint.plan.heads(shape.heads, 1)
        dim, rank, local = shape.head_dim, shape.query_rank, self._heads.queries
        inputs = [OutputShard(f"{at}.wq_a", rank, range(rank)), OutputShard(f"{at}.wkv", dim, range(dim))]
        self._inputs = ColumnParallelLinear(checkpoint, inputs, shape.hidden, StoredAs())
        self._q_norm = RmsNorm(checkpoint, f"{at}.q_norm", rank, shape.epsilon)
        self._kv_norm = RmsNorm(
            checkpoint, checkpoint.first_of(f"{at}.kv_norm", f"{at}.norm"), dim, shape.epsilon
        )
        queries = OutputShard(f"{at}.wq_b", shape.heads * dim, columns_of(local, dim))
        self._queries = ColumnParallelLinear(checkpoint, [queries], rank, StoredAs())
        self._head_norm = UnweightedRmsNorm(checkpoint, dim, shape.epsilon)
        self._scoring = Scoring(
            dim**-0.5, sinks=checkpoint.vector([OutputShard(at, shape.heads, local)], "attn_sink")
        )
        self._output = GroupedOutput(checkpoint, at, shape, local)
        dtype = float_cache_dtype(checkpoint, "attention is sparse")
        self._window = EntryCache(dim, group=cache_group(shape.window), dtype=dtype)
        self._entries = EntryCache(dim, max(ratio, 1), dtype=dtype)
        self._compressor = None
        if ratio:
            self._compressor = Compressor(
                checkpoint, f"{at}.compressor", shape, dim, ratio, 2 if index else 1, rotary
            )
        self._indexer = EntryIndexer(checkpoint, f"{at}.indexer", shape, index, rotary) if index else None

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, hidden]`, and gives the same shape."""
        dim = self._shape.head_dim
        first = dim - self._rotary.width
        compressed_q, kv = ops.columns(self._inputs(ops, x), [self._shape.query_rank, dim])
        compressed_q = self._q_norm(ops, compressed_q)
        q = self._head_norm(ops, self._queries(ops, compressed_q))  # [tokens, heads * dim]
        q, kv = (ops.rotate(each, self._rotary, dim, first) for each in (q, self._kv_norm(ops, kv)))
        writes = [(self._compressor(ops, x), self._entries)] if self._compressor else []
        selected = self._indexer(ops, x, compressed_q) if self._indexer else None
        attended = ops.attend_sparse(
            q, [*writes, (kv, self._window)], selected, self._heads, self._scoring, dim
        )
        return self._output(ops, ops.rotate(attended, self._rotary, dim, first, backwards=True))


class GroupedOutput:
    """Both projections are linear, so a rank that has only some of a group's heads gives a partial sum."""

    def __init__(self, checkpoint: Checkpoint, at: str, shape: CompressedShape, heads: range) -> None:
        size, rank = shape.heads * shape.head_dim // shape.output_groups, shape.output_rank
        ours = columns_of(heads, shape.head_dim)
        groups, all_ranks = range(ours.start // size, (ours.stop - 1) // size + 1), shape.output_groups * rank
        self._matrices = []
        for group in groups:
            own = range(max(ours.start, group * size), min(ours.stop, (group + 1) * size))
            block = OutputShard(f"{at}.wo_a", all_ranks, range(group * rank, (group + 1) * rank))
            self._matrices.append(
                checkpoint.matrix([block], size, shifted(own, -group * size), role=Role.GROUPED)
            )
        local = columns_of(groups, rank)
        self._second = RowParallelLinear(checkpoint, f"{at}.wo_b", all_ranks, local, shape.hidden, StoredAs())

    def __call__(self, ops: Ops, x: Value) -> Value:
        groups = ops.columns(x, [matrix.inputs for matrix in self._matrices])
        projected = [
            ops.linear(group, matrix, None) for group, matrix in zip(groups, self._matrices, strict=True)
        ]
        return self._second(ops, ops.concatenate(projected))
