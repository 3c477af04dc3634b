"""Gemma 4's text model: heads of two sizes, late layers that read earlier ones' caches, an embedding for each
layer, and experts beside the MLP."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardline.graph.attributes import Rotary, Routing, Scoring
from shardline.graph.cache import LayerCache
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.attention import Attention, AttentionShape
from shardline.layers.embedding import VocabParallelEmbedding
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.moe import MoeShape, Router, read_experts
from shardline.models.config import ACTIVATIONS, MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, Residual, WithSideInput, unchanged
from shardline.models.rotary import read_rotary, refuse_two_limits
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint, OutputShard

ROTARY = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
DEFAULTS = {
    "head_dim": 256,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131_072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "vocab_size": 262_144,
}


def build(config: Config, checkpoint: Checkpoint, caches: Sequence[LayerCache] = ()) -> Decoder:
    """An assistant is given the `caches` of the model that it drafts for, and has none of its own."""
    config = with_rotary(config.with_defaults(**DEFAULTS))
    stack = Stack(config, checkpoint)
    stack.activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
    config.choice("use_bidirectional_attention", "vision", {"vision": None})
    attentions, mixture = Attentions(stack, caches), _read_mixture(stack)
    mlp_factor = 2 if config.flag("use_double_wide_mlp", False) else 1
    cap = config.optional_number("final_logit_softcapping")
    width = config.optional_count("hidden_size_per_layer_input")
    rows = config.count("vocab_size_per_layer_input", 262_144)
    config.finish()
    own_inputs = LayerInputs(stack, rows, width) if width else None

    def decoder_layer(index: int, at: str) -> list[Layer | WithSideInput]:
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [stack.norm(f"{at}.{name}_layernorm") for name in names]
        first = Residual(norms[0], attentions.read(index, f"{at}.self_attn"), norms[1])
        mlp = stack.mlp(f"{at}.mlp", stack.inner * (mlp_factor if index >= attentions.first_reader else 1))
        second = Residual(norms[2], mlp, norms[3])
        feed_forward = _with_experts(stack, at, second, *mixture) if mixture else second
        scalar = checkpoint.repeated(f"{at}.layer_scalar", stack.hidden)
        if not own_inputs:
            return [first, lambda ops, x: ops.scale(feed_forward(ops, x), 1.0, scalar)]
        own = own_inputs.read(index, at)
        return [
            first,
            feed_forward,
            WithSideInput(lambda ops, x, side: ops.scale(own.layer(ops, x, side), 1.0, scalar)),
        ]

    return stack.decoder(
        decoder_layer,
        embedded=lambda ops, x: ops.scale(x, stack.hidden**0.5),
        logit_cap=cap,
        side=own_inputs or unchanged,
    )


def with_rotary(config: Config) -> Config:
    """transformers takes `rope_scaling` as another name for `rope_parameters`, by layer type too."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    by_layer_type = config.section(key).values or ROTARY
    if by_layer_type.keys().isdisjoint(ROTARY):
        config.refuse(key, f"an object with the keys {' and '.join(ROTARY)}")
    return config.with_values(rope_parameters=by_layer_type, rope_scaling=None)


