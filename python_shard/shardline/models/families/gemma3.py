"""Gemma 3's text model: norms on both sides of each layer, and windowed layers between the full ones."""

from shardline.graph.attributes import Scoring
from shardline.models.config import ACTIVATIONS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary, refuse_two_limits
from shardline.models.stack import IS_WINDOWED, Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "rope_theta": 1e6,
}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    stack = Stack(config, checkpoint, norm_offset=1.0)
    stack.activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
    if config.flag("use_bidirectional_attention", False):
        config.refuse("use_bidirectional_attention", "false: an embedding model generates no text")
    period = config.count("sliding_window_pattern", 6)
    windows = stack.windows(config.optional_count("sliding_window"), lambda index: (index + 1) % period > 0)
    by_kind = config.section("rope_parameters")
    sliding_theta = config.number("rope_local_base_freq", 10_000.0)
    if by_kind.values and by_kind.values.keys().isdisjoint(IS_WINDOWED):
        config.refuse("rope_parameters", f"an object with the keys {' and '.join(IS_WINDOWED)}")
    # Unlike in other families, `rope_scaling` adds to `rope_parameters`.
    full = by_kind.section("full_attention")
    if config.values.get("rope_scaling"):
        full = config.section("rope_scaling").with_defaults(**full.values)
    sliding = by_kind.section("sliding_attention").with_defaults(rope_theta=sliding_theta)
    full_rotary, sliding_rotary = (
        read_rotary(config, stack.head_dim, section) for section in (full, sliding)
    )
    refuse_two_limits(config, (full_rotary, sliding_rotary))
    scoring = Scoring(config.number("query_pre_attn_scalar", 256) ** -0.5)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        rotary = sliding_rotary if windows[index] else full_rotary
        attention = stack.attention(
            at, normed_heads=True, rotary=rotary, window=windows[index], scoring=scoring
        )
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [stack.norm(f"{at}.{name}_layernorm") for name in names]
        return [Residual(norms[0], attention, norms[1]), Residual(norms[2], stack.mlp(f"{at}.mlp"), norms[3])]

    return stack.decoder(
        decoder_layer,
        embedded=lambda ops, x: ops.scale(x, stack.hidden**0.5),
        logit_cap=config.optional_number("final_logit_softcapping"),
    )
