"""A step's inputs. A step is one flat batch: the tokens of all its sequences are the rows of one matrix."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from shardline.arithmetic import ceil_div
from shardline.graph.cache import CacheGroup

Slots = TypeVar("Slots", int, NDArray[np.int32])


class Rows(Enum):
    """What the rows of a tensor stand for. Their number changes from step to step."""

    TOKENS = auto()
    # The tokens that `StepInput.LOGITS_INDICES` selects.
    LOGITS = auto()


class StepInput(Enum):
    """The named inputs, each one int32 for each row. Every back end carries all that are listed here."""

    TOKEN_IDS = ("token_ids", Rows.TOKENS)
    POSITIONS = ("positions", Rows.TOKENS)
    LOGITS_INDICES = ("logits_indices", Rows.LOGITS)
    # The rest are 0 unless a model needs them.
    # The slot of the row's LoRA adapter, counted from 1.
    ADAPTER_SLOTS = ("adapter_slots", Rows.TOKENS)
    # Which of `StepInputs.given` belongs to the row, counted from 1.
    GIVEN_ROWS = ("given_rows", Rows.TOKENS)
    # BERT's second text has type 1.
    TOKEN_TYPES = ("token_types", Rows.TOKENS)
    # Under two-way attention, a row sees so many of the rows after it, which are its own sequence's.
    AHEAD = ("ahead", Rows.TOKENS)
    # A vision tower's windowed layers see only so many rows to each side.
    WINDOW_AHEAD = ("window_ahead", Rows.TOKENS)
    WINDOW_BEHIND = ("window_behind", Rows.TOKENS)

    # Unless 0, the recurrent block that gets a copy of the state after this row, to undo later draft tokens.
    # Within a span, the rows that have one come last.
    STATE_COPIES = ("state_copies", Rows.TOKENS)

    def __init__(self, _name: str, rows: Rows) -> None:
        self.rows = rows


@dataclass(frozen=True)
class Capacity:
    """The most that one step holds."""

    tokens: int
    sequences: int
    # The context length.
    positions: int
    # So many rows can get logits in one step, however few the sequences.
    min_logits_rows: int = 16

    @property
    def logits_rows(self) -> int:
        """There is a row of logits for each sequence, or for a few of a prompt's tokens at a time."""
        return max(self.sequences, min(self.tokens, self.min_logits_rows))

    def rows(self, kind: Rows) -> int:
        return self.tokens if kind is Rows.TOKENS else self.logits_rows


def last_sampled_by(slot: Slots) -> Slots:
    """Stands among the token ids for the token that the slot sampled last, which only the device has yet."""
    return -1 - slot


class StepInputs:
    """Fixed int32 buffers on the host. The engine fills their first rows before each step."""

    def __init__(self, capacity: Capacity, groups: Iterable[CacheGroup], block_size: int) -> None:
        self.capacity = capacity
        self.block_size = block_size
        # Each is `[rows, 1]`.
        self.named = {name: _buffer(capacity.rows(name.rows), 1) for name in StepInput}
        # `[tokens]`: for each token, the sequence length that chooses its rotary frequencies.
        self.rotary_lengths = torch.full((capacity.tokens,), capacity.positions, dtype=torch.int32)
        # `[tokens, 3]`: each token's time, row and column, for a rotary with `axes`.
        self.axis_positions = _buffer(capacity.tokens, 3)
        # Float32 `[rows, width]`: an image's patches or features, or hidden states for a draft. It may be on
        # the host or on the device.
        self.given: torch.Tensor | None = None
        # These are draft tokens that only the device has yet. Token ids name them by `drafted_id`.
        self.drafted: torch.Tensor | None = None
        # `[sequences, 3]`: the slot, first position and token count of each, in the order of their rows.
        self.spans = _buffer(capacity.sequences, 3)
        # Paged attention's block tables, `[slots, blocks]`. They are kept between steps.
        max_blocks = ceil_div(capacity.positions, block_size)
        self.block_tables = {group: _buffer(capacity.sequences, max_blocks) for group in groups}
        # `[slots]`: how many of each table's blocks a runner has copied to its device. Admission resets it.
        self.copied_blocks = _buffer(capacity.sequences)

    def drafted_id(self, index: int) -> int:
        """Stands among the token ids for `drafted[index]`, as if that were a further slot's last token."""
        return last_sampled_by(self.capacity.sequences + index)


def _buffer(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int32)
