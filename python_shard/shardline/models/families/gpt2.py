"""GPT-2: learnt positions, and transposed linear modules with biases."""

from shardline.graph.attributes import Scoring
from shardline.layers.attention import Attention, AttentionShape
from shardline.layers.embedding import VocabParallelEmbedding, embedding_and_head
from shardline.layers.linear import StoredAs
from shardline.layers.mlp import Mlp
from shardline.layers.norm import LayerNorm
from shardline.models.config import ACTIVATIONS, MAX_LAYERS, Config
from shardline.models.decoder import Decoder, Residual
from shardline.weights.checkpoint import Checkpoint, Role
from shardline.weights.sources.gguf.config import LINEAR_LAYOUT

ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    config = config.with_aliases(**ALIASES)
    hidden, heads = config.count("n_embd"), config.count("n_head")
    layers = config.count("n_layer", maximum=MAX_LAYERS)
    inner = config.count("n_inner", 4 * hidden)
    if not config.problems and hidden % heads:
        config.refuse("n_head", f"a divisor of `n_embd` ({hidden})")
    vocabulary = config.count("vocab_size")
    tied = config.flag("tie_word_embeddings", True)
    context = config.count("n_positions", 1024)
    epsilon = config.number("layer_norm_epsilon", 1e-5)
    activation = config.choice("activation_function", "gelu_new", ACTIVATIONS)
    scaled = config.flag("scale_attn_weights", True)
    scaled_by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    stored_as = StoredAs(bias=True, transposed=not config.flag(LINEAR_LAYOUT, False))
    config.finish()

    root = checkpoint.prefix("transformer.")
    shape = AttentionShape(hidden, heads, heads, hidden // heads)

    def decoder_layer(index: int, at: str) -> list[Residual]:
        scoring = Scoring((shape.head_dim**-0.5 if scaled else 1.0) / (index + 1 if scaled_by_depth else 1))
        attention = Attention(
            checkpoint, f"{at}.attn.c_attn", f"{at}.attn.c_proj", shape, stored_as, scoring=scoring
        )
        mlp = Mlp(checkpoint, [f"{at}.mlp.c_fc"], f"{at}.mlp.c_proj", hidden, inner, activation, stored_as)
        norms = [LayerNorm(checkpoint, f"{at}.ln_{number}", hidden, epsilon) for number in (1, 2)]
        return [Residual(norms[0], attention), Residual(norms[1], mlp)]

    sublayers = [sublayer for index in range(layers) for sublayer in decoder_layer(index, f"{root}h.{index}")]
    tokens, head = embedding_and_head(checkpoint, f"{root}wte", "lm_head", vocabulary, hidden, tied)
    positions = VocabParallelEmbedding(checkpoint, f"{root}wpe", context, hidden, Role.POSITIONS)
    return Decoder(
        tokens, sublayers, [LayerNorm(checkpoint, f"{root}ln_f", hidden, epsilon)], head, context, positions
    )
