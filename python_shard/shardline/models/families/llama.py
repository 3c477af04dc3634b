"""Llama, and models saved as one, such as SmolLM2."""

from shardline.models.config import Config
from shardline.models.decoder import Decoder
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config, checkpoint)
    rotary = read_rotary(config, stack.head_dim)
    return stack.decoder(
        lambda _, at: stack.pre_norm_layer(at, stack.attention(at, rotary=rotary), stack.mlp(f"{at}.mlp"))
    )
