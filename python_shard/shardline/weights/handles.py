"""Handles describe a rank's weights and hold none. A back end reads each once and keeps the result."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from shardline.problems import Problem
from shardline.progress import PROGRESS
from shardline.weights.source import StoredTensor


@dataclass(frozen=True)
class Slice:
    """Some outputs and inputs of a tensor, which is `[outputs, inputs]` unless transposed."""

    tensor: StoredTensor
    outputs: range
    inputs: range
    transposed: bool = False

    def pieces(self, dtype: torch.dtype) -> Iterator[tuple[int, int, torch.Tensor]]:
        rows, columns = (self.inputs, self.outputs) if self.transposed else (self.outputs, self.inputs)
        for first, stored in self.tensor.read(rows, columns):
            piece = (stored.T if self.transposed else stored).to(dtype).contiguous()
            if not _is_finite(piece):
                raise self._not_finite(stored, dtype)
            PROGRESS.count += 1
            yield (0, first, piece) if self.transposed else (first, 0, piece)

    def _not_finite(self, stored: torch.Tensor, dtype: torch.dtype) -> Problem:
        name = self.tensor.name
        if stored.isfinite().all():
            message = f"`{name}` holds values too large for {str(dtype).removeprefix('torch.')}"
            return Problem("tensor", name, message, "Use `--dtype bfloat16` or `--dtype float32`")
        message = f"`{name}` in `{self.tensor.path.name}` holds NaN or infinite values"
        return Problem(
            "tensor", name, message, "The file is damaged, or was saved so: fetch or export it again"
        )


def _is_finite(values: torch.Tensor) -> bool:
    # Comparing bit patterns is several times faster than torch's `isfinite`.
    integer, sign = (torch.int32, 1 << 31) if values.dtype.itemsize == 4 else (torch.int16, 1 << 15)
    infinity = torch.tensor(torch.inf, dtype=values.dtype).view(integer).item()
    return bool((values.view(integer).numpy() & (sign - 1)).max() < infinity)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Slices with the same inputs, stacked by output."""

    slices: tuple[Slice, ...]
    outputs: int
    inputs: int

    def bytes(self, dtype: torch.dtype) -> int:
        return self.outputs * self.inputs * dtype.itemsize

    def pieces(self, dtype: torch.dtype) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Yields the first output, the first input and the `[outputs, inputs]` values of each piece."""
        stacked = 0
        for part in self.slices:
            for output, first_input, piece in part.pieces(dtype):
                yield stacked + output, first_input, piece
            stacked += len(part.outputs)


@dataclass(frozen=True, eq=False)
class Vector:
    """Slices of one row each, end to end. Vectors are small, and always kept in float32."""

    slices: tuple[Slice, ...]
    size: int

    def bytes(self, dtype: torch.dtype) -> int:
        return self.size * torch.float32.itemsize

    def load(self) -> torch.Tensor:
        return torch.cat([piece[0] for part in self.slices for _, _, piece in part.pieces(torch.float32)])


Weight = Matrix | Vector
