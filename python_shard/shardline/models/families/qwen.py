"""Qwen2, with biased queries, keys and values; Qwen3, with normed heads; and Qwen3's mixture of experts."""

from shardline.graph.attributes import Routing
from shardline.layers import Layer
from shardline.layers.linear import StoredAs
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}
QWEN3_VL_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 5e5}


def build_qwen2(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config.with_defaults(**DEFAULTS), checkpoint)
    stack.attention_stored_as = StoredAs(bias=True)
    return _dense(stack, normed_heads=False, output_stored_as=StoredAs())


def build_qwen3(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config.with_defaults(**DEFAULTS, head_dim=128), checkpoint)
    return _dense(stack, normed_heads=True, output_stored_as=None)


def _dense(stack: Stack, normed_heads: bool, output_stored_as: StoredAs | None) -> Decoder:
    rotary = read_rotary(stack.config, stack.head_dim)
    first = stack.config.count("max_window_layers", 28, minimum=0)
    windows = stack.windows(_window(stack.config), lambda index: index >= first)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        attention = stack.attention(
            at,
            normed_heads=normed_heads,
            rotary=rotary,
            window=windows[index],
            output_stored_as=output_stored_as,
        )
        return stack.pre_norm_layer(at, attention, stack.mlp(f"{at}.mlp"))

    return stack.decoder(decoder_layer)


def build_qwen3_moe(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=4).with_synonyms(
        num_experts="num_local_experts"
    )
    stack = Stack(config, checkpoint)
    rotary = read_rotary(config, stack.head_dim)
    window = _window(config)
    experts = config.count("num_experts", 128, MAX_EXPERTS)
    inner = config.count("moe_intermediate_size", 768)
    shape = MoeShape(stack.hidden, experts, inner, stack.activation)
    routing = Routing(config.count("num_experts_per_tok", 8, experts), config.flag("norm_topk_prob", False))
    step = config.count("decoder_sparse_step", 1)
    dense = config.indexes("mlp_only_layers")

    def decoder_layer(index: int, at: str) -> list[Residual]:
        sparse = index not in dense and (index + 1) % step == 0
        mlp: Layer = (
            MixtureOfExperts(checkpoint, f"{at}.mlp", shape, routing) if sparse else stack.mlp(f"{at}.mlp")
        )
        return stack.pre_norm_layer(
            at, stack.attention(at, normed_heads=True, rotary=rotary, window=window), mlp
        )

    return stack.decoder(decoder_layer)


def build_qwen2_vl(config: Config, checkpoint: Checkpoint) -> Decoder:
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80, "num_key_value_heads": 8}
    return build_qwen2(config.with_defaults(**defaults), checkpoint)


def build_qwen3_vl(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**QWEN3_VL_DEFAULTS)
    return build_qwen3(config.with_values(use_sliding_window=False), checkpoint)


def build_qwen3_vl_moe(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**QWEN3_VL_DEFAULTS, num_key_value_heads=16, num_experts_per_tok=4)
    return build_qwen3_moe(config.with_values(norm_topk_prob=True, use_sliding_window=False), checkpoint)


def _window(config: Config) -> int | None:
    return config.optional_count("sliding_window") if config.flag("use_sliding_window", False) else None
