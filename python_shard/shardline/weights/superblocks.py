"""The packed layout for narrow codes, real offsets and two-level scales, which holds GGUF at its own size.

As in `packed.py`, a matrix is int32 `[panels, lines, 16]`, and each output has one word of each of its
panel's lines. An output's weights are cut into *units* of 32 lanes. A lane holds one input, or padding where
a shard's cut falls inside a unit. Up to 8 units make a *superblock*: a header, and then each unit's codes.

    weight = scale * (value of code - zero) + offset, for each group of 16 or 32 lanes

A header is a bit stream, padded to a whole word: the superblock's `Factors`, and a *record* for each unit.
A record has each group's scale and offset, then the high bits of a grid's indexes, and then any shared signs.

Codes lie in one or two *planes* of 8, 4, 2 or 1 bits. A *step* is four lanes, which have a byte of a word
each. A plane's first step takes the low bits of its first word's bytes, the next step the bits above those,
and so on. So a shift and a mask give four lanes as the bytes that an integer dot product takes.

With a `Grid`, a unit stores the low bytes of its indexes in place of the low plane, and each pair of indexes
looks up one word of that plane. The high plane then holds the signs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.weights.packed import GROUP, PANEL
from shardline.weights.quantized import Indexes
from shardline.weights.sources.source import StoredTensor

UNIT = 32
MAX_UNITS = 8
STEPS = UNIT // 4
# A field of this many bits is a float16. Narrower ones are integers, which the superblock's factors multiply.
HALF = 16
# A grid's sign is this bit of a code.
SIGN_BIT = 3

# These are all unsigned, which numpy's annotations forget after a shift.
Fields = NDArray[np.integer[Any]]


class Factors(IntEnum):
    """What begins a header. It is numbered as in `kernels/src/ops/superblocks/headers.rs`."""

    NONE = 0
    # This is a float16, which multiplies the scales.
    SCALE = 1
    # A second float16, negated, multiplies the offsets.
    SCALE_AND_OFFSET = 2
    # This is a float32 scale with a zero point in its low byte, as in `packed.py`.
    SCALE_AND_ZERO_POINT = 3

    @property
    def bits(self) -> int:
        return HALF * min(self, 2)


@dataclass(frozen=True)
class Grid:
    """A codebook: each index stands for the codes of `width` neighbouring inputs."""

    width: int
    index_bits: int
    # A unit has this many sign bits: 32, or one for each index, or one, or none.
    signs: int
    # Each entry is half a word of a plane. One more word follows them, since a gather reads whole words.
    entries: bytes

    @staticmethod
    def of(codes: Fields, signs: int) -> "Grid":
        """Takes `[entries, width]`."""
        count, width = codes.shape
        index_bits, place = (count - 1).bit_length(), np.arange(width)
        entries = np.zeros((1 << index_bits) + 2, np.uint16)
        entries[:count] = (codes << (place % 2 * 8 + place // 2 * (HALF // width))).sum(1)
        return Grid(width, index_bits, signs, entries.tobytes())

    @property
    def indexes(self) -> int:
        """Gives how many a unit has."""
        return UNIT // self.width

    def input_of_lane(self) -> Indexes:
        """A word's halves are two entries, so each step has two inputs from one and two from the other."""
        return np.arange(UNIT, dtype=np.int32).reshape(-1, 2, self.width // 2, 2).swapaxes(1, 2).flatten()


@dataclass(frozen=True)
class SuperblockCoding:
    bits: int
    factors: Factors
    group_size: int = UNIT
    zero: int = 0
    scale_bits: int = 0
    offset_bits: int = 0
    # An integer scale stands for `scale_base + scale_step * field`.
    scale_base: float = 0.0
    scale_step: float = 1.0
    # If set, this has the value of each of 16 codes. All are integers, at most 255 apart.
    table: tuple[int, ...] = ()
    grid: Grid | None = None

    @property
    def groups(self) -> int:
        """Gives how many a unit has."""
        return UNIT // self.group_size

    @property
    def planes(self) -> tuple[int, int]:
        """Gives the bits of the low plane and of the high one."""
        if self.grid:
            return HALF // self.grid.width, 1
        low = 1 << self.bits.bit_length() - 1
        return low, self.bits - low

    @property
    def unit_lines(self) -> int:
        return self.grid.indexes // 4 + self.grid.signs // UNIT if self.grid else self.bits

    @property
    def record_fields(self) -> list[int]:
        """Gives the bits of each field of a record."""
        fields = [self.scale_bits, self.offset_bits] * self.groups
        if grid := self.grid:
            fields += [grid.index_bits - 8] * grid.indexes + [1] * (grid.signs % UNIT)
        return fields

    def header_lines(self, units: int) -> int:
        return ceil_div(self.factors.bits + units * sum(self.record_fields), 32)

    def lines(self, sizes: tuple[int, ...]) -> int:
        """Gives a panel's lines for superblocks of so many units."""
        return _places(self, sizes).lines


class UnitTile(NamedTuple):
    """Some outputs, in units. Each array is `[outputs, units, a unit's count]`, with inputs in order."""

    # These alone are `[outputs, superblocks]`.
    factors: Fields | None = None
    scales: Fields | None = None
    offsets: Fields | None = None
    codes: Fields | None = None
    indexes: Fields | None = None
    signs: Fields | None = None


@dataclass(frozen=True, eq=False)
class SuperblockLayout:
    coding: SuperblockCoding
    # This has each superblock's count of units.
    sizes: tuple[int, ...]
    # This has each lane's input, or -1 for padding, unless the lanes are just the inputs.
    sources: Indexes | None

    @staticmethod
    def of(coding: SuperblockCoding, sizes: tuple[int, ...], sources: Indexes) -> "SuperblockLayout":
        """`sources` has the input at each place of a `UnitTile`'s units, or -1."""
        if coding.grid:
            sources = sources.reshape(-1, UNIT)[:, coding.grid.input_of_lane()].flatten()
        in_order = np.array_equal(sources, np.arange(len(sources)))
        return SuperblockLayout(coding, sizes, None if in_order else sources.astype(np.int32))

    @property
    def order(self) -> None:
        """Unlike `Layout`, it dequantizes to the inputs' own order."""

    def matches(self, other: object) -> bool:
        """Says whether two modules can be fused into one matmul."""
        if not isinstance(other, SuperblockLayout):
            return False
        if (self.coding, self.sizes) != (other.coding, other.sizes):
            return False
        if self.sources is None or other.sources is None:
            return self.sources is other.sources
        return np.array_equal(self.sources, other.sources)

    def shape(self, outputs: int) -> tuple[int, int, int]:
        return ceil_div(outputs, GROUP) * GROUP // PANEL, self.coding.lines(self.sizes), PANEL

    def unit_places(self) -> Indexes:
        """Gives `[units, 3]`: each unit's header line, its record's first bit in that header, and its first
        line of codes."""
        return _places(self.coding, self.sizes).of_units

    def write(self, panels: Indexes, first: int, tile: UnitTile) -> None:
        """Adds some outputs to panels that started out as zeros."""
        coding, places = self.coding, _places(self.coding, self.sizes)
        code_words = _code_words(coding, tile)
        skipped, end = first % PANEL, first % PANEL + code_words[0].shape[1]
        padded = np.zeros((places.lines, end + -end % PANEL), np.uint32)
        lines = padded[:, skipped:end]
        header, bit, codes = places.of_units.T
        for line, words in enumerate(code_words):
            lines[codes + line] = words
        if tile.factors is not None:
            lines[places.header_lines] = tile.factors.T
        if any(coding.record_fields):
            shifted = _records(coding, tile).astype(np.uint64) << (bit % 32).astype(np.uint64)[:, None]
            # Units at the same place in their superblocks share no word. What spills over is often nothing.
            for start in np.unique(bit):
                same = np.flatnonzero(bit == start)
                lines[header[same] + start // 32] |= shifted[same].astype(np.uint32)
                lines[header[same] + start // 32 + 1] |= (shifted[same] >> np.uint64(32)).astype(np.uint32)
        new = padded.view(np.int32).reshape(len(lines), -1, PANEL).transpose(1, 0, 2)
        panels[first // PANEL :][: len(new)] |= new

    def dequantize(self, words: Tensor) -> Tensor:
        """Turns `[outputs, lines]` into float32 `[outputs, inputs]`."""
        coding = self.coding
        header, bit, first_line = torch.from_numpy(self.unit_places()).to(words.device).long().T
        line = header + bit // 32
        records = (words[:, line].long() & 0xFFFFFFFF | words[:, line + 1].long() << 32) >> bit % 32
        fields = []
        for bits in coding.record_fields:
            fields.append((records & (1 << bits) - 1).int())
            records = records >> bits
        unit_words = words[:, first_line[:, None] + torch.arange(coding.unit_lines, device=words.device)]
        values = _values(coding, unit_words, fields[2 * coding.groups :])
        scales, offsets = _scales_and_offsets(coding, words[:, header], fields[: 2 * coding.groups])
        grouped: Tensor = values.unflatten(2, (coding.groups, -1))
        weights = (grouped * scales[..., None] + offsets[..., None]).flatten(1)
        if self.sources is None:
            return weights
        lanes = np.argsort(self.sources)[np.count_nonzero(self.sources < 0) :]
        return weights[:, torch.from_numpy(lanes).to(words.device)]


def layout_of_columns(coding: SuperblockCoding, columns: Indexes) -> SuperblockLayout:
    """Keeps those units of a module that hold any of these columns, in the superblocks that they lie in."""
    units, unit_of_input = np.unique(columns // UNIT, return_inverse=True)
    sources = np.full(len(units) * UNIT, -1, np.int32)
    sources[unit_of_input * UNIT + columns % UNIT] = np.arange(len(columns))
    # Without factors, any units can share a superblock.
    numbers = np.arange(len(units)) if coding.factors is Factors.NONE else units
    _, sizes = np.unique(numbers // MAX_UNITS, return_counts=True)
    return SuperblockLayout.of(coding, tuple(sizes.tolist()), sources)


@lru_cache(maxsize=128)
def layout_of_range(coding: SuperblockCoding, inputs: range) -> SuperblockLayout:
    return layout_of_columns(coding, np.arange(inputs.start, inputs.stop, dtype=np.int32))


@dataclass(eq=False)
class SuperblockQuantized(ABC):
    """A whole module that is kept in superblocks. Its fields come from headers; only its methods read."""

    tensor: StoredTensor

    @abstractmethod
    def layout(self, inputs: range) -> SuperblockLayout: ...

    @abstractmethod
    def read(self, outputs: range, inputs: range) -> UnitTile: ...

    def planned_bytes(self, outputs: int, inputs: range) -> int:
        """A module whose layout depends on its tensors' contents must bound this without them."""
        return 4 * outputs * self.layout(inputs).shape(outputs)[1]


class _Places:
    def __init__(self, coding: SuperblockCoding, sizes: tuple[int, ...]) -> None:
        units = np.array(sizes)
        headers = np.array([coding.header_lines(size) for size in range(MAX_UNITS + 1)])[units]
        ends = np.cumsum(headers + units * coding.unit_lines)
        self.lines = int(ends[-1])
        self.header_lines = ends - headers - units * coding.unit_lines
        within = np.arange(units.sum()) - (np.cumsum(units) - units).repeat(units)
        bits = coding.factors.bits + within * sum(coding.record_fields)
        codes = (self.header_lines + headers).repeat(units) + within * coding.unit_lines
        self.of_units: Indexes = np.stack([self.header_lines.repeat(units), bits, codes], 1).astype(np.int32)


_places = lru_cache(maxsize=64)(_Places)


def _records(coding: SuperblockCoding, tile: UnitTile) -> Fields:
    """Gives `[units, outputs]`."""
    fields = [
        None if each is None else each[..., group]
        for group in range(coding.groups)
        for each in (tile.scales, tile.offsets)
    ]
    if tile.indexes is not None:
        fields += list(np.moveaxis(tile.indexes >> 8, 2, 0))
    if tile.signs is not None and tile.signs.shape[2] < UNIT:
        fields += list(np.moveaxis(tile.signs, 2, 0))
    shifts = np.cumsum([0, *coding.record_fields]).tolist()
    moved = [
        field.T.astype(np.uint32) << shift
        for field, shift in zip(fields, shifts[:-1], strict=True)
        if field is not None
    ]
    records: Fields = np.bitwise_or.reduce(moved)
    return records


def _code_words(coding: SuperblockCoding, tile: UnitTile) -> list[Fields]:
    """Gives `[units, outputs]` for each of a unit's lines."""
    if grid := coding.grid:
        assert tile.indexes is not None
        # A shift and a mask leave a pair of indexes in a word's halves.
        order = np.arange(grid.indexes).reshape(-1, 2, 2).swapaxes(1, 2).flatten()
        words = list(_as_words(tile.indexes.astype(np.uint8)[..., order]))
        if tile.signs is not None and grid.signs == UNIT:
            words += _plane(_as_words(tile.signs[..., grid.input_of_lane()]), 1)
        return words
    assert tile.codes is not None
    steps, (low, high) = _as_words(tile.codes), coding.planes
    if not high:
        return _plane(steps, low)
    return _plane(steps & _byte_mask(low), low) + _plane(steps >> low & _byte_mask(high), high)


def _as_words(values: Fields) -> Fields:
    """Turns `[outputs, units, bytes]` into `[words, units, outputs]`."""
    return np.ascontiguousarray(np.ascontiguousarray(values).view(np.uint32).T)


def _byte_mask(bits: int) -> int:
    return 0x01010101 * ((1 << bits) - 1)


def _plane(steps: Fields, bits: int) -> list[Fields]:
    in_word = 8 // bits
    words = steps[::in_word]
    for step in range(1, in_word):
        words = words | steps[step::in_word] << step * bits
    return list(words)


def _from_plane(words: Tensor, bits: int) -> Tensor:
    """Turns `[outputs, units, bits]` words into `[outputs, units, 32]` bytes."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=words.device)[:, None]
    steps: Tensor = words.contiguous().view(torch.uint8).unflatten(2, (-1, 1, 4)) >> shifts
    return steps.flatten(2) & (1 << bits) - 1


def _values(coding: SuperblockCoding, words: Tensor, grid_fields: list[Tensor]) -> Tensor:
    """Takes each unit's words of codes, and gives float32 `[outputs, units, 32]`."""
    (low, high), device = coding.planes, words.device
    if grid := coding.grid:
        low_bytes = words[..., : grid.indexes // 4].contiguous().view(torch.uint8)
        low_bytes = low_bytes.unflatten(2, (-1, 2, 2)).mT.flatten(2)
        indexes = torch.stack(grid_fields[: grid.indexes], 2) << 8 | low_bytes
        entries = torch.frombuffer(bytearray(grid.entries), dtype=torch.int16).to(device)
        codes = _from_plane(entries[indexes].contiguous().view(torch.int32), low)
        if grid.signs == UNIT:
            codes |= _from_plane(words[..., -1:], 1) << SIGN_BIT
        elif grid.signs:
            sign_of_lane = torch.from_numpy(grid.input_of_lane() * grid.signs // UNIT).to(device)
            codes |= torch.stack(grid_fields[grid.indexes :], 2).byte()[..., sign_of_lane] << SIGN_BIT
    else:
        codes = _from_plane(words[..., :low], low)
        if high:
            codes |= _from_plane(words[..., low:], high) << low
    if coding.table:
        return torch.tensor(coding.table, dtype=torch.float32, device=device)[codes.int()]
    return codes.float() - coding.zero


def _scales_and_offsets(
    coding: SuperblockCoding, factors: Tensor, fields: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Takes the first word of each unit's header, and gives two float32 `[outputs, units, groups]`."""
    scales, offsets = torch.stack(fields[::2], 2), torch.stack(fields[1::2], 2)
    factors = factors[..., None]
    if coding.factors is Factors.NONE:
        return _halves(scales), _halves(offsets)
    if coding.factors is Factors.SCALE_AND_ZERO_POINT:
        scale = (factors & ~0xFF).view(torch.float32)
        return scale, -scale * (factors & 0xFF)
    scales = _halves(factors) * (coding.scale_base + coding.scale_step * scales)
    return scales, -_halves(factors >> HALF) * offsets if coding.offset_bits else offsets


def _halves(words: Tensor) -> Tensor:
    """Gives the float16 in each word's low half."""
    return words.short().view(torch.float16).float()
