"""Lookahead: an entry reserves N positions past its known tokens, and gets back from 1 to N + 1 tokens.

Under speculative decoding those positions hold draft tokens, which one forward pass verifies. They are the
launcher's (`Entry.guesses`) or a proposer's (`Entry.propose`). Under multi-step decoding (`Entry.further`),
the shard runs N more passes by itself. Either way, a position is sampled exactly as a plain decode step would
sample it, so no answer changes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardline.engine.proposers.base import Proposer
from shardline.engine.slot import Placed, Slot, Verified
from shardline.engine.validation import NOT_FINITE
from shardline.graph.backend import Runner
from shardline.graph.cache import RECURRENT
from shardline.graph.inputs import StepInput
from shardline.graph.sampling import Sampled, Sampler
from shardline.proto import shard_pb2 as protocol

# Samples a token for each entry from its row of logits, and waits until it is in the outcome.
SampleNow = Callable[[Tensor, Sequence[Placed]], None]


class Speculator:
    def __init__(
        self, runner: Runner, sampler: Sampler, proposer: Proposer | None, spare_states: range
    ) -> None:
        self._runner, self._sampler, self.proposer = runner, sampler, proposer
        self._is_recurrent = bool(spare_states)
        self._free_states = list(reversed(spare_states))
        self._state_copies = runner.inputs.named[StepInput.STATE_COPIES].numpy()[:, 0]

    def draft(self, batch: Sequence[Placed]) -> None:
        """Settles each entry's draft tokens, and so the rows of those that follow it."""
        drafting = [placed for placed in batch if placed.drafts or placed.propose]
        if self._is_recurrent:
            for index, placed in enumerate(drafting):
                # Two sequences gain more from a few draft tokens each than one does from all.
                sharers = min(len(drafting) - index, max(1, len(self._free_states) // 3))
                self._reserve_states(placed, len(self._free_states) // sharers)
        if self.proposer:
            self.proposer.propose(
                [each for each in drafting if each.propose and (each.states or not self._is_recurrent)]
            )
        row = batch[0].first_row
        for placed in batch:
            placed.first_row, row = row, row + placed.count + len(placed.drafts)
        for placed in drafting:
            placed.outcome.proposed = len(placed.drafts)
            kept = len(placed.drafts) + 1 if placed.drafts else 0
            self._free_states += placed.states[kept:]
            del placed.states[kept:]
            self._state_copies[placed.last_known_row :][: len(placed.states)] = placed.states

    def _reserve_states(self, placed: Placed, limit: int) -> None:
        count = min(placed.reserved_positions, limit - 1)
        placed.states = [self._free_states.pop() for _ in range(count + 1 if count > 0 else 0)]
        del placed.drafts[max(0, count) :]
        if placed.propose and placed.states:
            placed.propose = count

    def verify(
        self, logits: Tensor, drafting: Sequence[Placed], sample_now: SampleNow, read: Callable[[], None]
    ) -> None:
        """Samples one more token for each draft token that equals the token just sampled.

        `logits` has a row for each draft token, entry after entry. `read` waits for each entry's first token.
        """
        parts = dict(zip(drafting, logits.split([len(placed.drafts) for placed in drafting]), strict=True))
        at_once = {
            placed: self._sample_all(placed, own) for placed, own in parts.items() if self._is_simple(placed)
        }
        read()
        if self.proposer:
            self.proposer.read_drafts()
        pending = []
        for placed, own in parts.items():
            self._state_copies[placed.last_known_row : placed.end_row] = 0
            if placed.states and placed.entry.HasField("save_state"):
                self._runner.copy_state(placed.states[0], placed.entry.save_state)
            if placed.is_guided:
                # The next token's mask is not known yet.
                placed.slot.verified = Verified(placed.drafts.copy(), own.clone(), placed.states[1:])
                placed.slot.plain_until = 0
                self._settle_state(placed, placed.states[:1], 0)
            elif placed in at_once:
                self._take_agreeing(placed, at_once[placed]())
            else:
                pending.append(placed)
        while pending := [placed for placed in pending if self._accepts_next(placed)]:
            rows = [parts[placed][placed.outcome.accepted - 1] for placed in pending]
            sample_now(rows[0][None] if len(rows) == 1 else torch.stack(rows), pending)
        for placed in (placed for placed in drafting if not placed.is_guided):
            self._settle_state(placed, placed.states, placed.outcome.accepted)

    def take_verified(self, placed: Placed) -> Tensor | None:
        """Gives the `[1, vocabulary]` logits for the entry, if an earlier step has computed its token."""
        slot, verified = placed.slot, placed.slot.verified
        assert verified
        is_next = (
            (placed.start, placed.count) == (slot.length - 1, 1) and placed.samples and not placed.further
        )
        if not is_next or slot.tokens[-1] != verified.tokens[0]:
            placed.outcome.rejected = True
            self.drop_verified(slot)
            return None
        placed.outcome.accepted = 1
        self._settle_state(placed, verified.states[:1], 0)
        rest = Verified(verified.tokens[1:], verified.logits[1:], verified.states[1:])
        slot.verified = rest if rest.tokens else None
        return verified.logits[:1]

    def drop_verified(self, slot: Slot) -> None:
        self._free_states += slot.verified.states if slot.verified else ()
        slot.verified = None

    def _settle_state(self, placed: Placed, states: list[int], kept: int) -> None:
        """Makes one of these spare states the slot's own, and frees them all."""
        if states:
            self._runner.copy_state(
                states[kept], int(self._runner.inputs.block_tables[RECURRENT][placed.slot.number, 0])
            )
            self._free_states += states

    def _is_simple(self, placed: Placed) -> bool:
        """Whether all its positions can be sampled in one call, which spares a GPU a wait for each."""
        slot = placed.slot
        return self._sampler.is_asynchronous and not (
            placed.is_guided or slot.bans or slot.params.is_penalised
        )

    def _sample_all(self, placed: Placed, logits: Tensor) -> Callable[[], Sequence[Sampled]]:
        slot = placed.slot
        return self._sampler.sample(
            logits, [replace(slot.sample_row, position=slot.length + each) for each in range(len(logits))]
        )

    def _take_agreeing(self, placed: Placed, sampled: Sequence[Sampled]) -> None:
        slot = placed.slot
        for token in sampled:
            if not self._accepts_next(placed):
                break
            if token is None:
                slot.failed, placed.outcome.error = True, NOT_FINITE
                break
            placed.outcome.tokens.append(protocol.Token(id=token) if isinstance(token, int) else token)
            slot.all_tokens[slot.length] = placed.outcome.tokens[-1].id
            slot.length += 1
        # The device has kept some other of these tokens as the slot's last.
        slot.admitted, slot.plain_until = slot.length, 0

    @staticmethod
    def _accepts_next(placed: Placed) -> bool:
        """Holds the entry's latest token against its next draft token, and notes the verdict."""
        outcome = placed.outcome
        if outcome.error or outcome.accepted == len(placed.drafts):
            return False
        outcome.rejected = outcome.tokens[-1].id != placed.drafts[outcome.accepted]
        outcome.accepted += not outcome.rejected
        return not outcome.rejected


def further_passes(batch: Sequence[Placed]) -> Iterator[list[Placed]]:
    """Gives the batch of each further pass, in which every entry computes the token that it just sampled."""
    while batch := [placed for placed in batch if placed.further]:
        for row, placed in enumerate(batch):
            placed.first_row = row
            placed.start += placed.count
            placed.count = 1
            placed.further -= 1
        yield batch
