"""Weights of any size and format that take no file and next to no memory, read by the real formats' code."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from shardline.weights.formats.fp4 import BIAS, Fp4
from shardline.weights.formats.scaled import Grid, Scaled
from shardline.weights.handles import Constant, Matrix, QuantizedSlice, Slice, Vector, Weight
from shardline.weights.quantized import Quantized
from shardline.weights.sources.stored import READ_BYTES

Format = Literal["dense", "int4", "int4-zero-points", "int4-act-order", "int8", "fp8", "mxfp4", "nvfp4"]

GROUP_SIZE = 128
# A pool has enough values for any matrix's rows and columns together, after an offset of up to half as many.
POOL_SIZE = 1 << 19


@dataclass(frozen=True, eq=False)
class Windows:
    """A stored tensor whose row `n` is the pool's values from the nth on."""

    shape: tuple[int, ...]
    pool: Tensor
    name: str = "random"
    path: Path = Path("memory")

    @property
    def dtype(self) -> torch.dtype:
        return self.pool.dtype

    def read(self, rows: range, columns: range) -> Iterator[tuple[int, Tensor]]:
        whole = self.pool[rows.start + columns.start :].unfold(0, len(columns), 1)[: len(rows)]
        at_once = max(1, READ_BYTES // (len(columns) * self.dtype.itemsize))
        return ((first, whole[first : first + at_once]) for first in range(0, len(rows), at_once))


@cache
def _normal(deviation: float, dtype: torch.dtype) -> Tensor:
    return (torch.randn(POOL_SIZE, generator=torch.Generator().manual_seed(0)) * deviation).to(dtype)


@cache
def _uniform(low: float, high: float, dtype: torch.dtype) -> Tensor:
    values = torch.rand(POOL_SIZE, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return (low + (high - low) * values).to(dtype)


class RandomWeights:
    """A matmul with any of its matrices about keeps the size of the activations."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.all: list[Weight] = []
        self._tensors = 0

    def matrix(self, outputs: int, inputs: int, stored_as: Format = "dense", exact: bool = False) -> Matrix:
        each: Slice | QuantizedSlice
        if stored_as == "dense":
            each = self._dense(outputs, inputs)
        else:
            each = QuantizedSlice(self._module(outputs, inputs, stored_as), range(outputs), range(inputs))
        matrix = Matrix((each,), outputs, inputs, exact)
        self.all.append(matrix)
        return matrix

    def head_matrices(self, heads: int, outputs: int, inputs: int) -> Matrix:
        slices = tuple(self._dense(outputs, inputs) for _ in range(heads))
        matrix = Matrix(slices, heads * outputs, inputs, heads=heads)
        self.all.append(matrix)
        return matrix

    def vector(self, size: int) -> Vector:
        """Its values are positive."""
        tensor = self._tensor(_uniform(0.1, 1.0, torch.float32), 1, size)
        vector = Vector((Slice(tensor, range(1), range(size)),), size)
        self.all.append(vector)
        return vector

    def ones(self, size: int) -> Vector:
        vector = Constant((), size, value=1.0)
        self.all.append(vector)
        return vector

    def _tensor(self, pool: Tensor, *shape: int) -> Windows:
        self._tensors += 1
        return Windows(shape, pool[self._tensors * 7919 % (POOL_SIZE // 2) :])

    def _dense(self, outputs: int, inputs: int) -> Slice:
        return Slice(
            self._tensor(_normal(inputs**-0.5, self._dtype), outputs, inputs), range(outputs), range(inputs)
        )

    def _module(self, outputs: int, inputs: int, stored_as: Format) -> Quantized:
        if stored_as in ("mxfp4", "nvfp4"):
            return self._fp4(outputs, inputs, stored_as)
        bits, groups = 8 if stored_as in ("int8", "fp8") else 4, inputs // GROUP_SIZE
        if stored_as == "fp8":
            codes, deviation = self._tensor(_normal(64, torch.float8_e4m3fn), outputs, inputs), 64.0
        else:
            codes = self._tensor(_uniform(-(2**31), 2**31 - 1, torch.int32), outputs, inputs * bits // 32)
            deviation = 2**bits / 3
        scale = inputs**-0.5 / deviation
        scales = Grid(
            self._tensor(_uniform(scale / 2, scale * 3 / 2, torch.float16), outputs, groups), 1, GROUP_SIZE
        )
        zeros = group_index = None
        if stored_as == "int4-zero-points":
            zeros = self._tensor(_uniform(-3, 3, torch.int8), outputs, groups)
        if stored_as == "int4-act-order":
            scattered = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
            group_index = Windows((inputs,), (scattered // GROUP_SIZE).int())
        return Scaled(codes, bits, GROUP_SIZE, scales, zeros, group_index)

    def _fp4(self, outputs: int, inputs: int, stored_as: Format) -> Quantized:
        codes = self._tensor(_uniform(0, 256, torch.uint8), outputs, inputs // 2)
        # FP4's values have a deviation of about 3.
        scale = inputs**-0.5 / 3
        if stored_as == "mxfp4":
            power = BIAS + round(math.log2(scale))
            powers = self._tensor(_uniform(power - 1, power + 1, torch.uint8), outputs, inputs // 32)
            return Fp4(codes, 4, 32, powers, None, divides=False)
        scales = self._tensor(_uniform(0.5, 1.5, torch.float8_e4m3fn), outputs, inputs // 16)
        return Fp4(codes, 4, 16, scales, Windows((1,), torch.tensor([scale])), divides=False)
