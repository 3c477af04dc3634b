"""The one way that work and data reach the device, so that a step can be recorded and never waits."""

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.backends.triton.arena import Arena
from shardline.backends.triton.card import Card
from shardline.progress import PROGRESS

Call = Callable[[], object]
# The pinned buffers are used in turn. Filling all of them takes many more steps than are ever in flight.
STAGING_BUFFERS, STAGING_WORDS = 4, 1 << 20


@dataclass
class LaunchList:
    """Launches whose kernels and arguments are bound. Calling it repeats them, on the same tensors."""

    arena: Arena
    calls: list[Call] = field(default_factory=list)

    def __call__(self) -> None:
        for call in self.calls:
            PROGRESS.count += 1
            call()


class Staging:
    """A ring of pinned buffers, through which words go to the device without a wait."""

    def __init__(self, pinned: bool) -> None:
        self._buffers = torch.empty(STAGING_BUFFERS, STAGING_WORDS, dtype=torch.int32, pin_memory=pinned)
        self._arrays = self._buffers.numpy()
        self._last_reads: list[Call] = [_nothing] * STAGING_BUFFERS
        self._turn = self._filled = 0

    def stage(self, words: NDArray[np.int32], mark: Callable[[], Call]) -> Tensor:
        """Takes at most `STAGING_WORDS`. The copy from the result must be queued before the next call."""
        if self._filled + len(words) > STAGING_WORDS:
            self._last_reads[self._turn] = mark()
            self._turn = (self._turn + 1) % STAGING_BUFFERS
            self._filled = 0
            self._last_reads[self._turn]()
        place = (self._turn, slice(self._filled, self._filled + len(words)))
        self._arrays[place] = words
        self._filled += len(words)
        return self._buffers[place]


class Queue:
    """On a CPU the work is done at once, and a launch list stands for its own CUDA graph."""

    def __init__(self, card: Card, device: torch.device) -> None:
        self.card = card
        self.device = device
        self._staging = Staging(pinned=device.type == "cuda")
        # This has the list that is being recorded, if any. The queues from `with_card` share it.
        self._recording: list[LaunchList] = []

    def with_card(self, card: Card) -> Self:
        """Gives a way into the same queue that launches by other rules."""
        other = copy.copy(self)
        other.card = card
        return other

    def launch(self, kernel: Any, grid: Sequence[int], *arguments: object, **settings: object) -> None:
        PROGRESS.count += 1
        overlaps = self.card.overlaps
        settings.update(OVERLAP=overlaps, launch_pdl=overlaps, enable_fp_fusion=True)
        if self._recording and not self.card.interpreted:
            self._recording[-1].calls.append(_bound(kernel, grid, arguments, settings))
        else:
            self.call(kernel[tuple(grid)], *arguments, **settings)

    def call(self, function: Callable[..., object], *arguments: object, **named: object) -> None:
        """The function must leave its result in a tensor that it is given."""
        call: Call = partial(function, *arguments, **named)
        if self.card.interpreted:
            call = partial(_without_warnings, call)
        if self._recording:
            self._recording[-1].calls.append(call)
        else:
            call()

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        if self._recording:
            return self._recording[-1].arena.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=self.device)

    def send(self, words: NDArray[np.int32], to: Tensor | None = None) -> Tensor:
        """The words may be changed as soon as this returns."""
        to = self.empty(*words.shape, dtype=torch.int32) if to is None else to
        for first in range(0, words.size, STAGING_WORDS):
            staged = self._staging.stage(words.reshape(-1)[first : first + STAGING_WORDS], self.mark)
            to.view(-1)[first : first + len(staged)].copy_(staged, non_blocking=True)
        return to

    def fetch(self, values: Tensor) -> Tensor:
        """Gives a copy on the host, which may be read once a later `mark` has been waited for."""
        return values.to("cpu", non_blocking=True, copy=True)

    def mark(self) -> Call:
        """Gives a call that waits for all that is queued now. Any thread may make it."""
        return _nothing

    @contextmanager
    def recording(self, arena: Arena) -> Iterator[LaunchList]:
        """Meanwhile nothing runs: launches and calls go into the list, and tensors come from the arena."""
        launches = LaunchList(arena)
        self._recording.append(launches)
        try:
            yield launches
        finally:
            self._recording.pop()

    def capture(self, lists: Sequence[LaunchList]) -> list[Call]:
        """Makes a CUDA graph of each list, and gives the calls that replay them."""
        return list(lists)


class CudaQueue(Queue):
    def mark(self) -> Call:
        event = torch.cuda.Event()
        event.record()

        def wait() -> None:
            # Each thread starts out on the first GPU, and would open a context there.
            torch.cuda.set_device(self.device)
            event.synchronize()

        return wait

    def capture(self, lists: Sequence[LaunchList]) -> list[Call]:
        # A CUDA graph that is collected during a capture would spoil that.
        gc.collect()
        stream = torch.cuda.Stream()
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        replays: list[Call] = []
        with torch.cuda.stream(stream):
            # The libraries' first allocations on this stream cannot happen in a capture.
            for launches in lists:
                launches()
            torch.cuda.synchronize()
            for launches in lists:
                graph = torch.cuda.CUDAGraph()
                # NCCL's watchdog polls events from its own thread, which the default mode would forbid.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                launches()
                graph.capture_end()
                replays.append(graph.replay)
        torch.cuda.synchronize()
        return replays


def queue_for(device: torch.device) -> Queue:
    return (CudaQueue if device.type == "cuda" else Queue)(Card.of(device), device)


def _bound(kernel: Any, grid: Sequence[int], arguments: Sequence[object], settings: dict[str, Any]) -> Call:
    """Finds the compiled kernel now, which is most of what a launch costs in Triton."""
    compiled = kernel.warmup(*arguments, grid=grid, **settings)
    named = [settings[name] for name in kernel.arg_names[len(arguments) :]]
    return partial(compiled[(*grid, 1, 1)[:3]], *arguments, *named)


def _without_warnings(call: Call) -> None:
    """The interpreter computes with numpy, which complains of lanes that are masked out."""
    with np.errstate(all="ignore"):
        call()


def _nothing() -> None:
    pass
