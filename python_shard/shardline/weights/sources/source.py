"""A source yields named tensors, which are read later and in slices."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch

from shardline.problems import Problem

if TYPE_CHECKING:
    from shardline.weights.sources.gguf.metadata import Metadata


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
        """Yields bounded pieces of the rows, each with its offset in `rows`.

        Columns are the last dimension, and rows all the others. A piece is valid until the next is asked for.
        """


@dataclass(frozen=True)
class GgufOrigin:
    """A GGUF file describes the whole model, tokenizer included, so no file beside it is read."""

    metadata: "Metadata"
    # This gives a tensor's name in the file, from the one that its family asks for.
    stored_name: Callable[[str], str]


@dataclass
class Source:
    tensors: dict[str, StoredTensor] = field(default_factory=dict)
    paths: list[Path] = field(default_factory=list)
    # These are the tensors that unreadable files were meant to hold, or `None` if no index says. Reporting
    # them as missing too would bury the cause.
    lost: set[str] | None = field(default_factory=set)
    # For each tensor that is in no file, this says in words where an index claims that it is.
    promised: dict[str, str] = field(default_factory=dict)
    # Where the weight files describe the model themselves, this is that description in `config.json`'s terms.
    config: dict[str, Any] | None = None
    gguf: GgufOrigin | None = None
    # For a plan from the config alone: any tensor that is asked for is taken to exist, in this type.
    imagined: torch.dtype | None = None


@dataclass
class Header:
    """What one weight file says it holds."""

    tensors: list[StoredTensor]
    # This damage leaves the list usable.
    damage: list[Problem] = field(default_factory=list)
    # These are a pickle's other entries, as plain values.
    extras: dict[str, Any] = field(default_factory=dict)
