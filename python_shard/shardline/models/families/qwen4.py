"""Qwen4: Qwen3.5 with gated hyper-connections, sparse attention, and in some layers an n-gram embedding."""

from collections.abc import Callable
from dataclasses import replace

from shardline.graph.attributes import Activation
from shardline.layers import Layer
from shardline.layers.delta_net import DeltaNet
from shardline.layers.hyper_connections import GatedConnection, Streams
from shardline.layers.indexers import GroupIndexer, IndexShape
from shardline.layers.ngram_embedding import NgramLayer, NgramShape
from shardline.models.config import Config
from shardline.models.decoder import Decoder
from shardline.models.families.qwen3_5 import IS_RECURRENT, NEXT_DEFAULTS, read_delta_net, read_mixtures
from shardline.models.rotary import read_rotary, refuse_limit
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = NEXT_DEFAULTS | {
    "head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 256,
    "indexer_n_heads": 16,
    "intermediate_size": 12_288,
    "max_position_embeddings": 32_768,
}
OUTPUT_GATES: dict[str, Activation] = {"silu": "silu", "sigmoid": "sigmoid"}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config.with_defaults(**DEFAULTS), checkpoint, norm_offset=1.0)
    return _decoder(stack, stack.mlp)


def build_moe(config: Config, checkpoint: Checkpoint) -> Decoder:
    stack = Stack(config.with_defaults(**DEFAULTS), checkpoint, norm_offset=1.0)
    return _decoder(stack, read_mixtures(stack))


def _decoder(stack: Stack, mlp: Callable[[str], Layer]) -> Decoder:
    config, checkpoint = stack.config, stack.checkpoint
    delta, recurrent = read_delta_net(stack, IS_RECURRENT | {"indexed_attention": False})
    delta = replace(delta, output_gate=config.choice("output_gate_type", "silu", OUTPUT_GATES))
    rotary = read_rotary(config, stack.head_dim, may_be_partial=True)
    refuse_limit(config, rotary)
    index_shape = _read_index(stack, rotary.width)
    streams = Streams(config.count("hc_count", 4, maximum=64), stack.hidden, stack.epsilon)
    rank = config.count("hc_lowrank", 320)
    # The config counts these layers from 1.
    with_ngrams = sorted({number - 1 for number in config.indexes("ple_layer_ids")})
    ngrams = _read_ngrams(stack) if with_ngrams else None

    def decoder_layer(index: int, at: str) -> list[Layer]:
        sublayers: list[Layer] = []
        if ngrams and index in with_ngrams:
            sublayers.append(NgramLayer(checkpoint, f"{at}.ple", ngrams, streams, with_ngrams.index(index)))
        mixer: Layer
        if recurrent[index]:
            mixer = DeltaNet(checkpoint, f"{at}.linear_attn", delta, stack.epsilon)
        else:
            indexer = GroupIndexer(checkpoint, f"{at}.self_attn.indexer", index_shape, rotary, stack.epsilon)
            mixer = stack.attention(at, normed_heads=True, gated=True, rotary=rotary, indexer=indexer)
        for name, layer in (("attn", mixer), ("mlp", mlp(f"{at}.mlp"))):
            sublayers.append(
                GatedConnection(checkpoint, f"{at}.{name}_hyper_connection", streams, rank, layer)
            )
        return sublayers

    return stack.decoder(
        decoder_layer,
        finish=lambda: [
            GatedConnection(checkpoint, f"{stack.root}hyper_connection_mixer", streams, rank, None)
        ],
        start=streams.spread,
    )


def _read_index(stack: Stack, rotary_dim: int) -> IndexShape:
    config = stack.config
    config.count("indexer_kv_heads", 1, maximum=1)
    budget, ratio = config.count("indexer_budget"), config.count("indexer_compress_ratio")
    config.require_divisor("indexer_compress_ratio", ratio, "indexer_budget", budget)
    head_dim = config.count("indexer_head_dim", minimum=rotary_dim)
    return IndexShape(stack.hidden, config.count("indexer_n_heads"), head_dim, budget // ratio, ratio)


def _read_ngrams(stack: Stack) -> NgramShape:
    config = stack.config
    if isinstance(ends := config.values.get("eos_token_id"), list) and ends:
        config = config.with_values(eos_token_id=ends[0])
    shape = NgramShape(
        config.count("ngram_size", 3, maximum=16, minimum=2),
        config.count("heads_per_ngram", 8, maximum=256),
        config.count("ple_embed_dim", stack.hidden),
        config.count("ngram_vocab_size_base", 20_000_000),
        config.count("make_ngram_vocab_size_divisible_by", 128),
        config.count("eos_token_id", minimum=0),
        config.count("ple_conv_kernel_size", 4, minimum=2),
    )
    if not config.problems and shape.width % shape.heads:
        config.refuse("ple_embed_dim", f"a multiple of the {shape.heads} heads of the n-grams")
    return shape
