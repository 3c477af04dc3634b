"""What the kernels need to know of stored weights.

The weights are the reference back end's own, so any op can be left to that at no cost in memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import Card, tile_of
from shardline.backends.triton.kernels import matmuls, superblocks
from shardline.weights.packed import PANEL, Layout
from shardline.weights.quantized import CodeType, Coding, Indexes
from shardline.weights.superblocks import MAX_UNITS, UNIT, SuperblockCoding, SuperblockLayout
from shardline.weights.torch_matrix import Dense, Packed, StoredMatrix

# A chunk is four words of 4-bit codes, whose order `kernels.packed.nibbles_of` changes.
CHUNK = 32
WORDS_AT_ONCE = 1 << 20
UNITS_IN_A_RUN = 2


@dataclass(frozen=True, slots=True)
class Kind:
    """Submatrices of one kind can share a launch."""

    first: int
    outputs: int
    inputs: int
    dtype: torch.dtype
    coding: Coding | SuperblockCoding | None = None
    # Each run is decoded into this many lanes.
    run: int = 0
    # This says whether runs differ, so that the kernels must look up where each one starts.
    ragged: bool = False
    # This says whether activations must be put into the lanes' order.
    arranged: bool = False
    quads: bool = False

    @property
    def is_fp8(self) -> bool:
        return isinstance(self.coding, Coding) and self.coding.code_type is CodeType.FP8

    @property
    def is_intricate(self) -> bool:
        """Says whether decoding takes many registers, as for a grid or for a small float."""
        if isinstance(self.coding, SuperblockCoding):
            return self.coding.grid is not None
        return self.is_fp8 or bool(self.coding and self.coding.fp4_group)

    @property
    def settings(self) -> dict[str, object]:
        unset: dict[str, object] = dict.fromkeys(["BITS", "CODE_TYPE", "ZERO", "QUADS", "SUPERBLOCKS"])
        if (coding := self.coding) is None:
            return unset
        packed = unset | {"BITS": coding.bits, "RUN": self.run}
        if isinstance(coding, SuperblockCoding):
            return packed | {
                "CODE_TYPE": int(CodeType.INTEGER),
                "SUPERBLOCKS": superblocks.Constants.of(coding),
            }
        return packed | {"CODE_TYPE": int(coding.code_type), "ZERO": coding.zero, "QUADS": self.quads}


@dataclass(frozen=True, slots=True)
class DeviceSubmatrix:
    """Neighbouring outputs of a matrix that share a layout, as the kernels' arguments."""

    kind: Kind
    weights: Tensor
    runs: int = 1
    lines: int = 0
    starts: Tensor | None = None
    # This has each lane's input, or -1.
    sources: Tensor | None = None
    # This has each code's value or, unless the codes index a table, what `kernels.common.count_to` reads.
    table: Tensor | None = None


@dataclass(frozen=True)
class ExpertSubmatrices:
    """The submatrices of one kind among a layer's experts. `kernels.matmuls.matmul` reads `places`."""

    first: DeviceSubmatrix
    places: Tensor
    max_runs: int
    # This has a row for each expert, from the kind's first output on.
    biases: Tensor | None


def device_submatrices(matrix: StoredMatrix, inputs: int, card: Card) -> list[DeviceSubmatrix]:
    """This may reorder codes in place, so it is called once for each matrix."""
    found: list[DeviceSubmatrix] = []
    for submatrix in matrix.submatrices:
        first = sum(each.kind.outputs for each in found)
        if isinstance(submatrix, Dense):
            weights = submatrix.weights
            found.append(DeviceSubmatrix(Kind(first, len(weights), inputs, weights.dtype), weights))
        elif isinstance(submatrix.layout, SuperblockLayout):
            found.append(_from_superblocks(submatrix, submatrix.layout, first, inputs))
        else:
            found.append(_from_packed(submatrix, first, inputs, card.deals_quads))
    return found


def group_experts(
    experts: Sequence[Sequence[DeviceSubmatrix]], biases: Tensor | None
) -> list[ExpertSubmatrices]:
    by_kind: defaultdict[Kind, dict[int, DeviceSubmatrix]] = defaultdict(dict)
    for expert, submatrices in enumerate(experts):
        for submatrix in submatrices:
            by_kind[submatrix.kind][expert] = submatrix
    groups = []
    for members in by_kind.values():
        first = next(iter(members.values()))
        places = [[0] * matmuls.FIELDS.value] * len(experts)
        for expert, submatrix in members.items():
            arrays = (
                (submatrix.weights, first.weights),
                (submatrix.starts, first.starts),
                (submatrix.sources, first.sources),
            )
            places[expert] = [*(_distance(*pair) for pair in arrays), submatrix.runs, submatrix.lines]
        max_runs = max(submatrix.runs for submatrix in members.values())
        kind_biases = None if biases is None else biases[:, first.kind.first :]
        groups.append(
            ExpertSubmatrices(first, torch.tensor(places, device=first.weights.device), max_runs, kind_biases)
        )
    return groups


def _distance(array: Tensor | None, origin: Tensor | None) -> int:
    if array is None or origin is None:
        return 0
    distance, rest = divmod(array.data_ptr() - origin.data_ptr(), matmuls.ALIGNMENT.value * array.itemsize)
    assert rest == 0, "torch aligns what it allocates to 64 bytes or more"
    return int(distance)


