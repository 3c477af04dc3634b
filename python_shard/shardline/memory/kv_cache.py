"""How many blocks each group of layers gets, given those of a layer that keeps every token."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable

import torch

from shardline.arithmetic import ceil_div
from shardline.graph.interface import BLOCK_TOKENS, RECURRENT, CacheGroup, CacheKind, Capacity
from shardline.graph.trace import Trace

# Short sequences need as much of a windowed layer as of a full one, and a state each. So these do not shrink
# to what long ones would need, until so many sequences have room.
ENOUGH_SEQUENCES = 16
# A sequence's own state, the snapshot that it starts from, and one that it leaves.
MIN_STATES = 3
MAX_BLOCKS = 1 << 31


def blocks_for(tokens: int) -> int:
    return ceil_div(tokens, BLOCK_TOKENS)


def block_stride(size: int) -> int:
    """Unpadded, one layer's blocks could all meet in a few sets of a CPU's caches."""
    return size + 4096 * (size >= 256 << 10 and size % (32 << 10) == 0)


def max_blocks(fits: Callable[[int], bool]) -> int:
    return max(0, bisect_right(range(MAX_BLOCKS), False, key=lambda blocks: not fits(blocks)) - 1)


class CacheSizes:
    def __init__(self, trace: Trace, dtype: torch.dtype, capacity: Capacity, kernels: str) -> None:
        self._capacity, self._is_padded = capacity, kernels == "native"
        self._block_bytes: Counter[CacheGroup] = Counter()
        for each in trace.kept:
            self._block_bytes[each.group] += each.block_bytes(dtype)

    def pools(self, blocks: int) -> dict[CacheGroup, int]:
        """Twice what the running sequences hold leaves the others' prefixes some room."""
        capacity, pools = self._capacity, {}
        for group in self._block_bytes:
            if group.kind is CacheKind.WINDOWED:
                window = blocks_for(group.window) + 2
                sequences = blocks // min(4 * window, blocks_for(capacity.positions))
                windows = min(2 * capacity.sequences, max(ENOUGH_SEQUENCES, sequences))
                pools[group] = min(blocks, windows * window + blocks_for(capacity.tokens))
            elif group.kind is CacheKind.FULL:
                pools[group] = blocks
        if RECURRENT in self._block_bytes:
            as_large = self._bytes(pools) // self._block_bytes[RECURRENT]
            wanted = max(as_large, min(ENOUGH_SEQUENCES, blocks // 8))
            pools[RECURRENT] = max(MIN_STATES, min(2 * capacity.sequences + 2, wanted))
        return pools

    def bytes(self, blocks: int) -> int:
        return self._bytes(self.pools(blocks))

    def _bytes(self, pools: dict[CacheGroup, int]) -> int:
        sizes = ((count, self._block_bytes[group]) for group, count in pools.items())
        return sum(count * (block_stride(size) if self._is_padded else size) for count, size in sizes)
