"""Lets experts that share a tensor be asked for as modules of their own: `{at}.{expert}.{name}`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import Alternate, Excerpt, Flattened
from shardline.weights.tensor_index import FLOATS, TensorIndex

# This many inputs share a scale.
MXFP4_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Stacked:
    """One kind of module of all experts. With two names, each expert has both modules' outputs."""

    tensor_index: TensorIndex
    at: str
    stack: str
    names: Sequence[str]
    experts: int
    outputs: int
    inputs: int
    # This says whether the two modules take turns output by output, or one follows the other.
    interleaved: bool = False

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
        name = f"{self.at}.{self.stack}{suffix}"
        if tensor := self.tensor_index.find(name, (self.experts, *sides), dtypes):
            self.tensor_index.stacks.add(name)
            return tensor
        # Its own problem has been noted, and would be buried under those of its pieces.
        modules = (f"{self.at}.{expert}.{each}" for expert in range(self.experts) for each in self.names)
        self.tensor_index.excuse(f"{module}.{role}" for module in modules for role in roles)
        return None

    def _split(self, tensor: StoredTensor, role: str, by_column: bool) -> None:
        both, name = tensor.shape[1:], tensor.name
        own = (*both[:-1], self.outputs) if by_column else (self.outputs, both[1])
        for expert in range(self.experts):
            whole = Excerpt(name, both, tensor, expert * (both[0] if len(both) == 2 else 1))
            for index, module in enumerate(self.names):
                first = index * self.outputs
                self.tensor_index.tensors[f"{self.at}.{expert}.{module}.{role}"] = (
                    Alternate(name, own, whole, index, by_column)
                    if self.interleaved and len(self.names) == 2
                    else Excerpt(name, own, whole, *((0, first) if by_column else (first, 0)))
                )
