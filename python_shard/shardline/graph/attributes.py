"""The settings that nodes carry beside their activations and weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

import torch

from shardline.graph.inputs import StepInput
from shardline.weights.handles import Buffer, Matrix, Vector


@dataclass(frozen=True)
class Clamped:
    """A clamped SwiGLU: `x * sigmoid(slope * x) * (times + offset)`, once both are held to the limit."""

    slope: float
    limit: float
    offset: float = 1.0


# `relu2` is ReLU squared. `root_sigmoid` is the sigmoid of `sign(x) * sqrt(max(|x|, 1e-6))`.
Activation = (
    Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "tanh", "sigmoid", "root_sigmoid", "identity"]
    | Clamped
)


@dataclass(frozen=True)
class Temperature:
    """Llama 4's factor for a query: `1 + growth * ln(1 + (position + shift) // period)`."""

    growth: float
    period: int
    shift: int = 0


@dataclass(frozen=True)
class RotaryLimit:
    """Sequences of more `tokens` than these have other rotary frequencies."""

    tokens: int
    # Whether a sequence that outgrows the limit is computed again (longrope), or keeps its cache (dynamic).
    recomputes: bool


@dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary position embedding (RoPE)."""

    # Gives `[pairs]` radians per position for a sequence length. With a `limit`, that length is each token's
    # `rotary_lengths`. Without one, it is the context length.
    frequencies: Callable[[int], torch.Tensor]
    magnitude: float = 1.0
    # Whether a pair is two neighbouring dimensions (GPT-J's style), or one from each half (NeoX's).
    adjacent: bool = False
    limit: RotaryLimit | None = None
    # Where a position has several parts (M-RoPE), this says which of `axis_positions` each pair turns by.
    axes: tuple[int, ...] | None = None

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies(1))

    def table(self, positions: int) -> torch.Tensor:
        """Gives `[positions, 2 * pairs]`: cosines, then sines. Angles are float32, as in training."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies(positions))
        return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self.magnitude)


@dataclass(frozen=True, eq=False)
class Alibi:
    """ALiBi adds to a score in proportion to the key's position, with a slope for each local head."""

    slopes: torch.Tensor
    scale: float
    # Falcon was trained with the biases rounded to bfloat16.
    rounded_to: torch.dtype = torch.bfloat16

    @property
    def width(self) -> int:
        return len(self.slopes)

    def table(self, positions: int) -> torch.Tensor:
        """Gives `[heads, positions]`."""
        return (self.slopes.to(self.rounded_to)[:, None] * torch.arange(positions)).float() * self.scale


@dataclass(frozen=True, eq=False)
class GivenRows:
    """The table that holds `StepInputs.given`, from its row 1 on. Row 0 is zeros, and then a last 1."""

    width: int


@dataclass(frozen=True, eq=False)
class Counting:
    """A table of one column, which holds each row's number. Looking it up turns an index into a value."""

    rows: int


@dataclass(frozen=True, eq=False)
class AdapterSite:
    """A matmul or a look-up that adapters may change. `adapter_parts.py` describes the two buffers."""

    number: int
    directory: Buffer
    pool: Buffer
    # The ranks of one adapter's parts here add up to at most this.
    max_rank: int


@dataclass(frozen=True)
class Scoring:
    """How attention turns the dot product of a query and a key into a score."""

    scale: float
    # The soft cap. If it is set, a score is `cap * tanh(score / cap)`.
    cap: float = 0.0
    alibi: Alibi | None = None
    # Attention sinks, `[heads]`: the score of one more key, whose value is zero.
    sinks: Vector | None = None
    # Chunked attention: the cache's window starts at the latest multiple of its size, and does not slide.
    chunked: bool = False
    # These inputs say how many later keys a query sees too, and how many earlier ones at most.
    ahead: StepInput | None = None
    behind: StepInput | None = None


class Scores(IntEnum):
    """How a router's logits become scores. They are numbered as in `kernels/src/ops/experts.rs`."""

    SOFTMAX = 0
    SIGMOID = 1
    SQRT_SOFTPLUS = 2


@dataclass(frozen=True)
class Routing:
    """How a token chooses its experts: the `chosen` best ones (top-k) of the best groups."""

    chosen: int
    normalize: bool
    scores: Scores = Scores.SOFTMAX
    groups: int = 1
    groups_kept: int = 1
    # A group is ranked by the sum of so many of its best scores.
    ranked_by: int = 1
    # Every chosen expert's weight is multiplied by this.
    factor: float = 1.0
    # A further factor for each expert, `[experts]`.
    factors: Vector | None = None


@dataclass(frozen=True, eq=False)
class Experts:
    """This rank's experts, from the `first` on. Each is `down(activation(gate) * up)`, or has no gate."""

    first: int
    # Each is `[2 * inner, hidden]`, with the gate's outputs first, or else `[inner, hidden]`.
    gates_and_ups: Sequence[Matrix]
    # Each is `[hidden, inner]`.
    downs: Sequence[Matrix]
    activation: Activation
    biases: Mapping[Matrix, Vector] = field(default_factory=dict)
    # Under expert parallelism, the other ranks hold so many more.
    elsewhere: int = 0
    # This is the adapters' site of the first gate and up. Its down has the next, and each expert two more.
    site: AdapterSite | None = None

    @property
    def count(self) -> int:
        """Counts those of all ranks."""
        return len(self.downs) + self.elsewhere

    @property
    def is_gated(self) -> bool:
        return self.gates_and_ups[0].outputs > self.downs[0].inputs

    def sites_of(self, index: int) -> tuple[AdapterSite, AdapterSite]:
        """Gives the sites of this local expert's two matmuls."""
        assert self.site
        first = self.site.number + 2 * index
        return replace(self.site, number=first), replace(self.site, number=first + 1)

    def halves(self, projected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Splits the first matmul's result into what is activated, and what that is then multiplied by."""
        inner = self.downs[0].inputs
        return projected[:, :inner], projected[:, inner:] if self.is_gated else None