def _from_packed(submatrix: Packed, first: int, inputs: int, quads: bool) -> DeviceSubmatrix:
    layout, panels = submatrix.layout, submatrix.panels
    assert isinstance(layout, Layout)
    coding, run = layout.coding, tile_of(max(layout.runs), CHUNK)
    ragged = min(layout.runs) < run
    # FP4's codes cannot be put in the lanes' order, since they would leave their groups.
    arranged = ragged or layout.order is not None or bool(coding.fp4_group)
    kind = Kind(first, submatrix.outputs, inputs, panels.dtype, coding, run, ragged, arranged, quads)
    starts = sources = None
    if ragged:
        starts = _starts(layout.runs, coding.bits, panels.device)
    if kind.arranged:
        sources = _sources_in_order(layout.runs, kind, panels.device)
        if submatrix.order is not None:
            sources = torch.where(sources < 0, sources, submatrix.order[sources.clamp(min=0)])
    elif coding.bits == 4:
        _put_in_lane_order(submatrix, kind)
    table = _table(coding, panels.device)
    return DeviceSubmatrix(kind, panels, len(layout.runs), panels.shape[1], starts, sources, table)


def _from_superblocks(
    submatrix: Packed, layout: SuperblockLayout, first: int, inputs: int
) -> DeviceSubmatrix:
    panels, run = submatrix.panels, UNITS_IN_A_RUN * UNIT
    runs = ceil_div(sum(layout.sizes), UNITS_IN_A_RUN)
    ragged = min(layout.sizes) < MAX_UNITS
    arranged = layout.sources is not None or runs * run != inputs
    kind = Kind(first, submatrix.outputs, inputs, panels.dtype, layout.coding, run, ragged, arranged)
    starts = sources = None
    if ragged:
        # A run that overhangs reads the last unit again, and meets activations of zero.
        places = layout.unit_places()
        padded = np.pad(places, [(0, -len(places) % UNITS_IN_A_RUN), (0, 0)], "edge")
        starts = _shared(padded.tobytes(), panels.device)
    if arranged:
        lanes = np.arange(inputs, dtype=np.int32) if layout.sources is None else layout.sources
        sources = _shared(np.pad(lanes, (0, -len(lanes) % run), constant_values=-1).tobytes(), panels.device)
    table = _superblock_table(layout.coding, panels.device)
    return DeviceSubmatrix(kind, panels, runs, panels.shape[1], starts, sources, table)


@lru_cache(maxsize=16)
def _shared(integers: bytes, device: torch.device) -> Tensor:
    """Thousands of experts may be alike, so they share one copy of these."""
    return torch.frombuffer(bytearray(integers), dtype=torch.int32).to(device, copy=True)


@lru_cache(maxsize=32)
def _superblock_table(coding: SuperblockCoding, device: torch.device) -> Tensor:
    entries = np.frombuffer(coding.grid.entries if coding.grid else b"", np.uint16)
    return torch.tensor([*range(superblocks.ENTRIES.value), *entries], dtype=torch.int32, device=device)


@lru_cache(maxsize=16)
def _starts(runs: tuple[int, ...], bits: int, device: torch.device) -> Tensor:
    """Experts share this and the next, too."""
    words = ceil_div(np.array(runs) * bits, 32)
    return torch.from_numpy(np.cumsum([0, *(words + 1)], dtype=np.int32)).to(device, copy=True)


@lru_cache(maxsize=16)
def _sources_in_order(runs: tuple[int, ...], kind: Kind, device: torch.device) -> Tensor:
    """Gives each lane's place among the inputs as they are sorted by group, or -1."""
    assert kind.coding
    lengths = np.array(runs)[:, None]
    within = _place_of_lane(kind.run, kind.quads) if kind.coding.bits == 4 else np.arange(kind.run)
    places = np.where(within < lengths, lengths.cumsum(0) - lengths + within, -1)
    return torch.from_numpy(places.flatten().astype(np.int32)).to(device, copy=True)


def _place_of_lane(lanes: int, quads: bool) -> Indexes:
    """Gives which of a run's 4-bit codes the kernels decode into each lane."""
    together = 2 if quads else 1
    shape = (lanes // CHUNK, 4 // together, 4, together, 2)
    chunk, turn, word, pair, half = np.unravel_index(np.arange(lanes), shape)
    nibble = turn * together + pair + 4 * half
    places: Indexes = (CHUNK * chunk + 8 * word + nibble // 2 + 4 * (nibble % 2)).astype(np.int32)
    return places


def _put_in_lane_order(submatrix: Packed, kind: Kind) -> None:
    """Activations can then be read as they lie. To the reference, it is one more order of the inputs."""
    panels = submatrix.panels
    order, submatrix.order = _lane_order(kind.inputs, kind.quads, panels.device)
    assert isinstance(submatrix.layout, Layout)
    submatrix.layout = replace(submatrix.layout, order=order)
    index = torch.arange(8, dtype=torch.int32, device=panels.device)[:, None]
    shifts = 8 * (index % 4) + 4 * (index // 4)
    for some in panels.split(max(1, WORDS_AT_ONCE // panels[0].numel())):
        words = some.view(len(some), -1, kind.run // 8 + 1, PANEL)[:, :, 1:]
        codes = (words[..., None, :] >> shifts & 15).reshape(-1, CHUNK, PANEL)[:, submatrix.order[:CHUNK]]
        words.copy_((codes.reshape(-1, 8, PANEL) << shifts).sum(1, dtype=torch.int32).view(words.shape))


@lru_cache(maxsize=16)
def _lane_order(inputs: int, quads: bool, device: torch.device) -> tuple[Indexes, Tensor]:
    order = _place_of_lane(inputs, quads).argsort().astype(np.int32)
    return order, torch.from_numpy(order).to(device)


@lru_cache(maxsize=16)
def _table(coding: Coding, device: torch.device) -> Tensor:
    if coding.code_type is CodeType.TABLE:
        return (coding.values() - (coding.zero or 0)).to(device, torch.float32)
    return torch.arange(CHUNK, dtype=torch.int32, device=device)
