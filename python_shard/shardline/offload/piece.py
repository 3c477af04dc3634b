"""Where a piece of an offloaded matrix lies."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from torch import Tensor

from shardline.weights.handles import Matrix
from shardline.weights.storage import ArraySpec, carve


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    matrix: Matrix
    # This is the file or the pinned RAM that holds its group.
    holder: BinaryIO | Tensor
    offset: int
    size: int
    # This gives the back end's arrays from the piece's bytes, once those have arrived.
    arrays: Callable[[Tensor, Sequence[ArraySpec]], list[Tensor]] = carve

    @property
    def held_bytes(self) -> int:
        """Gives what it takes while it is mapped."""
        return self.size + 2 * mmap.PAGESIZE
