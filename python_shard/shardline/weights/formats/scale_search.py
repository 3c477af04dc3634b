"""Quantizes weights to superblocks, by searching for each unit's scale and offset.

The search adds only whole numbers that float32 holds exactly. So a unit's result does not depend on the order
of the sums, and thus neither on the CPU nor on which other units are quantized with it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.weights.quantized import Floats
from shardline.weights.superblocks import HALF, MAX_UNITS, UNIT, Fields

# A unit's scale and its offset are integers of this many bits, which the superblock's factors multiply.
FIELD_BITS = 6
# A candidate spreads a unit's range over so many steps more than the codes have.
EXTRA_STEPS = (-0.6, 0.0, 0.6)
# The search's arrays for so many units stay in the second-level cache.
UNITS_AT_ONCE = 4096
# The search sees a unit's range as so many levels. A unit's squares of them add up to less than 2 ** 24.
LEVELS = 720
TINY = np.float32(1e-30)


class Superblocks(NamedTuple):
    """The first fields of a `UnitTile`."""

    factors: Fields
    scales: Fields
    offsets: Fields
    codes: Fields


def quantize_superblocks(weights: Tensor, bits: int) -> Superblocks:
    """Takes float32 `[outputs, superblocks, MAX_UNITS * UNIT]`, and overwrites it."""
    outputs, max_code = len(weights), (1 << bits) - 1
    units = weights.view(-1, UNIT)
    found = [_search(some.numpy().T.copy(), max_code) for some in units.split(UNITS_AT_ONCE)]
    scales, lows = (np.concatenate(each).reshape(-1, MAX_UNITS) for each in zip(*found, strict=True))
    scale_factors, scale_fields = _two_levels(scales, least_field=1)
    stored_scales = scale_factors.astype(np.float32) * scale_fields
    # Rounding the scale stretches a unit's range, and both ends share that.
    offsets = np.maximum((stored_scales - scales) * (max_code / 2) - lows, 0)
    offset_factors, offset_fields = _two_levels(offsets, least_field=0)
    # The codes are those nearest under the scale and the offset as they are stored.
    units += torch.from_numpy(offset_factors.astype(np.float32) * offset_fields).view(-1, 1)
    units /= torch.from_numpy(stored_scales).view(-1, 1)
    codes = units.round_().clamp_(0, max_code).numpy().astype(np.uint8)
    factors = scale_factors.view(np.uint16) | offset_factors.view(np.uint16).astype(np.uint32) << HALF
    return Superblocks(
        factors.reshape(outputs, -1),
        scale_fields.astype(np.uint8).reshape(outputs, -1, 1),
        offset_fields.astype(np.uint8).reshape(outputs, -1, 1),
        codes.reshape(outputs, -1, UNIT),
    )


def _search(weights: Floats, max_code: int) -> tuple[Floats, Floats]:
    """Takes `[UNIT, units]`, and gives each unit's scale and the value of its code 0, which is not positive.

    Each candidate rounds the weights, and is judged by how well a line through its codes fits them.
    """
    low = np.minimum(weights.min(0), 0)
    level = np.maximum(weights.max(0) - low, TINY) / LEVELS
    weights -= low
    weights /= level
    levels, codes = np.rint(weights, out=weights), np.empty_like(weights)
    mean = levels.sum(0) / UNIT
    variance = np.einsum("ij,ij->j", levels, levels) - UNIT * mean**2

    best_fit = np.zeros_like(low)
    best_scale, best_low = np.full_like(low, LEVELS / max_code), np.zeros_like(low)
    for extra in EXTRA_STEPS:
        np.multiply(levels, (max_code + extra) / LEVELS, out=codes)
        codes -= extra / 2
        np.rint(codes, out=codes)
        total = codes.sum(0)
        covariance = np.einsum("ij,ij->j", codes, levels) - total * mean
        code_variance = np.einsum("ij,ij->j", codes, codes) - total**2 / UNIT
        # This is the part of the variance that the line explains. Codes that are all alike explain none.
        fit = (code_variance > 0.5) * covariance**2 / np.maximum(code_variance, 0.5)
        # Least squares would shrink every weight a little, and that bias adds up over a row.
        scale = variance / np.maximum(covariance, 1)
        is_better = fit > best_fit
        best_fit = np.maximum(fit, best_fit)
        best_scale = np.where(is_better, scale, best_scale)
        best_low = np.where(is_better, mean - scale * total / UNIT, best_low)
    return best_scale * level, np.minimum(low + best_low * level, 0)


def _two_levels(values: Floats, least_field: int) -> tuple[Floats, Floats]:
    """Splits `[superblocks, MAX_UNITS]` into a float16 for each superblock, and whole numbers in float32."""
    max_field, half = (1 << FIELD_BITS) - 1, np.finfo(np.float16)
    largest = np.maximum.reduce(list(values.T))[:, None]
    factors = (largest / max_field).clip(half.smallest_subnormal, half.max).astype(np.float16)
    return factors, np.rint(values / factors.astype(np.float32)).clip(least_field, max_field)
