"""Gives the rows of image tokens their features, their three-part positions and their two-way attention."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from shardline.engine.image_encoder import ImageEncoder
from shardline.engine.slot import Placed, Slot
from shardline.engine.validation import BadEntry
from shardline.graph.inputs import StepInput, StepInputs
from shardline.models.vision.pictures import BadImage
from shardline.models.vision.tower import Grid, Indexes
from shardline.proto import shard_pb2 as protocol


@dataclass
class PromptImage:
    key: bytes
    data: bytes
    size: tuple[int, int]
    grid: Grid
    # The positions of its image tokens, in order.
    positions: Indexes

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1

    @property
    def shift(self) -> int:
        """Under M-RoPE, text goes on from the highest position in the image, which is so much earlier."""
        return max(self.grid) - len(self.positions)


@dataclass
class Chunk:
    """An entry that starts before the end of its sequence's last image."""

    placed: Placed
    images: list[PromptImage]
    # For each image that it overlaps: which of its tokens, and their features.
    overlaps: list[tuple[PromptImage, slice, Tensor]]


class Images:
    def __init__(self, encoder: ImageEncoder, sequences: int) -> None:
        self._encoder = encoder
        self._tower, self._text_side = encoder.vision.tower, encoder.vision.text_side
        self._images: dict[int, list[PromptImage]] = {}
        # `[sequences]`: the sum of each one's images' shifts.
        self._shifts = np.zeros(sequences, np.int32)
        self._chunks: list[Chunk] = []

    def admit(self, slot: Slot, admission: protocol.Admission) -> None:
        if not admission.images:
            return
        images: list[PromptImage] = []
        image_positions = np.flatnonzero(slot.tokens == self._tower.token_id)
        for image in admission.images:
            try:
                layout = self._tower.layout(max(1, image.width), max(1, image.height))
            except BadImage as error:
                raise BadEntry(f"an image {error}") from error
            positions = image_positions[image_positions.searchsorted(image.position) :][: layout.tokens]
            if len(positions) < layout.tokens or not image.key or (images and positions[0] < images[-1].end):
                raise BadEntry(
                    f"the image at {image.position} needs a key, and {layout.tokens} tokens of its own"
                )
            images.append(
                PromptImage(image.key, image.data, (image.width, image.height), layout.grid, positions)
            )
        self._images[slot.number] = images
        self._shifts[slot.number] = sum(image.shift for image in images)

    def place(self, placed: Placed) -> None:
        images = self._images.get(placed.slot.number)
        start, end = placed.start, placed.start + placed.count
        if not images or images[-1].end <= start:
            return
        overlaps = []
        for image in images:
            own = slice(*image.positions.searchsorted([start, end]).tolist())
            if own.start == own.stop:
                continue
            if self._text_side.two_way and own.stop - own.start < len(image.positions):
                raise BadEntry(
                    "an entry must not start or end inside an image, whose tokens attend both ways"
                )
            try:
                features = self._encoder.features(image.key, image.data, image.size)
            except BadImage as error:
                raise BadEntry(f"an image {error}") from error
            # The last column says that the token's own embedding is dropped.
            overlaps.append((image, own, functional.pad(features[own], (0, 1))))
            if image.end <= end:
                image.data = b""
        self._chunks.append(Chunk(placed, images, overlaps))

    def write(self, inputs: StepInputs, slots: NDArray[np.int32]) -> None:
        given_rows, ahead, token_ids, positions = (
            inputs.named[name].numpy()[:, 0]
            for name in (StepInput.GIVEN_ROWS, StepInput.AHEAD, StepInput.TOKEN_IDS, StepInput.POSITIONS)
        )
        given_rows[: len(slots)] = ahead[: len(slots)] = 0
        axis_positions = inputs.axis_positions.numpy()
        if self._text_side.sections:
            axis_positions[: len(slots)] = (positions[: len(slots)] + self._shifts[slots])[:, None]
        chunks, self._chunks = self._chunks, []
        given, count = [], 0
        for chunk in chunks:
            placed = chunk.placed
            for image, own, features in chunk.overlaps:
                rows = image.positions[own] - placed.start + placed.first_row
                given_rows[rows] = count + 1 + np.arange(len(rows))
                token_ids[rows] = self._text_side.stand_in_token
                ahead[rows] = rows[-1] - rows
                given.append(features)
                count += len(rows)
            if self._text_side.sections:
                axis_positions[placed.first_row :][: placed.count] = _axis_positions(chunk)
        inputs.given = torch.cat(given) if given else None

    def forget(self, slot_number: int) -> None:
        self._images.pop(slot_number, None)
        self._shifts[slot_number] = 0


def _axis_positions(chunk: Chunk) -> Indexes:
    """Gives `[tokens, 3]`. An image's tokens have its first position as their time, and add their places."""
    positions = np.arange(chunk.placed.start, chunk.placed.start + chunk.placed.count)
    result = positions[:, None].repeat(3, axis=1)
    for image in chunk.images:
        index = positions - image.positions[0]
        inside = (index >= 0) & (positions < image.end)
        rows, columns = np.divmod(index[inside], image.grid.columns)
        result[inside] += np.stack([np.zeros_like(rows), rows, columns], axis=1) - index[inside, None]
        result[positions >= image.end] += image.shift
    return result
