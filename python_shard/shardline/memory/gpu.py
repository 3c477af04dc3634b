"""How much cache a GPU has room for, from what a shard finds there. The plan could only estimate it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from shardline.graph.interface import BLOCK_TOKENS
from shardline.memory import workspace as footprint
from shardline.memory.kv_cache import max_blocks
from shardline.problems import Problem, size_text

# Of what a card holds as a shard starts, up to this much is taken to be the shard's own CUDA context.
CONTEXT_BYTES = 640 << 20


@dataclass(frozen=True)
class Reading:
    free: int
    total: int
    # What torch's allocator holds in this process.
    reserved: int

    @staticmethod
    def take() -> "Reading":
        torch.cuda.synchronize()
        return Reading(*torch.cuda.mem_get_info(), torch.cuda.memory_reserved())

    @property
    def outside(self) -> int:
        """Contexts, NCCL's buffers, compiled kernels, graphs, and other programs."""
        return self.total - self.free - self.reserved


def spare_for_cache(first: Reading, now: Reading, budget: int, sharers: int, restarted: bool) -> int:
    """For each of the ranks that share the card. `first` is from before this rank allocated anything."""
    # What ranks on one card hold outside their allocators cannot be told apart.
    grown = max(0, now.outside - first.outside) if sharers == 1 else 0
    held = now.reserved + min(first.outside, CONTEXT_BYTES) + grown
    # A restart must find room for the same cache, even if a little less is free than at first.
    slack = footprint.CUDA_SLACK_BYTES // (2 if restarted else 1)
    return min(now.free // sharers, budget // sharers - held) - slack


def blocks_in(room: int, cache_bytes: Callable[[int], int], positions: int) -> int:
    blocks = max_blocks(lambda blocks: cache_bytes(blocks) <= room)
    if blocks * BLOCK_TOKENS < positions:
        message = (
            f"out of GPU memory: {size_text(max(0, room))} are left beside the weights and the workspace, "
            f"which holds {blocks * BLOCK_TOKENS} tokens, and one request may have {positions}"
        )
        hint = "Lower `--max-total-tokens` or `--max-batch-prefill-tokens`, or free the GPU"
        raise Problem("memory", "--max-total-tokens", message, hint)
    return blocks
