"""Muse Glimmer's text model: gated attention, norms on both sides of each layer, and some without RoPE."""

from shardline.graph.attributes import Scoring
from shardline.layers import Layer
from shardline.layers.norm import RmsNorm, UnweightedRmsNorm
from shardline.models.config import ACTIVATIONS, Config
from shardline.models.decoder import Decoder, Residual, scaled
from shardline.models.rotary import read_rotary
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = {
    "final_logit_softcapping": 20.0,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    stack = Stack(config, checkpoint, norm_offset=1.0)
    stack.activation = config.choice("hidden_activation", "silu", ACTIVATIONS)
    # Counting back from the last layer, each fourth attends to everything and has no positions.
    is_local = [(stack.layers - 1 - index) % 4 > 0 for index in range(stack.layers)]
    windows = stack.windows(config.optional_count("sliding_window"), is_local.__getitem__)
    # As in transformers, a layer's theta only says whether it rotates.
    rotates = config.switches("layer_rope_theta", is_local)
    rotary = read_rotary(config, stack.head_dim)
    scoring = Scoring(config.number("qk_scale_factor", 3.87) * stack.head_dim**-0.5)
    head_norms = [UnweightedRmsNorm(checkpoint, stack.head_dim, stack.epsilon)] * 2
    after_epsilon = config.number("post_norm_eps", 1e-8)
    multiplier = config.number("output_multiplier", 26**-0.5)

    def sublayer(before: str, layer: Layer, after: str) -> Residual:
        return Residual(
            stack.norm(before), layer, RmsNorm(checkpoint, after, stack.hidden, after_epsilon, 1.0)
        )

    def decoder_layer(index: int, at: str) -> list[Residual]:
        attention = stack.attention(
            at,
            rotary=rotary if rotates[index] else None,
            window=windows[index],
            scoring=scoring,
            head_norms=head_norms,
            gate=f"{at}.self_attn.gate_proj",
        )
        return [
            sublayer(f"{at}.input_layernorm", attention, f"{at}.post_attention_layernorm"),
            sublayer(
                f"{at}.pre_feedforward_layernorm", stack.mlp(f"{at}.mlp"), f"{at}.post_feedforward_layernorm"
            ),
        ]

    return stack.decoder(
        decoder_layer,
        finish=lambda: [
            RmsNorm(checkpoint, f"{stack.root}norm", stack.hidden, stack.epsilon),
            scaled(multiplier),
        ],
        start=UnweightedRmsNorm(checkpoint, stack.hidden, stack.epsilon),
        logit_cap=config.optional_number("final_logit_softcapping"),
    )
