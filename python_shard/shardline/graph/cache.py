"""What layers keep between steps: the paged KV cache, and recurrent states. Back ends lay them out."""

import math
from dataclasses import dataclass
from enum import Enum

import torch


class CacheKind(Enum):
    """The names are those of `proto/shard.proto`."""

    FULL = 0
    WINDOWED = 1
    RECURRENT = 2


@dataclass(frozen=True)
class CacheGroup:
    """Layers of one group share block ids, and so a block table."""

    kind: CacheKind = CacheKind.FULL
    window: int = 0


RECURRENT = CacheGroup(CacheKind.RECURRENT)


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's keys and values on this rank. A block of it holds `[block_size, heads, width]`."""

    heads: int
    key_dim: int
    value_dim: int
    group: CacheGroup = CacheGroup()
    # Under MLA the values are the keys' first dimensions, and are not stored again.
    latent: bool = False
    # `--kv-cache-dtype`, if it differs from the model's dtype.
    dtype: torch.dtype | None = None

    @property
    def width(self) -> int:
        return self.key_dim + (0 if self.latent else self.value_dim)

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype or dtype

    def block_bytes(self, block_size: int, dtype: torch.dtype) -> int:
        return block_size * self.heads * self.width * self.kept_as(dtype).itemsize


@dataclass(frozen=True, eq=False)
class LayerState:
    """What a recurrent op keeps of one sequence on this rank. One block holds one whole state."""

    shape: tuple[int, ...]
    group: CacheGroup = RECURRENT

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        """A state is float32 in any model, since its errors add up."""
        return torch.float32

    def block_bytes(self, block_size: int, dtype: torch.dtype) -> int:
        return math.prod(self.shape) * self.kept_as(dtype).itemsize


CacheSpec = LayerCache | LayerState
