"""Llama 4's text model: chunked attention between layers without RoPE, and one expert beside a shared one."""

from dataclasses import replace

from shardline.graph.attributes import Routing, Scores, Scoring, Temperature
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.moe import MoeShape, Router, read_experts
from shardline.layers.norm import UnweightedRmsNorm
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {
    "attention_chunk_size": 8192,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
}
IS_CHUNKED = {"full_attention": False, "chunked_attention": True}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    stack = Stack(config, checkpoint)
    period = config.count("no_rope_layer_interval", 4)
    # Despite its name, the key has a 1 for each layer that rotates.
    rotates = config.switches("no_rope_layers", [(index + 1) % period > 0 for index in range(stack.layers)])
    chunk = config.optional_count("attention_chunk_size")
    usual = ["chunked_attention" if each and chunk else "full_attention" for each in rotates]
    is_chunked = config.choices("layer_types", usual, IS_CHUNKED)
    rotary = replace(read_rotary(config, stack.head_dim), adjacent=True)
    head_norms: list[Layer] = []
    if config.flag("use_qk_norm", True):
        # The makers norm after RoPE, which differs only in that it undoes the rotation's magnitude.
        rotary = replace(rotary, magnitude=1.0)
        head_norms = [UnweightedRmsNorm(checkpoint, stack.head_dim, stack.epsilon)] * 2
    temperature = None
    # The first configs have a 4 here, which counts as true.
    if config.values.get("attn_temperature_tuning", True):
        temperature = Temperature(
            config.number("attn_scale", 0.1), config.count("floor_scale", 8192), shift=1
        )
    step = config.count("interleave_moe_layer_step", 1)
    with_experts = config.indexes("moe_layers", range(step - 1, stack.layers, step))
    shape = MoeShape(
        stack.hidden, config.count("num_local_experts", 16, MAX_EXPERTS), stack.inner, stack.activation
    )
    if config.count("num_experts_per_tok", 1) > 1:
        config.refuse("num_experts_per_tok", "1, as in every published Llama 4")
    dense_inner = config.count("intermediate_size_mlp", 16_384)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        window = chunk if is_chunked[index] else None
        attention = stack.attention(
            at,
            rotary=rotary if rotates[index] else None,
            window=window,
            scoring=Scoring(stack.head_dim**-0.5, chunked=bool(window)),
            head_norms=head_norms if rotates[index] else (),
            temperature=None if rotates[index] else temperature,
        )
        name = f"{at}.feed_forward"
        mlp = _mixture(stack, name, shape) if index in with_experts else stack.mlp(name, dense_inner)
        return stack.pre_norm_layer(at, attention, mlp)

    return stack.decoder(decoder_layer)


def _mixture(stack: Stack, at: str, shape: MoeShape) -> Layer:
    """The router's score multiplies the expert's input, and its result counts whole."""
    router = Router(stack.checkpoint, f"{at}.router", shape, Routing(1, False, Scores.SIGMOID))
    experts = read_experts(stack.checkpoint, f"{at}.experts", shape)
    shared = stack.mlp(f"{at}.shared_expert")

    def mixture(ops: Ops, x: Value) -> Value:
        logits = ops.linear(x, router.matrix, None)
        _, score = ops.columns(ops.route(logits, router.routing, None), [1, 1])
        routes = ops.route(logits, replace(router.routing, normalize=True), None)
        return ops.add(ops.experts(ops.multiply(score, x), routes, experts), shared(ops, x))

    return mixture
