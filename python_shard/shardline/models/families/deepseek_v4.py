"""DeepSeek-V4: compressed attention, hyper-connections, and first layers whose experts go by the token."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardline.graph.attributes import Clamped, Rotary, Routing, Scores
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.compressed_attention import CompressedAttention, CompressedShape
from shardline.layers.hyper_connections import ManifoldConnection, Streams
from shardline.layers.indexers import IndexShape
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, MtpLayers, in_turn
from shardline.models.rotary import read_rotary, refuse_limit, rotary_section
from shardline.models.stack import Stack
from shardline.problems import Problem
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {"head_dim": 512, "max_position_embeddings": 1_048_576, "moe_intermediate_size": 2048}
SLIDING, INDEXED, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
# The published configs give each layer's ratio in place of its type.
TYPES_BY_RATIO = {0: SLIDING, 4: INDEXED, 128: HEAVY}
SCORES = {"sqrtsoftplus": Scores.SQRT_SOFTPLUS, "sigmoid": Scores.SIGMOID}
EXPERT_NAMES = ("w1", "w3", "w2")
MTP_PLACES = ("mtp.0", "model.mtp.0")


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS).with_synonyms(n_routed_experts="num_local_experts")
    config = config.with_values(
        intermediate_size=config.count("moe_intermediate_size"), num_key_value_heads=1
    )
    stack = Stack(config, checkpoint)
    config.choice("hidden_act", "silu", {"silu": None, "swish": None})
    stack.activation = Clamped(1.0, config.number("swiglu_limit", 10.0), offset=0.0)
    shape = CompressedShape(
        *(stack.hidden, stack.heads, stack.head_dim, config.count("q_lora_rank", 1024)),
        *(
            config.count("o_groups", 8),
            config.count("o_lora_rank", 1024),
            config.count("sliding_window", 128),
        ),
        stack.epsilon,
    )
    config.require_divisor(
        "o_groups", shape.output_groups, "num_attention_heads * head_dim", stack.heads * shape.head_dim
    )
    near, far = _read_rotaries(config, stack.head_dim)
    types, rates = _layer_types(config, stack.layers), config.section("compress_rates")
    ratios = {
        SLIDING: 0,
        INDEXED: config.count("compress_rate_csa", rates.count(INDEXED, 4)),
        HEAVY: config.count("compress_rate_hca", rates.count(HEAVY, 128)),
    }
    index_shape = IndexShape(
        *(
            stack.hidden,
            config.count("index_n_heads", 64),
            config.count("index_head_dim", 128, minimum=far.width),
        ),
        *(config.count("index_topk", 512), ratios[INDEXED]),
    )
    streams = Streams(config.count("hc_mult", 4, maximum=64), stack.hidden, stack.epsilon)
    sinkhorn = (config.count("hc_sinkhorn_iters", 20, maximum=1000), config.number("hc_eps", 1e-6))
    mixtures = _Mixtures(stack)

    def block(at: str, kind: str, is_hashed: bool) -> list[Layer]:
        attention = CompressedAttention(
            checkpoint,
            f"{at}.attn",
            shape,
            near if kind == SLIDING else far,
            ratios[kind],
            index_shape if kind == INDEXED else None,
        )
        halves: dict[str, Layer] = {"attn": attention, "ffn": mixtures.read(f"{at}.ffn", is_hashed)}
        return [
            ManifoldConnection(
                checkpoint,
                f"{at}.hc_{name}_",
                streams,
                *sinkhorn,
                in_turn(stack.norm(f"{at}.{name}_norm"), half),
            )
            for name, half in halves.items()
        ]

    def finish(root: str) -> list[Layer]:
        prefix = checkpoint.first_of(f"{root}hc_head_fn", f"{root}hc_head.hc_fn").removesuffix("fn")
        return [ManifoldConnection(checkpoint, prefix, streams, *sinkhorn, None), stack.norm(f"{root}norm")]

    def read_mtp(at: str) -> MtpLayers:
        """Its layer has only a window, and a router that is learnt."""
        if checkpoint.has(name := f"{at}.attn.compressor.ape"):
            raise Problem("tensor", name, f"`{at}` has compressed attention, and only a window is supported")
        join, layer = _MtpJoin(stack, at, streams), block(at, SLIDING, is_hashed=False)
        return MtpLayers(streams.width, join, in_turn(*layer), in_turn(*finish(f"{at}.")))

    # transformers saves a few tensors under other names than DeepSeek does.
    embedding = checkpoint.first_of(f"{stack.root}embed", f"{stack.root}embed_tokens").removeprefix(
        stack.root
    )
    # Exports may drop the MTP head, and DSpark's draft layers lie in its place without this norm.
    mtp = next((at for at in MTP_PLACES if checkpoint.has(f"{at}.hnorm.weight")), None)
    return stack.decoder(
        lambda index, at: block(at, types[index], mixtures.is_hashed[index]),
        embedding,
        checkpoint.first_of("head", "lm_head"),
        partial(finish, stack.root),
        start=streams.spread,
        read_mtp=partial(read_mtp, mtp) if mtp else None,
        mtp_takes_streams=True,
    )


def _read_rotaries(config: Config, head_dim: int) -> tuple[Rotary, Rotary]:
    """Gives that of the layers with only a window, and that of the others. A scaling is for the latter."""
    share = config.count("qk_rope_head_dim", max(2, head_dim // 8)) / head_dim
    config = config.with_defaults(partial_rotary_factor=share)
    by_kind = rotary_section(config)
    if "compress" in by_kind.values:
        sections = [by_kind.section("main"), by_kind.section("compress")]
    else:
        far = by_kind.with_values(rope_theta=config.number("compress_rope_theta", 160_000.0))
        sections = [Config({}), far.with_defaults(attention_factor=1.0)]
    near, scaled = (
        replace(read_rotary(config, head_dim, each, may_be_partial=True), adjacent=True) for each in sections
    )
    refuse_limit(config, near)
    refuse_limit(config, scaled)
    return near, scaled


def _layer_types(config: Config, layers: int) -> list[str]:
    usual = [INDEXED if index > 2 and index % 2 else HEAVY for index in range(layers)]
    if not config.values.get("layer_types") and (ratios := config.indexes("compress_ratios")):
        if len(ratios) < layers or not TYPES_BY_RATIO.keys() >= set(ratios):
            config.refuse("compress_ratios", f"a list of {layers}, each one of 0, 4 and 128")
        else:
            usual = [TYPES_BY_RATIO[ratio] for ratio in ratios[:layers]]
    return config.choices("layer_types", usual, {kind: kind for kind in TYPES_BY_RATIO.values()})


class _MtpJoin:
    """Norms and projects each of the model's last streams by itself, and adds the next token to each."""

    def __init__(self, stack: Stack, at: str, streams: Streams) -> None:
        self._streams = streams
        self._embedding_norm, self._stream_norm = stack.norm(f"{at}.enorm"), stack.norm(f"{at}.hnorm")
        self._project_embedding, self._project_stream = (
            ColumnParallelLinear.whole(stack.checkpoint, module, stack.hidden, stack.hidden, StoredAs())
            for module in (f"{at}.e_proj", f"{at}.h_proj")
        )

    def __call__(self, ops: Ops, embedded: Value, state: Value) -> Value:
        """Takes `[tokens, hidden]` and `[tokens, streams * hidden]`, and gives the latter shape."""
        streams = self._streams
        token = self._project_embedding(ops, self._embedding_norm(ops, embedded))
        normed = ops.columns(self._stream_norm(ops, state), [streams.hidden] * streams.count)
        projected = ops.concatenate([self._project_stream(ops, stream) for stream in normed])
        return ops.add(projected, streams.spread(ops, token))


