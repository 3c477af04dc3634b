"""Turns a checkpoint's own words into the packed layout, with torch ops, on whichever device they are."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.weights.packed import PANEL, Layout, places_of
from shardline.weights.quantized import Packing, StoredCodes


def ranges_of(stored: StoredCodes, bits: int, outputs: range, inputs: range) -> tuple[range, range]:
    """Gives the rows and columns of the stored tensor that hold these codes."""
    in_element = _codes_in_element(stored, bits)

    def elements(codes: range) -> range:
        return range(codes.start // in_element, ceil_div(codes.stop, in_element))

    if stored.packing is Packing.ALONG_ROWS:
        return outputs, elements(inputs)
    if stored.packing is Packing.DOWN_COLUMNS:
        return elements(inputs), outputs
    return inputs, elements(outputs)


def codes_of(stored: StoredCodes, bits: int, raw: Tensor, outputs: range, inputs: range) -> Tensor:
    """Takes what `ranges_of` names, and gives uint8 `[outputs, inputs]`."""
    in_element = _codes_in_element(stored, bits)
    if stored.packing is Packing.DOWN_COLUMNS:
        raw = raw.view(torch.int32).T.clone(memory_format=torch.contiguous_format)
    codes = raw.view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    if stored.packing is Packing.INTERLEAVED_OUTPUTS:
        in_order = codes.view(len(inputs), -1, 2, 4).permute(1, 3, 2, 0).flatten(0, 2)
        return in_order[outputs.start % in_element :][: len(outputs)]
    if stored.tensor.dtype == torch.int8:
        codes = codes ^ 0x80
    return codes[:, inputs.start % in_element :][:, : len(inputs)]


def write(layout: Layout, panels: Tensor, first: int, codes: Tensor, headers: Tensor) -> None:
    """Does what `Layout.write` does. `headers` is from `Layout.header_words`."""
    header_lines, code_lines, place_of_lane = _indexes(
        layout.runs, layout.coding.bits, panels.shape[1], panels.device
    )
    if layout.order is not None:
        # This waits for the card, but only act-order has it.
        codes = codes.index_select(1, torch.from_numpy(layout.order).to(codes.device))
    words = codes.index_select(1, place_of_lane).view(torch.int32)
    if layout.coding.bits == 4:
        words = words[:, ::2] | words[:, 1::2] << 4
    skipped, end = first % PANEL, first % PANEL + len(codes)
    lines = panels.new_zeros(end + -end % PANEL, panels.shape[1])  # [outputs, lines]
    lines[skipped:end].index_copy_(1, header_lines, headers).index_copy_(1, code_lines, words)
    new = lines.unflatten(0, (-1, PANEL)).mT
    panels[first // PANEL :][: len(new)].bitwise_or_(new)


def _codes_in_element(stored: StoredCodes, bits: int) -> int:
    return stored.tensor.dtype.itemsize * 8 // bits


@lru_cache(maxsize=16)
def _indexes(runs: tuple[int, ...], bits: int, lines: int, device: torch.device) -> list[Tensor]:
    """FP4's last line, with its factors, counts among the headers."""
    places = places_of(runs, bits)
    header_lines = np.concatenate([places.header_lines, np.arange(places.lines, lines)])
    arrays = (header_lines, places.code_lines, places.place_of_lane)
    return [torch.from_numpy(array.astype(np.int64)).to(device) for array in arrays]
