"""bitsandbytes' nf4 and fp4: the flattened matrix as indexes into a table, with a scale for each block."""

import json
import math
from dataclasses import dataclass

import numpy as np
import torch

from shardline.arithmetic import ceil_div
from shardline.problems import Problem
from shardline.weights.formats.module import Module, read_floats
from shardline.weights.quantized import CodeTile, CodeType, Coding, Floats, Quantized
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import read_matrix
from shardline.weights.tensor_index import FLOATS

BLOCK_SIZES = (64, 32, 128, 256, 512, 1024, 2048, 4096)
NESTED_BLOCK_SIZE = 256


@dataclass(eq=False)
class FourBits(Quantized):
    """Blocks may run on from one row into the next, so a group is what both sizes are multiples of."""

    shape: tuple[int, int]
    block_size: int
    table: StoredTensor
    scales: StoredTensor
    state: StoredTensor
    # With double quantization, these are the scales' own table and scales.
    nested: tuple[StoredTensor, StoredTensor] | None

    def coding(self) -> Coding:
        return Coding(4, 0, CodeType.TABLE, tuple(read_floats(self.table, range(1), range(16))[0].tolist()))

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        width = self.shape[1]
        per_element = 2 * self.tensor.dtype.itemsize
        start, end = outputs.start * width, outputs.stop * width
        elements = range(start // per_element, ceil_div(end, per_element))
        pairs = read_matrix(self.tensor, elements).view(torch.uint8).numpy().ravel().astype(np.uint16)
        # The earlier value is in the high nibble.
        flat = ((pairs >> 4 | pairs << 8) & 0x0F0F).view(np.uint8)[start % per_element :]
        codes = flat[: end - start].reshape(-1, width)[:, inputs.start : inputs.stop]
        firsts = (
            np.arange(start, end, width)[:, None] + np.arange(groups.start, groups.stop) * self.group_size
        )
        blocks = firsts // self.block_size
        wanted = range(blocks[0, 0], blocks[-1, -1] + 1)
        return CodeTile(codes, self._read_scales(wanted)[blocks - wanted.start])

    def _read_scales(self, blocks: range) -> Floats:
        offset = self._checked_offset()
        if self.nested is None:
            return read_floats(self.scales, range(1), blocks).ravel()
        table, scales = (read_floats(tensor, range(1), range(*tensor.shape))[0] for tensor in self.nested)
        codes = read_matrix(self.scales, range(1), blocks)[0].numpy()
        values: Floats = table[codes] * scales[np.arange(blocks.start, blocks.stop) // NESTED_BLOCK_SIZE]
        return values + np.float32(offset)

    def _checked_offset(self) -> float:
        """The flattened weight hides its shape, so only this JSON can show that it is the wrong one."""
        name = self.state.name
        try:
            state = json.loads(read_matrix(self.state).numpy().tobytes())
            stated = (*state["shape"], state["blocksize"], state.get("nested_blocksize", NESTED_BLOCK_SIZE))
            offset = float(state["nested_offset"]) if self.nested else 0.0
        except (ValueError, KeyError, TypeError) as error:
            raise Problem("tensor", name, f"`{name}` is damaged: {type(error).__name__}: {error}") from error
        if stated != (expected := (*self.shape, self.block_size, NESTED_BLOCK_SIZE)):
            message = f"`{name}` gives the shape and block sizes as {list(stated)}, not {list(expected)}"
            raise Problem("tensor", name, message, "`config.json` may be another model's")
        return offset


def open_four_bits(module: Module) -> FourBits | None:
    count = module.outputs * module.inputs
    stored = module.peek("weight")
    absmax = module.peek("weight.absmax")
    # For FSDP's sake, the bytes may be stored under a float type.
    per_element = 2 * (stored.dtype.itemsize if stored else 1)
    codes = module.find("weight", (ceil_div(count, per_element), 1), (torch.uint8, *FLOATS))
    block_size = max(
        BLOCK_SIZES, key=lambda size: absmax is not None and absmax.shape == (ceil_div(count, size),)
    )
    blocks = ceil_div(count, block_size)
    scales = module.find("weight.absmax", (blocks,), (torch.float32, torch.uint8))
    table = module.find("weight.quant_map", (16,))
    state_name = max((f"weight.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")), key=module.has)
    state = module.find(state_name, None, (torch.uint8,))
    nested = None
    if scales and scales.dtype == torch.uint8:
        nested_table = module.find("weight.nested_quant_map", (256,))
        nested_scales = module.find("weight.nested_absmax", (ceil_div(blocks, NESTED_BLOCK_SIZE),))
        nested = (nested_table, nested_scales) if nested_table and nested_scales else None
    if not (codes and scales and table and state):
        return None
    shape = (module.outputs, module.inputs)
    return FourBits(
        codes, 4, math.gcd(block_size, module.inputs), shape, block_size, table, scales, state, nested
    )
