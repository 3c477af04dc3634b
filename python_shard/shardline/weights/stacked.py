"""Lets experts that share a tensor be asked for as modules of their own: `{at}.{expert}.{name}`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from shardline.arithmetic import ceil_div
from shardline.weights.formats.scaled import SCALE_TYPES
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import Alternate, Excerpt, Flattened, RepeatedRows, Reshaped, Transposed
from shardline.weights.tensor_index import FLOATS, TensorIndex

# This many inputs share a scale.
MXFP4_BLOCK_SIZE = 32
# These are the names of a quantized stack's scales, and of a module's.
SCALE_ROLES = {"_scale_inv": "weight_scale_inv", "_scale": "weight_scale"}


@dataclass(frozen=True)
class Stacked:
    """One kind of module of all experts. With two names, each expert has both modules' outputs."""

    tensor_index: TensorIndex
    at: str
    # This is the name of the tensor of all.
    stack: str
    names: Sequence[str]
    experts: int
    outputs: int
    inputs: int
    # This says whether the two modules take turns output by output, or one follows the other.
    interleaved: bool = False

    @property
    def is_transposed(self) -> bool:
        sides = (len(self.names) * self.outputs, self.inputs)
        return sides[::-1] == self.tensor_index.shape(self.stack)[1:] != sides

    @property
    def has_scales(self) -> bool:
        stored = self.tensor_index.tensors.get(self.stack)
        return stored is not None and stored.dtype.itemsize == 1

    def split_scaled(self, transposed: bool, tile_sizes: Sequence[int]) -> None:
        """Splits FP8 weights, or pairs of FP4 ones, and their scales: by tile, by output or by expert."""
        rows, tensors = len(self.names) * self.outputs, self.tensor_index.tensors
        is_fp4 = self.stack in tensors and tensors[self.stack].dtype == torch.int8
        sides = (rows, self.inputs // 2 if is_fp4 else self.inputs)
        suffix = next((each for each in SCALE_ROLES if f"{self.stack}{each}" in tensors), "_scale_inv")
        stored = self.tensor_index.shape(f"{self.stack}{suffix}")[1:]
        grid = (*stored, 1, 1)[:2]
        tiles = grid[transposed] or 1
        # As in any module, the config's tile comes first. Else there is one for each output, module or
        # expert.
        heights = (*tile_sizes, max(1, rows // tiles))
        height = next((each for each in heights if ceil_div(rows, each) == tiles), 0)
        roles = ["weight", SCALE_ROLES[suffix]]
        codes = self._find("", sides[::-1] if transposed else sides, roles, (torch.float8_e4m3fn, torch.int8))
        scales = self._find(suffix, stored if height and len(stored) < 3 else (rows, 1), roles, SCALE_TYPES)
        if not (codes and scales):
            return
        if len(stored) < 2:
            scales = Reshaped(scales.name, (self.experts, *grid), scales)
        for expert in range(self.experts):
            own_codes, own_scales = (_of_expert(each, expert, transposed) for each in (codes, scales))
            # With a scale for each output, the two modules can part anywhere.
            by_output = RepeatedRows(scales.name, (rows, own_scales.shape[1]), own_scales, height)
            self._split_one(own_codes, expert, "weight", by_column=False)
            self._split_one(by_output, expert, SCALE_ROLES[suffix], by_column=False)

    def split_dense(self, transposed: bool) -> None:
        sides = (len(self.names) * self.outputs, self.inputs)
        if transposed:
            sides = sides[::-1]
        if tensor := self._find("", sides, ["weight"]):
            self._split(tensor, "weight", by_column=transposed)

    def split_biases(self) -> None:
        if tensor := self._find("_bias", (len(self.names) * self.outputs,), ["bias"]):
            self._split(tensor, "bias", by_column=True)

    def split_mxfp4(self) -> None:
        """Splits gpt-oss's own MXFP4 tensors, and gives the pieces compressed-tensors' names."""
        grid = (len(self.names) * self.outputs, self.inputs // MXFP4_BLOCK_SIZE)
        roles = ["weight", "weight_packed"]
        blocks = self._find("_blocks", (*grid, MXFP4_BLOCK_SIZE // 2), roles, [torch.uint8])
        scales = self._find("_scales", grid, roles, [torch.uint8])
        if blocks and scales:
            codes = Flattened(blocks.name, (self.experts, grid[0], self.inputs // 2), blocks)
            self._split(codes, "weight_packed", by_column=False)
            self._split(scales, "weight_scale", by_column=False)

    def _find(
        self,
        suffix: str,
        sides: tuple[int, ...],
        roles: Sequence[str],
        dtypes: Collection[torch.dtype] = FLOATS,
    ) -> StoredTensor | None:
        name = f"{self.stack}{suffix}"
        if tensor := self.tensor_index.find(name, (self.experts, *sides), dtypes):
            self.tensor_index.stacks.add(name)
            return tensor
        # Its own problem has been noted, and would be buried under those of its pieces.
        modules = (f"{self.at}.{expert}.{each}" for expert in range(self.experts) for each in self.names)
        self.tensor_index.excuse(f"{module}.{role}" for module in modules for role in roles)
        return None

    def _split(self, tensor: StoredTensor, role: str, by_column: bool) -> None:
        for expert in range(self.experts):
            self._split_one(_of_expert(tensor, expert), expert, role, by_column)

    def _split_one(self, both: StoredTensor, expert: int, role: str, by_column: bool) -> None:
        own = (*both.shape[:-1], self.outputs) if by_column else (self.outputs, both.shape[1])
        for index, module in enumerate(self.names):
            first = index * self.outputs
            self.tensor_index.tensors[f"{self.at}.{expert}.{module}.{role}"] = (
                Alternate(both.name, own, both, index, by_column)
                if self.interleaved and len(self.names) == 2
                else Excerpt(both.name, own, both, *((0, first) if by_column else (first, 0)))
            )


def _of_expert(stack: StoredTensor, expert: int, transposed: bool = False) -> StoredTensor:
    shape = stack.shape[1:]
    own = Excerpt(stack.name, shape, stack, expert * (shape[0] if len(shape) == 2 else 1))
    return Transposed(stack.name, shape[::-1], own) if transposed else own
