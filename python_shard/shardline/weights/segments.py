"""Which of a matrix's slices can be one product. That can depend on `g_idx`, so it waits for loading."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from shardline.weights.handles import Matrix, Pieces, QuantizedSlice, Slice, Widened
from shardline.weights.packed import Layout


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
