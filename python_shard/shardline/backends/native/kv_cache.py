"""The layout of the paged KV cache. A block's layers lie together, so it takes pages only as it fills."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardline.graph.cache import RECURRENT, CacheGroup, CacheSpec, LayerCache
from shardline.weights.storage import zero_pages

# `kernels/src/ops/attention` keeps one token of a block in each lane of a vector.
BLOCK_SIZE = 16
VECTOR_LANES = 16


def layer_bytes(layer: CacheSpec, dtype: torch.dtype) -> int:
    """One layer's part of a block. Values are padded to whole vectors, which usual head sizes are."""
    size = layer.block_bytes(BLOCK_SIZE, dtype)
    if isinstance(layer, LayerCache) and not layer.latent and not layer.code_bits:
        padding = -layer.value_dim % VECTOR_LANES
        size += BLOCK_SIZE * layer.heads * padding * layer.kept_as(dtype).itemsize
    return size


def block_stride(layers: Sequence[CacheSpec], dtype: torch.dtype) -> int:
    """Unpadded, one layer's blocks could all meet in a few sets of a CPU's caches."""
    size = sum(layer_bytes(layer, dtype) for layer in layers)
    size += -size % torch.float32.itemsize
    collides = size >= 256 << 10 and size % (32 << 10) == 0
    return size + 4096 if collides else size


class KvCache:
    def __init__(
        self,
        caches: Sequence[CacheSpec],
        dtype: torch.dtype,
        blocks: Mapping[CacheGroup, int],
        borrowed: Mapping[CacheSpec, Tensor],
    ) -> None:
        # Each is `[blocks, elements]`, a view of its group's pool.
        self.layers: dict[CacheSpec, Tensor] = dict(borrowed)
        self._pools: dict[CacheGroup, Tensor] = {}
        caches = [cache for cache in caches if cache not in borrowed]
        for group in dict.fromkeys(cache.group for cache in caches):
            layers = [cache for cache in caches if cache.group == group]
            # The widest elements come first, so that all are aligned.
            layers.sort(key=lambda layer: -layer.kept_as(dtype).itemsize)
            sizes = [layer_bytes(layer, dtype) for layer in layers]
            stride = block_stride(layers, dtype)
            memory = zero_pages(blocks[group] * stride, torch.uint8, huge=True)
            self._pools[group] = memory.view(blocks[group], stride)[:, : sum(sizes)]
            for layer, columns in zip(layers, self._pools[group].split(sizes, dim=1), strict=True):
                # The kernels pack an integer cache's codes into words.
                is_integer = isinstance(layer, LayerCache) and layer.code_bits
                self.layers[layer] = columns.view(torch.int32 if is_integer else layer.kept_as(dtype))

    def copy_state(self, source: int, target: int) -> None:
        self._pools[RECURRENT][target] = self._pools[RECURRENT][source]
