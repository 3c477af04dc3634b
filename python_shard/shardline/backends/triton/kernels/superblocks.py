"""Dequantizes the layout of `shardline.weights.superblocks`, a run of a few units at a time.

Unless all superblocks are whole, `starts` has a row for each unit, as `SuperblockLayout.unit_places` gives.
"""

import struct
from typing import NamedTuple

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import Number, Pointer, Several, Tile, count_to
from shardline.weights import packed, superblocks
from shardline.weights.superblocks import Factors, SuperblockCoding

PANEL = tl.constexpr(packed.PANEL)
UNIT = tl.constexpr(superblocks.UNIT)
MAX_UNITS = tl.constexpr(superblocks.MAX_UNITS)
SIGN_BIT = tl.constexpr(superblocks.SIGN_BIT)
NO_FACTORS = tl.constexpr(Factors.NONE.value)
SCALE_AND_ZERO_POINT = tl.constexpr(Factors.SCALE_AND_ZERO_POINT.value)
# `table` has what `count_to` reads, and from here on the entries of a grid.
ENTRIES = tl.constexpr(32)


class Constants(NamedTuple):
    """A `SuperblockCoding` as plain numbers, which a kernel is compiled for."""

    low_bits: int
    high_bits: int
    zero: int
    # These words have the values of 16 codes as signed bytes. All are zero if a code is its own value.
    values_from_0: int
    values_from_4: int
    values_from_8: int
    values_from_12: int
    factors: int
    factor_bits: int
    groups: int
    scale_bits: int
    offset_bits: int
    scale_base: float
    scale_step: float
    record_bits: int
    unit_lines: int
    # This is of a whole superblock.
    header_lines: int
    # Without a grid, these are zero.
    indexes: int
    high_index_bits: int
    signs: int

    @staticmethod
    def of(coding: SuperblockCoding) -> "Constants":
        grid = coding.grid
        first, second, third, fourth = struct.unpack("<4i", struct.pack("16b", *(coding.table or [0] * 16)))
        return Constants(
            *(*coding.planes, coding.zero, first, second, third, fourth),
            *(coding.factors.value, coding.factors.bits),
            *(coding.groups, coding.scale_bits, coding.offset_bits),
            *(float(coding.scale_base), float(coding.scale_step)),
            *(sum(coding.record_fields), coding.unit_lines, coding.header_lines(superblocks.MAX_UNITS)),
            *((grid.indexes, grid.index_bits - 8, grid.signs) if grid else (0, 0, 0)),
        )


@triton.jit
def places_of(starts: Pointer, unit: Tile, CODING: tl.constexpr) -> Several:
    """Gives each unit's header line, its record's first bit in that header, and its first line of codes."""
    if starts is None:
        header = unit // MAX_UNITS * (CODING.header_lines + MAX_UNITS * CODING.unit_lines)
        bit = CODING.factor_bits + unit % MAX_UNITS * CODING.record_bits
        first_line = header + CODING.header_lines + unit % MAX_UNITS * CODING.unit_lines
    else:
        header = tl.load(starts + 3 * unit)
        bit = tl.load(starts + 3 * unit + 1)
        first_line = tl.load(starts + 3 * unit + 2)
    return header, bit, first_line


@triton.jit
def field_of(records: Tile, first_bit: Tile, BITS: tl.constexpr) -> Tile:
    return (records >> first_bit).to(tl.int32) & (2**BITS - 1)


