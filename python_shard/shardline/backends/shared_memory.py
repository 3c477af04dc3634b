"""All-reduce and all-gather between the CPU shards of one host, by the native kernels, for any back end."""

import mmap
import os

import torch

from shardline.backends.native.library import Machine, exchange_bytes
from shardline.distributed.collectives import Collective, SharedMemoryFile
from shardline.problems import Problem, size_text


def shared_memory_bytes(ranks: int) -> int:
    return exchange_bytes(ranks)


class SharedMemory:
    """Joins a machine to the host's other shards, so that its programs can hold the collectives."""

    def __init__(self, file: SharedMemoryFile, machine: Machine) -> None:
        self.plan = file.plan
        self._machine = machine
        memory = map_shared_memory(file.descriptor, self.plan.ranks)
        machine.join(memory, self.plan.rank, self.plan.ranks, file.crowded)

    def all_reduce(self, local: torch.Tensor) -> torch.Tensor:
        total = torch.empty_like(local)
        self._machine.run_once("all_reduce", [total, local], rows=len(local))
        return total

    def all_gather(self, local: torch.Tensor, columns: range, width: int) -> torch.Tensor:
        whole = local.new_empty(len(local), width)
        self._machine.run_once("all_gather", [whole, local], [columns.start], rows=len(local))
        return whole


def collective_of(link: Collective | SharedMemoryFile, machine: Machine | None = None) -> Collective:
    """A back end that has no machine of its own gets a small one for the shared memory."""
    if isinstance(link, SharedMemoryFile):
        return SharedMemory(link, machine or Machine("portable", 1))
    return link


def map_shared_memory(descriptor: int, ranks: int) -> mmap.mmap:
    size = shared_memory_bytes(ranks)
    try:
        # Claiming the pages now turns a shortage into an error here, instead of a SIGBUS later.
        os.posix_fallocate(descriptor, 0, size)
        return mmap.mmap(descriptor, size)
    except OSError as error:
        message = f"{ranks} shards need {size_text(size)} of shared memory, which failed: {error.strerror}"
        hint = "Raise the container's memory limit or `ulimit -f`, or use `--collective gloo`"
        raise Problem("shared_memory", "--collective", message, hint) from error
