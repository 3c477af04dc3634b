"""DeepSeek's multi-head latent attention (MLA), whose KV cache has one compressed vector for each token.

Keys and values are never expanded. Their matrices are absorbed instead: each head's key matrix is applied to
its query, and its value matrix to its result.
"""

from dataclasses import dataclass

from shardline.graph.attributes import Rotary, Scoring
from shardline.graph.cache import LayerCache
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.layers.norm import RmsNorm
from shardline.problems import Problem
from shardline.weights.checkpoint import Checkpoint, OutputShard
from shardline.weights.sharding import columns_of

# The latents' norms do not follow `rms_norm_eps`.
EPSILON = 1e-6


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
    ) -> None:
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
        self.query_steps.append(
            ColumnParallelLinear(checkpoint, queries, shape.query_rank or shape.hidden, StoredAs())
        )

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
        self.cache = LayerCache(1, key_dim, shape.rank, latent=True, dtype=checkpoint.cache_dtype)
        if self.cache.code_bits:
            message = (
                "`--kv-cache-dtype` cannot be `int8` or `int4` for this model, whose cache is latent (MLA)"
            )
            raise Problem("arguments", "--kv-cache-dtype", message, "Use `--kv-cache-dtype fp8_e4m3fn`")

    def __call__(self, ops: Ops, x: Value) -> Value:
        """Takes `[tokens, hidden]`, and gives the same shape. All heads below are the local ones."""
        shape = self.shape
        q = x
        for step in self.query_steps:
            q = step(ops, q)
        # q is [tokens, heads * (nope_dim + rotary_dim)].
        q = ops.rotate(q, self.rotary, shape.nope_dim + shape.rotary_dim, first=shape.nope_dim)
        latent, k = ops.columns(self.compress(ops, x), [shape.rank, shape.rotary_dim])
        k = ops.rotate(k, self.rotary, shape.rotary_dim)  # [tokens, rotary_dim]
        latent = self.norm(ops, latent)  # [tokens, rank]
        q = ops.linear_by_head(q, self.keys)  # [tokens, heads * (rank + rotary_dim)]
        attended = ops.attend(q, k, latent, self.cache, self.heads, self.scoring)  # [tokens, heads * rank]
        return self.output(ops, ops.linear_by_head(attended, self.values))
