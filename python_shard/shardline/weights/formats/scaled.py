"""Rows of codes with a grid of scales: compressed-tensors, FP8 in all its forms, and bitsandbytes' int8."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from shardline import pinned
from shardline.arithmetic import ceil_div
from shardline.weights.formats.module import (
    INDEXES,
    WORDS,
    Module,
    read_codes,
    read_floats,
    read_groups,
    words_for,
)
from shardline.weights.handles import not_finite
from shardline.weights.quantized import (
    Bytes,
    CodeTile,
    CodeType,
    Coding,
    Floats,
    Indexes,
    Packing,
    Quantized,
    StoredCodes,
)
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import Retyped, read_matrix
from shardline.weights.tensor_index import FLOATS

# MXFP8 stores its scales, which are powers of two, as bytes.
SCALE_TYPES = (*FLOATS, torch.float8_e8m0fnu, torch.uint8)


@dataclass(frozen=True)
class Grid:
    """A value for each tile of `height` outputs and `width` inputs. A vector has one for each output."""

    tensor: StoredTensor
    height: int
    width: int

    def read(self, outputs: range, groups: range) -> Floats:
        tiles = np.arange(outputs.start, outputs.stop) // self.height
        rows = range(tiles[0], tiles[-1] + 1)
        if len(self.tensor.shape) < 2:
            return read_floats(self.tensor, range(1), rows).T[tiles - rows.start]
        return read_floats(self.tensor, rows, groups)[tiles - rows.start]


@dataclass(eq=False)
class Scaled(Quantized):
    scales: Grid
    zeros: StoredTensor | None
    group_index: StoredTensor | None = None
    divisor: float = 1.0

    def coding(self) -> Coding:
        if self.tensor.dtype == torch.float8_e4m3fn:
            return Coding(8, 0, CodeType.FP8)
        return Coding(self.bits, None if self.zeros else 1 << self.bits - 1)

    def stored_codes(self) -> StoredCodes:
        return StoredCodes(self.tensor, Packing.ALONG_ROWS)

    def groups(self, inputs: range) -> Indexes:
        if self.group_index is None:
            return super().groups(inputs)
        return read_groups(self.group_index, inputs, self.scattered_groups())

    def scattered_groups(self) -> int:
        return math.prod(self.scales.tensor.shape[1:]) if self.group_index else 0

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        scales = self.scales.read(outputs, groups) / np.float32(self.divisor)
        return CodeTile(self._read_codes(outputs, inputs), scales, self._read_zeros(outputs, groups))

    def _read_codes(self, outputs: range, inputs: range) -> Bytes:
        if self.tensor.dtype in WORDS:
            return read_codes(self.tensor, outputs, inputs, self.bits)
        codes: Bytes = read_matrix(self.tensor, outputs, inputs).view(torch.uint8).numpy()
        if self.tensor.dtype == torch.int8:
            return codes ^ np.uint8(0x80)
        if (codes & 0x7F).max() == 0x7F:
            raise not_finite(self.tensor)
        return codes

    def _read_zeros(self, outputs: range, groups: range) -> Bytes | None:
        if self.zeros is None:
            return None
        if self.zeros.dtype in WORDS:
            return read_codes(self.zeros, groups, outputs, self.bits, down=True).T
        signed = Grid(self.zeros, self.scales.height, self.group_size).read(outputs, groups)
        return (signed + (1 << self.bits - 1)).astype(np.uint8)


def open_packed(module: Module) -> Scaled | None:
    """Opens compressed-tensors' `pack-quantized`."""
    bits = 8 if module.sides("weight_packed")[1] == words_for(module.inputs, 8) else 4
    codes = module.find("weight_packed", (module.outputs, words_for(module.inputs, bits)), WORDS)
    return _assemble(module, codes, bits, "weight_scale")


def open_bytes(module: Module) -> tuple[str, Scaled | None]:
    """Opens a `weight` of int8 or FP8. Gives the method that its scale's name belongs to, and the module."""
    names = {"compressed-tensors": "weight_scale", "fp8": "weight_scale_inv", "bitsandbytes": "SCB"}
    # DeepSeek's own files call the scale so.
    names["fp8"] = "scale" if module.has("scale") else names["fp8"]
    names |= dict.fromkeys(["modelopt", "fbgemm_fp8", "auto-round"], "weight_scale")
    names["mxfp8"] = max(("weight_scale_inv", "weight_scale"), key=module.has)
    method = max(names, key=lambda method: (module.has(names[method]), method == module.quantization.method))
    codes = module.find("weight", (module.outputs, module.inputs), (torch.int8, torch.float8_e4m3fn))
    found = _assemble(module, codes, 8, names[method])
    if found and method == "bitsandbytes":
        found.divisor = 127.0
        _check_row_major(module)
    return method, found


def _assemble(module: Module, codes: StoredTensor | None, bits: int, scale_name: str) -> Scaled | None:
    grid = _find_grid(module, scale_name)
    zeros = index = None
    # FP8 has no use for the zeros that some writers store.
    if grid and (stored := module.peek("weight_zero_point")) and not stored.dtype.is_floating_point:
        packed = (words_for(module.outputs, bits), ceil_div(module.inputs, grid.width))
        shape = packed if stored.dtype in WORDS else grid.tensor.shape
        zeros = module.find("weight_zero_point", shape, (*WORDS, torch.int8))
    elif grid and module.quantization.asymmetric:
        module.find("weight_zero_point", None)
    if module.has("weight_g_idx"):
        index = module.find("weight_g_idx", (module.inputs,), INDEXES)
    return Scaled(codes, bits, grid.width, grid, zeros, index) if codes and grid else None


def _find_grid(module: Module, role: str) -> Grid | None:
    stored = module.peek(role)
    shape = stored.shape if stored else ()
    rows, columns = (*shape, 1, 1)[:2]
    height = 1 if rows == module.outputs else module.group_size(rows, module.outputs)
    width = module.group_size(columns)
    expected = (ceil_div(module.outputs, height), ceil_div(module.inputs, width))[: len(shape)]
    tensor = module.find(role, expected, SCALE_TYPES)
    if tensor and tensor.dtype == torch.uint8:
        tensor = Retyped(tensor.name, tensor.shape, tensor, torch.float8_e8m0fnu)
    return Grid(tensor, height, width) if tensor else None


def _check_row_major(module: Module) -> None:
    """Old versions of bitsandbytes could save int8 weights in a GPU's tiled order."""
    stated = module.find("weight_format", (), (torch.uint8,)) if module.has("weight_format") else None
    if stated and pinned.exists(stated.path) and read_matrix(stated).any():
        module.refuse_layout("weight_format", "bitsandbytes' tiled int8")
