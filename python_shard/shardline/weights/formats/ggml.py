"""A GGUF file's quantized matrix, kept at about its own size. `ggml_types.py` has each type's bytes."""

from dataclasses import dataclass

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from shardline.weights.formats.fp4 import power_scales
from shardline.weights.formats.ggml_types import fields_of, type_of
from shardline.weights.handles import not_finite
from shardline.weights.quantized import FP4_GROUPS, CodeTile, CodeType, Coding, Quantized
from shardline.weights.sources.ggml_tensor import GgmlTensor
from shardline.weights.superblocks import (
    UNIT,
    Fields,
    SuperblockLayout,
    SuperblockQuantized,
    UnitTile,
    layout_of_columns,
    layout_of_range,
)

FP4_TYPES = {GGMLQuantizationType.MXFP4: CodeType.MXFP4, GGMLQuantizationType.NVFP4: CodeType.NVFP4}
# A float16 with all of these bits is infinite or NaN.
EXPONENT = 0x7C00


@dataclass(eq=False)
class Ggml(SuperblockQuantized):
    """A shard keeps the units that hold any of its inputs, and the factors of their blocks."""

    tensor: GgmlTensor

    def layout(self, inputs: range) -> SuperblockLayout:
        coding = type_of(self.tensor.ggml_type).coding
        if self.tensor.column_order is None:
            return layout_of_range(coding, inputs)
        return layout_of_columns(coding, self.tensor.stored_columns(inputs))

    def read(self, outputs: range, inputs: range) -> UnitTile:
        tensor, columns = self.tensor, self.tensor.stored_columns(inputs)
        covered = tensor.blocks_around(columns)
        in_block = GGML_QUANT_SIZES[tensor.ggml_type][0] // UNIT
        units = np.unique(columns // UNIT) - covered.start * in_block
        factors, *fields = type_of(tensor.ggml_type).read(tensor.read_blocks(outputs, covered))

        def local(field: Fields) -> Fields:
            by_unit = field.reshape(len(outputs), len(covered) * in_block, -1)
            return by_unit if len(units) == by_unit.shape[1] else by_unit[:, units]

        tile = UnitTile(
            None if factors is None else factors[:, np.unique(units // in_block), 0],
            *(None if field is None else local(field) for field in fields),
        )
        floats = (tile.scales, tile.offsets) if tile.factors is None else (tile.factors,)
        for halves in (np.ascontiguousarray(each).view(np.uint16) for each in floats if each is not None):
            if (halves & EXPONENT).max() == EXPONENT:
                raise not_finite(tensor)
        return tile


@dataclass(eq=False)
class GgmlFp4(Quantized):
    """A block is its groups' scales, a byte each, and then their codes."""

    tensor: GgmlTensor

    def coding(self) -> Coding:
        return Coding(4, 0, FP4_TYPES[self.tensor.ggml_type])

    def groups_in_a_run(self) -> int:
        return 4

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        tensor, size = self.tensor, self.group_size
        block_size = GGML_QUANT_SIZES[tensor.ggml_type][0]
        # Whole rows give every shard the same factors.
        blocks = tensor.read_blocks(outputs, range(tensor.shape[1] // block_size))
        stored, pairs = np.split(blocks, [block_size // size], axis=2)
        stored = stored.reshape(len(outputs), -1)
        if tensor.ggml_type == GGMLQuantizationType.MXFP4:
            scales, factors = power_scales(stored, tensor)
        else:
            # ggml's FP8 has no sign, and reads the bits of NaN as zero.
            if stored.max() == 0xFF:
                raise not_finite(tensor)
            unsigned = np.where(stored == 0x7F, 0, stored & 0x7F)
            scales = torch.from_numpy(unsigned).view(torch.float8_e4m3fn).float().numpy()
            factors = np.ones(len(outputs), np.float32)
        overall = tensor.read_factor()
        if not 0 < overall < np.inf:
            raise not_finite(tensor.factor or tensor)
        # Where columns are reordered, they move in whole groups.
        stored_groups = (
            tensor.stored_columns(range(tensor.shape[1]))[::size][groups.start : groups.stop] // size
        )
        codes = fields_of(pairs, 4, size // 2).reshape(len(outputs), -1)
        if tensor.column_order is None:
            codes = codes[:, inputs.start : inputs.stop]
        else:
            codes = codes[:, tensor.stored_columns(inputs)]
        return CodeTile(codes, scales[:, stored_groups] * overall, None, factors * overall)


def open_module(tensor: GgmlTensor) -> Ggml | GgmlFp4 | GgmlTensor:
    """It gives the tensor itself, to be dequantized as it loads, only for what no converter writes."""
    if tensor.ggml_type not in FP4_TYPES:
        return tensor if tensor.factor else Ggml(tensor)
    size = FP4_GROUPS[FP4_TYPES[tensor.ggml_type]]
    if tensor.column_order is not None:
        groups = tensor.column_order.reshape(-1, size) // size
        if (groups != groups[:, :1]).any():
            return tensor
    return GgmlFp4(tensor, 4, size)
