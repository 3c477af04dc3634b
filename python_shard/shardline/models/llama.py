"""Llama, and models saved as one, such as SmolLM2."""

from shardline.layers.attention import Attention, AttentionShape
from shardline.layers.embedding import embedding_and_head
from shardline.layers.linear import Storage
from shardline.layers.mlp import Mlp
from shardline.layers.norm import RmsNorm
from shardline.models.config import ACTIVATIONS, MOST_LAYERS, Config
from shardline.models.decoder import Decoder, PreNormBlock
from shardline.models.rotary import read_rotary
from shardline.weights.checkpoint import Checkpoint


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads, layers = config.count("num_attention_heads"), config.count("num_hidden_layers", most=MOST_LAYERS)
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", max(1, hidden // heads), most=1 << 16)
    if not config.problems and heads % kv_heads:
        config.refuse("num_key_value_heads", f"a divisor of `num_attention_heads` ({heads})")
    if not config.problems and head_dim % 2:
        config.refuse("head_dim", f"even: heads of {head_dim} cannot be rotated")
    vocabulary, tied = config.count("vocab_size"), config.flag("tie_word_embeddings", False)
    context, epsilon = config.count("max_position_embeddings", 2048), config.number("rms_norm_eps", 1e-6)
    activation, rotary = config.choice("hidden_act", "silu", ACTIVATIONS), read_rotary(config, head_dim)
    attention_storage = Storage(bias=config.flag("attention_bias", False))
    mlp_storage = Storage(bias=config.flag("mlp_bias", False))
    config.finish()

    root = checkpoint.prefix("model.")
    shape = AttentionShape(hidden, heads, kv_heads, head_dim, head_dim**-0.5)

    def block(at: str) -> PreNormBlock:
        qkv = (f"{at}.self_attn.q_proj", f"{at}.self_attn.k_proj", f"{at}.self_attn.v_proj")
        ups = (f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj")
        return PreNormBlock(
            RmsNorm(checkpoint, f"{at}.input_layernorm", hidden, epsilon),
            Attention(checkpoint, qkv, f"{at}.self_attn.o_proj", shape, attention_storage, rotary),
            RmsNorm(checkpoint, f"{at}.post_attention_layernorm", hidden, epsilon),
            Mlp(checkpoint, ups, f"{at}.mlp.down_proj", hidden, inner, activation, mlp_storage),
        )

    blocks = [block(f"{root}layers.{index}") for index in range(layers)]
    tokens, head = embedding_and_head(checkpoint, f"{root}embed_tokens", "lm_head", vocabulary, hidden, tied)
    return Decoder(tokens, blocks, RmsNorm(checkpoint, f"{root}norm", hidden, epsilon), head, context)
