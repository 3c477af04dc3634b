"""Which of a matrix's slices can be one product. That can depend on `g_idx`, so it waits for loading."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Protocol

import torch

from shardline.weights.handles import Matrix, Pieces, QuantizedSlice, Slice, Widened
from shardline.weights.packed import Layout

ALIGNMENT = 256


@dataclass
class Segment:
    """Neighbouring outputs that are all dense, or all packed in one layout."""

    first: int
    layout: Layout | None
    slices: list[Slice | Widened | QuantizedSlice] = field(default_factory=list)
    outputs: int = 0

    def pieces(self, dtype: torch.dtype) -> Pieces:
        for offset, part in self._stacked():
            assert not isinstance(part, QuantizedSlice)
            yield from ((offset + output, first, piece) for output, first, piece in part.pieces(dtype))

    def pack(self, panels: torch.Tensor) -> None:
        """Fills zeros of the layout's shape."""
        for offset, part in self._stacked():
            assert self.layout and isinstance(part, QuantizedSlice)
            for first, block in part.blocks(self.layout.group_range()):
                self.layout.write(panels.numpy(), offset + first, block)

    def _stacked(self) -> Iterator[tuple[int, Slice | Widened | QuantizedSlice]]:
        offset = 0
        for part in self.slices:
            yield offset, part
            offset += len(part.outputs)


def segments_of(matrix: Matrix, by_head: bool) -> list[Segment]:
    segments: list[Segment] = []
    for part in matrix.slices:
        layout = Layout.of(part.module, part.inputs) if isinstance(part, QuantizedSlice) else None
        if not segments or (by_head and matrix.heads) or not _fuse(segments[-1].layout, layout):
            segments.append(Segment(sum(segment.outputs for segment in segments), layout))
        segments[-1].slices.append(part)
        segments[-1].outputs += len(part.outputs)
    return segments


def _fuse(one: Layout | None, other: Layout | None) -> bool:
    return one.matches(other) if one and other else one is other


@dataclass(frozen=True)
class Room:
    """The array that a back end keeps a segment in."""

    segment: Segment
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def bytes_of(rooms: Sequence[Room]) -> int:
    return sum(room.bytes + -room.bytes % ALIGNMENT for room in rooms)


def carve(memory: torch.Tensor, rooms: Sequence[Room]) -> list[torch.Tensor]:
    """The rooms' arrays, one after another in these bytes."""
    starts = accumulate((bytes_of([room]) for room in rooms), initial=0)
    return [
        memory[start : start + room.bytes].view(room.dtype).view(room.shape)
        for start, room in zip(starts, rooms, strict=False)
    ]


class Storage(Protocol):
    """How a back end keeps matrices, for one who provides the memory and may take it back."""

    # Two storages with the same name fill their rooms alike.
    layout: str
    # Of activations.
    compute_dtype: torch.dtype

    def rooms(self, matrix: Matrix) -> list[Room]: ...

    def fill(self, room: Room, place: torch.Tensor) -> None:
        """`place` starts out as zeros, in the host's memory."""

    def hold(self, matrix: Matrix, rooms: Sequence[Room], places: Sequence[torch.Tensor]) -> None:
        """Ops can use the matrix from now on. They may reorder what the places hold."""

    def drop(self, matrix: Matrix) -> None: ...
