"""The memory of recorded steps. They run one at a time, so all of them share it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div

# This is the alignment of torch's own allocations, which kernels and cuBLAS count on.
ALIGNMENT = 512
# Small tensors share a buffer of this size, which torch's allocator would reserve for them anyway.
MIN_BUFFER_BYTES = 2 << 20


class Lease(NamedTuple):
    """The bytes `[start, end)` of a buffer."""

    start: int
    end: int


class Arena:
    """A recorded launch keeps its tensors alive, so torch could never reuse their memory. This does."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each buffer has its leases in order. The smallest buffer comes first.
        self._buffers: list[tuple[Tensor, list[Lease]]] = []

    @property
    def bytes(self) -> int:
        return sum(len(buffer) for buffer, _ in self._buffers)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        buffer, start = self._lease(max(1, ceil_div(size, ALIGNMENT)) * ALIGNMENT)
        return buffer[start : start + size].view(dtype).view(shape)

    def keep_only(self, tensors: Iterable[Tensor]) -> None:
        """Frees the memory of all other tensors."""
        held = [(each.untyped_storage(), int(each.storage_offset()) * each.itemsize) for each in tensors]
        for buffer, leases in self._buffers:
            if leases:
                own = buffer.untyped_storage()
                offsets = [offset for storage, offset in held if storage is own]
                leases[:] = [each for each in leases if any(each.start <= at < each.end for at in offsets)]

    def _lease(self, size: int) -> tuple[Tensor, int]:
        """Takes the first gap that is large enough, or else a new buffer."""
        for buffer, leases in self._buffers:
            start = 0
            for index, following in enumerate([*leases, Lease(buffer.numel(), 0)]):
                if following.start - start >= size:
                    leases.insert(index, Lease(start, start + size))
                    return buffer, start
                start = following.end
        buffer = torch.empty(max(size, MIN_BUFFER_BYTES), dtype=torch.uint8, device=self._device)
        self._buffers.append((buffer, [Lease(0, size)]))
        self._buffers.sort(key=lambda pair: len(pair[0]))
        return buffer, 0
