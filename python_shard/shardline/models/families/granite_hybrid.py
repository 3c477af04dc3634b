"""Granite 4: Mamba-2 layers with attention between them, a shared MLP beside any experts, and multipliers."""

from shardline.graph.attributes import Routing, Scoring
from shardline.layers import Layer
from shardline.layers.linear import StoredAs
from shardline.layers.mamba2 import Mamba2, MambaShape
from shardline.layers.moe import MoeShape, Router, read_experts
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual, scaled
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

IS_MAMBA = {"linear_attention": True, "mamba": True, "full_attention": False, "attention": False}
SHARED_NAMES = ("input_linear", "input_linear", "output_linear")


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_synonyms(layer_types="layers_block_type")
    stack = Stack(config, checkpoint)
    is_mamba = config.choices("layer_types", ["mamba"] * stack.layers, IS_MAMBA)
    mamba = _read_mamba(stack) if any(is_mamba) else None
    rotates = config.values.get("position_embedding_type") == "rope"
    rotary = read_rotary(config, stack.head_dim) if rotates else None
    scoring = Scoring(config.number("attention_multiplier", 1.0))
    damped = scaled(config.number("residual_multiplier", 1.0))
    embedded, logits_divisor = (
        scaled(config.number("embedding_multiplier", 1.0)),
        config.number("logits_scaling", 1.0),
    )
    count = config.count("num_local_experts", 8, MAX_EXPERTS, minimum=0)
    shape = MoeShape(stack.hidden, count, stack.inner, stack.activation)
    routing = Routing(config.count("num_experts_per_tok", 2, count) if count else 0, normalize=True)
    shared_inner = config.count("shared_intermediate_size", 1024)

    def mlp(layer: str) -> Layer:
        shared, at = stack.mlp(f"{layer}.shared_mlp", shared_inner, SHARED_NAMES), f"{layer}.block_sparse_moe"
        if not count:
            return shared
        router = Router(checkpoint, checkpoint.first_of(f"{at}.router.layer", f"{at}.router"), shape, routing)
        stacks = [f"{at}.{name}_linear.weight" for name in ("input", "output")]
        experts = read_experts(
            checkpoint, f"{at}.experts", shape, stacks=stacks if checkpoint.has(stacks[0]) else ()
        )
        return lambda ops, x: ops.add(ops.experts(x, router(ops, x), experts), shared(ops, x))

    def decoder_layer(index: int, at: str) -> list[Residual]:
        mixer: Layer = (
            Mamba2(checkpoint, f"{at}.mamba", mamba)
            if mamba and is_mamba[index]
            else stack.attention(at, rotary=rotary, scoring=scoring)
        )
        return [
            Residual(each.before, each.layer, damped) for each in stack.pre_norm_layer(at, mixer, mlp(at))
        ]

    return stack.decoder(
        decoder_layer,
        finish=lambda: [stack.norm(f"{stack.root}norm"), scaled(1 / logits_divisor)],
        embedded=embedded,
    )


def _read_mamba(stack: Stack) -> MambaShape:
    config = stack.config
    config.choice("hidden_act", "silu", {"silu": None, "swish": None})
    heads, inner = config.count("mamba_n_heads", 128), config.count("mamba_expand", 2) * stack.hidden
    config.require_divisor("mamba_n_heads", heads, "mamba_expand * hidden_size", inner)
    groups = config.count("mamba_n_groups", 1)
    config.require_divisor("mamba_n_groups", groups, "mamba_n_heads", heads)
    return MambaShape(
        *(stack.hidden, heads, inner // heads, groups, config.count("mamba_d_state", 256)),
        *(config.count("mamba_d_conv", 4, minimum=2), config.flag("mamba_conv_bias", True)),
        StoredAs(config.flag("mamba_proj_bias", False)),
        config.limits("time_step_limit"),
        stack.epsilon,
    )
