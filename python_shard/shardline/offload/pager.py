"""Brings pieces to where they are computed with, a few ahead of the one in use."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor

from shardline.offload import store
from shardline.offload.expert_cache import ExpertCache
from shardline.offload.layouts import Layouts
from shardline.offload.piece import Piece
from shardline.offload.pieces import STAGING_BUFFERS
from shardline.progress import PROGRESS
from shardline.weights.handles import Matrix
from shardline.weights.storage import ArraySpec, Storage


class StagingBuffer:
    """One piece's share of a CPU's budget, which the piece takes by being mapped."""

    # Whether `fill` has work to do for a piece that is in RAM.
    copies = False

    def fill(self, piece: Piece, cached: Tensor | None) -> Tensor:
        assert not isinstance(piece.holder, Tensor)
        return store.mapped(piece.holder, piece.offset, piece.size) if cached is None else cached

    def give_back(self) -> None:
        """The piece's pages leave with its last tensor."""


class DeviceBuffer(StagingBuffer):
    """A buffer for one piece on a GPU, and a second in RAM through which the disk is read."""

    copies = True

    def __init__(self, host: Tensor, device: torch.device) -> None:
        self.host = host
        self._memory = torch.empty_like(host, device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def fill(self, piece: Piece, cached: Tensor | None) -> Tensor:
        if isinstance(piece.holder, Tensor):
            source = piece.holder[piece.offset :][: piece.size]
        elif cached is not None:
            source = cached
        else:
            source = store.read(piece.holder, piece.offset, self.host[: piece.size])
        if not self._stream:
            return self._memory[: piece.size].copy_(source)
        # Each thread starts out on the first GPU, and would open a context there.
        torch.cuda.set_device(self._memory.device)
        with torch.cuda.stream(self._stream):
            self._memory[: piece.size].copy_(source, non_blocking=True)
        self._stream.synchronize()
        return self._memory

    def give_back(self) -> None:
        """The next copy must wait for the kernels that have been queued on this piece."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._memory.device))


class Pager:
    def __init__(
        self,
        storage: Storage,
        buffers: Iterable[StagingBuffer],
        layouts: Layouts,
        files: store.Files,
        cache_bytes: int = 0,
    ) -> None:
        self.cache = ExpertCache(cache_bytes)
        self._files = files
        self._storage = storage
        self._free = list(buffers)
        self._copies = self._free[0].copies
        self._layouts = layouts
        self._expected: deque[Piece] = deque()
        self._arriving: dict[Piece, tuple[StagingBuffer, Future[tuple[list[ArraySpec], Tensor]]]] = {}
        # With two, a read from the disk overlaps a copy to the GPU.
        self._readers = ThreadPoolExecutor(2)

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Says what is borrowed next, in this order. The last few may never be."""
        self._expected = deque(pieces)

    @contextmanager
    def borrow(self) -> Iterator[Matrix]:
        """Gives the next expected piece, which the back end holds for as long as this lasts."""
        self._read_ahead()
        piece = self._expected.popleft()
        buffer = self._hand_over(piece)
        try:
            yield piece.matrix
        finally:
            self._storage.drop(piece.matrix)
            buffer.give_back()
            self._free.append(buffer)
        self._files.check_unchanged(piece.holder)
        self._read_ahead()

    def can_borrow_in_place(self, pieces: Iterable[Piece]) -> bool:
        return not self._copies and all(map(self.cache.has_place_for, pieces))

    @contextmanager
    def borrow_in_place(self, pieces: Sequence[Piece]) -> Iterator[None]:
        """The back end holds all of these at once. They are in the cache, and so take no staging buffer."""
        for piece in pieces:
            self._hold(piece, *self._fetch(piece, StagingBuffer()))
        try:
            yield
        finally:
            for piece in pieces:
                self._storage.drop(piece.matrix)
        for holder in {piece.holder for piece in pieces}:
            self._files.check_unchanged(holder)

    def _hand_over(self, piece: Piece) -> StagingBuffer:
        buffer, arrival = self._arriving.pop(piece)
        self._hold(piece, *arrival.result())
        return buffer

    def _hold(self, piece: Piece, specs: Sequence[ArraySpec], memory: Tensor) -> None:
        self._storage.hold(piece.matrix, specs, piece.arrays(memory, specs))

    def _read_ahead(self) -> None:
        wanted = dict.fromkeys(islice(self._expected, STAGING_BUFFERS))
        for piece in [piece for piece in self._arriving if piece not in wanted]:
            buffer, arrival = self._arriving.pop(piece)
            if not arrival.cancel():
                arrival.result()
            self._free.append(buffer)
        for piece in wanted:
            if piece not in self._arriving:
                buffer = self._free.pop()
                if buffer.copies or not self.cache.has_read(piece):
                    arrival = self._readers.submit(self._fetch, piece, buffer)
                else:
                    # Waking a thread would take longer.
                    arrival = Future()
                    arrival.set_result(self._fetch(piece, buffer))
                self._arriving[piece] = buffer, arrival

    def _fetch(self, piece: Piece, buffer: StagingBuffer) -> tuple[list[ArraySpec], Tensor]:
        PROGRESS.count += 1
        return self._layouts.array_specs(piece.matrix), buffer.fill(piece, self.cache.pages_of(piece))
