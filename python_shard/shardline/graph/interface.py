"""What a model may compute with, and what a back end must offer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, Protocol, TypeAlias

import torch

from shardline.arithmetic import ceil_div
from shardline.backends.reference.sampler import DrawSettings
from shardline.distributed.collectives import Collective
from shardline.weights.handles import Matrix, Vector, Weight
from shardline.weights.sharding import HeadShare
from shardline.weights.storage import Storage

BLOCK_TOKENS = 16

# `[rows, width]` activations. Only the back end that made them can look inside: while a step is being
# recorded they are not tensors, so a stray torch call raises.
Rows: TypeAlias = Any


@dataclass(frozen=True)
class Clamped:
    """gpt-oss's gate: `x * sigmoid(slope * x) * (times + 1)`, once both are held to the limit."""

    slope: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"] | Clamped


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
    # The values are the keys' first dimensions, and are not stored again.
    latent: bool = False
    # In place of the model's.
    dtype: torch.dtype | None = None

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype or dtype

    def block_bytes(self, dtype: torch.dtype) -> int:
        return self.block_elements * self.kept_as(dtype).itemsize

    @property
    def width(self) -> int:
        return self.key_dim + (0 if self.latent else self.value_dim)

    @property
    def block_elements(self) -> int:
        """Values are padded to whole vectors, which adds nothing at the usual head sizes."""
        return self.heads * BLOCK_TOKENS * (self.width + (0 if self.latent else -self.value_dim % 16))


RECURRENT = CacheGroup(CacheKind.RECURRENT)


@dataclass(frozen=True, eq=False)
class LayerState:
    """What a recurrent op keeps of one sequence on this rank. In float32, since errors would add up."""

    shape: tuple[int, ...]
    group: CacheGroup = RECURRENT

    def kept_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32

    def block_bytes(self, dtype: torch.dtype) -> int:
        return math.prod(self.shape) * self.kept_as(dtype).itemsize


@dataclass(frozen=True)
class RotaryLimit:
    """Sequences of more `tokens` than these have other rotary frequencies."""

    tokens: int
    # Whether a sequence that outgrows the limit is computed again (longrope), or keeps its cache (dynamic).
    recomputes: bool


@dataclass(frozen=True, eq=False)
class Rotary:
    # Radians per position for each pair of dimensions, given a length: with a `limit`, each token's
    # `rotary_lengths`, and else that of the longest sequence that will be served.
    frequencies: Callable[[int], torch.Tensor]
    magnitude: float = 1.0
    # Whether a pair is two neighbours, rather than one dimension from each half.
    adjacent: bool = False
    limit: RotaryLimit | None = None

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies(1))

    def table(self, positions: int) -> torch.Tensor:
        """Each position's cosines, then its sines. Angles are float32, as models were trained with."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies(positions))
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude)


@dataclass(frozen=True, eq=False)
class Alibi:
    """Adds to a score in proportion to the key's position, with a slope for each of this rank's heads."""

    slopes: torch.Tensor
    scale: float

    @property
    def width(self) -> int:
        return len(self.slopes)

    def table(self, positions: int) -> torch.Tensor:
        """`[heads, positions]`. Falcon was trained with these products rounded to bfloat16."""
        return (self.slopes.bfloat16()[:, None] * torch.arange(positions)).float() * self.scale


@dataclass(frozen=True)
class Scoring:
    scale: float
    # If set, a score is `cap * tanh(score / cap)`.
    cap: float = 0.0
    alibi: Alibi | None = None
    # For each head, the score of a key whose value is zero.
    sinks: Vector | None = None


@dataclass(frozen=True)
class Routing:
    """How a token chooses its experts: the best ones of the best groups."""

    chosen: int
    normalize: bool
    sigmoid: bool = False
    groups: int = 1
    groups_kept: int = 1
    # A group is ranked by the sum of so many of its best scores.
    ranked_by: int = 1
    factor: float = 1.0
    # A further one for each expert.
    factors: Vector | None = None


@dataclass(frozen=True, eq=False)
class Experts:
    """This rank's experts, from the `first` on. Each is `down(activation(gate) * up)`."""

    first: int
    gates_and_ups: Sequence[Matrix]
    downs: Sequence[Matrix]
    activation: Activation
    biases: Mapping[Matrix, Vector] = field(default_factory=dict)


