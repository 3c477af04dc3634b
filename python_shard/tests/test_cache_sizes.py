"""How the cache is dealt to full, windowed and recurrent layers."""

from types import SimpleNamespace

import torch

from shardline.graph.interface import RECURRENT, Capacity, LayerCache, LayerState
from shardline.layers.attention import cache_group
from shardline.memory.kv_cache import CacheSizes

FULL, WINDOWED = cache_group(None), cache_group(1024)


def pools(blocks, positions, *kept):
    return CacheSizes(
        SimpleNamespace(kept=kept), torch.bfloat16, Capacity(512, 128, positions), "native"
    ).pools(blocks)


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
        100,
        258,
    ]
