"""Ministral 3 and Devstral 2, whose queries grow with their position, and Mistral Small 4, with MLA."""

from dataclasses import replace

from shardline.models.config import Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.families.deepseek import build_latent, grouped_routing
from shardline.models.rotary import read_rotary, read_temperature, rotary_section
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

YARN = {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
MINISTRAL_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": YARN | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384},
}
DEFAULTS = {
    "kv_lora_rank": 256,
    "max_position_embeddings": 1_048_576,
    "n_group": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "q_lora_rank": 1024,
    "qk_nope_head_dim": 64,
    "rope_parameters": YARN | {"factor": 128.0, "original_max_position_embeddings": 8192},
    "topk_group": 1,
}


def build_ministral3(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**MINISTRAL_DEFAULTS)
    stack = Stack(config, checkpoint)
    rotary, temperature = read_rotary(config, stack.head_dim), read_temperature(config)
    window = config.optional_count("sliding_window")

    def decoder_layer(_: int, at: str) -> list[Residual]:
        attention = stack.attention(at, rotary=rotary, window=window, temperature=temperature)
        return stack.pre_norm_layer(at, attention, stack.mlp(f"{at}.mlp"))

    return stack.decoder(decoder_layer)


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS).with_synonyms(n_routed_experts="num_local_experts")
    # Its `partial_rotary_factor` only says again what `qk_rope_head_dim` does.
    whole = {**rotary_section(config).values, "partial_rotary_factor": 1.0}
    config = config.with_values(rope_parameters=whole, rope_scaling=None)
    routing = replace(
        grouped_routing(config, True, ranked_by=2), normalize=config.flag("norm_topk_prob", True)
    )
    return build_latent(config, checkpoint, routing, None)
