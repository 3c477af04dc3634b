"""Sparse attention's indexers, which choose each token's keys with a few cheap heads.

Every rank holds a whole indexer, so all choose alike without a collective. The makers' constant factors on
the merits are left out, since they change no choice.
"""

from dataclasses import dataclass

from shardline.graph.attributes import Rotary
from shardline.graph.cache import EntryCache
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.attention import cache_group
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.norm import LayerNorm, RmsNorm
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role


@dataclass(frozen=True)
class IndexShape:
    hidden: int
    heads: int
    head_dim: int
    # So many entries are chosen, each of `ratio` tokens.
    count: int
    ratio: int = 1


class IndexQueries:
    """DeepSeek's queries for an indexer, and the weight of each of their heads."""

    def __init__(self, checkpoint: Checkpoint, at: str, shape: IndexShape, query_rank: int) -> None:
        width = shape.heads * shape.head_dim
        self._queries = ColumnParallelLinear.whole(checkpoint, f"{at}.wq_b", width, query_rank, StoredAs())
        heads = OutputShard(f"{at}.weights_proj", shape.heads, range(shape.heads))
        self._weights = checkpoint.matrix([heads], shape.hidden, range(shape.hidden), role=Role.GATE)

    def __call__(self, ops: Ops, x: Value, compressed_q: Value) -> tuple[Value, Value]:
        """Gives `[tokens, heads * head_dim]` and `[tokens, heads]`."""
        return self._queries(ops, compressed_q), ops.linear(x, self._weights, None)


class LightningIndexer:
    """DeepSeek Sparse Attention (DSA) chooses single tokens."""

    def __init__(
        self, checkpoint: Checkpoint, at: str, shape: IndexShape, query_rank: int, rotary: Rotary
    ) -> None:
        self._shape, self._rotary = shape, rotary
        self._queries = IndexQueries(checkpoint, at, shape, query_rank)
        self._keys = ColumnParallelLinear.whole(
            checkpoint, f"{at}.wk", shape.head_dim, shape.hidden, StoredAs()
        )
        self._norm = LayerNorm(checkpoint, f"{at}.k_norm", shape.head_dim, 1e-6)
        self._cache = EntryCache(shape.head_dim)

    def __call__(self, ops: Ops, x: Value, compressed_q: Value) -> Value:
        """Gives `[tokens, count]` positions."""
        q, weights = self._queries(ops, x, compressed_q)
        k = self._norm(ops, self._keys(ops, x))
        q, k = (ops.rotate(each, self._rotary, self._shape.head_dim) for each in (q, k))
        self._latest = ops.select_entries(q, weights, k, self._cache, self._shape.count)
        return self._latest

    def again(self, ops: Ops, x: Value, compressed_q: Value) -> Value:
        """Serves a later layer that shares this one's choice."""
        return self._latest


class GroupIndexer:
    """Qwen Sparse Attention (QSA) chooses groups of tokens by their mean key, and the unfinished one."""

    def __init__(
        self, checkpoint: Checkpoint, at: str, shape: IndexShape, rotary: Rotary, epsilon: float
    ) -> None:
        self._shape, self._rotary = shape, rotary
        dim, outputs = shape.head_dim, (shape.heads + 1) * shape.head_dim
        self._project = ColumnParallelLinear.whole(
            checkpoint, f"{at}.index_qk_proj", outputs, shape.hidden, StoredAs()
        )
        self._q_norm, self._k_norm = (
            RmsNorm(checkpoint, f"{at}.{role}_layernorm", dim, epsilon, offset=1.0) for role in "qk"
        )
        self._latest_keys = EntryCache(dim, group=cache_group(shape.ratio))
        self._cache = EntryCache(dim, shape.ratio)

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Gives `[tokens, (count + 1) * ratio - 1]` positions."""
        shape, dim = self._shape, self._shape.head_dim
        q, k = ops.columns(self._project(ops, x), [shape.heads * dim, dim])
        q = ops.rotate(self._q_norm(ops, q), self._rotary, dim)
        k = self._k_norm(ops, ops.pool(k, self._latest_keys, shape.ratio))
        # A group has the position of its first token.
        k = ops.rotate(k, self._rotary, dim, shift=shape.ratio - 1)
        return ops.select_entries(q, None, k, self._cache, shape.count, as_tokens=True)
