"""Reads weights into the layouts that the kernels multiply from."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.native.library import Machine
from shardline.weights.handles import Buffer, Matrix, PackedLayout, Vector, Weight
from shardline.weights.packed import GROUP
from shardline.weights.storage import ArraySpec, allocate, bytes_of, carve, submatrices_of, zero_pages
from shardline.weights.superblocks import Grid, SuperblockLayout

# Each holds a few pieces of weights, in memory that the workspace will need only later.
MAX_LOADERS = 4


@dataclass(frozen=True, slots=True)
class Packed:
    """Some outputs of a matrix, as the first arguments of a matmul or a look-up."""

    first: int
    outputs: int
    arrays: Sequence[Tensor]
    numbers: Sequence[float] = ()
    # The names of the ops that read this layout end in this.
    op_suffix: str = ""

    @property
    def is_quantized(self) -> bool:
        return bool(self.numbers)

    @staticmethod
    def quantized(first: int, outputs: int, panels: Tensor, layout: PackedLayout) -> "Packed":
        if isinstance(layout, SuperblockLayout):
            return Packed(first, outputs, *_superblock_arguments(panels, layout), "_superblocks")
        arrays = [panels.flatten(1), torch.tensor([layout.runs], dtype=torch.int32)]
        coding = layout.coding
        if layout.order is not None:
            arrays.append(torch.from_numpy(layout.order)[None])
        zero = -1 if coding.zero is None else coding.zero
        return Packed(
            first, outputs, arrays, [coding.bits, coding.code_type, zero, *coding.table], "_quantized"
        )


def _superblock_arguments(panels: Tensor, layout: SuperblockLayout) -> tuple[list[Tensor], list[float]]:
    """`Matrix::take` in `kernels/src/ops/superblocks/mod.rs` lists them."""
    coding, grid = layout.coding, layout.coding.grid
    arrays = [panels.flatten(1), torch.tensor([layout.sizes], dtype=torch.int32)]
    if grid:
        arrays.append(_entries(grid))
    if layout.sources is not None:
        arrays.append(torch.from_numpy(layout.sources)[None])
    numbers: list[float] = [coding.factors, coding.groups, coding.scale_bits, coding.offset_bits]
    numbers += [coding.scale_base, coding.scale_step, coding.bits, coding.zero]
    numbers += [grid.width, grid.index_bits, grid.signs] if grid else [0, 0, 0]
    return arrays, [*numbers, len(coding.table), *coding.table]


@cache
def _entries(grid: Grid) -> Tensor:
    return torch.frombuffer(bytearray(grid.entries), dtype=torch.int32).clone()[None]


def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
    """Gives the packed shape of dense weights, as `kernels/src/ops/matrix.rs` lays them out."""
    return ceil_div(outputs, GROUP), GROUP * (inputs + inputs % 2)


def unpack_dense(packed: Tensor, outputs: int, inputs: int, panel_outputs: int) -> Tensor:
    """Gives `[outputs, inputs]`, on the device that the packed weights are on."""
    # In bfloat16, two neighbouring inputs lie side by side.
    together, padded_inputs = 2 if packed.dtype == torch.bfloat16 else 1, packed.shape[1] // GROUP
    panels = packed.view(-1, padded_inputs // together, panel_outputs, together)
    return panels.transpose(1, 2).reshape(-1, padded_inputs)[:outputs, :inputs].contiguous()


class Store:
    changes_arrays = False

    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._machine, self.dtype = machine, dtype
        self.layout, self.compute_dtype = machine.isa, torch.float32
        self.vectors: dict[Vector, Tensor] = {}
        self.matrices: dict[Matrix, list[Packed]] = {}

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        plans = {weight: self.array_specs(weight) for weight in weights if isinstance(weight, Matrix)}
        sizes = [bytes_of(specs) for specs in plans.values()]
        # All weights lie in one run of huge pages, which a step reads from end to end.
        memories = iter(zero_pages(sum(sizes), torch.uint8, huge=True).split(sizes) if sizes else ())
        arrays = {matrix: carve(next(memories), specs) for matrix, specs in plans.items()}
        own = threading.local()

        def read(weight: Weight) -> Weight:
            if isinstance(weight, Buffer):
                self.vectors[weight] = allocate(weight, self.dtype, torch.device("cpu"))
                return weight
            if isinstance(weight, Vector):
                self.vectors[weight] = weight.load()[None]
                return weight
            own.machine = getattr(own, "machine", None) or Machine(self.layout, 1)
            for spec, array in zip(plans[weight], arrays[weight], strict=True):
                self.fill(spec, array, own.machine)
            self.hold(weight, plans.pop(weight), arrays.pop(weight))
            return weight

        # Reading, quantizing and packing all release the interpreter's lock. A failure cancels the rest.
        with ThreadPoolExecutor(min(self._machine.threads, MAX_LOADERS)) as loaders:
            for weight in loaders.map(read, weights):
                advance(weight.bytes(self.dtype))

    def array_specs(self, matrix: Matrix) -> list[ArraySpec]:
        return [
            ArraySpec(submatrix, submatrix.layout.shape(submatrix.outputs), torch.int32)
            if submatrix.layout
            else ArraySpec(
                submatrix, packed_shape(submatrix.outputs, matrix.inputs), matrix.kept_as(self.dtype)
            )
            for submatrix in submatrices_of(matrix, by_head=True)
        ]

    def fill(self, spec: ArraySpec, array: Tensor, machine: Machine | None = None) -> None:
        if spec.submatrix.layout:
            spec.submatrix.pack(array)
            return
        for output, first_input, piece in spec.submatrix.pieces(array.dtype):
            (machine or self._machine).run_once(
                "pack", [array, piece], [output, first_input], rows=len(piece)
            )

    def hold(self, matrix: Matrix, specs: Sequence[ArraySpec], arrays: Sequence[Tensor]) -> None:
        self.matrices[matrix] = [
            Packed.quantized(submatrix.first, submatrix.outputs, array, submatrix.layout)
            if submatrix.layout
            else Packed(submatrix.first, submatrix.outputs, [array])
            for submatrix, array in zip((spec.submatrix for spec in specs), arrays, strict=True)
        ]

    def drop(self, matrix: Matrix) -> None:
        del self.matrices[matrix]
