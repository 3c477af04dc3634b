"""The collectives of tensor parallelism, all-reduce and all-gather, over NCCL or gloo."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as distributed
from loguru import logger
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from shardline.distributed.store import SocketStore, serve_store
from shardline.problems import Problem
from shardline.progress import PROGRESS
from shardline.weights.sharding import ShardPlan

# The launcher ends a group that stops making progress. A limit on total time would end slow ones too.
NO_TIMEOUT = timedelta(days=1)
INTERFACE_VARIABLES = {"gloo": "GLOO_SOCKET_IFNAME", "nccl": "NCCL_SOCKET_IFNAME"}


class CollectiveError(RuntimeError):
    """Usually the echo of another rank's failure."""


class Collective(Protocol):
    """All ranks make the same calls in the same order, and get the same bits."""

    plan: ShardPlan

    def all_reduce(self, local: torch.Tensor) -> torch.Tensor:
        """Gives the sum of the ranks' `[rows, width]` tensors."""

    def all_gather(self, local: torch.Tensor, columns: range, width: int) -> torch.Tensor:
        """Gives `[rows, width]`, of which this rank has the `columns`."""


class Alone:
    """The group of a model on one shard."""

    plan = ShardPlan(0, 1)

    def all_reduce(self, local: torch.Tensor) -> torch.Tensor:
        return local

    def all_gather(self, local: torch.Tensor, columns: range, width: int) -> torch.Tensor:
        return local


@dataclass(frozen=True)
class SharedMemoryFile:
    """The memory through which one host's CPU shards talk. `backends/shared_memory.py` does the rest."""

    plan: ShardPlan
    descriptor: int
    # Whether there are more ranks than cores, so that one that waits must sleep and not spin.
    crowded: bool


@dataclass(frozen=True)
class NetworkRendezvous:
    """Where the ranks of several hosts meet, and the interface through which they then talk."""

    store_path: str
    interface: str
    # Rank 0's: the socket that listens at that path.
    listener: int | None


class Distributed:
    """NCCL or gloo. They share this code, so that tests on a CPU cover all but the transport."""

    def __init__(
        self, plan: ShardPlan, transport: str, rendezvous: str | NetworkRendezvous, device: torch.device
    ) -> None:
        """A `rendezvous` on one host is the path of a file."""
        self.plan, self.transport = plan, transport
        self.is_on_one_host = isinstance(rendezvous, str)
        self._wire = device if transport == "nccl" else torch.device("cpu")
        interfaces = {name: _choose_interface(name, rendezvous) for name in INTERFACE_VARIABLES}
        if not isinstance(rendezvous, str):
            # NCCL's monitor would ask the store every second about a timeout that we never let happen.
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        with _waiting(f"{transport} could not connect the ranks through `{interfaces[transport]}`: "):
            self._store = _open_store(rendezvous, plan)
            distributed.init_process_group(
                transport,
                store=self._store,
                rank=plan.rank,
                world_size=plan.ranks,
                timeout=NO_TIMEOUT,
                # NCCL then connects now, and not inside the first step.
                device_id=device if transport == "nccl" else None,
            )

    def all_reduce(self, local: torch.Tensor) -> torch.Tensor:
        return self.all_reduce_in_place(local.clone(memory_format=torch.contiguous_format))

    def all_reduce_in_place(self, local: torch.Tensor) -> torch.Tensor:
        if self.transport == "nccl":
            with _waiting():
                distributed.all_reduce(local)
            return local
        # gloo's own reduction adds in an order that depends on the tensor's size.
        total, *others = self._from_every_rank(local)
        for other in others:
            total += other
        return local.copy_(total)

    def all_gather(self, local: torch.Tensor, columns: range, width: int) -> torch.Tensor:
        """Ranks may differ by a column, so each is padded to the widest."""
        ranks = self.plan.ranks
        widths = [len(ShardPlan(rank, ranks).share(width, "columns")) for rank in range(ranks)]
        padded = self._from_every_rank(torch.nn.functional.pad(local, (0, max(widths) - len(columns))))
        whole = torch.cat([each[:, :kept] for each, kept in zip(padded, widths, strict=True)], dim=1)
        return whole.to(local.device)

    def _from_every_rank(self, local: torch.Tensor) -> list[torch.Tensor]:
        local = local.to(self._wire).contiguous()
        gathered = [torch.empty_like(local) for _ in range(self.plan.ranks)]
        with _waiting():
            distributed.all_gather(gathered, local)
        return gathered


def _choose_interface(transport: str, rendezvous: str | NetworkRendezvous) -> str:
    """Sets the variable from which the transport learns where to listen, and returns the interface."""
    variable = INTERFACE_VARIABLES[transport]
    on_one_host = isinstance(rendezvous, str)
    interface = "lo" if isinstance(rendezvous, str) else rendezvous.interface
    given = os.environ.get(variable, "").removeprefix("=")
    if given and not on_one_host:
        return given
    if given and given != interface:
        # Clusters often set it for every job, and the transport's ports ask for no token.
        logger.info(f"`{variable}` is ignored: the shards of one host talk over loopback")
    # Without the sign, NCCL takes the name as a prefix.
    os.environ[variable] = f"={interface}" if transport == "nccl" else interface
    return interface


def _open_store(rendezvous: str | NetworkRendezvous, plan: ShardPlan) -> Store:
    if isinstance(rendezvous, str):
        store = FileStore(rendezvous, plan.ranks)
        store.set_timeout(NO_TIMEOUT)
        return store
    if rendezvous.listener is not None:
        serve_store(rendezvous.listener, NO_TIMEOUT)
    return SocketStore(rendezvous.store_path)


@contextmanager
def _waiting(lead_in: str = "") -> Iterator[None]:
    try:
        with PROGRESS.waiting_for_ranks():
            yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CollectiveError(f"{lead_in}{error}") from error


def check_collective(collective: Collective, device: torch.device) -> None:
    """A broken link should show before the weights are read, not after."""
    rank, ranks = collective.plan.rank, collective.plan.ranks
    local = torch.full((1, 1), rank + 1.0, device=device)
    total = collective.all_reduce(local)
    whole = collective.all_gather(local, range(rank, rank + 1), ranks)
    with _waiting():
        found = (total.item(), whole[0].tolist())
    if found != (ranks * (ranks + 1) / 2, list(range(1, ranks + 1))):
        message = f"the collective gives wrong results: summing and gathering 1 to {ranks} gave {found}"
        hint = "Check the links between the devices, or try `--collective gloo`"
        raise Problem("collective", "--collective", message, hint)
