"""How each offloaded piece is laid out, worked out once as the model loads.

A quantized matrix's layout depends on tensors of the checkpoint, such as `g_idx`, and no step may read those:
the checkpoint may be overwritten while it is served. With act-order, keeping every layout in memory would
take as much as several layers, so they wait in a nameless file.
"""

import os
import pickle
from collections.abc import Iterable
from itertools import islice

from shardline.offload.store import Files
from shardline.weights.handles import Matrix, QuantizedSlice
from shardline.weights.storage import ArraySpec, Storage, Submatrix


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
                pickle.dump([_without_slices(spec) for spec in storage.array_specs(piece)], self._file)
                self._spans[piece] = range(start, self._file.tell())
            self._file.flush()

    def array_specs(self, piece: Matrix) -> list[ArraySpec]:
        """Gives what the storage gave for this piece at the start."""
        if (span := self._spans.get(piece)) is None:
            return self._storage.array_specs(piece)
        specs, slices = [], iter(piece.slices)
        for spec, count in pickle.loads(os.pread(self._file.fileno(), len(span), span.start)):
            spec.submatrix.slices.extend(islice(slices, count))
            specs.append(spec)
        return specs


def _without_slices(spec: ArraySpec) -> tuple[ArraySpec, int]:
    submatrix = Submatrix(spec.submatrix.first, spec.submatrix.layout, outputs=spec.submatrix.outputs)
    return ArraySpec(submatrix, spec.shape, spec.dtype), len(spec.submatrix.slices)
