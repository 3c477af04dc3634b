"""Keeps the experts from the disk that were used last in RAM."""

import os
from collections.abc import Iterable

from torch import Tensor

from shardline.offload import store
from shardline.offload.piece import Piece


class ExpertCache:
    """A piece is kept as its file's own pages, which stay in memory for as long as they are mapped."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        # The one that was used longest ago comes first. A piece has no pages until it has been read.
        self._pages: dict[Piece, Tensor | None] = {}

    def admit(self, pieces: Iterable[Piece], may_evict: bool) -> None:
        """Notes that these are used next, and has the disk begin on all that are missing.

        A long prompt uses nearly every expert once, and must not evict those that decoding comes back to.
        """
        pieces = [piece for piece in pieces if not isinstance(piece.holder, Tensor)]
        missing = [piece for piece in pieces if piece not in self._pages]
        for piece in pieces if may_evict else ():
            if piece in self._pages:
                self._pages[piece] = self._pages.pop(piece)
        needed = set(pieces)
        for piece in missing:
            assert not isinstance(piece.holder, Tensor)
            if may_evict:
                os.posix_fadvise(piece.holder.fileno(), piece.offset, piece.size, os.POSIX_FADV_WILLNEED)
            while (
                may_evict
                and self._room < piece.held_bytes
                and (oldest := next(iter(self._pages), piece)) not in needed
            ):
                del self._pages[oldest]
                self._room += oldest.held_bytes
            if piece.held_bytes <= self._room:
                self._pages[piece] = None
                self._room -= piece.held_bytes

    def has_place_for(self, piece: Piece) -> bool:
        return piece in self._pages

    def has_read(self, piece: Piece) -> bool:
        return self._pages.get(piece) is not None

    def pages_of(self, piece: Piece) -> Tensor | None:
        """Reads the piece if it must, unless it has no place here. The pager's threads call this."""
        if piece not in self._pages or isinstance(piece.holder, Tensor):
            return None
        if (pages := self._pages[piece]) is None:
            pages = self._pages[piece] = store.mapped(piece.holder, piece.offset, piece.size)
        return pages
