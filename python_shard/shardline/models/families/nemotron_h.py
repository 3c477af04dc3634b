"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without positions, an MLP, or experts."""

from collections.abc import Callable

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.linear import ColumnParallelLinear, RowParallelLinear, StoredAs
from shardline.layers.mamba2 import Mamba2, MambaShape
from shardline.layers.moe import MoeShape, Router, read_experts
from shardline.models.config import ACTIVATIONS, MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.families.deepseek import V3_BIAS, v3_routing
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {
    "head_dim": 128,
    "intermediate_size": 21_504,
    "max_position_embeddings": 4096,
    "n_group": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 8,
    "topk_group": 1,
}
OLD_KEYS = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "time_step_limit": "mamba_dt_limit",
    "n_routed_experts": "num_local_experts",
    "layers_block_type": "layer_types",
}
# `hybrid_override_pattern` has a letter for each layer.
KINDS = {
    **dict.fromkeys(["linear_attention", "mamba", "M"], "mamba"),
    **dict.fromkeys(["full_attention", "attention", "*"], "attention"),
    **dict.fromkeys(["mlp", "-"], "mlp"),
    **dict.fromkeys(["moe", "E"], "moe"),
}
MLP_NAMES = ("up_proj", "down_proj")


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = (
        config.with_aliases(**OLD_KEYS).with_synonyms(head_dim="attention_head_dim").with_defaults(**DEFAULTS)
    )
    key = "layers_block_type" if config.values.get("layers_block_type") else "hybrid_override_pattern"
    pattern = config.values.get(key)
    listed = list(pattern) if isinstance(pattern, str | list) else []
    kinds = config.with_values(**{key: listed or False}).choices(key, ["M"] * max(1, len(listed)), KINDS)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    config = config.with_values(num_hidden_layers=len(kinds), rms_norm_eps=epsilon, attention_bias=False)
    stack = Stack(config, checkpoint)
    stack.root = checkpoint.prefix("backbone.") or stack.root
    stack.activation = config.choice("mlp_hidden_act", "relu2", ACTIVATIONS)
    config.choice("mamba_hidden_act", "silu", {"silu": None, "swish": None})
    mamba = MambaShape(
        *(stack.hidden, config.count("mamba_num_heads", 128), config.count("mamba_head_dim", 64)),
        *(
            config.count("n_groups", 8),
            config.count("ssm_state_size", 128),
            config.count("conv_kernel", 4, minimum=2),
        ),
        config.flag("mamba_conv_bias", config.flag("use_conv_bias", True)),
        *(StoredAs(config.flag("use_bias", False)), config.limits("time_step_limit"), epsilon),
    )
    config.require_divisor("n_groups", mamba.groups, "mamba_num_heads", mamba.heads)
    mixers: dict[str, Callable[[str], Layer]] = {
        "mamba": lambda at: Mamba2(checkpoint, f"{at}.mixer", mamba),
        "attention": lambda at: stack.attention(at, name="mixer"),
        "mlp": lambda at: stack.mlp(f"{at}.mixer", names=MLP_NAMES),
    }
    if "moe" in kinds:
        mixers["moe"] = _read_mixtures(stack)
    return stack.decoder(
        lambda index, at: [Residual(stack.norm(f"{at}.norm"), mixers[kinds[index]](at))],
        "embeddings",
        finish=lambda: [stack.norm(f"{stack.root}norm_f")],
    )


def _read_mixtures(stack: Stack) -> Callable[[str], Layer]:
    config, checkpoint, hidden = stack.config, stack.checkpoint, stack.hidden
    count, inner = (
        config.count("n_routed_experts", maximum=MAX_EXPERTS),
        config.count("moe_intermediate_size", 7688),
    )
    shared_inner = config.count("moe_shared_expert_intermediate_size", 7688)
    # The routed experts may work in a narrower space than the residual's.
    latent, stored_as = config.optional_count("moe_latent_size"), StoredAs(config.flag("mlp_bias", False))
    routing = v3_routing(config)

    def mixture_at(layer: str) -> Layer:
        at = f"{layer}.mixer"
        router = Router(
            checkpoint,
            f"{at}.gate",
            MoeShape(hidden, count, inner, stack.activation),
            routing,
            f"{at}.{V3_BIAS}",
        )
        shape = MoeShape(latent or hidden, count, inner, stack.activation)
        experts = read_experts(checkpoint, f"{at}.experts", shape, MLP_NAMES)
        shared = stack.mlp(f"{at}.shared_experts", shared_inner, MLP_NAMES)
        if not latent:
            return lambda ops, x: ops.add(ops.experts(x, router(ops, x), experts), shared(ops, x))
        narrow = ColumnParallelLinear.whole(checkpoint, f"{at}.fc1_latent_proj", latent, hidden, stored_as)
        widen = RowParallelLinear(
            checkpoint, f"{at}.fc2_latent_proj", latent, range(latent), hidden, stored_as
        )

        def mixture(ops: Ops, x: Value) -> Value:
            return ops.add(widen(ops, ops.experts(narrow(ops, x), router(ops, x), experts)), shared(ops, x))

        return mixture

    return mixture_at
