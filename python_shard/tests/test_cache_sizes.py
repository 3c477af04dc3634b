"""How the cache is dealt to full, windowed and recurrent layers."""

from types import SimpleNamespace

import pytest
import torch

from shardline.backends.registry import BACKENDS
from shardline.graph.cache import RECURRENT, LayerCache, LayerState
from shardline.graph.inputs import Capacity
from shardline.layers.attention import cache_group
from shardline.memory.kv_cache import CacheSizes
from shardline.problems import Problem

FULL, WINDOWED = cache_group(None), cache_group(1024)


def sizes_of(positions, *caches):
    graph = SimpleNamespace(own_cache=None, caches=caches, groups=[cache.group for cache in caches])
    return CacheSizes(graph, torch.bfloat16, Capacity(512, 128, positions), BACKENDS["native"])


def pools(blocks, positions, *caches):
    return sizes_of(positions, *caches).pools(blocks)


def test_a_gpus_spare_bytes_must_hold_one_context():
    layer = LayerCache(1, 16, 16)
    spare = 10 * 16 * 32 * 2 + 99
    assert sizes_of(160, layer).blocks_in(spare, 160, True) == 10
    with pytest.raises(Problem, match="holds 160 tokens, and one request may have 161"):
        sizes_of(161, layer).blocks_in(spare, 161, True)


def test_windowed_layers_shrink_only_where_contexts_outgrow_them():
    layers = [LayerCache(1, 64, 64, group) for group in (FULL, WINDOWED)]
    assert pools(128 * 64, 1024, *layers) == {FULL: 128 * 64, WINDOWED: 128 * 64}
    assert pools(128 * 128, 2048, *layers)[WINDOWED] >= 128 * 64
    assert pools(8192, 131_072, *layers)[WINDOWED] < 8192 / 3.9


def test_states_take_about_as_much_as_keys_and_values():
    layers = [LayerCache(4, 256, 256), LayerState((32, 128, 128))]
    assert [pools(blocks, 4096, *layers)[RECURRENT] for blocks in (16, 128, 3200, 32_768)] == [
        3,
        16,
        99,
        258,
    ]
