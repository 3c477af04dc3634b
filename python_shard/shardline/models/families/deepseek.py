"""DeepSeek-V2 and V3: multi-head latent attention (MLA), and experts routed by group beside shared ones."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shardline.graph.attributes import Rotary, Routing, Scores
from shardline.layers import Layer
from shardline.layers.mla import Indexer, LatentShape, MultiHeadLatentAttention
from shardline.layers.moe import MixtureOfExperts, MoeShape
from shardline.models.config import MAX_EXPERTS, Config
from shardline.models.decoder import Decoder, MtpLayers, Residual
from shardline.models.rotary import is_scaled, read_rotary, read_temperature, rotary_section, yarn_magnitude
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint
from shardline.weights.handles import layer_number

V3_BIAS = "gate.e_score_correction_bias"
IS_SPARSE = {"dense": False, "sparse": True}
V3_DEFAULTS = {
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 4096,
}


def build_v2(config: Config, checkpoint: Checkpoint) -> Decoder:
    config.choice("scoring_func", "softmax", {"softmax": None})
    grouped = config.choice("topk_method", "greedy", {"greedy": False, "group_limited_greedy": True})
    # As in transformers, `norm_topk_prob` has no effect here. No released V2 sets it.
    config = config.with_defaults(n_shared_experts=2).with_aliases(n_routed_experts="num_experts")
    return build_latent(
        config.with_values(rope_interleave=True), checkpoint, grouped_routing(config, grouped), None
    )


def build_v3(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**V3_DEFAULTS).with_synonyms(n_routed_experts="num_local_experts")
    return build_latent(config, checkpoint, v3_routing(config), V3_BIAS)


def v3_routing(config: Config) -> Routing:
    config.choice("scoring_func", "sigmoid", {"sigmoid": None})
    normalize = config.flag("norm_topk_prob", True)
    return replace(grouped_routing(config, True, ranked_by=2), scores=Scores.SIGMOID, normalize=normalize)


def read_mlps(stack: Stack, routing: Routing, bias: str | None) -> Callable[[int, str], Layer]:
    """Gives the MLP or the experts for a layer's number and prefix."""
    config = stack.config
    inner = config.count("moe_intermediate_size")
    shared = config.optional_count("n_shared_experts")
    experts = MoeShape(
        stack.hidden, config.count("n_routed_experts", maximum=MAX_EXPERTS), inner, stack.activation
    )
    first_sparse = config.count("first_k_dense_replace", 0, minimum=0)
    period = config.count("moe_layer_freq", 1)
    usual = ["dense" if index < first_sparse or index % period else "sparse" for index in range(stack.layers)]
    is_sparse = config.choices("mlp_layer_types", usual, IS_SPARSE)

    def mlp(index: int, at: str) -> Layer:
        if not is_sparse[min(index, stack.layers - 1)]:
            return stack.mlp(at)
        shared_experts = stack.mlp(f"{at}.shared_experts", shared * inner) if shared else None
        return MixtureOfExperts(stack.checkpoint, at, experts, routing, bias=bias, shared=shared_experts)

    # The layers after the last are for multi-token prediction. They only draft tokens, and change no answer.
    mtp_layers = range(stack.layers, stack.layers + config.count("num_nextn_predict_layers", 0, minimum=0))
    tensor_index = stack.checkpoint.tensor_index
    tensor_index.excuse(
        name for name in tensor_index.tensors if mtp_layers and layer_number(name) in mtp_layers
    )
    return mlp


def mtp_of(
    stack: Stack, decoder_layer: Callable[[int, str], Sequence[Layer]]
) -> Callable[[], MtpLayers] | None:
    """It is stored as a layer past the last. Where there are several, the first serves for every depth."""
    at = f"{stack.root}layers.{stack.layers}"
    return stack.mtp(
        at, ("enorm", "hnorm", "eh_proj", "shared_head.norm"), lambda: decoder_layer(stack.layers, at)
    )


def grouped_routing(config: Config, grouped: bool, ranked_by: int = 1) -> Routing:
    experts = config.count("n_routed_experts", maximum=MAX_EXPERTS)
    groups = config.count("n_group") if grouped else 1
    if not config.problems and (experts % groups or experts < ranked_by * groups):
        config.refuse(
            "n_group",
            f"a divisor of `n_routed_experts` ({experts}) that leaves groups of {ranked_by} or more",
        )
    kept = config.count("topk_group", maximum=groups) if grouped and not config.problems else 1
    chosen = config.count(
        "num_experts_per_tok", maximum=MAX_EXPERTS if config.problems else kept * experts // groups
    )
    return Routing(
        chosen, False, Scores.SOFTMAX, groups, kept, ranked_by, config.number("routed_scaling_factor", 1.0)
    )


def build_latent(
    config: Config,
    checkpoint: Checkpoint,
    routing: Routing,
    bias: str | None,
    read_indexers: Callable[[Stack, LatentShape, Rotary], Callable[[int, str], Indexer]] | None = None,
) -> Decoder:
    """Builds any family of MLA and DeepSeek's experts. `read_indexers` gives each layer's indexer."""
    # All heads share the latent, whatever the count of KV heads says.
    config = config.with_defaults(q_lora_rank=1536).with_values(num_key_value_heads=1)
    stack = Stack(config, checkpoint)
    shape = LatentShape(
        stack.hidden,
        stack.heads,
        config.optional_count("q_lora_rank"),
        config.count("kv_lora_rank", 512),
        config.count("qk_nope_head_dim", 128),
        config.count("qk_rope_head_dim", 64, maximum=1 << 16),
        config.count("v_head_dim", 128),
    )
    rotary = replace(read_rotary(config, shape.rotary_dim), adjacent=config.flag("rope_interleave", True))
    scale = (shape.nope_dim + shape.rotary_dim) ** -0.5
    section = rotary_section(config)
    if is_scaled(section) and (strength := section.optional_number("mscale_all_dim")):
        scale *= yarn_magnitude(section.number("factor"), strength) ** 2
    mlp = read_mlps(stack, routing, bias)
    temperature = read_temperature(config)
    indexer_of = read_indexers(stack, shape, rotary) if read_indexers else lambda index, at: None

    def decoder_layer(index: int, at: str) -> list[Residual]:
        indexer = indexer_of(index, f"{at}.self_attn.indexer")
        attention = MultiHeadLatentAttention(
            checkpoint,
            f"{at}.self_attn",
            shape,
            stack.attention_stored_as,
            rotary,
            scale,
            temperature,
            indexer,
        )
        return stack.pre_norm_layer(at, attention, mlp(index, f"{at}.mlp"))

    return stack.decoder(decoder_layer, read_mtp=mtp_of(stack, decoder_layer))
