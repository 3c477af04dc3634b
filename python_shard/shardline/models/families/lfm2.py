"""LFM2, dense and with experts: gated short convolutions, with attention between them."""

from collections.abc import Callable

from shardline.graph.attributes import Routing, Scores
from shardline.layers import Layer
from shardline.layers.linear import StoredAs
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.layers.short_conv import ShortConv
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {"max_position_embeddings": 128_000, "num_key_value_heads": 8, "rope_theta": 1e6}
IS_CONV = {"full_attention": False, "conv": True}
MLP_NAMES = ("w1", "w3", "w2")


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = _stack(config.with_aliases(intermediate_size="block_ff_dim"), checkpoint)
    config, inner = stack.config.with_defaults(block_ffn_dim_multiplier=1.0), stack.inner
    if config.flag("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if multiplier := config.optional_number("block_ffn_dim_multiplier"):
            inner = int(multiplier * inner)
            inner += -inner % config.count("block_multiple_of", 256)
    return _decoder(stack, lambda _, at: stack.mlp(at, inner, MLP_NAMES))


def build_moe(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = _stack(config, checkpoint)
    count = config.count("num_experts", 32, MAX_EXPERTS)
    shape = MoeShape(stack.hidden, count, config.count("moe_intermediate_size", 1792), stack.activation)
    chosen, normalize = config.count("num_experts_per_tok", 4, count), config.flag("norm_topk_prob", True)
    routing = Routing(chosen, normalize, Scores.SIGMOID, factor=config.number("routed_scaling_factor", 1.0))
    bias = "expert_bias" if config.flag("use_expert_bias", True) else None
    dense = config.count("num_dense_layers", 2, minimum=0)

    def mlp(index: int, at: str) -> Layer:
        if index < dense:
            return stack.mlp(at, names=MLP_NAMES)
        return MixtureOfExperts(checkpoint, at, shape, routing, MLP_NAMES, bias)

    return _decoder(stack, mlp)


def _stack(config: Config, checkpoint: Checkpoint) -> Stack:
    tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", True))
    own = {"tie_word_embeddings": tied, "rms_norm_eps": config.number("norm_eps", 1e-5), "hidden_act": "silu"}
    return Stack(config.with_defaults(**DEFAULTS).with_values(**own), checkpoint)


def _decoder(stack: Stack, mlp: Callable[[int, str], Layer]) -> Decoder:
    config = stack.config
    attending = config.indexes("full_attn_idxs", range(stack.layers))
    usual = ["full_attention" if index in attending else "conv" for index in range(stack.layers)]
    is_conv = config.choices("layer_types", usual, IS_CONV)
    taps, stored_as = config.count("conv_L_cache", 3, minimum=2), StoredAs(config.flag("conv_bias", False))
    rotary = read_rotary(config, stack.head_dim)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        mixer: Layer
        if is_conv[index]:
            mixer = ShortConv(stack.checkpoint, f"{at}.conv", stack.hidden, taps, stored_as)
        else:
            norms = [stack.norm(f"{at}.self_attn.{role}_layernorm", stack.head_dim) for role in "qk"]
            mixer = stack.attention(at, output="out_proj", rotary=rotary, head_norms=norms)
        return [
            Residual(stack.norm(f"{at}.operator_norm"), mixer),
            Residual(stack.norm(f"{at}.ffn_norm"), mlp(index, f"{at}.feed_forward")),
        ]

    return stack.decoder(decoder_layer, finish=lambda: [stack.norm(f"{stack.root}embedding_norm")])
