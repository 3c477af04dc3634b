"""A digest of a checkpoint's content that does not depend on where its files lie, or how they are split.

Headers cannot tell a model from its fine-tune, and reading everything would double the loading. So each
tensor gets an equal share of a bounded number of bytes and reads. One that fits in its share is read whole.
"""

import hashlib
import math
from collections.abc import Iterator

import torch

from shardline.weights.sources.pickles import Scattered
from shardline.weights.sources.source import Source, StoredTensor
from shardline.weights.sources.stored import width_of

TOTAL_BYTES, TOTAL_READS = 64 << 20, 16_384
# Each tensor gets these, however many tensors there are. Three reads reach each third of a fused QKV matrix.
MIN_READS, MIN_READ_BYTES = 3, 1024


def sampled_digest(source: Source) -> str:
    digest, count = hashlib.sha256(), max(1, len(source.tensors))
    reads = max(MIN_READS, TOTAL_READS // count)
    read_bytes = max(MIN_READ_BYTES, TOTAL_BYTES // count // reads)
    for name, tensor in sorted(source.tensors.items()):
        digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
        # A model that needs a scattered tensor has been refused.
        if 0 in tensor.shape or isinstance(tensor, Scattered):
            continue
        for rows, columns in _tiles(tensor, reads, read_bytes // tensor.dtype.itemsize):
            for _, piece in tensor.read(rows, columns):
                digest.update(piece.contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _tiles(tensor: StoredTensor, reads: int, values_per_read: int) -> Iterator[tuple[range, range]]:
    """Gives tiles evenly spaced over the whole tensor, so that they meet each expert of a stacked one."""
    rows, columns = math.prod(tensor.shape[:-1]), width_of(tensor)
    if rows * columns <= reads * values_per_read:
        yield range(rows), range(columns)
        return
    height = max(1, values_per_read // columns)
    width = min(columns, values_per_read)
    for index in range(reads):
        row = (rows - height) * index // (reads - 1)
        column = (columns - width) * index // (reads - 1)
        yield range(row, row + height), range(column, column + width)
