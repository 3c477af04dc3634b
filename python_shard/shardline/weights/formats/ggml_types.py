"""What the bytes of a block mean in each of ggml's types, and the coding that keeps it in superblocks.

Each reader takes `[outputs, blocks, bytes]`, and gives a tile whose arrays are `[outputs, blocks, a block's
count]`. It only moves bits. The codebooks are the `gguf` package's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, quants

from shardline.weights.quantized import Bytes
from shardline.weights.superblocks import HALF, UNIT, Factors, Fields, Grid, SuperblockCoding, UnitTile


@dataclass(frozen=True)
class GgmlType:
    coding: SuperblockCoding
    read: Callable[[Bytes], UnitTile]


def fields_of(stored: Bytes, bits: int, run: int = 1) -> Bytes:
    """Unpacks ggml's usual order: the lowest fields of `run` bytes, then their next ones, and so on."""
    runs = stored.reshape(*stored.shape[:2], -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields &= (1 << bits) - 1
    return fields.reshape(*stored.shape[:2], -1)


def _cut(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Gives parts of these sizes, and then the rest."""
    return np.split(blocks, np.cumsum(sizes), axis=2)


def _halves(stored: Bytes) -> Fields:
    return np.ascontiguousarray(stored).view(np.uint16)


def _words(stored: Bytes) -> Fields:
    return np.ascontiguousarray(stored).view(np.uint32)


def _bits(stored: Bytes) -> Bytes:
    return np.unpackbits(stored, axis=2, bitorder="little")


def _slices(words: Fields, bits: int) -> Fields:
    """Gives the four lowest fields of each word."""
    fields = words[..., None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype) & (1 << bits) - 1
    return fields.reshape(*words.shape[:2], -1)


def _signs(sevens: Fields) -> Bytes:
    """Seven bits stand for eight signs, of which an even number are negative."""
    eights = np.frombuffer(quants.IQ2_XXS.ksigns, np.uint8)
    return _bits(eights[sevens])


def _indexes(low: Bytes, high: Fields) -> Fields:
    return high.astype(np.uint16) << 8 | low


def _legacy(blocks: Bytes, bits: int, has_offset: bool) -> UnitTile:
    scale, offset, high, low = _cut(blocks, 2, 2 * has_offset, 4 * (bits == 5))
    codes = low ^ 0x80 if bits == 8 else fields_of(low, 4, 16)
    if bits == 5:
        codes |= _bits(high) * 16
    return UnitTile(scales=_halves(scale), offsets=_halves(offset) if has_offset else None, codes=codes)


def _q2_k(blocks: Bytes) -> UnitTile:
    both, codes, factors = _cut(blocks, 16, 64)
    return UnitTile(_words(factors), both & 15, both >> 4, fields_of(codes, 2, 32))


def _q3_k(blocks: Bytes) -> UnitTile:
    high, low, low_scales, high_scales, factor = _cut(blocks, 32, 64, 8, 4)
    scales = fields_of(low_scales, 4, 8) | fields_of(high_scales, 2, 4) * 16
    return UnitTile(_halves(factor), scales, codes=fields_of(low, 2, 32) | fields_of(high, 1, 32) * 4)


def _q4_k_or_q5_k(blocks: Bytes, bits: int) -> UnitTile:
    factors, first_scales, first_offsets, later, high, low = _cut(blocks, 4, 4, 4, 4, 32 * (bits == 5))
    # The later four groups have their top two bits above those of the first four.
    scales = np.concatenate([first_scales & 63, later & 15 | first_scales >> 6 << 4], axis=2)
    offsets = np.concatenate([first_offsets & 63, later >> 4 | first_offsets >> 6 << 4], axis=2)
    codes = fields_of(low, 4, 32)
    if bits == 5:
        codes |= fields_of(high, 1, 32) * 16
    return UnitTile(_words(factors), scales, offsets, codes)


def _q6_k(blocks: Bytes) -> UnitTile:
    low, high, scales, factor = _cut(blocks, 128, 64, 16)
    return UnitTile(_halves(factor), scales ^ 0x80, codes=fields_of(low, 4, 64) | fields_of(high, 2, 32) * 16)


def _iq4_xs(blocks: Bytes) -> UnitTile:
    factor, high, low, codes = _cut(blocks, 2, 2, 4)
    return UnitTile(
        _halves(factor), fields_of(low, 4) | fields_of(high, 2) * 16, codes=fields_of(codes, 4, 16)
    )


def _iq3_s(blocks: Bytes) -> UnitTile:
    factor, low, high, signs, scales = _cut(blocks, 2, 64, 8, 32)
    return UnitTile(
        _halves(factor), fields_of(scales, 4), indexes=_indexes(low, _bits(high)), signs=_bits(signs)
    )


def _iq3_xxs(blocks: Bytes) -> UnitTile:
    factor, indexes, rest = _cut(blocks, 2, 64)
    words = _words(rest)
    return UnitTile(
        _halves(factor), words >> 28, indexes=indexes.astype(np.uint16), signs=_signs(_slices(words, 7))
    )


def _iq2_s(blocks: Bytes) -> UnitTile:
    factor, low, signs, high, scales = _cut(blocks, 2, 32, 32, 8)
    indexes = _indexes(low, fields_of(high, 2))
    return UnitTile(_halves(factor), fields_of(scales, 4), indexes=indexes, signs=_bits(signs))


def _iq2_xs(blocks: Bytes) -> UnitTile:
    factor, stored, scales = _cut(blocks, 2, 64)
    both = _halves(stored)
    return UnitTile(_halves(factor), fields_of(scales, 4), indexes=both & 511, signs=_signs(both >> 9))


def _iq2_xxs(blocks: Bytes) -> UnitTile:
    factor, stored = _cut(blocks, 2)
    words = _words(stored)
    indexes, rest = _slices(words[..., ::2], 8), words[..., 1::2]
    return UnitTile(_halves(factor), rest >> 28, indexes=indexes, signs=_signs(_slices(rest, 7)))


def _iq1_s(blocks: Bytes) -> UnitTile:
    factor, low, stored = _cut(blocks, 2, 32)
    rest = _halves(stored)
    indexes, signs = _indexes(low, _slices(rest, 3)), (rest >> 15).astype(np.uint8)
    return UnitTile(_halves(factor), rest >> 12 & 7, indexes=indexes, signs=signs)


def _iq1_m(blocks: Bytes) -> UnitTile:
    low, high, stored = _cut(blocks, 32, 16)
    nibbles, scales = fields_of(high, 4), _halves(stored)
    # The factor's four nibbles are the top ones of the scales' four halves.
    factor = (scales >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(2, dtype=np.uint16, keepdims=True)
    return UnitTile(factor, _slices(scales, 3), indexes=_indexes(low, nibbles & 7), signs=nibbles >> 3)


def _tq2_0(blocks: Bytes) -> UnitTile:
    codes, factor = _cut(blocks, 64)
    return UnitTile(_halves(factor), codes=fields_of(codes, 2, 32))


def _tq1_0(blocks: Bytes) -> UnitTile:
    """A byte is a fraction whose first digits in base 3 are codes. Eight codes are kept as one index."""
    *parts, factor = _cut(blocks, 32, 16, 4)
    powers = 3 ** np.arange(8, dtype=np.uint16)
    fractions = [
        part * np.uint8(power)
        for part, digits in zip(parts, (5, 5, 4), strict=True)
        for power in powers[:digits]
    ]
    codes = np.concatenate(fractions, axis=2).astype(np.uint16) * 3 >> 8
    return UnitTile(_halves(factor), indexes=codes.reshape(*blocks.shape[:2], -1, 8) @ powers)


def _table(positive: list[int], negative: list[int]) -> tuple[int, ...]:
    """Gives the values of codes without their sign bit, and with it."""
    return tuple(value for half in (positive, negative) for value in half + [0] * (8 - len(half)))


def _with_grid(source: Any, signs: int = UNIT, **coding: Any) -> SuperblockCoding:
    source.init_grid()
    values = list(source.grid_map)
    grid = Grid.of(np.searchsorted(values, source.grid.reshape(source.grid_shape)), signs)
    if signs == UNIT:
        table = _table(values, [-value for value in values])
    else:
        # IQ1's sign is that of an eighth that it adds, so its values count eighths.
        table = _table([8 * value + 1 for value in values], [8 * value - 1 for value in values])
    return SuperblockCoding(4, Factors.SCALE, table=table, grid=grid, **coding)


@cache
def _types() -> dict[str, GgmlType]:
    def legacy(bits: int, zero: int | None, table: tuple[int, ...] = ()) -> GgmlType:
        """A type without a zero point has an offset."""
        offset_bits = HALF if zero is None else 0
        coding = SuperblockCoding(bits, Factors.NONE, UNIT, zero or 0, HALF, offset_bits, table=table)
        return GgmlType(coding, partial(_legacy, bits=bits, has_offset=zero is None))

    def signed(bits: int, group_size: int, scale_bits: int, table: tuple[int, ...] = ()) -> SuperblockCoding:
        zero, base = 0 if table else 1 << bits - 1, -(1 << scale_bits - 1)
        return SuperblockCoding(
            bits, Factors.SCALE, group_size, zero, scale_bits, scale_base=base, table=table
        )

    def with_offsets(bits: int, group_size: int, field_bits: int) -> SuperblockCoding:
        return SuperblockCoding(bits, Factors.SCALE_AND_OFFSET, group_size, 0, field_bits, field_bits)

    def odd(scale_bits: int, unit: float) -> dict[str, Any]:
        """The I-quants' scales are odd multiples of some unit."""
        return {"scale_bits": scale_bits, "scale_base": unit, "scale_step": 2 * unit}

    ternary = Grid.of(np.arange(3**8)[:, None] // 3 ** np.arange(8) % 3, signs=0)
    one_scale: dict[str, Any] = {"factors": Factors.SCALE, "scale_base": 1.0}
    return {
        "Q4_0": legacy(4, 8),
        "Q4_1": legacy(4, None),
        "Q5_0": legacy(5, 16),
        "Q5_1": legacy(5, None),
        "Q8_0": legacy(8, 128),
        "IQ4_NL": legacy(4, 0, quants.IQ4_NL.kvalues),
        "Q2_K": GgmlType(with_offsets(2, 16, 4), _q2_k),
        "Q3_K": GgmlType(signed(3, 16, 6), _q3_k),
        "Q4_K": GgmlType(with_offsets(4, 32, 6), partial(_q4_k_or_q5_k, bits=4)),
        "Q5_K": GgmlType(with_offsets(5, 32, 6), partial(_q4_k_or_q5_k, bits=5)),
        "Q6_K": GgmlType(signed(6, 16, 8), _q6_k),
        "IQ4_XS": GgmlType(signed(4, 32, 6, quants.IQ4_NL.kvalues), _iq4_xs),
        "IQ3_S": GgmlType(_with_grid(quants.IQ3_S, **odd(4, 1)), _iq3_s),
        "IQ3_XXS": GgmlType(_with_grid(quants.IQ3_XXS, **odd(4, 1 / 4)), _iq3_xxs),
        "IQ2_S": GgmlType(_with_grid(quants.IQ2_S, group_size=16, **odd(4, 1 / 8)), _iq2_s),
        "IQ2_XS": GgmlType(_with_grid(quants.IQ2_XS, group_size=16, **odd(4, 1 / 8)), _iq2_xs),
        "IQ2_XXS": GgmlType(_with_grid(quants.IQ2_XXS, **odd(4, 1 / 8)), _iq2_xxs),
        "IQ1_M": GgmlType(_with_grid(quants.IQ1_M, signs=4, group_size=16, **odd(3, 1 / 8)), _iq1_m),
        "IQ1_S": GgmlType(_with_grid(quants.IQ1_S, signs=1, **odd(3, 1 / 8)), _iq1_s),
        "TQ2_0": GgmlType(SuperblockCoding(2, zero=1, **one_scale), _tq2_0),
        "TQ1_0": GgmlType(
            SuperblockCoding(4, table=_table([-1, 0, 1], []), grid=ternary, **one_scale), _tq1_0
        ),
    }


def type_of(ggml_type: GGMLQuantizationType) -> GgmlType:
    """MXFP4 and NVFP4 have none, since they are kept as other checkpoints' FP4 is."""
    return _types()[ggml_type.name]
