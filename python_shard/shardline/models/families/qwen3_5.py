"""Qwen3.5, dense and with experts: Gated DeltaNet layers, with gated attention between them."""

from collections.abc import Callable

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
IS_RECURRENT = {"full_attention": False, "linear_attention": True}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config.with_defaults(**DEFAULTS, num_key_value_heads=4), checkpoint, norm_offset=1.0)
    return _decoder(stack, stack.mlp)


def build_moe(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=2, intermediate_size=1)
    stack = Stack(config, checkpoint, norm_offset=1.0)
    count = config.count("num_experts", 256, MAX_EXPERTS)
    shape = MoeShape(stack.hidden, count, config.count("moe_intermediate_size", 512), stack.activation)
    routing = Routing(config.count("num_experts_per_tok", 8, count), normalize=True)
    shared_inner = config.count("shared_expert_intermediate_size", 512)

    def mixture(at: str) -> MixtureOfExperts:
        shared_expert = stack.mlp(f"{at}.shared_expert", shared_inner)
        one = OutputShard(f"{at}.shared_expert_gate", 1, range(1))
        gate = checkpoint.matrix([one], stack.hidden, range(stack.hidden), role=Role.GATE)

        def shared(ops: Ops, x: Value) -> Value:
            return ops.activate(ops.linear(x, gate, None), "sigmoid", shared_expert(ops, x))

        return MixtureOfExperts(checkpoint, at, shape, routing, shared=shared)

    return _decoder(stack, mixture)


def _decoder(stack: Stack, mlp: Callable[[str], Layer]) -> Decoder:
    config, checkpoint = stack.config, stack.checkpoint
    config.choice("hidden_act", "silu", {"silu": None, "swish": None})
    shape = DeltaShape(
        stack.hidden,
        config.count("linear_num_key_heads", 16),
        config.count("linear_num_value_heads", 32),
        config.count("linear_key_head_dim", 128),
        config.count("linear_value_head_dim", 128),
        config.count("linear_conv_kernel_dim", 4, minimum=2),
    )
    if not config.problems and shape.value_heads % shape.key_heads:
        config.refuse("linear_num_key_heads", f"a divisor of `linear_num_value_heads` ({shape.value_heads})")
    period = config.count("full_attention_interval", 4)
    rotary = read_rotary(config, stack.head_dim, may_be_partial=True)
    usual = [
        "linear_attention" if (index + 1) % period else "full_attention" for index in range(stack.layers)
    ]
    recurrent = config.choices("layer_types", usual, IS_RECURRENT)
    # These are for multi-token prediction. They only draft tokens, and change no answer.
    checkpoint.tensor_index.excuse(
        name for name in checkpoint.tensor_index.tensors if name.startswith("mtp.")
    )

    def decoder_layer(index: int, at: str) -> list[Residual]:
        mixer: Layer = (
            DeltaNet(checkpoint, f"{at}.linear_attn", shape, stack.epsilon)
            if recurrent[index]
            else stack.attention(at, normed_heads=True, gated=True, rotary=rotary)
        )
        return stack.pre_norm_layer(at, mixer, mlp(f"{at}.mlp"))

    return stack.decoder(decoder_layer)
