"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from shardline.graph.attributes import Routing
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS, sliding_window=4096)
    stack = Stack(config, checkpoint)
    rotary = read_rotary(config, stack.head_dim)
    windows = stack.windows(config.optional_count("sliding_window"))

    def decoder_layer(index: int, at: str) -> list[Residual]:
        return stack.pre_norm_layer(
            at, stack.attention(at, rotary=rotary, window=windows[index]), stack.mlp(f"{at}.mlp")
        )

    return stack.decoder(decoder_layer)


def build_mixtral(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS, rope_theta=1e6, rms_norm_eps=1e-5)
    config = config.with_aliases(num_local_experts="num_experts")
    stack = Stack(config, checkpoint)
    rotary = read_rotary(config, stack.head_dim)
    window = config.optional_count("sliding_window")
    shape = MoeShape(
        stack.hidden, config.count("num_local_experts", 8, MAX_EXPERTS), stack.inner, stack.activation
    )
    routing = Routing(config.count("num_experts_per_tok", 2, shape.experts), normalize=True)
    # Some writers keep the names that transformers uses in memory.
    renamed = any(".mlp." in name for name in checkpoint.tensor_index.tensors)

    def decoder_layer(_: int, at: str) -> list[Residual]:
        if renamed:
            mixture = MixtureOfExperts(checkpoint, f"{at}.mlp", shape, routing)
        else:
            mixture = MixtureOfExperts(
                checkpoint, f"{at}.block_sparse_moe", shape, routing, ("w1", "w3", "w2")
            )
        return stack.pre_norm_layer(at, stack.attention(at, rotary=rotary, window=window), mixture)

    return stack.decoder(decoder_layer)
