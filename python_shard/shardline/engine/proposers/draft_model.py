"""A smaller model as the draft. It has a KV cache of its own, and computes a sequence only when it is asked
for draft tokens. So it costs nothing while nobody speculates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.engine.proposers.base import Drafting, Proposer
from shardline.engine.proposers.runner import DraftRunner, Span
from shardline.engine.slot import Placed
from shardline.graph.backend import Runner
from shardline.graph.cache import RECURRENT, CacheGroup
from shardline.graph.sampling import Tokens
from shardline.models.drafts.draft import Draft


@dataclass(eq=False)
class Seat:
    """What the draft has computed of one sequence. It is given to another when that needs it."""

    # These are two recurrent blocks: the state that is worked on, and a copy from after `known` tokens.
    state: int
    saved_state: int
    # It has computed so many of the sequence's own tokens, and then all but the last of these draft tokens.
    known: int = 0
    drafts: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)


class DraftModelProposer(Proposer):
    def __init__(self, draft: Draft, runner: DraftRunner, model: Runner, vocabulary: int) -> None:
        super().__init__(draft, runner, model, vocabulary)
        self._is_recurrent = RECURRENT in runner.blocks
        self._free_seats = [Seat(2 * each, 2 * each + 1) for each in range(runner.capacity.sequences)]
        # They are keyed by slot, and the one that was used longest ago comes first.
        self._seats: dict[int, Seat] = {}
        paged = (count for group, count in runner.blocks.items() if group != RECURRENT)
        # The lowest go first, since a block takes memory only once it is used.
        self._free_blocks = list(reversed(range(next(paged))))

    def first_spans(self, wanted: Sequence[Placed]) -> Drafting:
        busy = {placed.slot.number for placed in wanted}
        seated = ((placed, self._seat(placed, busy)) for placed in wanted)
        return [(placed, self._catch_up(seat, placed)) for placed, seat in seated if seat]

    def next_spans(self, drafting: Drafting, logits: Tensor) -> list[Span]:
        for placed, _ in drafting:
            seat = self._seats[placed.slot.number]
            if self._is_recurrent and not placed.drafts:
                self.runner.copy_state(seat.state, seat.saved_state)
        return super().next_spans(drafting, logits)

    def forget(self, slot_number: int) -> None:
        """No seat outlives its sequence, so its timing tells no caller of another's prompt."""
        if seat := self._seats.pop(slot_number, None):
            self._free_blocks += reversed(seat.blocks)
            self._free_seats.append(Seat(seat.state, seat.saved_state))

    def _seat(self, placed: Placed, busy: set[int]) -> Seat | None:
        """Gives the slot's seat with blocks for its draft tokens, unless busy slots have all there are."""
        number = placed.slot.number
        seat = self._seats.pop(number, None)
        needed = ceil_div(placed.slot.length + placed.propose, self.runner.block_size)
        lacking = needed - len(seat.blocks) if seat else needed
        for other in [other for other in self._seats if other not in busy]:
            if lacking > len(self._free_blocks) or not (seat or self._free_seats):
                self.forget(other)
        seat = self._seats[number] = seat or self._free_seats.pop()
        if lacking > len(self._free_blocks):
            return None
        seat.blocks += (self._free_blocks.pop() for _ in range(lacking))
        return seat

    def _catch_up(self, seat: Seat, placed: Placed) -> Span:
        """Gives the span of the tokens that the seat lacks, and at least of the last."""
        start, tokens = seat.known, placed.slot.tokens
        if self._is_recurrent and 0 < start < len(tokens):
            self.runner.copy_state(seat.saved_state, seat.state)
        elif self._is_recurrent:
            start = 0
        else:
            for drafted, token in zip(seat.drafts[:-1], tokens[start:], strict=False):
                if drafted != token:
                    break
                start += 1
            start = min(start, len(tokens) - 1)
        seat.known, seat.drafts = len(tokens), placed.drafts

        def table(group: CacheGroup) -> Tokens:
            return np.array([seat.state] if group == RECURRENT else seat.blocks, np.int32)

        return Span({group: table(group) for group in self.runner.blocks}, start, tokens[start:])
