"""`--quantize`: a dense module, quantized as it is read, with no calibration data.

Groups are counted from the module's first input and always read whole, so every shard count gets the
same weights.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.weights.formats.scale_search import FIELD_BITS, quantize_superblocks
from shardline.weights.handles import QuantizedModule, Slice
from shardline.weights.quantized import CodeTile, CodeType, Coding, Quantized
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import batches
from shardline.weights.superblocks import (
    MAX_UNITS,
    UNIT,
    Factors,
    SuperblockCoding,
    SuperblockLayout,
    SuperblockQuantized,
    UnitTile,
    layout_of_range,
)

OWN_METHODS = ("int8", "int4")
# These are TGI's, which leave the embedding and the head dense.
BY_OUTPUT = ("fp8", "eetq", "bitsandbytes")
# These are the values of bitsandbytes' codes, which share a scale in blocks of 64.
FP4_SIZES = (0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
TABLES = {
    "bitsandbytes-fp4": (*FP4_SIZES, *(-size for size in FP4_SIZES)),
    "bitsandbytes-nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
        *(0.7229568362236023, 1.0),
    ),
}
TABLE_BLOCK = 64
ON_LOAD_METHODS = (*OWN_METHODS, *BY_OUTPUT, *TABLES)
INT8_GROUP = 128
MIN_SCALE = 1e-20
# Under `int4`, a matrix with fewer inputs gets a fifth bit. Such narrow models lose far more at 4 bits.
MIN_INPUTS_FOR_4_BITS = 1024


def quantize_on_load(
    tensor: StoredTensor, transposed: bool, method: str, int4_bits: int, is_vocabulary: bool
) -> QuantizedModule:
    """`int4_bits` are those that the layer asks for. An embedding or a head gets one more."""
    if method == "int8":
        return RoundedToInt8(tensor, 8, INT8_GROUP, transposed)
    if method in BY_OUTPUT:
        return ScaledByOutput(tensor, 8, tensor.shape[0 if transposed else 1], transposed, method == "fp8")
    if method in TABLES:
        return RoundedToTable(tensor, 4, TABLE_BLOCK, transposed, TABLES[method])
    is_narrow = tensor.shape[0 if transposed else 1] < MIN_INPUTS_FOR_4_BITS
    return Searched(tensor, max(int4_bits, 4 + is_narrow) + is_vocabulary, transposed)


def _read_groups(tensor: StoredTensor, transposed: bool, outputs: range, groups: range, size: int) -> Tensor:
    """Gives float32 `[outputs, groups, size]`. A module's last group is padded with zeros."""
    whole = range(groups.start * size, min(groups.stop * size, tensor.shape[0 if transposed else 1]))
    weights = Slice(tensor, outputs, whole, transposed).read(torch.float32)
    if short := -len(whole) % size:
        weights = torch.nn.functional.pad(weights, (0, short))
    return weights.view(len(outputs), -1, size)


@dataclass(eq=False)
class RoundedToInt8(Quantized):
    """Each group's codes span its own range, which always holds zero."""

    transposed: bool

    def coding(self) -> Coding:
        return Coding(8, None)

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        weights = _read_groups(self.tensor, self.transposed, outputs, groups, INT8_GROUP)
        low = weights.amin(2, keepdim=True).clamp_(max=0)
        high = weights.amax(2, keepdim=True).clamp_(min=0)
        scales = ((high - low) / 255).clamp_(min=MIN_SCALE)
        zeros = (-low / scales).round_()
        codes = (weights / scales).round_().add_(zeros).clamp_(0, 255).flatten(1).numpy().astype(np.uint8)
        first = inputs.start - groups.start * INT8_GROUP
        local = codes[:, first : first + len(inputs)]
        return CodeTile(local, scales[..., 0].numpy(), zeros[..., 0].numpy().astype(np.uint8))


@dataclass(eq=False)
class ScaledByOutput(Quantized):
    """Each output's largest weight becomes the largest FP8 or int8 value."""

    transposed: bool
    is_fp8: bool

    def coding(self) -> Coding:
        return Coding(8, 0, CodeType.FP8) if self.is_fp8 else Coding(8, 128)

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        # A shard's inputs may be few, and its scales need whole rows.
        tiles = [self._read_rows(some, inputs) for _, some in batches(outputs, 4 * self.group_size)]
        codes, scales = (torch.cat(each).numpy() for each in zip(*tiles, strict=True))
        return CodeTile(codes, scales)

    def _read_rows(self, outputs: range, inputs: range) -> tuple[Tensor, Tensor]:
        weights = _read_groups(self.tensor, self.transposed, outputs, range(1), self.group_size)[:, 0]
        largest = torch.finfo(torch.float8_e4m3fn).max if self.is_fp8 else 127
        scales = (weights.abs().amax(1, keepdim=True) / largest).clamp_(min=MIN_SCALE)
        scaled = (weights[:, inputs.start : inputs.stop] / scales).clamp_(-largest, largest)
        if self.is_fp8:
            return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales
        return scaled.round_().add_(128).to(torch.uint8), scales


@dataclass(eq=False)
class RoundedToTable(Quantized):
    """Each block is scaled by its largest weight, and each weight becomes the nearest of 16 values."""

    transposed: bool
    table: tuple[float, ...]

    def coding(self) -> Coding:
        return Coding(4, 0, CodeType.TABLE, self.table)

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        weights = _read_groups(self.tensor, self.transposed, outputs, groups, TABLE_BLOCK)
        scales = weights.abs().amax(2, keepdim=True).clamp_(min=MIN_SCALE)
        values, order = torch.tensor(self.table).sort()
        nearest = torch.bucketize(weights / scales, (values[1:] + values[:-1]) / 2)
        first = inputs.start - groups.start * TABLE_BLOCK
        codes = order.to(torch.uint8)[nearest].flatten(1)[:, first : first + len(inputs)]
        return CodeTile(codes.numpy(), scales[..., 0].numpy())


@dataclass(eq=False)
class Searched(SuperblockQuantized):
    """Each unit has a scale and an offset, which `scale_search.py` chooses."""

    bits: int
    transposed: bool

    def layout(self, inputs: range) -> SuperblockLayout:
        return layout_of_range(_coding(self.bits), inputs)

    def read(self, outputs: range, inputs: range) -> UnitTile:
        size = MAX_UNITS * UNIT
        superblocks = range(inputs.start // size, ceil_div(inputs.stop, size))
        weights = _read_groups(self.tensor, self.transposed, outputs, superblocks, size)
        skipped = superblocks.start * MAX_UNITS
        units = slice(inputs.start // UNIT - skipped, ceil_div(inputs.stop, UNIT) - skipped)
        factors, *fields = quantize_superblocks(weights, self.bits)
        return UnitTile(factors, *(field[:, units] for field in fields))


@cache
def _coding(bits: int) -> SuperblockCoding:
    return SuperblockCoding(bits, Factors.SCALE_AND_OFFSET, scale_bits=FIELD_BITS, offset_bits=FIELD_BITS)
