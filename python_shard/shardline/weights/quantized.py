"""What every quantized format is reduced to: `weight = scale * (value of code - zero)`, by group."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.weights.source import StoredTensor

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Indexes = NDArray[np.int32]


class Meaning(IntEnum):
    """What a code stands for. Numbered as in `kernels/src/ops/quantized`."""

    INTEGER = 0
    TABLE = 1
    FP8 = 2


@dataclass(frozen=True)
class Coding:
    bits: int
    # `None` where each group has its own.
    zero: int | None
    meaning: Meaning = Meaning.INTEGER
    table: tuple[float, ...] = ()

    def values(self) -> torch.Tensor:
        """What each code stands for."""
        if self.meaning is Meaning.TABLE:
            return torch.tensor(self.table, dtype=torch.float32)
        codes = torch.arange(1 << self.bits, dtype=torch.uint8)
        return (codes.view(torch.float8_e4m3fn) if self.meaning is Meaning.FP8 else codes).float()


class Block(NamedTuple):
    """Codes are `[outputs, inputs]`, and the others `[outputs, groups]`."""

    codes: Bytes
    scales: Floats
    zeros: Bytes | None = None


@dataclass(eq=False)
class Quantized(ABC):
    """A whole module. Its fields come from headers; only its methods read."""

    tensor: StoredTensor
    # Of a packed code: 4 or 8.
    bits: int
    group_size: int

    @abstractmethod
    def coding(self) -> Coding: ...

    @abstractmethod
    def read(self, outputs: range, inputs: range, groups: range) -> Block: ...

    def groups(self, inputs: range) -> Indexes:
        """The group of each input."""
        return np.arange(inputs.start, inputs.stop, dtype=np.int32) // self.group_size

    def scattered_groups(self) -> int:
        """If any input may belong to any group, how many groups there are."""
        return 0
