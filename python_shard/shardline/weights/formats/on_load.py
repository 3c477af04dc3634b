"""`--quantize int8` and `int4`: a dense module, quantized as it is read, with no calibration data.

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
from shardline.weights.quantized import CodeTile, Coding, Quantized
from shardline.weights.sources.source import StoredTensor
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
