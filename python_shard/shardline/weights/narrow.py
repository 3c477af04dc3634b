"""Integer codes of 2 or 3 bits, kept at that width in superblocks."""

from dataclasses import dataclass

import numpy as np

from shardline.arithmetic import ceil_div
from shardline.weights.quantized import Indexes, Quantized
from shardline.weights.superblocks import (
    MAX_UNITS,
    UNIT,
    Factors,
    SuperblockCoding,
    SuperblockLayout,
    SuperblockQuantized,
    UnitTile,
)


@dataclass(eq=False)
class Narrow(SuperblockQuantized):
    """Each group is padded to whole units, and has superblocks of its own."""

    module: Quantized
    bits: int

    def layout(self, inputs: range) -> SuperblockLayout:
        return self._layout(_Lanes(self.module.groups(inputs)))

    def planned_bytes(self, outputs: int, inputs: range) -> int:
        """Act-order's groups are as large as they would be in order."""
        in_order = np.arange(inputs.start, inputs.stop, dtype=np.int32) // self.module.group_size
        lines = self._layout(_Lanes(in_order)).shape(outputs)[1]
        return 4 * (outputs * lines + (len(inputs) if self.module.scattered_groups() else 0))

    def read(self, outputs: range, inputs: range) -> UnitTile:
        lanes = _Lanes(self.module.groups(inputs))
        first = int(lanes.groups[0])
        tile = self.module.read(outputs, inputs, range(first, int(lanes.groups[-1]) + 1))
        zeros = np.uint32(self.module.coding().zero or 0) if tile.zeros is None else tile.zeros
        factors = (np.ascontiguousarray(tile.scales).view(np.uint32) + 0x80) >> 8 << 8 | zeros
        # Padding repeats some code, and meets activations of zero.
        codes = tile.codes.take(lanes.sources, axis=1).reshape(len(outputs), -1, UNIT)
        return UnitTile(factors[:, lanes.groups - first], codes=codes)

    def _layout(self, lanes: "_Lanes") -> SuperblockLayout:
        coding = SuperblockCoding(self.bits, Factors.SCALE_AND_ZERO_POINT, scale_base=1.0)
        return SuperblockLayout.of(coding, tuple(lanes.sizes.tolist()), lanes.sources)


class _Lanes:
    def __init__(self, group_of_input: Indexes) -> None:
        present, counts = np.unique(group_of_input, return_counts=True)
        units = ceil_div(counts, UNIT)
        padding = units * UNIT - counts
        # This has each lane's input, or -1.
        self.sources = np.full(units.sum() * UNIT, -1, np.int32)
        lanes = np.arange(len(group_of_input)) + (np.cumsum(padding) - padding).repeat(counts)
        self.sources[lanes] = np.argsort(group_of_input, kind="stable")
        # These have each superblock's group, and its count of units.
        superblocks = ceil_div(units, MAX_UNITS)
        self.groups = present.repeat(superblocks)
        self.sizes = np.full(len(self.groups), MAX_UNITS)
        self.sizes[np.cumsum(superblocks) - 1] = (units - 1) % MAX_UNITS + 1


def narrowed(module: Quantized, bits: int, inputs: range, all_inputs: int) -> Narrow | Quantized:
    """Where groups are small, or act-order scatters them over the shards, padding would undo the gain."""
    has_whole_units = module.group_size % UNIT == 0 or module.group_size >= all_inputs
    is_scattered = module.scattered_groups() and len(inputs) < all_inputs
    return Narrow(module.tensor, module, bits) if has_whole_units and not is_scattered else module
