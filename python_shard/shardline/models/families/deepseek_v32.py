"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, where an indexer chooses the keys that each token attends to."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from shardline.graph.attributes import Rotary
from shardline.layers.indexers import IndexShape, LightningIndexer
from shardline.layers.mla import Indexer, LatentShape
from shardline.models.config import Config
from shardline.models.decoder import Decoder
from shardline.models.families.deepseek import V3_BIAS, V3_DEFAULTS, build_latent, v3_routing
from shardline.models.stack import Stack
from shardline.weights.checkpoint import Checkpoint

DEFAULTS = V3_DEFAULTS | {"max_position_embeddings": 163_840, "index_n_heads": 64}
GLM_DEFAULTS = DEFAULTS | {
    "index_n_heads": 32,
    "max_position_embeddings": 202_752,
    "n_group": 1,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "rms_norm_eps": 1e-5,
    "topk_group": 1,
    "v_head_dim": 256,
}
IS_SHARED = {"full": False, "shared": True, "F": False, "S": True}


def build(config: Config, checkpoint: Checkpoint) -> Decoder:
    return _build(config.with_defaults(**DEFAULTS), checkpoint, is_glm=False)


def build_glm(config: Config, checkpoint: Checkpoint) -> Decoder:
    return _build(config.with_defaults(**GLM_DEFAULTS), checkpoint, is_glm=True)


def _build(config: Config, checkpoint: Checkpoint, is_glm: bool) -> Decoder:
    config = config.with_synonyms(n_routed_experts="num_local_experts").with_aliases(
        n_routed_experts="num_experts"
    )
    config = config.with_values(rope_interleave=True)
    return build_latent(
        config, checkpoint, v3_routing(config), V3_BIAS, partial(_read_indexers, is_glm=is_glm)
    )


def _read_indexers(
    stack: Stack, latent: LatentShape, rotary: Rotary, is_glm: bool
) -> Callable[[int, str], Indexer]:
    config = stack.config
    head_dim = config.count("index_head_dim", 128, minimum=latent.rotary_dim)
    shape = IndexShape(
        stack.hidden, config.count("index_n_heads"), head_dim, config.count("index_topk", 2048)
    )
    query_rank = config.count("q_lora_rank")
    is_shared = _shared_layers(config, stack.layers) if is_glm else [False] * stack.layers
    # DeepSeek's indexer pairs a head's halves, though its attention pairs neighbours.
    rotary = rotary if is_glm else replace(rotary, adjacent=False)
    built: list[LightningIndexer] = []

    def indexer_of(index: int, at: str) -> Indexer:
        # An MTP head lies past the last layer, and always has an indexer of its own.
        if index < stack.layers and is_shared[index]:
            stack.checkpoint.excuse_under(f"{at}.")
            return built[-1].again
        built.append(LightningIndexer(stack.checkpoint, at, shape, query_rank, rotary))
        return built[-1]

    return indexer_of


def _shared_layers(config: Config, layers: int) -> list[bool]:
    """Says which layers take the latest indexer's choice, and have none of their own."""
    period = config.optional_count("index_topk_freq") or 1
    first = config.count("index_skip_topk_offset", 2, minimum=0)
    usual = ["shared" if max(index - first + 1, 0) % period else "full" for index in range(layers)]
    key = "indexer_types" if config.values.get("indexer_types") else "index_topk_pattern"
    if isinstance(pattern := config.values.get(key), str):
        config = config.with_values(**{key: list(pattern)})
    is_shared = config.choices(key, usual, IS_SHARED)
    if is_shared[0]:
        config.refuse(key, "such that the first layer has an indexer of its own")
    return is_shared
