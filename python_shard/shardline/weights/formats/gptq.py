"""GPTQ: codes packed down the inputs, zero points across the outputs, and a group for each input."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardline.arithmetic import ceil_div
from shardline.weights.formats.module import (
    INDEXES,
    WORDS,
    Module,
    read_codes,
    read_floats,
    read_groups,
    read_words,
    unpack,
    words_for,
)
from shardline.weights.formats.quantization_config import QuantizationConfig
from shardline.weights.quantized import Bytes, CodeTile, Coding, Indexes, Packing, Quantized, StoredCodes
from shardline.weights.sources.source import StoredTensor

# This is what a word gains when each of its fields gains one.
ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(eq=False)
class Gptq(Quantized):
    stored_bits: int
    zeros: StoredTensor
    scales: StoredTensor
    group_index: StoredTensor | None
    quantization: QuantizationConfig

    def coding(self) -> Coding:
        return Coding(self.bits, 1 << self.stored_bits - 1 if self._symmetric else None)

    def stored_codes(self) -> StoredCodes | None:
        return StoredCodes(self.tensor, Packing.DOWN_COLUMNS) if self.stored_bits in (4, 8) else None

    def groups(self, inputs: range) -> Indexes:
        if self.group_index is None:
            return super().groups(inputs)
        return read_groups(self.group_index, inputs, self.scales.shape[0])

    def scattered_groups(self) -> int:
        return self.scales.shape[0] if self.group_index and self.quantization.act_order is not False else 0

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        return CodeTile(
            read_codes(self.tensor, outputs, inputs, self.stored_bits, down=True),
            read_floats(self.scales, groups, outputs).T,
            None if self._symmetric else self._read_zeros(groups, outputs).T,
        )

    def _read_zeros(self, groups: range, outputs: range) -> Bytes:
        bits = self.stored_bits
        words, kept = read_words(self.zeros, groups, outputs, bits, down=False)
        if self.quantization.plain_zeros:
            return unpack(words, bits)[:, kept]
        if bits == 3:
            return (unpack(words, bits)[:, kept] + 1) % 8
        # v1 subtracted from the whole word, so a zero of 0 borrowed from its neighbour.
        return unpack(words + ONES[bits], bits)[:, kept]

    @cached_property
    def _symmetric(self) -> bool:
        """If all zero points are equal they are the middle code, whichever version the config claims."""
        count, outputs = self.scales.shape
        fields = read_codes(self.zeros, range(count), range(outputs), self.stored_bits)
        middle = 1 << self.stored_bits - 1
        quantization = self.quantization
        if fields[0, 0] not in (middle - 1, middle) or np.any(fields != fields[0, 0]):
            return False
        if (fields[0, 0] == middle) != quantization.plain_zeros:
            stated, found = ("gptq_v2", "v1") if quantization.plain_zeros else ("gptq", "v2")
            quantization.contradict(
                "checkpoint_format", stated, f"`{self.zeros.name}` holds {found}'s zero points"
            )
        return True


def open_module(module: Module) -> Gptq | None:
    outputs, inputs = module.outputs, module.inputs
    rows = module.sides("qweight")[0]
    zero_words = module.sides("qzeros")[1]
    bits = max(
        (module.quantization.bits or 4, 4, 8, 3, 2),
        key=lambda bits: (rows == words_for(inputs, bits)) + (zero_words == words_for(outputs, bits)),
    )
    group_size = module.group_size(module.sides("scales")[0] or module.sides("qzeros")[0])
    groups = ceil_div(inputs, group_size)
    codes = module.find("qweight", (words_for(inputs, bits), outputs), WORDS)
    zeros = module.find("qzeros", (groups, words_for(outputs, bits)), WORDS)
    scales = module.find("scales", (groups, outputs))
    # Old exports leave it out, which they cannot have done with act-order.
    indexed = module.has("g_idx") or (module.quantization.act_order and groups > 1)
    index = module.find("g_idx", (inputs,), INDEXES) if indexed else None
    if not (codes and zeros and scales):
        return None
    module.quantization.compare(module.name, bits, group_size, inputs)
    return Gptq(codes, 8 if bits == 8 else 4, group_size, bits, zeros, scales, index, module.quantization)
