"""BERT and RoBERTa, with XLM-RoBERTa: encoders, which attend both ways and have their norms last."""

from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Value
from shardline.graph.ops import Ops
from shardline.layers.embedding import VocabParallelEmbedding
from shardline.layers.linear import StoredAs
from shardline.layers.mlp import Mlp
from shardline.layers.norm import LayerNorm
from shardline.layers.two_way import TwoWayAttentions
from shardline.models.config import ACTIVATIONS, MAX_LAYERS, Config
from shardline.models.decoder import Decoder, Residual, unchanged
from shardline.problems import Problem
from shardline.weights.checkpoint import Checkpoint, OutputShard, Role

# The first checkpoints have TensorFlow's names for a norm's weight and bias.
OLD_NAMES = {"gamma": "weight", "beta": "bias"}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    return _encoder(config, checkpoint, "bert.", first_position=0)


def build_roberta(config: Config, checkpoint: Checkpoint) -> Decoder:
    return _encoder(config, checkpoint, "roberta.", config.count("pad_token_id", 1, minimum=0) + 1)


def _encoder(config: Config, checkpoint: Checkpoint, usual_root: str, first_position: int) -> Decoder:
    hidden, inner = config.count("hidden_size", 768), config.count("intermediate_size", 3072)
    heads, layers = config.count("num_attention_heads", 12), config.count("num_hidden_layers", 12, MAX_LAYERS)
    config.require_divisor("num_attention_heads", heads, "hidden_size", hidden)
    context = config.count("max_position_embeddings", 512, minimum=first_position + 1) - first_position
    vocabulary, types = config.count("vocab_size", 30_522), config.count("type_vocab_size", 2)
    activation, epsilon = (
        config.choice("hidden_act", "gelu", ACTIVATIONS),
        config.number("layer_norm_eps", 1e-12),
    )
    config.choice("position_embedding_type", "absolute", {"absolute": None})
    if config.flag("is_decoder", False):
        config.refuse("is_decoder", "false")
    config.finish()
    if checkpoint.cache_dtype:
        message = "`--kv-cache-dtype` cannot apply to an encoder, which keeps no keys and values"
        raise Problem("arguments", "--kv-cache-dtype", message, "Leave the flag out")

    root, tensors = checkpoint.prefix(usual_root), checkpoint.tensor_index.tensors
    for name in list(tensors):
        module, _, role = name.rpartition(".")
        if role in OLD_NAMES:
            tensors[f"{module}.{OLD_NAMES[role]}"] = tensors.pop(name)
    checkpoint.excuse_under(f"{root}pooler.", f"{root}embeddings.position_ids", "cls.", "lm_head.")
    at = f"{root}embeddings"
    tokens = VocabParallelEmbedding(checkpoint, f"{at}.word_embeddings", vocabulary, hidden)
    positions = VocabParallelEmbedding(
        checkpoint, f"{at}.position_embeddings", context, hidden, Role.POSITIONS, first_position
    )
    # There are too few types to share them out.
    whole = [OutputShard(f"{at}.token_type_embeddings", types, range(types))]
    type_table = checkpoint.matrix(whole, hidden, range(hidden), role=Role.POSITIONS)
    first_norm = LayerNorm(checkpoint, f"{at}.LayerNorm", hidden, epsilon)

    def start(ops: Ops, x: Value) -> Value:
        return first_norm(ops, ops.add(x, ops.embed(type_table, 0, StepInput.TOKEN_TYPES)))

    attentions, sublayers = TwoWayAttentions(checkpoint, hidden, heads, has_bias=True), []
    for at in (f"{root}encoder.layer.{index}" for index in range(layers)):
        qkv = tuple(f"{at}.attention.self.{name}" for name in ("query", "key", "value"))
        attention = attentions.read(qkv, f"{at}.attention.output.dense")
        up, down = f"{at}.intermediate.dense", f"{at}.output.dense"
        mlp = Mlp(checkpoint, [up], down, hidden, inner, activation, StoredAs(bias=True))
        norms = [
            LayerNorm(checkpoint, f"{at}.{part}output.LayerNorm", hidden, epsilon)
            for part in ("attention.", "")
        ]
        sublayers += [Residual(unchanged, attention, last=norms[0]), Residual(unchanged, mlp, last=norms[1])]
    return Decoder(tokens, sublayers, [], tokens, context, positions, start=start)
