"""How much of a GPU is left for the KV cache, by what a shard finds there. The plan only estimates it."""

from dataclasses import dataclass

import torch

# So much is left free, for library handles made at first use and for the allocator's rounding.
CUDA_SLACK_BYTES = 512 << 20
# Of what a card holds as a shard starts, up to this much is taken to be the shard's own CUDA context.
CONTEXT_BYTES = 640 << 20


@dataclass(frozen=True)
class Reading:
    free: int
    total: int
    # This is what torch's allocator holds in this process.
    reserved: int

    @staticmethod
    def take() -> "Reading":
        torch.cuda.synchronize()
        return Reading(*torch.cuda.mem_get_info(), torch.cuda.memory_reserved())

    @property
    def outside(self) -> int:
        """Counts CUDA contexts, NCCL's buffers, compiled kernels, CUDA graphs and other programs."""
        return self.total - self.free - self.reserved


def spare_for_cache(first: Reading, now: Reading, budget: int, sharers: int, restarted: bool) -> int:
    """Gives the bytes for each of the ranks that share the card.

    `first` is from before this rank allocated anything.
    """
    # What ranks on one card hold outside their allocators cannot be told apart.
    grown = max(0, now.outside - first.outside) if sharers == 1 else 0
    held = now.reserved + min(first.outside, CONTEXT_BYTES) + grown
    # A restart must fit the same KV cache, even if a little less is free than at first.
    slack = CUDA_SLACK_BYTES // (2 if restarted else 1)
    return min(now.free // sharers, budget // sharers - held) - slack
