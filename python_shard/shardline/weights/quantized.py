"""What every quantized format is reduced to: `weight = scale * (value of code - zero)`, by group."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.weights.sources.source import StoredTensor

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Indexes = NDArray[np.int32]


class CodeType(IntEnum):
    """What a code stands for. It is numbered as in `kernels/src/ops/quantized`."""

    INTEGER = 0
    TABLE = 1
    FP8 = 2
    # These are e2m1 floats, in groups of 16 and of 32.
    NVFP4 = 3
    MXFP4 = 4


FP4_GROUPS = {CodeType.NVFP4: 16, CodeType.MXFP4: 32}
FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@dataclass(frozen=True)
class Coding:
    bits: int
    # The zero point is `None` where each group has its own.
    zero: int | None
    code_type: CodeType = CodeType.INTEGER
    table: tuple[float, ...] = ()

    @property
    def fp4_group(self) -> int:
        """Gives FP4's group size, or 0 for other codes."""
        return FP4_GROUPS.get(self.code_type, 0)

    def values(self) -> torch.Tensor:
        """Gives what each code stands for."""
        if self.fp4_group:
            return torch.tensor([sign * size for sign in (1, -1) for size in FP4_SIZES], dtype=torch.float32)
        if self.code_type is CodeType.TABLE:
            return torch.tensor(self.table, dtype=torch.float32)
        codes = torch.arange(1 << self.bits, dtype=torch.uint8)
        return (codes.view(torch.float8_e4m3fn) if self.code_type is CodeType.FP8 else codes).float()


class CodeTile(NamedTuple):
    """Codes are `[outputs, inputs]`, and the others `[outputs, groups]`."""

    codes: Bytes
    scales: Floats
    zeros: Bytes | None = None
    # For FP4, this has a number for each output, of which the output's scales are FP8 multiples.
    factors: Floats | None = None


class Packing(Enum):
    """How a checkpoint packs codes into a tensor's elements, from the low bits up."""

    # A row has one output's inputs. Codes of int8 are signed.
    ALONG_ROWS = auto()
    # A column has one output's inputs, as in GPTQ.
    DOWN_COLUMNS = auto()
    # A row has one input's outputs, and a word four even ones and then the four odd ones, as in AWQ.
    INTERLEAVED_OUTPUTS = auto()


class StoredCodes(NamedTuple):
    tensor: StoredTensor
    packing: Packing


@dataclass(eq=False)
class Quantized(ABC):
    """A whole module. Its fields come from headers; only its methods read."""

    tensor: StoredTensor
    # A packed code has 4 or 8 bits.
    bits: int
    group_size: int

    @abstractmethod
    def coding(self) -> Coding: ...

    @abstractmethod
    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile: ...

    def stored_codes(self) -> StoredCodes | None:
        """Says where its codes lie, if a GPU can unpack them by itself. Otherwise the host uses `read`."""
        return None

    def groups(self, inputs: range) -> Indexes:
        """Gives the group of each input."""
        return np.arange(inputs.start, inputs.stop, dtype=np.int32) // self.group_size

    def groups_in_a_run(self) -> int:
        return 1

    def scattered_groups(self) -> int:
        """Gives the number of groups if any input may belong to any group (act-order), and else 0."""
        return 0
