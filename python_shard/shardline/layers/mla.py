"""DeepSeek's multi-head latent attention (MLA), whose KV cache has one compressed vector for each token.

Keys and values are never expanded. Their matrices are absorbed instead: each head's key matrix is applied to
its query, and its value matrix to its result.
"""

from collections.abc import Callable
from dataclasses import dataclass

from shardline.graph.attributes import Rotary, Scoring, Temperature
from shardline.graph.cache import EntryCache, LayerCache
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.attention import float_cache_dtype
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.layers.norm import RmsNorm
from shardline.weights.checkpoint import Checkpoint, OutputShard
from shardline.weights.sharding import columns_of

# The latents' norms do not follow `rms_norm_eps`.
EPSILON = 1e-6
# An indexer is given the layer's input and the compressed queries, and lists the positions to attend to.
Indexer = Callable[[Ops, Value, Value], Value]


@dataclass(frozen=True)
class LatentShape:
    hidden: int
    heads: int
    # This is `q_lora_rank`, or `None` where queries are not compressed.
    query_rank: int | None
    # This is `kv_lora_rank`, the width of the latent.
    rank: int
    # A query or a key has `nope_dim` dimensions without RoPE, and then `rotary_dim` with it.
    nope_dim: int
    rotary_dim: int
    value_dim: int


class MultiHeadLatentAttention:
    """Gives this rank's partial sum. Every rank computes and caches the whole latent."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        at: str,
        shape: LatentShape,
        stored_as: StoredAs,
        rotary: Rotary,
        scale: float,
        temperature: Temperature | None = None,
        indexer: Indexer | None = None,
    ) -> None:
        self.temperature = temperature
        self.indexer = indexer
        self.shape = shape
        self.rotary = rotary
        self.scoring = Scoring(scale)
        self.heads = checkpoint.plan.heads(shape.heads, 1)
        key_dim = shape.rank + shape.rotary_dim
        local = self.heads.queries
        query_dim = shape.nope_dim + shape.rotary_dim
        self.compress = ColumnParallelLinear.whole(
            checkpoint, f"{at}.kv_a_proj_with_mqa", key_dim, shape.hidden, stored_as
        )
        self.norm = RmsNorm(checkpoint, f"{at}.kv_a_layernorm", shape.rank, EPSILON)
        self.query_steps: list[ColumnParallelLinear | RmsNorm] = []
        if shape.query_rank:
            self.query_steps += [
                ColumnParallelLinear.whole(
                    checkpoint, f"{at}.q_a_proj", shape.query_rank, shape.hidden, stored_as
                ),
                RmsNorm(checkpoint, f"{at}.q_a_layernorm", shape.query_rank, EPSILON),
            ]
        name = f"{at}.q_b_proj" if shape.query_rank else f"{at}.q_proj"
        queries = [OutputShard(name, shape.heads * query_dim, columns_of(local, query_dim))]
        self.queries = ColumnParallelLinear(checkpoint, queries, shape.query_rank or shape.hidden, StoredAs())

        both = shape.nope_dim + shape.value_dim
        rows = [range(head * both, (head + 1) * both) for head in local]
        stored = (shape.heads * both, shape.rank)
        keys = [each[: shape.nope_dim] for each in rows]
        values = [each[shape.nope_dim :] for each in rows]
        self.keys = checkpoint.head_matrices(f"{at}.kv_b_proj", stored, keys, transposed=True)
        self.values = checkpoint.head_matrices(f"{at}.kv_b_proj", stored, values, transposed=False)
        inputs = columns_of(local, shape.value_dim)
        self.output = RowParallelLinear(
            checkpoint, f"{at}.o_proj", shape.heads * shape.value_dim, inputs, shape.hidden, stored_as
        )
        dtype = float_cache_dtype(checkpoint, "cache is latent (MLA)")
        # A layer uses the second if it has an indexer, and else the first.
        self.cache = LayerCache(1, key_dim, shape.rank, latent=True, dtype=dtype)
        self.entries = EntryCache(key_dim, dtype=dtype)

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, hidden]`, and gives the same shape. All heads below are the local ones."""
        shape = self.shape
        compressed_q = x
        for step in self.query_steps:
            compressed_q = step(ops, compressed_q)
        q = self.queries(ops, compressed_q)  # [tokens, heads * (nope_dim + rotary_dim)]
        if self.temperature:
            q = ops.scale_by_position(q, self.temperature)
        q = ops.rotate(q, self.rotary, shape.nope_dim + shape.rotary_dim, first=shape.nope_dim)
        latent, k = ops.columns(self.compress(ops, x), [shape.rank, shape.rotary_dim])
        k = ops.rotate(k, self.rotary, shape.rotary_dim)  # [tokens, rotary_dim]
        latent = self.norm(ops, latent)  # [tokens, rank]
        q = ops.linear_by_head(q, self.keys)  # [tokens, heads * (rank + rotary_dim)]
        if self.indexer:
            writes = [(ops.concatenate([latent, k]), self.entries)]
            selected = self.indexer(ops, x, compressed_q)
            attended = ops.attend_sparse(q, writes, selected, self.heads, self.scoring, shape.rank)
        else:
            attended = ops.attend(q, k, latent, self.cache, self.heads, self.scoring)
        # attended is [tokens, heads * rank].
        return self.output(ops, ops.linear_by_head(attended, self.values))
