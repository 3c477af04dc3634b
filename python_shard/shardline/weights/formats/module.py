"""One linear module's tensors, as a format sees them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from shardline.arithmetic import ceil_div
from shardline.problems import Problem
from shardline.weights.formats.quantization_config import HINT, QuantizationConfig
from shardline.weights.handles import Slice
from shardline.weights.quantized import Bytes, Floats, Indexes
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import read_matrix
from shardline.weights.tensor_index import FLOATS, TensorIndex

WORDS = (torch.int32, torch.uint32)
INDEXES = (torch.int32, torch.int64)


@dataclass(slots=True)
class Module:
    tensor_index: TensorIndex
    quantization: QuantizationConfig
    name: str
    outputs: int
    inputs: int

    def has(self, role: str) -> bool:
        return f"{self.name}.{role}" in self.tensor_index.tensors

    def peek(self, role: str) -> StoredTensor | None:
        return self.tensor_index.tensors.get(f"{self.name}.{role}")

    def sides(self, role: str) -> tuple[int, int]:
        """Gives a matrix's rows and columns, or zeros."""
        shape = self.tensor_index.shape(f"{self.name}.{role}")
        return (shape[0], shape[1]) if len(shape) == 2 else (0, 0)

    def find(
        self, role: str, shape: tuple[int, ...] | None, dtypes: Collection[torch.dtype] = FLOATS
    ) -> StoredTensor | None:
        return self.tensor_index.find(f"{self.name}.{role}", shape, dtypes)

    def refuse_layout(self, role: str, layout: str) -> None:
        name = f"{self.name}.{role}"
        self.tensor_index.refuse(name, f"`{name}` is in the layout of {layout}, which cannot be served", HINT)

    def group_size(self, groups: int, size: int | None = None) -> int:
        """Gives the size that cuts the inputs into so many groups, of which the last may be short."""
        size = size or self.inputs
        if groups == 1:
            return size
        for candidate in (*self.quantization.group_sizes, 128, 64, 32, 16, 256, 512, 1024):
            if groups == ceil_div(size, candidate):
                return candidate
        if groups and size % groups == 0:
            return size // groups
        # Nothing fits, so the caller's check of the shape will fail and say what was expected.
        return min(next(iter(self.quantization.group_sizes), 128), size)


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def read_words(
    tensor: StoredTensor, across: range, wanted: range, bits: int, down: bool
) -> tuple[Indexes, slice]:
    """Gives the words that hold these values of bit streams that run along the rows, or down the columns.

    Each row of the result is one stream. The slice picks the wanted values once they are unpacked.
    """
    # 32 values always start on a word.
    first = wanted.start // 32
    span = range(first * bits, min(ceil_div(wanted.stop, 32) * bits, tensor.shape[0 if down else 1]))
    stored = read_matrix(tensor, span, across) if down else read_matrix(tensor, across, span)
    words = stored.view(torch.int32).numpy()
    kept = slice(wanted.start - 32 * first, wanted.stop - 32 * first)
    return np.ascontiguousarray(words.T if down else words), kept


def unpack(words: Indexes | Bytes, bits: int) -> Bytes:
    """Each row is a little-endian bit stream."""
    stream = words.view(np.uint8)
    if bits == 8:
        return stream
    if bits == 4:
        wide = stream.astype(np.uint16)
        return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
    places = np.unpackbits(stream, axis=1, count=stream.shape[1] * 8 // bits * bits, bitorder="little")
    values = places[:, ::bits].copy()
    for bit in range(1, bits):
        values |= places[:, bit::bits] << bit
    return values


def read_codes(tensor: StoredTensor, across: range, wanted: range, bits: int, down: bool = False) -> Bytes:
    words, kept = read_words(tensor, across, wanted, bits, down)
    return unpack(words, bits)[:, kept]


def read_floats(tensor: StoredTensor, rows: range, columns: range) -> Floats:
    return Slice(tensor, rows, columns).read(torch.float32).numpy()


def read_groups(tensor: StoredTensor, inputs: range, count: int) -> Indexes:
    groups: Indexes = read_matrix(tensor, range(1), inputs)[0].numpy()
    if wrong := [group for group in (groups.min(), groups.max()) if not 0 <= group < count]:
        message = f"`{tensor.name}` names the group {wrong[0]}, and the module has {count} groups"
        raise Problem("tensor", tensor.name, message, "The file is damaged: fetch or export it again")
    return groups.astype(np.int32)
