"""Phi-3: Llama with fused modules, and longrope for its long contexts."""

from shardline.models.config import Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary, rotary_section
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
# Early configs have these names for longrope.
OLD_NAMES = ("su", "yarn")


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    stack = Stack(config, checkpoint)
    section = rotary_section(config)
    if section.values.get("rope_type", section.values.get("type")) in OLD_NAMES:
        section = section.with_values(rope_type="longrope")
    rotary = read_rotary(config, stack.head_dim, section, may_be_partial=True)
    window = config.optional_count("sliding_window")

    def decoder_layer(_: int, at: str) -> list[Residual]:
        attention = stack.attention(at, fused=True, rotary=rotary, window=window)
        return stack.pre_norm_layer(
            at, attention, stack.mlp(f"{at}.mlp", names=("gate_up_proj", "gate_up_proj", "down_proj"))
        )

    return stack.decoder(decoder_layer)
