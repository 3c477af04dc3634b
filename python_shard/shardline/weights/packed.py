"""The packed layout for codes of 4 and 8 bits, on every back end. `superblocks.py` has the other.

Inputs are sorted by group and cut into runs of at most 128, so act-order and a shard's cut inside a group
are only runs of other lengths. A matrix is int32 `[panels, lines, 16]`: a panel has 16 outputs, one for
each word of a line. Each run is a header line and then its codes, padded to a whole word. A word holds
its first four codes in the low bits of its bytes, and 4-bit words four more above them.

A header is the float32 scale. Where groups have their own zero points, those take its low byte, which
leaves a float16 or bfloat16 scale exact.

FP4's groups are too small for a header each. Its run has up to four, of which only the last may be short, and
the header's bytes are their scales in FP8. One more line ends the panel: a float32 factor for all of them.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from shardline.arithmetic import ceil_div
from shardline.weights.quantized import CodeTile, Coding, Indexes, Quantized

PANEL = 16
# Outputs are padded to this.
GROUP = 64
MAX_RUN_LENGTH = 128


@dataclass(frozen=True, eq=False)
class Layout:
    coding: Coding
    runs: tuple[int, ...]
    # This has each run's first group.
    groups: Indexes
    # This has the input at each place, unless the inputs are in order.
    order: Indexes | None

    @staticmethod
    def of(module: Quantized, inputs: range) -> "Layout":
        groups = module.groups(inputs)
        order = np.argsort(groups, kind="stable").astype(np.int32) if (np.diff(groups) < 0).any() else None
        present, sizes = np.unique(groups, return_counts=True)
        if (together := module.groups_in_a_run()) > 1:
            firsts = np.unique([0, *range(int(sizes[0] < module.group_size), len(sizes), together)])
            return Layout(
                module.coding(), tuple(np.add.reduceat(sizes, firsts).tolist()), present[firsts], None
            )
        runs = [
            min(MAX_RUN_LENGTH, size - at) for size in sizes.tolist() for at in range(0, size, MAX_RUN_LENGTH)
        ]
        return Layout(module.coding(), tuple(runs), present.repeat(ceil_div(sizes, MAX_RUN_LENGTH)), order)

    def matches(self, other: object) -> bool:
        """Says whether two modules can be fused into one matmul."""
        if not isinstance(other, Layout):
            return False
        if self.order is None or other.order is None:
            same_order = self.order is other.order
        else:
            same_order = np.array_equal(self.order, other.order)
        alike = self.coding == other.coding and self.runs == other.runs
        return alike and same_order and np.array_equal(self.groups, other.groups)

    def shape(self, outputs: int) -> tuple[int, int, int]:
        lines = places_of(self.runs, self.coding.bits).lines + bool(self.coding.fp4_group)
        return ceil_div(outputs, GROUP) * GROUP // PANEL, lines, PANEL

    def group_range(self) -> range:
        in_last_run = ceil_div(self.runs[-1], self.coding.fp4_group or MAX_RUN_LENGTH)
        return range(int(self.groups[0]), int(self.groups[-1]) + in_last_run)

    def write(self, panels: Indexes, first: int, tile: CodeTile) -> None:
        """Adds some outputs to panels that started out as zeros."""
        places, codes = places_of(self.runs, self.coding.bits), tile.codes
        if self.order is not None:
            codes = codes.take(self.order[places.place_of_lane], axis=1)
        elif len(places.place_of_lane) > codes.shape[1]:
            codes = codes.take(places.place_of_lane, axis=1)
        words = np.ascontiguousarray(codes).view(np.int32)
        if self.coding.bits == 4:
            words = words[:, ::2] | words[:, 1::2] << 4
        skipped, end = first % PANEL, first % PANEL + len(codes)
        lines = np.zeros((panels.shape[1], end + -end % PANEL), np.int32)
        lines[places.header_lines, skipped:end] = self._headers(tile).T
        if self.coding.fp4_group and tile.factors is not None:
            lines[-1, skipped:end] = tile.factors.view(np.int32)
        lines[places.code_lines, skipped:end] = words.T
        new = lines.reshape(len(lines), -1, PANEL).transpose(1, 0, 2)
        panels[first // PANEL :][: len(new)] |= new

    def header_words(self, tile: CodeTile) -> Indexes:
        """Gives `[outputs, lines that hold no codes]`: each run's header, and then FP4's factor."""
        if self.coding.fp4_group and tile.factors is not None:
            return np.column_stack([self._headers(tile), tile.factors.view(np.int32)])
        return self._headers(tile)

    def _headers(self, tile: CodeTile) -> Indexes:
        """Gives the header words, `[outputs, runs]`."""
        groups = self.groups - self.groups[0]
        if self.coding.fp4_group and tile.factors is not None:
            small = torch.from_numpy(tile.scales / tile.factors[:, None]).to(torch.float8_e4m3fn)
            fours = (groups[:, None] + np.arange(4)).flatten()
            packed: Indexes = small.view(torch.uint8).numpy().take(fours, axis=1, mode="clip").view(np.int32)
            return packed
        headers = np.ascontiguousarray(tile.scales).view(np.int32)
        if self.coding.zero is None and tile.zeros is not None:
            headers = (headers + 0x80) & ~0xFF | tile.zeros
        return headers[:, groups]

    def dequantize(self, words: torch.Tensor) -> torch.Tensor:
        """Turns `[outputs, lines]` into float32 weights, with the inputs in sorted order."""
        coding = self.coding
        line, shift, run, header_lines, values = _gathers(self.runs, coding, words.device)
        codes = (words[:, line] >> shift) & (len(values) - 1)
        headers = words[:, header_lines]
        if coding.fp4_group:
            small = headers.contiguous().view(torch.float8_e4m3fn).float()
            return values[codes] * (small * words[:, -1:].view(torch.float32))[:, run]
        if coding.zero is None:
            return (codes - (headers & 0xFF)[:, run]) * (headers & ~0xFF).view(torch.float32)[:, run]
        return (values - coding.zero)[codes] * headers.view(torch.float32)[:, run]


def planned_bytes(module: Quantized, outputs: int, inputs: range) -> int:
    """Gives the packed size from the files' headers alone.

    With act-order, it assumes the worst of where a shard's cut falls.
    """
    size, scattered = module.group_size, module.scattered_groups()
    groups = min(scattered, len(inputs)) or (inputs.stop - 1) // size - inputs.start // size + 1
    runs = min(groups * ceil_div(size, MAX_RUN_LENGTH), groups + len(inputs) // MAX_RUN_LENGTH)
    if (together := module.groups_in_a_run()) > 1:
        cut = 2 * bool(inputs.start % size)
        return 4 * outputs * (ceil_div(groups, together) + 1 + cut + ceil_div(len(inputs) * module.bits, 32))
    ragged = runs if len(inputs) < (scattered - 1) * size or size * module.bits % 32 else 0
    lines = runs + ragged + ceil_div(len(inputs) * module.bits, 32)
    return 4 * (outputs * lines + (len(inputs) if scattered else 0))


class _Places:
    """Where everything lies in a panel.

    A lane holds one code, or padding. A place is an input's index in sorted order.
    """

    def __init__(self, runs: tuple[int, ...], bits: int) -> None:
        lengths, in_word = np.array(runs), 32 // bits
        words = ceil_div(lengths, in_word)
        self.lines = int(words.sum()) + len(runs)
        self.header_lines = np.cumsum(words + 1) - words - 1
        self.code_lines = np.delete(np.arange(self.lines), self.header_lines)
        self.run = np.arange(len(runs)).repeat(lengths)
        self.within = np.arange(len(self.run)) - (np.cumsum(lengths) - lengths)[self.run]
        self.lane = (np.cumsum(words) - words)[self.run] * in_word + self.within
        # Padding repeats some code, and meets activations of zero.
        self.place_of_lane = np.zeros(len(self.code_lines) * in_word, np.int32)
        self.place_of_lane[self.lane] = np.arange(len(self.lane))


places_of = lru_cache(maxsize=16)(_Places)


@lru_cache(maxsize=64)
def _gathers(runs: tuple[int, ...], coding: Coding, device: torch.device) -> list[torch.Tensor]:
    places = places_of(runs, coding.bits)
    word, index = np.divmod(places.lane, 32 // coding.bits)
    scale = 4 * places.run + places.within // coding.fp4_group if coding.fp4_group else places.run
    arrays = (places.code_lines[word], 8 * (index % 4) + 4 * (index // 4), scale, places.header_lines)
    return [
        *(torch.tensor(array, dtype=torch.int32, device=device) for array in arrays),
        coding.values().to(device),
    ]
