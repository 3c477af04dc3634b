"""BLOOM: ALiBi in place of positions, and a norm on the embeddings."""

import torch

from shardline.graph.attributes import Alibi, Scoring
from shardline.layers import Layer
from shardline.layers.attention import Attention, AttentionShape, Interleaved
from shardline.layers.embedding import embedding_and_head
from shardline.layers.linear import StoredAs
from shardline.layers.mlp import Mlp
from shardline.layers.norm import LayerNorm
from shardline.models.config import MAX_LAYERS, Config
from shardline.models.decoder import Decoder, Residual, in_turn, unchanged
from shardline.models.families.falcon import alibi_slopes
from shardline.weights.checkpoint import Checkpoint


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_aliases(
        hidden_size="n_embed", n_layer="num_hidden_layers", n_head="num_attention_heads"
    )
    hidden, heads = config.count("hidden_size"), config.count("n_head")
    config.require_divisor("n_head", heads, "hidden_size", hidden)
    count = config.count("n_layer", maximum=MAX_LAYERS)
    vocabulary = config.count("vocab_size")
    tied = config.flag("tie_word_embeddings", True)
    context = config.count("seq_length", 2048)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    norms_residual = config.flag("apply_residual_connection_post_layernorm", False)
    config.finish()

    root, stored_as = checkpoint.prefix("transformer."), StoredAs(bias=True)
    shape = AttentionShape(hidden, heads, heads, hidden // heads)
    local = checkpoint.plan.heads(heads, heads).queries
    alibi = Alibi(alibi_slopes(heads)[local.start : local.stop], 1.0, rounded_to=torch.float32)
    scoring = Scoring(shape.head_dim**-0.5, alibi=alibi)

    def norm(module: str) -> LayerNorm:
        return LayerNorm(checkpoint, module, hidden, epsilon)

    def sublayer(before: str, layer: Layer) -> Layer:
        return (
            in_turn(norm(before), Residual(unchanged, layer))
            if norms_residual
            else Residual(norm(before), layer)
        )

    def decoder_layer(at: str) -> list[Layer]:
        qkv = Interleaved(f"{at}.self_attention.query_key_value")
        attention = Attention(
            checkpoint, qkv, f"{at}.self_attention.dense", shape, stored_as, scoring=scoring
        )
        up, down = f"{at}.mlp.dense_h_to_4h", f"{at}.mlp.dense_4h_to_h"
        mlp = Mlp(checkpoint, [up], down, hidden, 4 * hidden, "gelu_tanh", stored_as)
        return [sublayer(f"{at}.input_layernorm", attention), sublayer(f"{at}.post_attention_layernorm", mlp)]

    layers = [layer for index in range(count) for layer in decoder_layer(f"{root}h.{index}")]
    tokens, head = embedding_and_head(
        checkpoint, f"{root}word_embeddings", "lm_head", vocabulary, hidden, tied
    )
    return Decoder(
        tokens, layers, [norm(f"{root}ln_f")], head, context, start=norm(f"{root}word_embeddings_layernorm")
    )
