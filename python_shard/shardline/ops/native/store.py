"""Reads weights into the layouts that the kernels multiply from."""

import mmap
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.ops.native.library import Machine
from shardline.weights.handles import Matrix, Vector, Weight
from shardline.weights.packed import GROUP, Layout
from shardline.weights.segments import Room, bytes_of, carve, segments_of

# Each holds a few pieces of weights, in memory that the workspace will need only later.
MOST_LOADERS = 4


@dataclass(frozen=True, slots=True)
class Packed:
    """Some outputs of a matrix, as the first arguments of a product or a look-up."""

    first: int
    outputs: int
    arrays: Sequence[Tensor]
    numbers: Sequence[float] = ()

    @staticmethod
    def quantized(first: int, outputs: int, panels: Tensor, layout: Layout) -> "Packed":
        arrays, coding = [panels.flatten(1), torch.tensor([layout.runs], dtype=torch.int32)], layout.coding
        if layout.order is not None:
            arrays.append(torch.from_numpy(layout.order)[None])
        zero = -1 if coding.zero is None else coding.zero
        return Packed(first, outputs, arrays, [coding.bits, coding.meaning, zero, *coding.table])


def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
    """Of dense weights; see `kernels/src/ops/matrix.rs`."""
    return -(-outputs // GROUP), GROUP * (inputs + inputs % 2)


def zero_pages(count: int, dtype: torch.dtype, huge: bool) -> Tensor:
    """Zeros that take memory only as they are written."""
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A kernel built without huge pages refuses the advice.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


class Store:
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._machine, self.dtype = machine, dtype
        self.layout, self.compute_dtype = machine.isa, torch.float32
        self.vectors: dict[Vector, Tensor] = {}
        self.matrices: dict[Matrix, list[Packed]] = {}

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        plans = {weight: self.rooms(weight) for weight in weights if isinstance(weight, Matrix)}
        sizes = [bytes_of(rooms) for rooms in plans.values()]
        # One run of huge pages, which a step reads from end to end.
        memories = iter(zero_pages(sum(sizes), torch.uint8, huge=True).split(sizes) if sizes else ())
        places = {matrix: carve(next(memories), rooms) for matrix, rooms in plans.items()}
        own = threading.local()

        def read(weight: Weight) -> Weight:
            if isinstance(weight, Vector):
                self.vectors[weight] = weight.load()[None]
                return weight
            own.machine = getattr(own, "machine", None) or Machine(self.layout, 1)
            for room, place in zip(plans[weight], places[weight], strict=True):
                self.fill(room, place, own.machine)
            self.hold(weight, plans.pop(weight), places.pop(weight))
            return weight

        # Reading, rounding and packing all release the interpreter's lock. A failure cancels the rest.
        with ThreadPoolExecutor(min(self._machine.threads, MOST_LOADERS)) as loaders:
            for weight in loaders.map(read, weights):
                advance(weight.bytes(self.dtype))

    def rooms(self, matrix: Matrix) -> list[Room]:
        return [
            Room(segment, segment.layout.shape(segment.outputs), torch.int32)
            if segment.layout
            else Room(segment, packed_shape(segment.outputs, matrix.inputs), matrix.kept_as(self.dtype))
            for segment in segments_of(matrix, by_head=True)
        ]

    def fill(self, room: Room, place: Tensor, machine: Machine | None = None) -> None:
        if room.segment.layout:
            room.segment.pack(place)
            return
        for output, first_input, piece in room.segment.pieces(place.dtype):
            (machine or self._machine).run_once(
                "pack", [place, piece], [output, first_input], rows=len(piece)
            )

    def hold(self, matrix: Matrix, rooms: Sequence[Room], places: Sequence[Tensor]) -> None:
        self.matrices[matrix] = [
            Packed.quantized(segment.first, segment.outputs, place, segment.layout)
            if segment.layout
            else Packed(segment.first, segment.outputs, [place])
            for segment, place in zip((room.segment for room in rooms), places, strict=True)
        ]

    def drop(self, matrix: Matrix) -> None:
        del self.matrices[matrix]