class Ops(Protocol):
    """The ops of one step. No op changes its inputs."""

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Rows:
        """`table` holds the rows from `first` on. Any other index gives zeros."""

    def linear(self, x: Rows, matrix: Matrix, bias: Vector | None) -> Rows: ...

    def linear_by_head(self, x: Rows, matrix: Matrix) -> Rows:
        """Multiplies each head's first columns by its own matrix. Any further columns follow unchanged."""

    def columns(self, x: Rows, widths: Sequence[int]) -> Sequence[Rows]:
        """Splits without copying."""

    def add(self, a: Rows, b: Rows) -> Rows: ...

    def scale(self, x: Rows, number: float, factors: Vector | None = None) -> Rows: ...

    def rms_norm(self, x: Rows, weight: Vector, epsilon: float) -> Rows:
        """Norms each stretch that is as wide as the weight."""

    def layer_norm(self, x: Rows, weight: Vector, bias: Vector, epsilon: float) -> Rows: ...

    def activate(self, x: Rows, function: Activation, times: Rows | None = None) -> Rows:
        """A lone column of `x` serves all those of `times`."""

    def rotate(self, x: Rows, rotary: Rotary, head_dim: int, first: int = 0) -> Rows:
        """Turns each head's dimensions from `first` on, as many as the rotary has."""

    def attend(
        self, q: Rows, k: Rows, v: Rows, cache: LayerCache, heads: HeadShare, scoring: Scoring
    ) -> Rows:
        """Adds `k` and `v` to the cache, then attends causally over each row's own sequence.

        For a latent cache, `k` is the part of the key that follows `v`. Both are `None` where an earlier
        layer has filled the cache.
        """

    def convolve(self, x: Rows, taps: Vector, state: LayerState) -> Rows:
        """SiLU of a weighted sum of each column's latest values. `taps` is `[taps, columns]`, oldest first.

        The state is the rows before this step's, and counts as zeros at position 0, as in `recur`.
        """

    def recur(
        self, qkv: Rows, gates: Rows, rates: Vector, offsets: Vector, state: LayerState, heads: HeadShare
    ) -> Rows:
        """The gated delta rule, over a state S of `[value heads, key_dim, value_dim]`.

        `heads` has the value heads as its queries. `gates` holds each one's b, then each one's a. With q and
        k at unit length, a token fades S by `exp(-rate * softplus(a + offset))`, adds
        `sigmoid(b) * k (v - k S)` to it, and gives `q S / sqrt(key_dim)`.
        """

    def route(self, logits: Rows, routing: Routing, bias: Vector | None) -> Rows:
        """The chosen experts' numbers, then their weights. The bias sways the choice, not the weights."""

    def experts(self, x: Rows, routes: Rows, experts: Experts) -> Rows:
        """The weighted sum over those of the chosen experts that this rank holds."""

    def pick(self, x: Rows) -> Rows:
        """Keeps the rows that logits are wanted for."""

    def all_reduce(self, x: Rows) -> Rows: ...

    def all_gather(self, x: Rows, local: range, width: int) -> Rows:
        """Lays the ranks' columns side by side."""

    # These let a model do the rest of its work in torch. Its steps are then run afresh, not replayed.

    def from_torch(self, x: torch.Tensor, picked: bool) -> Rows: ...

    def to_torch(self, x: Rows | Vector | Literal["token", "position"]) -> torch.Tensor: ...


class Model(Protocol):
    def hidden(self, ops: Ops) -> Rows:
        """For every token of the step, all that later tokens depend on."""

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
        # For each token, the sequence length that chooses its rotary frequencies.
        self.rotary_lengths = torch.full((capacity.tokens,), capacity.positions, dtype=torch.int32)
        # Slot, first position and token count of each sequence, in the order of their rows.
        self.spans = buffer(capacity.sequences, 3)
        self.picked = buffer(capacity.outputs, 1)
        # A row for each slot. These are kept between steps.
        self.tables = {
            group: buffer(capacity.sequences, ceil_div(capacity.positions, BLOCK_TOKENS)) for group in groups
        }
        # How many of each slot's first blocks a runner has copied to its device. Admission resets it.
        self.copied_blocks = torch.zeros(capacity.sequences, dtype=torch.int32)


class Runner(Protocol):
    """A model bound to its inputs and cache. Logits are float32, and valid until the next call."""

    def step(self, tokens: int, outputs: int) -> torch.Tensor: ...

    def more_logits(self, outputs: int) -> torch.Tensor:
        """For other picked rows of the last step."""

    def copy_state(self, source: int, target: int) -> None:
        """Between two blocks of the recurrent group, in every layer."""


class Backend(Protocol):
    name: str
    collective: Collective

    @property
    def storage(self) -> Storage: ...

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        """Reads the weights, telling `advance` of the bytes as they come."""

    def bind(self, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]) -> Runner:
        """Allocates the cache and the workspace."""

    def draw(self, logits: torch.Tensor, settings: DrawSettings) -> list[int]:
        """See `shardline.ops.draw`."""
