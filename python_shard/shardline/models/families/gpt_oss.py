"""gpt-oss: attention sinks, a window in every second layer, and experts with a clamped gate."""

from shardline.graph.attributes import Clamped, Routing, Scoring
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint, OutputShard

DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "sliding_window": 128,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS).with_synonyms(num_local_experts="num_experts")
    if config.values.get("rope_parameters") is None:
        config = config.with_values(rope_parameters=YARN)
    stack = Stack(config, checkpoint)
    count = config.count("num_local_experts", 128, MAX_EXPERTS)
    rotary = read_rotary(config, stack.head_dim)
    windows = stack.windows(config.optional_count("sliding_window"), lambda index: index % 2 == 0)
    gate = Clamped(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))
    shape = MoeShape(stack.hidden, count, stack.inner, gate, as_gpt_oss=True)
    routing = Routing(config.count("num_experts_per_tok", 4, count), normalize=True)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        heads = OutputShard(
            f"{at}.self_attn", stack.heads, checkpoint.plan.heads(stack.heads, stack.kv_heads).queries
        )
        scoring = Scoring(stack.head_dim**-0.5, sinks=checkpoint.vector([heads], "sinks"))
        attention = stack.attention(at, rotary=rotary, window=windows[index], scoring=scoring)
        return stack.pre_norm_layer(at, attention, MixtureOfExperts(checkpoint, f"{at}.mlp", shape, routing))

    return stack.decoder(decoder_layer)