@triton.jit
def half_of(words: Tile) -> Tile:
    """Gives the float16 in each word's low half."""
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_plane(words: Tile, table: Pointer) -> Tile:
    """Turns `[outputs, units, bits]` words into `[outputs, units, 32]` codes."""
    BITS: tl.constexpr = words.shape[2]
    lane = count_to(table, UNIT // BITS)[None, None, :]
    shifts = lane % 4 * 8 + lane // 4 * BITS
    # Both forms give the same codes. Triton keeps only one of them in registers, and which depends on `BITS`.
    if BITS == 8:
        codes = tl.reshape(words, [words.shape[0], words.shape[1] * BITS, 1]) >> shifts & 0xFF
    else:
        codes = words[:, :, :, None] >> shifts[None, :, :, :] & (2**BITS - 1)
    return tl.reshape(codes, [words.shape[0], words.shape[1], UNIT])


@triton.jit
def read_plane(unit_words: Tile, table: Pointer, FIRST: tl.constexpr, BITS: tl.constexpr) -> Tile:
    return from_plane(tl.load(unit_words + (FIRST + tl.arange(0, BITS)[None, None, :]) * PANEL), table)


@triton.jit
def read_grid(unit_words: Tile, records: Tile, table: Pointer, CODING: tl.constexpr) -> Tile:
    """Looks up each word of the low plane by a pair of indexes, and adds the signs."""
    FIRST_BIT: tl.constexpr = CODING.groups * CODING.scale_bits
    HIGH: tl.constexpr = CODING.high_index_bits
    pair = count_to(table, CODING.low_bits)[None, None, :]
    low_bytes = (
        tl.load(unit_words + tl.arange(0, CODING.low_bits)[None, None, :] // 2 * PANEL) >> pair % 2 * 8
    )
    first = field_of(records, FIRST_BIT + 2 * pair * HIGH, HIGH) << 8 | low_bytes & 0xFF
    second = field_of(records, FIRST_BIT + (2 * pair + 1) * HIGH, HIGH) << 8 | low_bytes >> 16 & 0xFF
    codes = from_plane(tl.load(table + ENTRIES + first) | tl.load(table + ENTRIES + second) << 16, table)
    if CODING.signs == UNIT:
        codes |= read_plane(unit_words, table, CODING.unit_lines - 1, 1) << SIGN_BIT
    elif CODING.signs > 0:
        lane = count_to(table, UNIT)[None, None, :]
        index = lane // (UNIT // CODING.low_bits) * 2 + lane % 4 // 2
        sign = FIRST_BIT + CODING.indexes * HIGH + index * CODING.signs // CODING.indexes
        codes |= field_of(records, sign, 1) << SIGN_BIT
    return codes


@triton.jit
def values_of(codes: Tile, CODING: tl.constexpr) -> Tile:
    """Picks a byte of four constants. A load for each code would send the tile through shared memory."""
    is_later = codes & 4 != 0
    low = tl.where(is_later, CODING.values_from_4, CODING.values_from_0)
    words = tl.where(codes < 8, low, tl.where(is_later, CODING.values_from_12, CODING.values_from_8))
    return words << 24 - (codes & 3) * 8 >> 24


@triton.jit
def scales_and_offsets(factors: Tile, records: Tile, table: Pointer, CODING: tl.constexpr) -> Several:
    """Takes two `[outputs, units, 1]`, and gives two `[outputs, units, groups]`."""
    first_bit = count_to(table, CODING.groups)[None, None, :] * (CODING.scale_bits + CODING.offset_bits)
    scale_fields = field_of(records, first_bit, CODING.scale_bits)
    offset_fields = field_of(records, first_bit + CODING.scale_bits, CODING.offset_bits)
    if CODING.factors == NO_FACTORS:
        scales, offsets = half_of(scale_fields), half_of(offset_fields)
    elif CODING.factors == SCALE_AND_ZERO_POINT:
        scales = (factors & -256).to(tl.float32, bitcast=True)
        offsets = -scales * (factors & 0xFF)
    else:
        scales = half_of(factors) * (CODING.scale_base + CODING.scale_step * scale_fields)
        offsets = tl.zeros(scales.shape, tl.float32)
        if CODING.offset_bits > 0:
            offsets = -half_of(factors >> 16) * offset_fields
    return scales, offsets


@triton.jit
def dequantize_run(
    columns: Tile, starts: Pointer, table: Pointer, run: Number, CODING: tl.constexpr, RUN: tl.constexpr
) -> Tile:
    """Gives float32 `[outputs, RUN]`. `columns` points at each output's first word."""
    OUTPUTS: tl.constexpr = columns.shape[0]
    UNITS: tl.constexpr = RUN // UNIT
    header, _, first_line = places_of(starts, run * UNITS + tl.arange(0, UNITS)[None, :, None], CODING)
    _, bit, _ = places_of(starts, run * UNITS + count_to(table, UNITS)[None, :, None], CODING)
    headers = columns[:, None, None] + header * PANEL
    unit_words = columns[:, None, None] + first_line * PANEL
    # A record may cross into the next word, which at worst is one of codes.
    low = tl.load(headers + bit // 32 * PANEL).to(tl.uint32, bitcast=True)
    high = tl.load(headers + (bit // 32 + 1) * PANEL)
    records = ((high.to(tl.int64) << 32 | low.to(tl.int64)) >> bit % 32).to(tl.int32)

    if CODING.indexes > 0:
        codes = read_grid(unit_words, records, table, CODING)
    else:
        codes = read_plane(unit_words, table, 0, CODING.low_bits)
        if CODING.high_bits > 0:
            codes |= read_plane(unit_words, table, CODING.low_bits, CODING.high_bits) << CODING.low_bits
    if CODING.values_from_0 != 0:
        values = values_of(codes, CODING).to(tl.float32)
    else:
        # Converting integers is slow. In the low bits of 2 ** 23, they count ones.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + CODING.zero)
    scales, offsets = scales_and_offsets(tl.load(headers), records, table, CODING)
    grouped = tl.reshape(values, [OUTPUTS, UNITS, CODING.groups, UNIT // CODING.groups])
    return tl.reshape(grouped * scales[:, :, :, None] + offsets[:, :, :, None], [OUTPUTS, RUN])
