"""What a model may compute with, and what a back end must offer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, Protocol, TypeAlias

import torch

from shardline.ops.collective import Collective
from shardline.weights.handles import Matrix, Vector, Weight
from shardline.weights.plan import HeadShare

BLOCK_TOKENS = 16

# `[rows, width]` activations. Only the back end that made them can look inside: while a step is being
# recorded they are not tensors, so a stray torch call raises.
Rows: TypeAlias = Any
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


class CacheKind(Enum):
    """Named as in `proto/shard.proto`."""

    FULL = 0
    WINDOWED = 1
    RECURRENT = 2


@dataclass(frozen=True)
class CacheGroup:
    """Layers of one group share block ids, and so a block table."""

    kind: CacheKind = CacheKind.FULL
    window: int = 0


@dataclass(frozen=True, eq=False)
class LayerCache:
    """One layer's keys and values on this rank."""

    heads: int
    key_dim: int
    value_dim: int
    group: CacheGroup = CacheGroup()

    @property
    def block_elements(self) -> int:
        """Values are padded to whole vectors, which adds nothing at the usual head sizes."""
        return self.heads * BLOCK_TOKENS * (self.key_dim + -(-self.value_dim // 16) * 16)


@dataclass(frozen=True, eq=False)
class Rotary:
    """Radians per position, for each pair of a head's dimensions."""

    frequencies: torch.Tensor

    def table(self, positions: int) -> torch.Tensor:
        """Each position's cosines, then its sines. Angles are float32, as models were trained with."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1)


class Ops(Protocol):
    """The ops of one step. No op changes its inputs."""

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Rows:
        """`table` holds the rows from `first` on. Any other index gives zeros."""

    def linear(self, x: Rows, matrix: Matrix, bias: Vector | None) -> Rows: ...

    def columns(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Splits without copying."""

    def add(self, a: Rows, b: Rows) -> Rows: ...

    def rms_norm(self, x: Rows, weight: Vector, epsilon: float) -> Rows: ...

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, epsilon: float) -> Rows: ...

    def activate(self, x: Rows, function: Activation, times: Rows | None = None) -> Rows: ...

    def rotate(self, x: Rows, rotary: Rotary) -> Rows:
        """Turns the two halves of each head against each other."""

    def attend(self, q: Rows, k: Rows, v: Rows, cache: LayerCache, heads: HeadShare, scale: float) -> Rows:
        """Adds `k` and `v` to the cache, then attends causally over each row's own sequence."""

    def pick(self, x: Rows) -> Rows:
        """Keeps the rows that logits are wanted for."""

    def sum_shards(self, x: Rows) -> Rows: ...

    def gather_shards(self, x: Rows, ours: range, width: int) -> Rows:
        """Lays the ranks' columns side by side."""


class Model(Protocol):
    def hidden(self, ops: Ops) -> Rows:
        """The last block's output, for every token of the step."""

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        """The whole vocabulary's logits, for the picked rows."""


@dataclass(frozen=True)
class Capacity:
    """The most that one step holds."""

    tokens: int
    sequences: int
    positions: int

    @property
    def outputs(self) -> int:
        """Rows of logits: one for each sequence, or a few of a prompt's at a time."""
        return max(self.sequences, min(self.tokens, 16))


class StepInputs:
    """Fixed int32 buffers, of which each step fills the first rows."""

    def __init__(self, capacity: Capacity, groups: Sequence[CacheGroup]) -> None:
        def buffer(rows: int, width: int) -> torch.Tensor:
            return torch.zeros(rows, width, dtype=torch.int32)

        self.capacity = capacity
        self.token_ids = buffer(capacity.tokens, 1)
        self.positions = buffer(capacity.tokens, 1)
        # Slot, first position and token count of each sequence, in the order of their rows.
        self.spans = buffer(capacity.sequences, 3)
        self.picked = buffer(capacity.outputs, 1)
        # A row for each slot. These are kept between steps.
        self.tables = {
            group: buffer(capacity.sequences, -(-capacity.positions // BLOCK_TOKENS)) for group in groups
        }


class Runner(Protocol):
    """A model bound to its inputs and cache. Logits are float32, and valid until the next call."""

    def step(self, tokens: int, outputs: int) -> torch.Tensor: ...

    def more_logits(self, outputs: int) -> torch.Tensor:
        """For other picked rows of the last step."""


class Backend(Protocol):
    name: str
    collective: Collective

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        """Reads the weights, telling `advance` of the bytes as they come."""

    def bind(self, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]) -> Runner:
        """Allocates the cache and the workspace."""

    def draw(self, logits: torch.Tensor, settings: torch.Tensor) -> list[int]:
        """See `shardline.ops.draw`."""
