"""Matrices of random blocks in ggml's types. What they stand for is for the `gguf` package to say."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch

from shardline.weights.formats import ggml
from shardline.weights.handles import Matrix, QuantizedSlice
from shardline.weights.sources.ggml_tensor import TYPES, GgmlTensor

TYPE_NAMES = sorted(each.name for each in TYPES)


@dataclass(frozen=True, eq=False)
class InMemory:
    values: torch.Tensor
    name = "stored"
    path = Path("memory")

    @property
    def shape(self):
        return tuple(self.values.shape)

    @property
    def dtype(self):
        return self.values.dtype

    def read(self, rows, columns):
        yield 0, self.values[rows.start : rows.stop, columns.start : columns.stop]


def random_tensor(name, outputs, inputs, **fields):
    """Draws any bytes at all, and keeps the blocks whose weights are of a usual size."""
    ggml_type = gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    random, count = np.random.default_rng(ggml_type), outputs * inputs // size
    blocks = random.integers(256, size=(2000, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, ggml_type)).max(1)
    usual = blocks[(largest > 1e-2) & (largest < 10)]
    if name == "NVFP4":
        usual = usual[(usual[:, :4] != 0xFF).all(1)]
    stored = torch.from_numpy(random.choice(usual, count).reshape(outputs, -1))
    return GgmlTensor("stored", (outputs, inputs), ggml_type, InMemory(stored), **fields)


def meant(tensor):
    return torch.from_numpy(gguf.dequantize(tensor.blocks.values.numpy(), tensor.ggml_type))


def matrix_of(tensor, inputs=None, outputs=None):
    """Each range of `outputs` is a slice of its own."""
    inputs, outputs = inputs or range(tensor.shape[1]), outputs or [range(tensor.shape[0])]
    slices = tuple(QuantizedSlice(ggml.open_module(tensor), some, inputs) for some in outputs)
    return Matrix(slices, sum(map(len, outputs)), len(inputs))