class _Mixtures:
    def __init__(self, stack: Stack) -> None:
        self._stack, config = stack, stack.config
        count = config.count("n_routed_experts", 256, MAX_EXPERTS)
        self._shape = MoeShape(stack.hidden, count, stack.inner, stack.activation)
        chosen, scores = (
            config.count("num_experts_per_tok", 6, count),
            config.choice("scoring_func", "sqrtsoftplus", SCORES),
        )
        self._routing = Routing(chosen, True, scores, factor=config.number("routed_scaling_factor", 1.5))
        hashed = config.count("num_hash_layers", 3, minimum=0)
        usual = ["hash_moe" if index < hashed else "moe" for index in range(stack.layers)]
        self.is_hashed = config.choices("mlp_layer_types", usual, {"moe": False, "hash_moe": True})

    def read(self, at: str, is_hashed: bool) -> Layer:
        stack, shape, routing = self._stack, self._shape, self._routing
        shared = stack.mlp(f"{at}.shared_experts", names=EXPERT_NAMES)
        bias = None if is_hashed else "gate.bias"
        mixture = MixtureOfExperts(stack.checkpoint, at, shape, routing, EXPERT_NAMES, bias, shared)
        if bias:
            return mixture
        name, sides = f"{at}.gate.tid2eid", (stack.vocabulary, routing.chosen)

        def checked(numbers: Tensor) -> Tensor:
            if numbers.min() < 0 or numbers.max() >= shape.experts:
                raise Problem("tensor", name, f"`{name}` names experts beyond the {shape.experts} there are")
            return numbers

        table = stack.checkpoint.derived(
            name, sides, sides[0] * sides[1], checked, (torch.int64, torch.int32)
        )

        def by_token(ops: Ops, x: Value) -> Value:
            routes = ops.route_by_token(ops.linear(x, mixture.router.matrix, None), routing, table)
            return ops.add(ops.experts(x, routes, mixture.experts), shared(ops, x))

        return by_token
