"""How each offloaded piece is laid out, worked out once as the model loads.

A quantized matrix's layout depends on tensors of the checkpoint, such as `g_idx`, and no step may read those:
the checkpoint may be overwritten while it is served. With act-order, keeping every layout in memory would
take as much as several layers, so they wait in a nameless file.
"""

import os
import pickle
from collections.abc import Iterable
from itertools import islice

from shardline.offload.shelves import Files
from shardline.weights.handles import Matrix, QuantizedSlice
from shardline.weights.segments import Room, Segment, Storage


class Layouts:
    def __init__(self, pieces: Iterable[Matrix], storage: Storage, files: Files) -> None:
        self._storage = storage
        self._spans: dict[Matrix, range] = {}
        quantized = [each for each in pieces if any(isinstance(part, QuantizedSlice) for part in each.slices)]
        if not quantized:
            return
        with files.explained():
            self._file = files.nameless()
            for piece in quantized:
                start = self._file.tell()
                pickle.dump([_without_slices(room) for room in storage.rooms(piece)], self._file)
                self._spans[piece] = range(start, self._file.tell())
            self._file.flush()

    def rooms(self, piece: Matrix) -> list[Room]:
        """What the storage gave for this piece at the start."""
        if (span := self._spans.get(piece)) is None:
            return self._storage.rooms(piece)
        rooms, slices = [], iter(piece.slices)
        for room, count in pickle.loads(os.pread(self._file.fileno(), len(span), span.start)):
            room.segment.slices.extend(islice(slices, count))
            rooms.append(room)
        return rooms


def _without_slices(room: Room) -> tuple[Room, int]:
    segment = Segment(room.segment.first, room.segment.layout, outputs=room.segment.outputs)
    return Room(segment, room.shape, room.dtype), len(room.segment.slices)
