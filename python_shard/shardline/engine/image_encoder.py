"""Runs the vision tower on an image's tiles, and keeps the latest images' features."""

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.graph.backend import Backend
from shardline.graph.inputs import StepInput
from shardline.models.assembly import Vision
from shardline.models.vision.pictures import BadImage, decoded
from shardline.models.vision.tower import Tile
from shardline.proto import shard_pb2 as protocol

# There is room for the features of so many of the largest images. Chunked prefill needs each over several
# steps, and seldom works on more than two prompts.
KEPT_IMAGES = 3
REMEMBERED_SIZES = 4096


class ImageEncoder:
    def __init__(self, vision: Vision, backend: Backend, block_size: int) -> None:
        """All ranks make one together."""
        self.vision = vision
        graph, capacity = vision.graph, vision.tower.capacity
        backend = backend.companion(max_replayed=0)
        backend.choose_kernels(graph, capacity)
        blocks = ceil_div(capacity.tokens, block_size)
        self._runner = backend.compile(graph, capacity, dict.fromkeys(graph.groups, blocks))
        for table in self._runner.inputs.block_tables.values():
            table[0] = torch.arange(blocks)
        # The back end's self-test has used the table, and may have copied it to a device.
        self._runner.inputs.copied_blocks[0] = 0
        # No step may read the checkpoint, which could have been overwritten by then.
        self._tables = [table.values for table in vision.tower.host_tables]
        # Both are keyed by the image's key, and have the one that was used longest ago first.
        self._features: dict[bytes, Tensor] = {}
        self._sizes: dict[bytes, tuple[int, int]] = {}

    def describe(self, image: protocol.Image) -> protocol.ImageLayout:
        """Any thread may call this. An image that is sent again, as in each later turn, is not decoded."""
        try:
            if (size := self._sizes.pop(image.key, None)) is None:
                with decoded(image.data, self.vision.max_pixels) as picture:
                    size = picture.size
            if image.key:
                self._sizes[image.key] = size
            for oldest in list(self._sizes)[:-REMEMBERED_SIZES]:
                self._sizes.pop(oldest, None)
            layout = self.vision.tower.layout(*size)
        except BadImage as error:
            return protocol.ImageLayout(problem=str(error))
        return protocol.ImageLayout(
            width=size[0], height=size[1], text=layout.text, image_tokens=layout.tokens
        )

    def features(self, key: bytes, data: bytes, size: tuple[int, int]) -> Tensor:
        """Gives `[image tokens, width]` on the host. All ranks call this together."""
        if (features := self._features.pop(key, None)) is None:
            tower = self.vision.tower
            with decoded(data, self.vision.max_pixels) as picture:
                if picture.size != size:
                    raise BadImage("has another size than the admission says")
                tiles = tower.tiles(picture)
            del picture
            room = KEPT_IMAGES * tower.max_tokens - tower.layout(*size).tokens
            while sum(map(len, self._features.values())) > room:
                del self._features[next(iter(self._features))]
            features = torch.cat([self._encode(tile) for tile in tiles])
        self._features[key] = features
        return features

    def _encode(self, tile: Tile) -> Tensor:
        inputs, count = self._runner.inputs, len(tile.given)
        rows = np.arange(count)
        # A class token belongs to no window, and no tower has both.
        windows = np.resize(tile.windows, count)
        values = {
            StepInput.POSITIONS: rows,
            StepInput.GIVEN_ROWS: rows + 1,
            StepInput.AHEAD: rows[::-1],
            StepInput.WINDOW_BEHIND: rows - windows.searchsorted(windows),
            StepInput.WINDOW_AHEAD: windows.searchsorted(windows, side="right") - 1 - rows,
            StepInput.LOGITS_INDICES: tile.firsts,
        }
        for name, column in values.items():
            inputs.named[name].numpy()[: len(column), 0] = column
        inputs.axis_positions.numpy()[: len(tile.axis_positions)] = tile.axis_positions
        inputs.spans.numpy()[0] = (0, 0, count)
        inputs.given = tile.given
        features = self._runner.step(count, len(tile.firsts)).to("cpu", copy=True)
        inputs.given = None
        return features
