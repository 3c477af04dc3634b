"""A tensor in one of ggml's quantized types. `weights/formats/ggml.py` keeps such a matrix packed."""

from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from shardline.arithmetic import ceil_div
from shardline.weights.quantized import Bytes, Indexes
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import READ_BYTES, Pieces, read_matrix

_LEGACY = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0"
_K_QUANTS = "Q2_K Q3_K Q4_K Q5_K Q6_K"
_I_QUANTS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS"
# These are the quantized types that can be served.
TYPES = frozenset(
    GGMLQuantizationType[name]
    for name in f"{_LEGACY} {_K_QUANTS} {_I_QUANTS} TQ1_0 TQ2_0 MXFP4 NVFP4".split()
)


@dataclass(frozen=True)
class GgmlTensor:
    """Read as a `StoredTensor`, it gives its dequantized values. A view that moves rows goes on `blocks`."""

    name: str
    # This is `[..., outputs, inputs]`.
    shape: tuple[int, ...]
    ggml_type: GGMLQuantizationType
    # These are bytes, `[..., outputs, the bytes of a row]`.
    blocks: StoredTensor
    # If set, this has the stored column of each input.
    column_order: Indexes | None = field(default=None, compare=False)
    # If set, this is one number that multiplies every weight. NVFP4 has one.
    factor: StoredTensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def path(self) -> Path:
        return self.blocks.path

    def read(self, rows: range, columns: range) -> Pieces:
        stored = self.stored_columns(columns)
        covered = self.blocks_around(stored)
        size = GGML_QUANT_SIZES[self.ggml_type][0]
        step = max(1, READ_BYTES // (4 * size * len(covered)))
        factor = self.read_factor()
        for first in range(0, len(rows), step):
            blocks = self.read_blocks(rows[first : first + step], covered)
            # Whoever reads a damaged scale's weights refuses them by name.
            with np.errstate(invalid="ignore", over="ignore"):
                values = gguf.dequantize(blocks.reshape(len(blocks), -1), self.ggml_type) * factor
            yield first, torch.from_numpy(values.take(stored - covered.start * size, axis=1))

    def stored_columns(self, inputs: range) -> Indexes:
        if self.column_order is None:
            return np.arange(inputs.start, inputs.stop, dtype=np.int32)
        return self.column_order[inputs.start : inputs.stop]

    def blocks_around(self, stored_columns: Indexes) -> range:
        size = GGML_QUANT_SIZES[self.ggml_type][0]
        return range(int(stored_columns.min()) // size, ceil_div(int(stored_columns.max()) + 1, size))

    def read_blocks(self, rows: range, blocks: range) -> Bytes:
        """Gives `[rows, blocks, the bytes of a block]`."""
        size = GGML_QUANT_SIZES[self.ggml_type][1]
        stored = read_matrix(self.blocks, rows, range(blocks.start * size, blocks.stop * size))
        return stored.numpy().reshape(len(rows), len(blocks), size)

    def read_factor(self) -> np.float32:
        return np.float32(read_matrix(self.factor).item() if self.factor else 1)
