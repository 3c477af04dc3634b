"""Falcon: one fused projection in three layouts, and attention that usually runs beside the MLP."""

from dataclasses import dataclass

import torch

from shardline.graph.attributes import Alibi, Scoring
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.attention import Attention, AttentionShape, Interleaved
from shardline.layers.embedding import embedding_and_head
from shardline.layers.linear import StoredAs
from shardline.layers.mlp import Mlp
from shardline.layers.norm import LayerNorm
from shardline.models.config import ACTIVATIONS, MAX_LAYERS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.models.rotary import read_rotary
from shardline.weights.checkpoint import Checkpoint

OLD_KEYS = {
    "hidden_size": "n_embed",
    "num_attention_heads": "n_head",
    "num_kv_heads": "n_head_kv",
    "num_hidden_layers": "n_layer",
}


@dataclass(frozen=True)
class ParallelLayer:
    """Attention and the MLP both read the layer's input, so one all-reduce sums their partial sums."""

    attention_norm: Layer
    attention: Layer
    mlp_norm: Layer | None
    mlp: Layer

    def __call__(self, ops: Ops, x: Value) -> Value:
        normed = self.attention_norm(ops, x)
        fed = self.mlp(ops, self.mlp_norm(ops, x) if self.mlp_norm else normed)
        return ops.add(x, ops.all_reduce(ops.add(fed, self.attention(ops, normed))))


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_synonyms(**OLD_KEYS)
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    new = config.flag("new_decoder_architecture", config.values["model_type"] == "RefinedWeb")
    # In all three layouts, each KV head's queries precede its key and value.
    if new:
        kv_heads = config.count("num_kv_heads", heads)
    else:
        kv_heads = 1 if config.flag("multi_query", True) else heads
    if not config.problems and hidden % heads:
        config.refuse("num_attention_heads", f"a divisor of `hidden_size` ({hidden})")
    if not config.problems and heads % kv_heads:
        config.refuse("num_kv_heads", f"a divisor of `num_attention_heads` ({heads})")
    count = config.count("num_hidden_layers", maximum=MAX_LAYERS)
    inner = config.count("ffn_hidden_size", 4 * hidden)
    vocabulary = config.count("vocab_size")
    tied = config.flag("tie_word_embeddings", True)
    context = config.count("max_position_embeddings", 2048)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    activation = config.choice("activation", "gelu", ACTIVATIONS)
    stored_as = StoredAs(config.flag("bias", False))
    parallel = new or config.flag("parallel_attn", True)
    two_norms = new and config.count("num_ln_in_parallel_attn", 2, maximum=2) == 2
    shape = AttentionShape(hidden, heads, kv_heads, max(1, hidden // heads))
    rotary = None if config.flag("alibi", False) else read_rotary(config, shape.head_dim)
    config.finish()

    root = checkpoint.prefix("transformer.")
    scale = shape.head_dim**-0.5
    local = checkpoint.plan.heads(heads, kv_heads).queries
    scoring = Scoring(
        scale, alibi=None if rotary else Alibi(alibi_slopes(heads)[local.start : local.stop], scale)
    )

    def norm(module: str) -> LayerNorm:
        return LayerNorm(checkpoint, module, hidden, epsilon)

    def decoder_layer(at: str) -> list[Layer]:
        qkv = Interleaved(f"{at}.self_attention.query_key_value")
        output = f"{at}.self_attention.dense"
        attention = Attention(checkpoint, qkv, output, shape, stored_as, scoring=scoring, rotary=rotary)
        mlp = Mlp(
            checkpoint,
            [f"{at}.mlp.dense_h_to_4h"],
            f"{at}.mlp.dense_4h_to_h",
            hidden,
            inner,
            activation,
            stored_as,
        )
        if two_norms:
            return [ParallelLayer(norm(f"{at}.ln_attn"), attention, norm(f"{at}.ln_mlp"), mlp)]
        first = norm(f"{at}.input_layernorm")
        if parallel:
            return [ParallelLayer(first, attention, None, mlp)]
        return [Residual(first, attention), Residual(norm(f"{at}.post_attention_layernorm"), mlp)]

    layers = [layer for index in range(count) for layer in decoder_layer(f"{root}h.{index}")]
    tokens, head = embedding_and_head(
        checkpoint, f"{root}word_embeddings", "lm_head", vocabulary, hidden, tied
    )
    return Decoder(tokens, layers, [norm(f"{root}ln_f")], head, context)


def alibi_slopes(heads: int) -> torch.Tensor:
    """Gives ALiBi's slopes, a geometric series down to 1/256.

    Heads beyond a power of two take the steps in between.
    """
    whole = 1 << heads.bit_length() - 1
    steps = torch.cat([torch.arange(1, whole + 1), torch.arange(heads - whole) + 0.5])
    return torch.exp2(-8 * steps / whole)
