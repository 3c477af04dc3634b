"""A matrix on a device. Quantized weights stay packed, and are widened a few outputs at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardline.progress import PROGRESS
from shardline.weights.handles import Matrix
from shardline.weights.packed import PANEL
from shardline.weights.segments import Room, Segment, segments_of

# Bounds what a product holds beside its inputs and output.
WIDENED_WEIGHTS = 1 << 20


def rooms_of(matrix: Matrix, dtype: torch.dtype) -> list[Room]:
    return [
        Room(segment, segment.layout.shape(segment.outputs), torch.int32)
        if segment.layout
        else Room(segment, (segment.outputs, matrix.inputs), matrix.kept_as(dtype))
        for segment in segments_of(matrix, by_head=False)
    ]


def fill(room: Room, place: Tensor) -> Tensor:
    if room.segment.layout:
        room.segment.pack(place)
    else:
        for row, column, piece in room.segment.pieces(room.dtype):
            place[row : row + piece.shape[0], column : column + piece.shape[1]] = piece
    return place


def load(room: Room, device: torch.device) -> Tensor:
    """Codes are packed on the host. Dense weights go to the device a piece at a time."""
    if room.segment.layout:
        return fill(room, torch.zeros(room.shape, dtype=room.dtype)).to(device)
    return fill(room, torch.empty(room.shape, dtype=room.dtype, device=device))


class Dense:
    def __init__(self, weights: Tensor) -> None:
        self.weights = weights

    def rows(self, indexes: Tensor) -> Tensor:
        return self.weights[indexes]

    def products(self, x: Tensor) -> Iterator[Tensor]:
        step = len(self.weights) if self.weights.dtype == x.dtype else max(1, WIDENED_WEIGHTS // x.shape[1])
        return (functional.linear(x, part.to(x.dtype)) for part in self.weights.split(step))


class Packed:
    def __init__(self, segment: Segment, panels: Tensor) -> None:
        assert segment.layout
        self.layout, self.outputs, self.panels = segment.layout, segment.outputs, panels
        order = self.layout.order
        self.order = None if order is None else torch.from_numpy(order).to(panels.device)

    def rows(self, indexes: Tensor) -> Tensor:
        rows = self.layout.widen(self.panels[indexes // PANEL, :, indexes % PANEL])
        return rows if self.order is None else rows[:, self.order.argsort()]

    def products(self, x: Tensor) -> Iterator[Tensor]:
        x = x if self.order is None else x[:, self.order]
        step = max(1, WIDENED_WEIGHTS // x.shape[1] // PANEL) * PANEL
        for first in range(0, self.outputs, step):
            words = self.panels[first // PANEL : (first + step) // PANEL].mT.flatten(0, 1)
            yield functional.linear(x, self.layout.widen(words[: self.outputs - first]).to(x.dtype))


class StoredMatrix:
    def __init__(self, rooms: Sequence[Room], places: Sequence[Tensor]) -> None:
        self.segments = [
            Packed(room.segment, place) if room.segment.layout else Dense(place)
            for room, place in zip(rooms, places, strict=True)
        ]

    def rows(self, indexes: Tensor) -> Tensor:
        (table,) = self.segments
        return table.rows(indexes)

    def multiply(self, x: Tensor) -> Tensor:
        PROGRESS.count += 1
        products = [product for segment in self.segments for product in segment.products(x)]
        return products[0] if len(products) == 1 else torch.cat(products, dim=1)

    def multiply_by_head(self, x: Tensor) -> Tensor:
        """`x` is `[rows, heads, inputs]`."""
        (heads,) = self.segments
        assert isinstance(heads, Dense)
        return torch.einsum("rhi,hoi->rho", x, heads.weights.unflatten(0, (x.shape[1], -1)).to(x.dtype))
