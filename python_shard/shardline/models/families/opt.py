"""OPT: learnt positions, norms before or after each layer, and embeddings that may be narrower."""

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers import Layer
from shardline.layers.attention import Attention, AttentionShape
from shardline.layers.embedding import VocabParallelEmbedding, embedding_and_head
from shardline.layers.linear import ColumnParallelLinear, StoredAs
from shardline.layers.mlp import Mlp
from shardline.layers.norm import LayerNorm
from shardline.models.config import ACTIVATIONS, MAX_LAYERS, Config
from shardline.models.decoder import Decoder, Residual, unchanged
from shardline.weights.checkpoint import Checkpoint, Role

EPSILON = 1e-5
# This many rows of the position table precede position 0.
SKIPPED_POSITIONS = 2


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    if not config.problems and hidden % heads:
        config.refuse("num_attention_heads", f"a divisor of `hidden_size` ({hidden})")
    count = config.count("num_hidden_layers", maximum=MAX_LAYERS)
    inner = config.count("ffn_dim")
    vocabulary = config.count("vocab_size")
    tied = config.flag("tie_word_embeddings", True)
    context = config.count("max_position_embeddings", 2048)
    width = config.count("word_embed_proj_dim", hidden)
    activation = config.choice("activation_function", "relu", ACTIVATIONS)
    stored_as = StoredAs(config.flag("enable_bias", True))
    learnt = config.flag("layer_norm_elementwise_affine", True)
    norm_first = config.flag("do_layer_norm_before", True)
    last_norm = norm_first and not config.flag("_remove_final_layer_norm", False)
    # Only Metaseq's own settings ask for this.
    scaled = config.flag("scale_embedding", False)
    config.finish()

    root = f"{checkpoint.prefix('model.')}decoder"
    shape = AttentionShape(hidden, heads, heads, hidden // heads)

    def residual(norm_module: str, layer: Layer) -> Residual:
        norm = LayerNorm(checkpoint, norm_module, hidden, EPSILON, learnt)
        return Residual(norm, layer) if norm_first else Residual(unchanged, layer, last=norm)

    layers = []
    for at in (f"{root}.layers.{index}" for index in range(count)):
        qkv = (f"{at}.self_attn.q_proj", f"{at}.self_attn.k_proj", f"{at}.self_attn.v_proj")
        attention = Attention(checkpoint, qkv, f"{at}.self_attn.out_proj", shape, stored_as)
        mlp = Mlp(checkpoint, [f"{at}.fc1"], f"{at}.fc2", hidden, inner, activation, stored_as)
        layers += [residual(f"{at}.self_attn_layer_norm", attention), residual(f"{at}.final_layer_norm", mlp)]
    finish: list[Layer] = (
        [LayerNorm(checkpoint, f"{root}.final_layer_norm", hidden, EPSILON, learnt)] if last_norm else []
    )
    project_in: Layer = unchanged
    if width != hidden:
        project_in = ColumnParallelLinear.whole(checkpoint, f"{root}.project_in", hidden, width, StoredAs())
        finish.append(
            ColumnParallelLinear.whole(checkpoint, f"{root}.project_out", width, hidden, StoredAs())
        )

    def embedded(ops: Ops, x: Value) -> Value:
        return project_in(ops, ops.scale(x, hidden**0.5) if scaled else x)

    tokens, head = embedding_and_head(checkpoint, f"{root}.embed_tokens", "lm_head", vocabulary, width, tied)
    positions = VocabParallelEmbedding(
        checkpoint, f"{root}.embed_positions", context, hidden, Role.POSITIONS, SKIPPED_POSITIONS
    )
    return Decoder(tokens, layers, finish, head, context, positions, embedded)
