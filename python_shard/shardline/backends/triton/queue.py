"""The one way that work and data reach the device, so that a step can be a CUDA graph and never waits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.triton.card import Card
from shardline.progress import PROGRESS

Result = TypeVar("Result")
Call = Callable[[], object]
# The pinned buffers are used in turn. Filling all of them takes many more steps than are ever in flight.
STAGING_BUFFERS, STAGING_WORDS = 4, 1 << 20


class Queue:
    """On a CPU the work is done at once, and a captured graph is a list of calls on the same tensors."""

    def __init__(self, card: Card, device: torch.device) -> None:
        self.card, self.device = card, device
        self._captured: list[Call] | None = None
        pinned = device.type == "cuda"
        self._staging = torch.empty(STAGING_BUFFERS, STAGING_WORDS, dtype=torch.int32, pin_memory=pinned)
        self._staged = self._staging.numpy()
        self._last_reads: list[Call] = [_nothing] * STAGING_BUFFERS
        self._turn = self._filled = 0

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: object, **settings: object) -> None:
        PROGRESS.count += 1
        overlap = self.card.overlaps
        self.call(
            kernel[tuple(grid)],
            *arguments,
            OVERLAP=overlap,
            launch_pdl=overlap,
            enable_fp_fusion=True,
            **settings,
        )

    def call(self, function: Callable[..., object], *arguments: object, **named: object) -> None:
        """It must leave its result in a tensor that it is given."""
        call = partial(_without_warnings, function, *arguments, **named)
        if self._captured is None:
            call()
        else:
            self._captured.append(call)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def send(self, words: NDArray[np.int32], to: Tensor | None = None) -> Tensor:
        """The words may be changed as soon as this returns."""
        to = self.empty(*words.shape, dtype=torch.int32) if to is None else to
        for first in range(0, words.size, STAGING_WORDS):
            some = words.reshape(-1)[first : first + STAGING_WORDS]
            if self._filled + len(some) > STAGING_WORDS:
                self._last_reads[self._turn] = self.mark()
                self._turn, self._filled = (self._turn + 1) % STAGING_BUFFERS, 0
                self._last_reads[self._turn]()
            place = (self._turn, slice(self._filled, self._filled + len(some)))
            self._staged[place] = some
            to.view(-1)[first : first + len(some)].copy_(self._staging[place], non_blocking=True)
            self._filled += len(some)
        return to

    def fetch(self, values: Tensor) -> Tensor:
        """Gives a copy on the host, which may be read once a later `mark` has been waited for."""
        return values.to("cpu", non_blocking=True, copy=True)

    def mark(self) -> Call:
        """Gives a call that waits for all that is queued now. Any thread may make it."""
        return _nothing

    def capture(self, works: Sequence[Callable[[], Result]]) -> list[tuple[Call, Result]]:
        """Captures each work as a CUDA graph.

        Gives what replays it, and its result, which each replay fills anew. The graphs share their
        memory, so a result holds only until the next replay of any of them.
        """
        graphs: list[tuple[Call, Result]] = []
        for work in works:
            self._captured = []
            try:
                graphs.append((partial(_replay, self._captured), work()))
            finally:
                self._captured = None
        return graphs


class CudaQueue(Queue):
    def call(self, function: Callable[..., object], *arguments: object, **named: object) -> None:
        function(*arguments, **named)

    def mark(self) -> Call:
        event = torch.cuda.Event()
        event.record()

        def wait() -> None:
            # Each thread starts out on the first GPU, and would open a context there.
            torch.cuda.set_device(self.device)
            event.synchronize()

        return wait

    def capture(self, works: Sequence[Callable[[], Result]]) -> list[tuple[Call, Result]]:
        stream = torch.cuda.Stream()
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        # Compiling, loading and the libraries' first allocations on this stream cannot happen in a capture.
        with torch.cuda.stream(stream):
            for work in works:
                work()
        graphs: list[tuple[Call, Result]] = []
        for work in works:
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog polls events from its own thread, which the default mode would forbid.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                result = work()
            graphs.append((graph.replay, result))
        torch.cuda.synchronize()
        return graphs


def queue_for(device: torch.device) -> Queue:
    return (CudaQueue if device.type == "cuda" else Queue)(Card.of(device), device)


def _without_warnings(function: Callable[..., object], /, *arguments: object, **named: object) -> None:
    """The interpreter computes with numpy, which complains of lanes that are masked out."""
    with np.errstate(all="ignore"):
        function(*arguments, **named)


def _replay(calls: Sequence[Call]) -> None:
    for call in calls:
        PROGRESS.count += 1
        call()


def _nothing() -> None:
    pass
