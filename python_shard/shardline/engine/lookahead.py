"""Lookahead: an entry reserves N positions past its known tokens, and gets back from 1 to N + 1 tokens.

Under speculative decoding those positions hold draft tokens, which one forward pass verifies. They are the
launcher's (`Entry.guesses`) or a proposer's (`Entry.propose`). Under multi-step decoding (`Entry.further`),
the shard runs N more passes by itself. Either way, a position is sampled exactly as a plain decode step would
sample it, so no answer changes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from shardline.engine.proposers.base import Proposer
from shardline.engine.slot import Placed
from shardline.engine.validation import NOT_FINITE
from shardline.graph.backend import Runner
from shardline.graph.cache import RECURRENT
from shardline.graph.inputs import StepInput
from shardline.graph.sampling import Sampled, Sampler, SampleRow
from shardline.proto import shard_pb2 as protocol

# Samples a token for each entry from its row of logits, into its outcome. It needs a synchronous sampler.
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
        """Gives an entry one more token for each draft token that equals the token before.

        `logits` has a row for each draft token, entry after entry. `read` waits for each entry's first token.
        """
        parts = dict(zip(drafting, logits.split([len(placed.drafts) for placed in drafting]), strict=True))
        if self._sampler.is_asynchronous:
            read_after_drafts = self._queue_samples(logits, parts)
            read()
            for placed, sampled in read_after_drafts().items():
                self._take_agreeing(placed, sampled)
        else:
            # A wait costs nothing here, so no position is sampled in vain.
            read()
            pending = list(drafting)
            while pending := [placed for placed in pending if self._accepts_next(placed)]:
                for placed in pending:
                    placed.allowed = placed.mask_after(placed.outcome.accepted - 1)
                sample_now(_stacked([parts[each][each.outcome.accepted - 1] for each in pending]), pending)
        for placed in drafting:
            self._state_copies[placed.last_known_row : placed.end_row] = 0
            if placed.states and placed.entry.HasField("save_state"):
                self._runner.copy_state(placed.states[0], placed.entry.save_state)
            self._settle_state(placed)

    def _settle_state(self, placed: Placed) -> None:
        """Makes the state after its last accepted token the slot's own, and frees its spare states."""
        if placed.states:
            own = int(self._runner.inputs.block_tables[RECURRENT][placed.slot.number, 0])
            self._runner.copy_state(placed.states[placed.outcome.accepted], own)
            self._free_states += placed.states

    def _queue_samples(
        self, logits: Tensor, parts: Mapping[Placed, Tensor]
    ) -> Callable[[], dict[Placed, list[Sampled]]]:
        """Samples after every draft token as if all were right, so that a GPU never waits for the host."""
        rows = {placed: _rows_after_drafts(placed, logits.shape[1]) for placed in parts}
        reads = []
        if any(placed.slot.params.is_penalised for placed in parts):
            # The device counts each token as it samples it, so a sequence's positions take turns.
            for draft in range(max(placed.verifiable for placed in parts)):
                turn = [placed for placed in parts if draft < placed.verifiable]
                own = _stacked([parts[placed][draft] for placed in turn])
                reads.append((turn, self._sampler.sample(own, [rows[placed][draft] for placed in turn])))
        else:
            owners = [placed for placed in parts for _ in placed.drafts]
            reads.append((owners, self._sampler.sample(logits, list(chain.from_iterable(rows.values())))))

        def read() -> dict[Placed, list[Sampled]]:
            sampled: dict[Placed, list[Sampled]] = {placed: [] for placed in parts}
            for entries, tokens in reads:
                for placed, token in zip(entries, tokens(), strict=True):
                    sampled[placed].append(token)
            return sampled

        return read

    def _take_agreeing(self, placed: Placed, sampled: Sequence[Sampled]) -> None:
        slot = placed.slot
        while self._accepts_next(placed):
            token = sampled[placed.outcome.accepted - 1]
            if token is None:
                slot.failed, placed.outcome.error = True, NOT_FINITE
                break
            placed.outcome.tokens.append(protocol.Token(id=token) if isinstance(token, int) else token)
            slot.all_tokens[slot.length] = placed.outcome.tokens[-1].id
            slot.length += 1
        # The device has kept some other of these tokens as the slot's last.
        slot.admitted, slot.plain_until = slot.length, 0
        if slot.params.is_penalised and placed.outcome.accepted < len(sampled):
            # It has also counted the tokens that were sampled in vain.
            self._sampler.admit(slot.number, slot.params, slot.tokens)

    @staticmethod
    def _accepts_next(placed: Placed) -> bool:
        """Holds the entry's latest token against its next draft token, and notes the verdict."""
        outcome = placed.outcome
        # It has no token if its first mask was late.
        if outcome.error or not outcome.tokens or outcome.accepted == len(placed.drafts):
            return False
        is_right = outcome.tokens[-1].id == placed.drafts[outcome.accepted]
        outcome.rejected = not is_right or outcome.accepted == placed.verifiable
        outcome.accepted += not outcome.rejected
        return not outcome.rejected


def _rows_after_drafts(placed: Placed, vocabulary: int) -> list[SampleRow]:
    """Gives what the token after each draft token is sampled with."""
    slot, rows = placed.slot, []
    # The slot's tokens from the queued one on are free for this, and the bans read them.
    first = placed.start + placed.count
    slot.all_tokens[first : first + len(placed.drafts)] = placed.drafts
    for draft in range(len(placed.drafts)):
        allowed = placed.mask_after(draft) or slot.allowed
        row = SampleRow(slot.number, slot.params, slot.all_tokens, first + draft + 1, allowed)
        if slot.bans:
            row.banned = slot.bans.after(row.tokens, allowed, vocabulary)
        rows.append(row)
    return rows


def _stacked(rows: list[Tensor]) -> Tensor:
    return rows[0][None] if len(rows) == 1 else torch.stack(rows)


def further_passes(batch: Sequence[Placed]) -> Iterator[list[Placed]]:
    """Gives the batch of each further pass, in which every entry computes the token that it just sampled."""
    while batch := [placed for placed in batch if placed.further]:
        for row, placed in enumerate(batch):
            placed.first_row = row
            placed.start += placed.count
            placed.count = 1
            placed.further -= 1
        yield batch
