"""The settings that nodes carry beside their activations and weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from shardline.weights.handles import Matrix, Vector


@dataclass(frozen=True)
class Clamped:
    """gpt-oss's gate: `x * sigmoid(slope * x) * (times + 1)`, once both are held to the limit."""

    slope: float
    limit: float


Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"] | Clamped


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

    @property
    def width(self) -> int:
        return len(self.slopes)

    def table(self, positions: int) -> torch.Tensor:
        """Gives `[heads, positions]`. Falcon was trained with these biases rounded to bfloat16."""
        return (self.slopes.bfloat16()[:, None] * torch.arange(positions)).float() * self.scale


@dataclass(frozen=True)
class Scoring:
    """How attention turns the dot product of a query and a key into a score."""

    scale: float
    # The soft cap. If it is set, a score is `cap * tanh(score / cap)`.
    cap: float = 0.0
    alibi: Alibi | None = None
    # Attention sinks, `[heads]`: the score of one more key, whose value is zero.
    sinks: Vector | None = None


@dataclass(frozen=True)
class Routing:
    """How a token chooses its experts: the `chosen` best ones (top-k) of the best groups."""

    chosen: int
    normalize: bool
    sigmoid: bool = False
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
    """This rank's experts, from the `first` on. Each is `down(activation(gate) * up)`."""

    first: int
    # Each is `[2 * inner, hidden]`, with the gate's outputs first.
    gates_and_ups: Sequence[Matrix]
    # Each is `[hidden, inner]`.
    downs: Sequence[Matrix]
    activation: Activation
    biases: Mapping[Matrix, Vector] = field(default_factory=dict)
    # Under expert parallelism, the other ranks hold so many more.
    elsewhere: int = 0

    @property
    def count(self) -> int:
        """Counts those of all ranks."""
        return len(self.downs) + self.elsewhere
