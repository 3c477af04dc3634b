"""MiniMax-M2: experts in every layer, and queries and keys that are normed across all their heads."""

from shardline.graph.attributes import Routing, Scores
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.layers.norm import ShardedRmsNorm
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint, OutputShard
from shardline.weights.sharding import columns_of

DEFAULTS = {"head_dim": 128, "max_position_embeddings": 196_608, "num_key_value_heads": 8, "rope_theta": 5e6}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS).with_aliases(num_local_experts="num_experts")
    stack = Stack(config, checkpoint)
    dim = stack.head_dim
    turning = config.with_defaults(partial_rotary_factor=config.count("rotary_dim", dim) / dim)
    rotary = read_rotary(turning, dim, may_be_partial=True)
    shape = MoeShape(
        stack.hidden, config.count("num_local_experts", 256, MAX_EXPERTS), stack.inner, stack.activation
    )
    routing = Routing(config.count("num_experts_per_tok", 8, shape.experts), True, Scores.SIGMOID)

    def norm(module: str, all_heads: int, local: range, shared_heads: int) -> ShardedRmsNorm:
        weight, is_cut = (
            OutputShard(module, all_heads * dim, columns_of(local, dim)),
            checkpoint.plan.ranks > 1,
        )
        return ShardedRmsNorm(checkpoint, weight, weight.size, stack.epsilon, is_cut, shared_heads * dim)

    def decoder_layer(_: int, at: str) -> list[Residual]:
        heads = checkpoint.plan.heads(stack.heads, stack.kv_heads)
        norms = [
            norm(f"{at}.self_attn.q_norm", stack.heads, heads.queries, 0),
            norm(f"{at}.self_attn.k_norm", stack.kv_heads, heads.key_values, min(heads.skipped, 1)),
        ]
        # Some writers keep the name that transformers uses in memory.
        moe = checkpoint.first_of(f"{at}.block_sparse_moe.gate", f"{at}.mlp.gate").removesuffix(".gate")
        mixture = MixtureOfExperts(
            checkpoint, moe, shape, routing, ("w1", "w3", "w2"), "e_score_correction_bias"
        )
        return stack.pre_norm_layer(at, stack.attention(at, rotary=rotary, head_norms=norms), mixture)

    return stack.decoder(decoder_layer)
