"""AWQ's two layouts, which share GPTQ's tensor names but not their shapes."""

from dataclasses import dataclass

from shardline.arithmetic import ceil_div
from shardline.weights.formats.module import (
    WORDS,
    Module,
    read_codes,
    read_floats,
    read_words,
    unpack,
    words_for,
)
from shardline.weights.quantized import Bytes, CodeTile, Coding, Packing, Quantized, StoredCodes
from shardline.weights.sources.source import StoredTensor

BITS = 4


@dataclass(eq=False)
class Gemv(Quantized):
    zeros: StoredTensor
    scales: StoredTensor

    def coding(self) -> Coding:
        return Coding(BITS, None)

    def stored_codes(self) -> StoredCodes:
        return StoredCodes(self.tensor, Packing.ALONG_ROWS)

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        return CodeTile(
            read_codes(self.tensor, outputs, inputs, BITS),
            read_floats(self.scales, outputs, groups),
            read_codes(self.zeros, outputs, groups, BITS),
        )


class Gemm(Gemv):
    def stored_codes(self) -> StoredCodes:
        return StoredCodes(self.tensor, Packing.INTERLEAVED_OUTPUTS)

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        return CodeTile(
            _read_interleaved(self.tensor, inputs, outputs),
            read_floats(self.scales, groups, outputs).T,
            _read_interleaved(self.zeros, groups, outputs),
        )


def _read_interleaved(tensor: StoredTensor, rows: range, outputs: range) -> Bytes:
    """Gives codes as `[outputs, rows]`. A word holds four even outputs and then the four odd ones."""
    words, kept = read_words(tensor, rows, outputs, BITS, down=False)
    codes = unpack(words, BITS).reshape(len(rows), -1, 2, 4)
    return codes.transpose(1, 3, 2, 0).reshape(-1, len(rows))[kept]


def is_awq(module: Module) -> bool:
    """Judges a module by its `qweight`. Where that is missing or fits no layout, the config decides."""
    rows, columns = module.sides("qweight")
    if _is_gemv(module) or (rows, 8 * columns) == (module.inputs, module.outputs):
        return True
    if columns == module.outputs and rows < module.inputs:
        return False
    return module.quantization.method == "awq"


def _is_gemv(module: Module) -> bool:
    """GEMV's three tensors all have a row for each output.

    Two suffice, so that a missing one can be named.
    """
    return [module.sides(role)[0] for role in ("qweight", "qzeros", "scales")].count(module.outputs) >= 2


def open_module(module: Module) -> Gemv | None:
    outputs, inputs = module.outputs, module.inputs
    if _is_gemv(module):
        # Groups are padded, so their number does not show. The padded width does differ between sizes.
        sizes = [*(min(size, inputs) for size in module.quantization.group_sizes), 128, 64, 32]
        size = max(sizes, key=lambda size: _zero_words(inputs, size) == module.sides("qzeros")[1])
        layout, words = Gemv, _zero_words(inputs, size)
        shapes = (outputs, words_for(inputs, BITS)), (outputs, words), (outputs, 8 * words)
    else:
        size = module.group_size(module.sides("scales")[0] or module.sides("qzeros")[0])
        layout = Gemm
        groups = ceil_div(inputs, size)
        words = words_for(outputs, BITS)
        shapes = (inputs, words), (groups, words), (groups, outputs)
    codes = module.find("qweight", shapes[0], WORDS)
    zeros = module.find("qzeros", shapes[1], WORDS)
    scales = module.find("scales", shapes[2])
    if not (codes and zeros and scales):
        return None
    module.quantization.compare(module.name, BITS, size, inputs)
    return layout(codes, BITS, size, zeros, scales)


def _zero_words(inputs: int, group_size: int) -> int:
    multiple = max(1, 128 // group_size)
    return ceil_div(words_for(ceil_div(inputs, group_size), BITS), multiple) * multiple
