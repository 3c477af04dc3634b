"""The size of the paged KV cache: how many blocks each group of layers gets, and the bytes that they take.

One number sets them all: `blocks`, the pool of the layers that keep every token.
"""

from bisect import bisect_right
from collections.abc import Callable

import torch

from shardline.arithmetic import ceil_div
from shardline.block_store.store import BUFFERS
from shardline.graph.backend import BackendSpec
from shardline.graph.cache import RECURRENT, CacheGroup, CacheKind
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.models.drafts.draft import Draft
from shardline.problems import Problem, size_text

# Short sequences need as much of a windowed layer as of a full one, and a state each. So these pools do not
# shrink to what long sequences would need until they can serve so many sequences.
ENOUGH_SEQUENCES = 16
# A sequence needs its own state, the snapshot that it starts from, and one that it leaves.
MIN_STATES = 3
MAX_BLOCKS = 1 << 31
# This is for the threads of `--kv-cache-dir`, and for its list of files to evict.
BLOCK_STORE_BYTES = 6 << 20


def max_blocks(fits: Callable[[int], bool]) -> int:
    return max(0, bisect_right(range(MAX_BLOCKS), False, key=lambda blocks: not fits(blocks)) - 1)


class CacheSizes:
    def __init__(
        self,
        graph: Graph,
        dtype: torch.dtype,
        capacity: Capacity,
        backend: BackendSpec,
        draft: Draft | None = None,
        spare_states: int = 0,
    ) -> None:
        self._draft, self._spare_states = draft, spare_states
        own_caches = draft.own_caches if draft else []
        self._draft_block_bytes = {
            group: backend.block_bytes([cache for cache in own_caches if cache.group == group], dtype)
            for group in {cache.group for cache in own_caches}
        }
        self._capacity = capacity
        self._block_size = backend.block_size
        self._block_bytes = {
            group: backend.block_bytes([cache for cache in graph.caches if cache.group == group], dtype)
            for group in graph.groups
        }
        if own := graph.own_cache:
            self._block_bytes = {
                CacheGroup(): own.token_bytes * self._block_size,
                RECURRENT: own.sequence_bytes,
            }

    def held_window(self, group: CacheGroup) -> int:
        """Gives how many last tokens a sequence holds blocks for, or 0. A draft's window begins earlier."""
        if group.window and self._draft and group in self._draft.graph.groups:
            return group.window + self._draft.lag
        return group.window

    def pools(self, blocks: int) -> dict[CacheGroup, int]:
        """No pool holds more than twice what all slots can use, which leaves as much for cached prefixes."""
        pools = {}
        for group in self._block_bytes:
            if group.kind is CacheKind.FULL:
                pools[group] = blocks
            elif group.kind is CacheKind.WINDOWED:
                pools[group] = self._windowed_pool(self.held_window(group), blocks)
        if RECURRENT in self._block_bytes:
            as_large_as_the_rest = self._bytes(pools) // self._block_bytes[RECURRENT]
            wanted = max(as_large_as_the_rest, min(ENOUGH_SEQUENCES, blocks // 8))
            pools[RECURRENT] = max(MIN_STATES, min(2 * self._capacity.sequences + 2, wanted))
        return pools

    def bytes(self, blocks: int) -> int:
        pools = self.pools(blocks)
        total = self._bytes(pools) + self._spare_states * self._block_bytes.get(RECURRENT, 0)
        if self._draft:
            own = self._draft.blocks(pools, self._capacity, self._block_size)
            total += sum(own[group] * size for group, size in self._draft_block_bytes.items())
        return total

    def transfer_bytes(self) -> int:
        """Gives what `--kv-cache-dir` holds beside the pools: a block being saved, and a few being loaded.

        Only one of those is a recurrent state.
        """
        paged = (size for group, size in self._block_bytes.items() if group != RECURRENT)
        largest = max(self._block_bytes.values(), default=0)
        return 2 * largest + BUFFERS * max(paged, default=0) + BLOCK_STORE_BYTES

    def sequences_in(self, blocks: int, tokens: int) -> int:
        """Gives how many sequences of this length the pools hold at once."""
        whole = ceil_div(tokens, self._block_size)
        counts = [self._capacity.sequences]
        for group, pool in self.pools(blocks).items():
            window = ceil_div(self.held_window(group), self._block_size) + 2 if group.window else whole
            counts.append(pool if group == RECURRENT else pool // min(window, whole))
        return min(counts)

    def blocks_in(self, spare_bytes: int, min_tokens: int, is_asked_for: bool) -> int:
        """Gives the maximum number of blocks that fit in what a shard has found free on its GPU.

        They must hold one request of `min_tokens`, which `--max-total-tokens` may have asked for.
        """
        blocks = max_blocks(lambda blocks: self.bytes(blocks) <= spare_bytes)
        tokens = blocks * self._block_size
        if tokens < min_tokens:
            message = (
                f"out of GPU memory: {size_text(max(0, spare_bytes))} are left beside the weights and the "
                f"workspace, which holds {tokens} tokens, and one request may have {min_tokens}"
            )
            flags = "`--max-total-tokens`" if is_asked_for else "`--max-batch-size`"
            hint = f"Lower {flags} or `--max-batch-prefill-tokens`, or free the GPU"
            raise Problem(
                "memory", "--max-total-tokens" if is_asked_for else "--max-gpu-memory", message, hint
            )
        return blocks

    def _windowed_pool(self, window_tokens: int, blocks: int) -> int:
        """It has a window for each sequence that the full pool could hold, and one step's tokens."""
        capacity = self._capacity
        window = ceil_div(window_tokens, self._block_size) + 2
        typical_sequence = min(4 * window, ceil_div(capacity.positions, self._block_size))
        windows = min(2 * capacity.sequences, max(ENOUGH_SEQUENCES, blocks // typical_sequence))
        return min(blocks, windows * window + ceil_div(capacity.tokens, self._block_size))

    def _bytes(self, pools: dict[CacheGroup, int]) -> int:
        return sum(count * self._block_bytes[group] for group, count in pools.items())
