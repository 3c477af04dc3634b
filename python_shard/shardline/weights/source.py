"""A source yields named tensors, which are read later and in slices."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch


class StoredTensor(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def path(self) -> Path: ...

    def read(self, rows: range, columns: range) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields bounded pieces of a matrix (a vector is one row), each with its offset in `rows`.

        A piece is valid until the next is asked for.
        """


@dataclass
class Source:
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)
    # What files that could not be read were meant to hold; `None` if no index says. Reporting these
    # tensors as missing too would bury the cause.
    lost: set[str] | None = field(default_factory=set)
    # The file in which the index claims a tensor is, for those that are in none.
    promised: dict[str, str] = field(default_factory=dict)