def build_unified(config: Config, checkpoint: Checkpoint) -> Decoder:
    sizes = {"hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144}
    return build(config.with_defaults(**sizes), checkpoint)


@dataclass(frozen=True)
class Heads:
    shape: AttentionShape
    rotary: Rotary


class Attentions:
    """From `first_reader` on, a layer reads the cache of the last one of its kind before that."""

    def __init__(self, stack: Stack, caches: Sequence[LayerCache]) -> None:
        config, self._stack = stack.config, stack
        self._windows = stack.windows(config.count("sliding_window"), lambda index: (index + 1) % 6 > 0)
        self._windows[-1] = None
        self._values_are_keys = config.flag("attention_k_eq_v", False)
        self.first_reader = stack.layers - config.count("num_kv_shared_layers", 0, stack.layers, minimum=0)
        if caches:
            self.first_reader = 0
        elif not config.problems and set(self._windows[: self.first_reader]) != set(self._windows):
            config.refuse("num_kv_shared_layers", "small enough to leave a layer of each kind its own cache")
        self._heads = {window: self._read_heads(self._windows.index(window)) for window in set(self._windows)}
        refuse_two_limits(config, (heads.rotary for heads in self._heads.values()))
        # They are keyed by whether they have a window.
        self._caches = {bool(cache.group.window): cache for cache in caches}

    def _read_heads(self, index: int) -> Heads:
        stack = self._stack
        config = self._stack.config
        is_full = not self._windows[index]
        head_dim, kv_heads = stack.head_dim, stack.kv_heads
        if "per_layer_config" in config.values:
            layers = config.section("per_layer_config")
            own = layers.section(
                next((key for key in layers.values if key.lstrip("0") == str(index or "")), "")
            )
            head_dim = own.count("head_dim", head_dim)
            kv_heads = own.count("num_key_value_heads", kv_heads)
        elif is_full:
            head_dim = config.count("global_head_dim", 512)
            kv_heads = (
                config.count("num_global_key_value_heads", kv_heads) if self._values_are_keys else kv_heads
            )
        if not config.problems and stack.heads % kv_heads:
            config.refuse("num_attention_heads", f"a multiple of layer {index}'s {kv_heads} KV heads")
        section = config.section("rope_parameters").section(
            "full_attention" if is_full else "sliding_attention"
        )
        return Heads(
            AttentionShape(stack.hidden, stack.heads, kv_heads, head_dim),
            read_rotary(config, head_dim, section),
        )

    def read(self, index: int, at: str) -> Attention:
        stack = self._stack
        window = self._windows[index]
        reads = index >= self.first_reader
        heads = self._heads[window]
        tensor_index = stack.checkpoint.tensor_index
        if reads:
            roles = "q"
        elif self._values_are_keys and not window:
            roles = "qk"
        else:
            roles = "qkv"
        norms: list[Layer] = [stack.norm(f"{at}.{role}_norm", heads.shape.head_dim) for role in roles[:2]]
        if reads:
            tensor_index.excuse(
                name for name in tensor_index.tensors if name.startswith((f"{at}.k_", f"{at}.v_"))
            )
        else:
            ones = stack.checkpoint.constant(heads.shape.head_dim, 1.0)
            norms.append(lambda ops, x: ops.rms_norm(x, ones, stack.epsilon))
        attention = Attention(
            stack.checkpoint,
            tuple(f"{at}.{role}_proj" for role in roles),
            f"{at}.o_proj",
            heads.shape,
            stack.attention_stored_as,
            scoring=Scoring(1.0),
            rotary=heads.rotary,
            window=window,
            head_norms=norms,
            cache=self._caches[bool(window)] if reads else None,
        )
        self._caches[bool(window)] = attention.cache
        return attention


class LayerInputs:
    """A second embedding, with columns for each layer. What applies it is small, so every rank holds it."""

    def __init__(self, stack: Stack, rows: int, width: int) -> None:
        self._stack = stack
        self._width = width
        root = stack.root
        whole = stack.layers * width
        self._table = VocabParallelEmbedding(stack.checkpoint, f"{root}embed_tokens_per_layer", rows, whole)
        self._projection = self._linear(f"{root}per_layer_model_projection", whole, stack.hidden)
        self._norm = stack.norm(f"{root}per_layer_projection_norm", width)

    def __call__(self, ops: Ops, embedded: Value) -> Value:
        projected = self._norm(ops, ops.scale(self._projection(ops, embedded), self._stack.hidden**-0.5))
        looked_up = ops.scale(ops.all_reduce(self._table.look_up(ops)), self._width**0.5)
        return ops.scale(ops.add(projected, looked_up), 0.5**0.5)

    def read(self, index: int, at: str) -> WithSideInput:
        stack, widths = self._stack, [self._width] * self._stack.layers
        gate = self._linear(f"{at}.per_layer_input_gate", self._width, stack.hidden)
        projection = self._linear(f"{at}.per_layer_projection", stack.hidden, self._width)
        norm = stack.norm(f"{at}.post_per_layer_input_norm")

        def layer(ops: Ops, x: Value, side: Value) -> Value:
            gated = ops.activate(gate(ops, x), stack.activation, ops.columns(side, widths)[index])
            return ops.add(x, norm(ops, projection(ops, gated)))

        return WithSideInput(layer)

    def _linear(self, module: str, outputs: int, inputs: int) -> ColumnParallelLinear:
        return ColumnParallelLinear.whole(self._stack.checkpoint, module, outputs, inputs, StoredAs())


def _read_mixture(stack: Stack) -> tuple[MoeShape, Routing] | None:
    config = stack.config.with_synonyms(moe_intermediate_size="expert_intermediate_size")
    if not config.flag("enable_moe_block", False):
        return None
    count = config.count("num_experts", maximum=MAX_EXPERTS)
    shape = MoeShape(stack.hidden, count, config.count("moe_intermediate_size"), stack.activation)
    return shape, Routing(config.count("top_k_experts", maximum=count), normalize=True)


def _with_experts(stack: Stack, at: str, dense: Residual, shape: MoeShape, routing: Routing) -> Layer:
    checkpoint = stack.checkpoint
    hidden = shape.hidden
    count = shape.experts
    scale = checkpoint.vector(
        [OutputShard(f"{at}.router", hidden, range(hidden))], "scale", lambda own: own * hidden**-0.5
    )
    factors = checkpoint.vector([OutputShard(f"{at}.router", count, range(count))], "per_expert_scale")
    router = Router(checkpoint, f"{at}.router.proj", shape, replace(routing, factors=factors))
    # Some quantizers add a level.
    nested = checkpoint.formats.is_stored(f"{at}.moe.experts.0.gate_proj")
    experts = read_experts(checkpoint, f"{at}.moe.experts" if nested else f"{at}.experts", shape)
    names = ("post_feedforward_layernorm_1", "pre_feedforward_layernorm_2", "post_feedforward_layernorm_2")
    after_mlp, before_experts, after_experts = (stack.norm(f"{at}.{name}") for name in names)

    def layer(ops: Ops, x: Value) -> Value:
        from_mlp = after_mlp(ops, ops.all_reduce(dense.layer(ops, dense.before(ops, x))))
        routes = router(ops, ops.rms_norm(x, scale, stack.epsilon))
        routed = after_experts(ops, ops.all_reduce(ops.experts(before_experts(ops, x), routes, experts)))
        return ops.add(x, dense.after(ops, ops.add(from_mlp, routed)))

    return layer
