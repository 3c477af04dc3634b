"""Proposers that use the model's own block tables, and so its prefix cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shardline.engine.proposers.base import Drafting, Proposer
from shardline.engine.proposers.runner import DraftRunner, Span
from shardline.engine.slot import Placed, Slot
from shardline.graph.backend import Runner
from shardline.graph.cache import RECURRENT, CacheGroup
from shardline.graph.sampling import Tokens
from shardline.models.drafts.draft import Draft


def tables_of(model: Runner, slot: Slot) -> dict[CacheGroup, Tokens]:
    return {group: table.numpy()[slot.number] for group, table in model.inputs.block_tables.items()}


class SelfProposer(Proposer):
    """It reads the exact keys and values of all known tokens, so it has nothing to catch up on."""

    def first_spans(self, wanted: Sequence[Placed]) -> Drafting:
        return [(placed, self._span(placed)) for placed in wanted]

    def _span(self, placed: Placed) -> Span:
        tables = tables_of(self.model, placed.slot)
        if placed.states:
            # It works on a copy of the state, in a block that the verifying pass then overwrites.
            self.model.copy_state(int(tables[RECURRENT][0]), placed.states[0])
            tables[RECURRENT] = np.array(placed.states[:1], np.int32)
        return Span(tables, placed.start, placed.slot.tokens[-1:])


@dataclass
class Computed:
    """The model's last hidden states for a slot's latest tokens, some of which may be rejected drafts."""

    start: int
    known: int
    # This is the entry's own list, since the host may not have read the draft tokens yet.
    drafts: list[int]
    # `[1 + drafts, width]`, on the model's device.
    states: Tensor

    def until(self, end: int, slot: Slot) -> Tensor | None:
        """Gives the states from `start` to `end`, if they are all there and of the slot's tokens."""
        count = end - self.start
        tokens = [self.known, *self.drafts]
        is_whole = count > 0 and tokens[:count] == slot.all_tokens[self.start : end].tolist()
        return self.states[:count] if is_whole else None


class HeadProposer(Proposer):
    """It starts from the model's hidden state for the token before the last.

    So a sequence gets drafts from its second step in a row that asks for some, or right after its prompt.
    """

    def __init__(self, draft: Draft, runner: DraftRunner, model: Runner, vocabulary: int) -> None:
        super().__init__(draft, runner, model, vocabulary)
        self._computed: dict[int, Computed] = {}

    def follow(self, batch: Sequence[Placed]) -> None:
        # Only these entries' tokens are sure to be on the host of every rank.
        followed = [each for each in batch if each.propose or each.start + each.count <= each.slot.admitted]
        if not followed:
            return
        hidden = self.model.hidden(followed[-1].end_row)
        for placed in followed:
            slot, last = placed.slot, placed.start + placed.count - 1
            if placed.count > 1 or not placed.propose:
                self.follow_prompt(placed, hidden[placed.first_row : placed.last_known_row])
            states = hidden[placed.last_known_row : placed.end_row].clone()
            self._computed[slot.number] = Computed(last, int(slot.all_tokens[last]), placed.drafts, states)

    def follow_prompt(self, placed: Placed, states: Tensor) -> None:
        """Is given the states of a chunk's tokens but the last."""

    def states_before(self, placed: Placed) -> Tensor | None:
        """Gives the states that are kept of the tokens right before the entry."""
        computed = self._computed.get(placed.slot.number)
        return computed.until(placed.start, placed.slot) if computed else None

    def forget(self, slot_number: int) -> None:
        self._computed.pop(slot_number, None)


class MtpProposer(HeadProposer):
    """The head's cache has, at each position, the hidden state there joined with the next token."""

    def follow_prompt(self, placed: Placed, states: Tensor) -> None:
        if (earlier := self.states_before(placed)) is not None:
            self.runner.fill_cache(self._span(placed.slot, earlier, placed.start))
        self.runner.fill_cache(self._span(placed.slot, states, placed.start + len(states)))

    def first_spans(self, wanted: Sequence[Placed]) -> Drafting:
        kept = ((placed, self.states_before(placed)) for placed in wanted)
        return [
            (each, self._span(each.slot, states, each.start)) for each, states in kept if states is not None
        ]

    def next_spans(self, drafting: Drafting, logits: Tensor) -> list[Span]:
        pairs = zip(drafting, self.runner.last_hidden().split(1), strict=True)
        return [replace(span, start=span.end, states=state) for (_, span), state in pairs]

    def _span(self, slot: Slot, states: Tensor, end: int) -> Span:
        """The states are those of the positions right before `end`."""
        start = end - len(states)
        return Span(tables_of(self.model, slot), start, slot.all_tokens[start + 1 : end + 1], states)


class AssistantProposer(HeadProposer):
    """Each of its draft tokens has the last token's position, and attends to the model's keys before that."""

    def __init__(self, draft: Draft, runner: DraftRunner, model: Runner, vocabulary: int) -> None:
        super().__init__(draft, runner, model, vocabulary)
        if clusters := draft.clusters:
            # `[clusters, tokens in each]`.
            self._members = clusters.ordering.load().long().clamp(0, draft.graph.vocabulary - 1)
            self._members = self._members.view(clusters.count, -1).to(runner.device)

    def first_spans(self, wanted: Sequence[Placed]) -> Drafting:
        kept = ((placed, self.states_before(placed)) for placed in wanted)
        return [
            (
                each,
                Span(tables_of(self.model, each.slot), each.start - 1, each.slot.tokens[-1:], states[-1:], 1),
            )
            for each, states in kept
            if states is not None
        ]

    def next_spans(self, drafting: Drafting, logits: Tensor) -> list[Span]:
        hidden, first_states = self.runner.last_hidden(), drafting[0][1].states
        assert first_states is not None
        width = first_states.shape[1]
        if clusters := self.draft.clusters:
            best = hidden[:, width : width + clusters.count].topk(clusters.chosen).indices
            scored = self._members[best].flatten(1)
            kept = logits.gather(1, scored)
            logits.fill_(-torch.inf).scatter_(1, scored, kept)
        return [
            replace(span, states=state)
            for (_, span), state in zip(drafting, hidden[:, :width].split(1), strict=True)
        ]
