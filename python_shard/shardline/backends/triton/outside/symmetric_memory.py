"""torch's one-shot all-reduce, in which each rank reads the others' memory. It saves NCCL's latency."""

from importlib import import_module

import torch
import torch.distributed as distributed
from torch import Tensor

from shardline.backends.triton.card import Card
from shardline.backends.triton.queue import Queue
from shardline.distributed.collectives import Collective, Distributed

# Each rank reads all the others' whole tensors, so beyond this NCCL's rings move far less.
MAX_BYTES = 512 << 10
# Its loads need a multiple of so many bytes.
ALIGNMENT = 16


class OneShotAllReduce:
    name = "torch-symmetric"

    @staticmethod
    def is_available(card: Card, collective: Collective, device: torch.device) -> bool:
        """All ranks must be on one host, and able to reach each other's memory."""
        is_nccl = (
            isinstance(collective, Distributed)
            and collective.transport == "nccl"
            and collective.is_on_one_host
        )
        if not (
            is_nccl
            and card.capability // 10 in (9, 10)
            and hasattr(torch.ops.symm_mem, "one_shot_all_reduce_out")
        ):
            return False
        others = (gpu for gpu in range(collective.plan.ranks) if gpu != device.index)
        return all(torch.cuda.can_device_access_peer(device, gpu) for gpu in others)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """All ranks make one together."""
        symmetric_memory = import_module("torch.distributed._symmetric_memory")
        assert distributed.group.WORLD
        self._group_name = distributed.group.WORLD.group_name
        self._buffer = symmetric_memory.empty(MAX_BYTES // dtype.itemsize, dtype=dtype, device=device)
        symmetric_memory.rendezvous(self._buffer, self._group_name)

    def __call__(self, queue: Queue, x: Tensor) -> bool:
        """Queues the all-reduce of `x` in place, or says that it cannot."""
        if x.nbytes > MAX_BYTES or x.nbytes % ALIGNMENT or x.dtype != self._buffer.dtype:
            return False
        shared = self._buffer[: x.numel()].view(x.shape)
        queue.call(shared.copy_, x)
        queue.call(torch.ops.symm_mem.one_shot_all_reduce_out, shared, "sum", self._group_name, x)
        return True
