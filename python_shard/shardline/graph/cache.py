"""What layers keep between steps: the paged KV cache, and recurrent states. Back ends lay them out."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch

from shardline.arithmetic import ceil_div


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


class CodeBits(NamedTuple):
    keys: int
    values: int


INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
# These are the integer caches. Keys of 4 bits would cost SmolLM2-135M 8% in perplexity, and values cost 1%.
CODE_BITS = {torch.int8: CodeBits(8, 8), INT4: CodeBits(6, 4)}
# A head's codes are padded to a multiple of this.
CODE_GROUP = 16


def quantized_bytes(dim: int, bits: int) -> int:
    """One head's key or value in an integer cache is its codes, and a scale in bfloat16."""
    return ceil_div(dim, CODE_GROUP) * CODE_GROUP * bits // 8 + torch.bfloat16.itemsize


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

    @property
    def code_bits(self) -> CodeBits | None:
        return CODE_BITS.get(self.dtype) if self.dtype else None

    @property
    def stored_width(self) -> int:
        """The elements of `kept_as` that hold one head of one token."""
        if bits := self.code_bits:
            return quantized_bytes(self.key_dim, bits.keys) + quantized_bytes(self.value_dim, bits.values)
        return self.width

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.uint8 if self.code_bits else self.dtype or dtype

    def block_bytes(self, block_size: int, dtype: torch.dtype) -> int:
        return block_size * self.heads * self.stored_width * self.kept_as(dtype).itemsize


@dataclass(frozen=True, eq=False)
class EntryCache:
    """Sparse attention's cache, with an entry for each `ratio` tokens. Each is read by itself.

    An entry lies in the block of the token that completes it, so it depends only on that block's prefix. A
    block holds `[entries_in(block_size), width]`.
    """

    width: int
    ratio: int = 1
    group: CacheGroup = CacheGroup()
    # `--kv-cache-dtype`, if it differs from the model's dtype.
    dtype: torch.dtype | None = None

    def entries_in(self, block_size: int) -> int:
        return ceil_div(block_size, self.ratio)

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype or dtype

    def block_bytes(self, block_size: int, dtype: torch.dtype) -> int:
        return self.entries_in(block_size) * self.width * self.kept_as(dtype).itemsize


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


CacheSpec = LayerCache | EntryCache | LayerState
