"""GLM-4 MoE: DeepSeek-V3's experts, with plain attention that rotates half of each head, or with MLA."""

from shardline.layers.linear import StoredAs
from shardline.models.config import Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.families.deepseek import V3_BIAS, build_latent, mtp_of, read_mlps, v3_routing
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {
    "first_k_dense_replace": 1,
    "max_position_embeddings": 131_072,
    "n_group": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "topk_group": 1,
}
LITE_DEFAULTS = {
    "max_position_embeddings": 202_752,
    "n_group": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.8,
    "topk_group": 1,
    "v_head_dim": 256,
}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS).with_synonyms(
        n_routed_experts="num_local_experts", num_nextn_predict_layers="num_mtp_layers"
    )
    stack = Stack(config, checkpoint)
    rotary = read_rotary(config, stack.head_dim, may_be_partial=True)
    normed = config.flag("use_qk_norm", False)
    mlp = read_mlps(stack, v3_routing(config), V3_BIAS)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        attention = stack.attention(at, normed_heads=normed, rotary=rotary, output_stored_as=StoredAs())
        return stack.pre_norm_layer(at, attention, mlp(index, f"{at}.mlp"))

    return stack.decoder(decoder_layer, read_mtp=mtp_of(stack, decoder_layer))


def build_vision(config: Config, checkpoint: Checkpoint) -> Decoder:
    """Builds GLM-4.5V's text model."""
    config = config.with_defaults(attention_bias=True, max_position_embeddings=65_536)
    return build(config.with_values(use_qk_norm=False), checkpoint)


def build_lite(config: Config, checkpoint: Checkpoint) -> Decoder:
    """Builds GLM-4.7-Flash. As in transformers, only `mlp_layer_types` makes more than one layer dense."""
    config = config.with_defaults(**LITE_DEFAULTS).with_synonyms(n_routed_experts="num_local_experts")
    return build_latent(config.with_values(first_k_dense_replace=1), checkpoint, v3_routing(config), V3_BIAS)
