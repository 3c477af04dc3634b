"""Qwen3-Next and Qwen3.5, dense and with experts: Gated DeltaNet layers, and gated attention between them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from shardline.graph.attributes import Routing
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.delta_net import DeltaNet, DeltaShape
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role

DEFAULTS = {"max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25}
NEXT_DEFAULTS = {"num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10}
MTP_NAMES = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
IS_RECURRENT = {"full_attention": False, "linear_attention": True}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config.with_defaults(**DEFAULTS, num_key_value_heads=4), checkpoint, norm_offset=1.0)
    return _decoder(stack, lambda _, at: stack.mlp(at))


def build_moe(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=2, intermediate_size=1)
    stack = Stack(config.with_values(norm_topk_prob=True), checkpoint, norm_offset=1.0)
    mixture = read_mixtures(stack)
    return _decoder(stack, lambda _, at: mixture(at))


def build_next(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config.with_defaults(**DEFAULTS, **NEXT_DEFAULTS), checkpoint, norm_offset=1.0)
    mixture = read_mixtures(stack)
    step, dense = config.count("decoder_sparse_step", 1), config.indexes("mlp_only_layers")

    def mlp(index: int, at: str) -> Layer:
        return stack.mlp(at) if index in dense or (index + 1) % step else mixture(at)

    return _decoder(stack, mlp, is_fused=True)


def read_mixtures(stack: Stack) -> Callable[[str], Layer]:
    """Gives the experts, with their gated shared one, for a prefix."""
    config, checkpoint = stack.config, stack.checkpoint
    count = config.count("num_experts", 256, MAX_EXPERTS)
    shape = MoeShape(stack.hidden, count, config.count("moe_intermediate_size", 512), stack.activation)
    routing = Routing(config.count("num_experts_per_tok", 8, count), config.flag("norm_topk_prob", True))
    shared_inner = config.count("shared_expert_intermediate_size", 512)

    def mixture(at: str) -> MixtureOfExperts:
        shared_expert = stack.mlp(f"{at}.shared_expert", shared_inner)
        one = OutputShard(f"{at}.shared_expert_gate", 1, range(1))
        gate = checkpoint.matrix([one], stack.hidden, range(stack.hidden), role=Role.GATE)

        def shared(ops: Ops, x: Value) -> Value:
            return ops.activate(ops.linear(x, gate, None), "sigmoid", shared_expert(ops, x))

        return MixtureOfExperts(checkpoint, at, shape, routing, shared=shared)

    return mixture


def read_delta_net(stack: Stack, types: Mapping[str, bool] = IS_RECURRENT) -> tuple[DeltaShape, list[bool]]:
    """Gives the recurrent layers' shape, and says which layers they are."""
    config = stack.config
    config.choice("hidden_act", "silu", {"silu": None, "swish": None})
    shape = DeltaShape(
        stack.hidden,
        config.count("linear_num_key_heads", 16),
        config.count("linear_num_value_heads", 32),
        config.count("linear_key_head_dim", 128),
        config.count("linear_value_head_dim", 128),
        config.count("linear_conv_kernel_dim", 4, minimum=2),
    )
    config.require_divisor(
        "linear_num_key_heads", shape.key_heads, "linear_num_value_heads", shape.value_heads
    )
    period = config.count("full_attention_interval", 4)
    usual = [
        "linear_attention" if (index + 1) % period else "full_attention" for index in range(stack.layers)
    ]
    return shape, config.choices("layer_types", usual, types)


def _decoder(stack: Stack, mlp: Callable[[int, str], Layer], is_fused: bool = False) -> Decoder:
    shape, recurrent = read_delta_net(stack)
    rotary = read_rotary(stack.config, stack.head_dim, may_be_partial=True)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        mixer: Layer = (
            DeltaNet(stack.checkpoint, f"{at}.linear_attn", replace(shape, is_fused=is_fused), stack.epsilon)
            if index < stack.layers and recurrent[index]
            else stack.attention(at, normed_heads=True, gated=True, rotary=rotary)
        )
        return stack.pre_norm_layer(at, mixer, mlp(index, f"{at}.mlp"))

    mtp = stack.mtp("mtp", MTP_NAMES, lambda: decoder_layer(stack.layers, "mtp.layers.0"))
    return stack.decoder(decoder_layer, read_mtp=mtp)
