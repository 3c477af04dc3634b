"""GPT-2: learnt positions, and transposed linear modules with biases."""

from shardline.layers.attention import Attention, AttentionShape
from shardline.layers.embedding import Table, embedding_and_head
from shardline.layers.linear import Storage
from shardline.layers.mlp import Mlp
from shardline.layers.norm import LayerNorm
from shardline.models.config import ACTIVATIONS, MOST_LAYERS, Config
from shardline.models.decoder import Decoder, PreNormBlock
from shardline.weights.checkpoint import Checkpoint

STORAGE = Storage(bias=True, transposed=True)


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    hidden, heads = config.count("n_embd"), config.count("n_head")
    layers, inner = config.count("n_layer", most=MOST_LAYERS), config.count("n_inner", 4 * hidden)
    if not config.problems and hidden % heads:
        config.refuse("n_head", f"a divisor of `n_embd` ({hidden})")
    vocabulary, tied = config.count("vocab_size"), config.flag("tie_word_embeddings", True)
    context, epsilon = config.count("n_positions", 1024), config.number("layer_norm_epsilon", 1e-5)
    activation = config.choice("activation_function", "gelu_new", ACTIVATIONS)
    scaled = config.flag("scale_attn_weights", True)
    scaled_by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    config.finish()

    root, head_dim = checkpoint.prefix("transformer."), hidden // heads

    def block(index: int) -> PreNormBlock:
        at = f"{root}h.{index}"
        scale = (head_dim**-0.5 if scaled else 1.0) / (index + 1 if scaled_by_depth else 1)
        shape = AttentionShape(hidden, heads, heads, head_dim, scale)
        return PreNormBlock(
            LayerNorm(checkpoint, f"{at}.ln_1", hidden, epsilon),
            Attention(checkpoint, f"{at}.attn.c_attn", f"{at}.attn.c_proj", shape, STORAGE),
            LayerNorm(checkpoint, f"{at}.ln_2", hidden, epsilon),
            Mlp(checkpoint, [f"{at}.mlp.c_fc"], f"{at}.mlp.c_proj", hidden, inner, activation, STORAGE),
        )

    blocks = [block(index) for index in range(layers)]
    tokens, head = embedding_and_head(checkpoint, f"{root}wte", "lm_head", vocabulary, hidden, tied)
    positions = Table(checkpoint, f"{root}wpe", context, hidden)
    return Decoder(
        tokens, blocks, LayerNorm(checkpoint, f"{root}ln_f", hidden, epsilon), head, context, positions
    )
