"""Runs one step at a time. Every rank decides alike, so all enter the same collectives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.engine.bans import allowed_tokens
from shardline.engine.sampler import describe, sample
from shardline.engine.slot import Slot
from shardline.graph.interface import (
    BLOCK_TOKENS,
    RECURRENT,
    Backend,
    CacheGroup,
    CacheKind,
    Capacity,
    Model,
    StepInputs,
)
from shardline.graph.trace import Trace
from shardline.proto import shard_pb2 as protocol

NOT_FINITE = "the model's logits are not finite; if its dtype is float16, try `--dtype bfloat16`"
NOTHING_ALLOWED = "`allowed` rules out every token"

# Waits for the masks that follow a step, and gives them by slot.
AwaitMasks = Callable[[], Mapping[int, bytes]]


class BadEntry(Exception):
    """Fails one sequence, and leaves the rest of the step to run."""


@dataclass(slots=True)
class Placed:
    """An entry that has been given rows of the step."""

    entry: protocol.Entry
    slot: Slot
    first_row: int
    outcome: protocol.Outcome
    # The entry's own mask, or the one that followed it.
    allowed: bytes

    @property
    def last_known_row(self) -> int:
        """Those of its guesses follow."""
        return self.first_row + self.entry.count - 1

    def has_confirmed(self, guesses: int) -> bool:
        """Whether the tokens that it has sampled are its first so many guesses."""
        sampled = [token.id for token in self.outcome.tokens]
        return len(sampled) == guesses and sampled == self.entry.guesses[:guesses]


class Engine:
    # How many steps may have begun and not yet finished.
    max_unfinished = 1

    def __init__(
        self,
        backend: Backend,
        model: Model,
        vocabulary: int,
        capacity: Capacity,
        blocks: Mapping[CacheGroup, int],
    ) -> None:
        self._backend = backend
        self._vocabulary = vocabulary
        self._capacity = capacity
        self._blocks = blocks
        inputs = StepInputs(capacity, list(blocks))
        self._runner = backend.bind(model, inputs, blocks)
        # Filling these through numpy costs a fraction of what torch's indexing does.
        self._token_ids = inputs.token_ids.numpy()[:, 0]
        self._positions = inputs.positions.numpy()[:, 0]
        self._spans = inputs.spans.numpy()
        self._picked = inputs.picked.numpy()[:, 0]
        self._tables = [table.numpy() for table in inputs.tables.values()]
        self._copied_blocks = inputs.copied_blocks.numpy()
        self._counting = np.arange(capacity.positions, dtype=np.int32)
        self._rotary_lengths = inputs.rotary_lengths.numpy()
        self._rotary_limit = Trace(model, backend.collective.plan.ranks).rotary_limit
        self._slots: dict[int, Slot] = {}

    def warm_up(self) -> None:
        """Runs two tokens through everything, so that a fault shows before the first request."""
        sampling = protocol.Sampling(temperature=1, top_p=0.9, logprobs=protocol.Sampling.RAW, top_n=1)
        entry = protocol.Entry(
            admission=protocol.Admission(tokens=[0], sampling=sampling),
            new_blocks=[protocol.Blocks(ids=[0]) for _ in self._blocks],
            count=1,
            sample=True,
        )
        self.run(protocol.Step(entries=[entry]), may_admit=True)
        self.run(protocol.Step(entries=[protocol.Entry(start=1, count=1, sample=True)]), may_admit=False)
        self._slots.clear()

    def run_largest_steps(self) -> None:
        """Those that need the most memory. All their sequences share the first block."""
        capacity = self._capacity
        sampling = protocol.Sampling(temperature=1, top_p=0.9, logprobs=protocol.Sampling.RAW, top_n=5)
        for sequences, scored in (
            (capacity.sequences, 0),
            (ceil_div(capacity.tokens, capacity.positions), 1),
        ):
            step = protocol.Step()
            for slot in range(sequences):
                count = min(capacity.positions, len(range(slot, capacity.tokens, sequences)))
                admission = protocol.Admission(
                    tokens=[0] * count, sampling=sampling, score_until=scored * (capacity.outputs + 1)
                )
                blocks = [protocol.Blocks(ids=[0] * ceil_div(count, BLOCK_TOKENS)) for _ in self._blocks]
                step.entries.add(slot=slot, admission=admission, new_blocks=blocks, count=count, sample=True)
            self.run(step, may_admit=True)
        self._slots.clear()

    def run(
        self, step: protocol.Step, may_admit: bool, await_masks: AwaitMasks = dict
    ) -> protocol.StepResult:
        return self.begin(step, may_admit, await_masks)()

    def begin(
        self, step: protocol.Step, may_admit: bool, await_masks: AwaitMasks = dict
    ) -> Callable[[], protocol.StepResult]:
        """Gives the call that finishes the step. Here nothing is left for that to do."""
        result = protocol.StepResult(generation=step.generation, number=step.number)
        for freed in step.freed_slots:
            self._slots.pop(freed, None)
        placed: dict[int, Placed] = {}
        # The entries that compute nothing and sample from kept logits, with those logits.
        resumed: dict[int, tuple[Placed, Tensor]] = {}
        rows = 0
        spare_outputs = self._capacity.outputs - sum(entry.sample for entry in step.entries)
        for entry in step.entries:
            outcome = result.outcomes.add()
            try:
                if entry.slot in placed or entry.slot in resumed:
                    raise BadEntry(f"slot {entry.slot} is in this step twice")
                slot = self._update_slot(entry, may_admit)
                if entry.allowed or entry.mask_follows:
                    self._check_mask(entry)
                if entry.count == 0 and slot.kept_logits is not None:
                    self._check_resumption(entry, slot)
                    resumed[entry.slot] = (
                        Placed(entry, slot, rows, outcome, entry.allowed),
                        slot.kept_logits,
                    )
                    slot.kept_logits = None
                    continue
                if entry.guesses:
                    self._check_guesses(entry, spare_outputs)
                if entry.further:
                    self._check_further(entry)
                self._check_snapshots(entry)
                self._place(entry, slot, len(placed), rows)
            except BadEntry as error:
                outcome.error = str(error)
                continue
            slot.kept_logits = None
            placed[entry.slot] = Placed(entry, slot, rows, outcome, entry.allowed)
            rows += entry.count + len(entry.guesses)
            spare_outputs -= len(entry.guesses)
        while resumed:
            each, logits = resumed.popitem()[1]
            self._sample(logits, [each])
        if placed:
            for each in placed.values():
                if each.entry.HasField("restore_state"):
                    self._runner.copy_state(each.entry.restore_state, self._own_state(each))
            self._compute(rows, [each for each in placed.values() if each.entry.sample], await_masks)
            for each in placed.values():
                if each.entry.HasField("save_state"):
                    self._runner.copy_state(self._own_state(each), each.entry.save_state)
                if each.entry.start < each.slot.scored.stop:
                    self._score(each)
            self._go_on([each for each in placed.values() if each.entry.further])
        return lambda: result

    def _go_on(self, running: Sequence[Placed]) -> None:
        """Samples their `further` tokens."""
        while running := [each for each in running if each.entry.further]:
            # One whose draw failed has no token to go on from. Where draws are read later, it has some.
            if not (
                running := [
                    each for each in running if each.slot.length > each.entry.start + each.entry.count
                ]
            ):
                return
            for row, each in enumerate(running):
                done, each.first_row = each.entry, row
                each.entry = protocol.Entry(
                    slot=done.slot,
                    start=done.start + done.count,
                    count=1,
                    sample=True,
                    further=done.further - 1,
                )
                self._place(each.entry, each.slot, row, row)
            self._compute(len(running), running, await_masks=dict)

    def _update_slot(self, entry: protocol.Entry, may_admit: bool) -> Slot:
        if entry.HasField("admission"):
            self._slots.pop(entry.slot, None)
            self._check_admission(entry, may_admit)
            self._slots[entry.slot] = self._admit(entry)
        slot = self._slots.get(entry.slot)
        if slot is None:
            raise BadEntry(f"slot {entry.slot} holds no sequence")
        if entry.new_blocks and len(entry.new_blocks) != len(self._tables):
            raise BadEntry(f"`new_blocks` must have {len(self._tables)} lists, one for each cache group")
        for index, (new, pool_size) in enumerate(zip(entry.new_blocks, self._blocks.values(), strict=False)):
            table = self._tables[index][entry.slot, slot.block_counts[index] :]
            if len(new.ids) > len(table) or max(new.ids, default=0) >= pool_size:
                raise BadEntry(
                    f"`new_blocks` overfills the table, or names a block past the {pool_size} there are"
                )
            table[: len(new.ids)] = new.ids
            slot.block_counts[index] += len(new.ids)
        return slot

    def _admit(self, entry: protocol.Entry) -> Slot:
        self._copied_blocks[entry.slot] = 0
        return Slot(entry.admission, self._capacity.positions, len(self._tables))

    def _check_admission(self, entry: protocol.Entry, may_admit: bool) -> None:
        tokens = entry.admission.tokens
        if not may_admit:
            raise BadEntry("only Prefill admits sequences")
        if entry.slot >= self._capacity.sequences:
            raise BadEntry(f"slot {entry.slot} is not below {self._capacity.sequences}")
        if not 0 < len(tokens) <= self._capacity.positions:
            raise BadEntry(f"a sequence has from 1 to {self._capacity.positions} tokens, not {len(tokens)}")
        if (largest := max(chain(tokens, entry.admission.sampling.logit_bias))) >= self._vocabulary:
            raise BadEntry(f"token {largest} is not below the vocabulary's {self._vocabulary}")

    def _check_mask(self, entry: protocol.Entry) -> None:
        if entry.mask_follows and (entry.allowed or entry.guesses or entry.further or not entry.sample):
            raise BadEntry(
                "`mask_follows` needs `sample`, and cannot go with `allowed`, `guesses` or `further`"
            )
        if self._allows_nothing(entry.allowed):
            raise BadEntry(NOTHING_ALLOWED)

    def _allows_nothing(self, mask: bytes) -> bool:
        return bool(mask) and not allowed_tokens(mask, self._vocabulary).any()

    def _check_resumption(self, entry: protocol.Entry, slot: Slot) -> None:
        has_state_copy = entry.HasField("restore_state") or entry.HasField("save_state")
        does_more = entry.guesses or entry.further or entry.mask_follows or has_state_copy
        if entry.start != slot.length or not entry.sample or does_more:
            raise BadEntry(f"an entry with no positions can only `sample`, from `start` {slot.length}")

    def _check_guesses(self, entry: protocol.Entry, spare_outputs: int) -> None:
        if RECURRENT in self._blocks:
            raise BadEntry("a model with recurrent layers takes no `guesses`")
        if entry.allowed or not entry.sample:
            raise BadEntry("`guesses` need `sample`, and cannot go with `allowed`")
        if len(entry.guesses) > spare_outputs:
            raise BadEntry(f"the step samples and guesses more than {self._capacity.outputs} tokens")
        if max(entry.guesses) >= self._vocabulary:
            raise BadEntry(f"token {max(entry.guesses)} is not below the vocabulary's {self._vocabulary}")

    def _check_further(self, entry: protocol.Entry) -> None:
        if entry.allowed or entry.guesses or entry.HasField("save_state") or not entry.sample:
            raise BadEntry(
                "`further` needs `sample`, and cannot go with `allowed`, `guesses` or `save_state`"
            )

    def _check_snapshots(self, entry: protocol.Entry) -> None:
        for name in ("restore_state", "save_state"):
            if entry.HasField(name) and getattr(entry, name) >= (states := self._blocks.get(RECURRENT, 0)):
                raise BadEntry(f"`{name}` names a block past the {states} recurrent ones there are")

    def _own_state(self, placed: Placed) -> int:
        return int(self._tables[list(self._blocks).index(RECURRENT)][placed.entry.slot, 0])

    def _place(self, entry: protocol.Entry, slot: Slot, index: int, row: int) -> None:
        start, count = entry.start, entry.count + len(entry.guesses)
        known, end = start + entry.count, start + count + entry.further
        if (
            known == start
            or known > slot.length
            or end > self._capacity.positions
            or (entry.sample and known != slot.length)
        ):
            raise BadEntry(f"positions {start} to {end} do not fit a sequence of {slot.length} tokens")
        if row + count > self._capacity.tokens:
            raise BadEntry(f"the step has more than {self._capacity.tokens} tokens")
        for group, held in zip(self._blocks, slot.block_counts, strict=True):
            if held < (1 if group.kind is CacheKind.RECURRENT else ceil_div(end, BLOCK_TOKENS)):
                raise BadEntry(f"{held} blocks do not hold {end} tokens")
        if limit := self._rotary_limit:
            if limit.recomputes and slot.rotary_length <= limit.tokens < end:
                raise BadEntry(f"a sequence that outgrows {limit.tokens} tokens must be admitted again")
            lengths_so_far = self._counting[start : start + count] + 1
            self._rotary_lengths[row : row + count] = np.maximum(lengths_so_far, slot.rotary_length)
        self._token_ids[row : row + entry.count] = slot.tokens[start:known]
        if entry.guesses:
            self._token_ids[row + entry.count : row + count] = entry.guesses
        self._positions[row : row + count] = self._counting[start : start + count]
        self._spans[index] = (entry.slot, start, count)

    def _compute(self, rows: int, sampling: Sequence[Placed], await_masks: AwaitMasks) -> None:
        picked = [each.last_known_row for each in sampling]
        # Each guessing entry, with the row of logits that follows its first guess.
        guessing = []
        for each in sampling:
            if guesses := each.entry.guesses:
                guessing.append((each, len(picked)))
                picked.extend(range(each.last_known_row + 1, each.last_known_row + 1 + len(guesses)))
        self._picked[: len(picked)] = picked
        logits = self._runner.step(rows, len(picked))
        if any(each.entry.mask_follows for each in sampling):
            sampling = self._take_masks(logits, sampling, await_masks())
        if sampling:
            self._sample(logits[: len(sampling)] if len(sampling) < len(picked) else logits, sampling)
        right = 0
        while guessing:
            self._wait_for_tokens()
            guessing = [(each, row) for each, row in guessing if each.has_confirmed(right + 1)]
            if guessing:
                self._sample(logits[[row + right for _, row in guessing]], [each for each, _ in guessing])
            right += 1

    def _take_masks(
        self, logits: Tensor, sampling: Sequence[Placed], masks: Mapping[int, bytes]
    ) -> list[Placed]:
        """Gives the entries that still sample, and moves their logits to the first rows.

        An entry that got no mask keeps a copy of its row. The memory plan has one such row for each slot,
        which otherwise holds the raw log-probabilities of a slot that samples.
        """
        ready: list[Placed] = []
        for row, each in enumerate(sampling):
            if each.entry.mask_follows:
                if each.entry.slot not in masks:
                    each.slot.kept_logits = logits[row : row + 1].clone()
                    continue
                each.allowed = masks[each.entry.slot]
                if self._allows_nothing(each.allowed):
                    each.outcome.error = NOTHING_ALLOWED
                    continue
            if len(ready) < row:
                logits[len(ready)].copy_(logits[row])
            ready.append(each)
        return ready

    def _wait_for_tokens(self) -> None:
        """Until all that were sampled are in their outcomes, as here they are at once."""

    def _sample(self, logits: Tensor, sampling: Sequence[Placed]) -> None:
        histories = [(each.slot.sampler, each.slot.tokens) for each in sampling]
        chosen = sample(self._backend, logits, histories, [each.allowed for each in sampling])
        for each, token in zip(sampling, chosen, strict=True):
            if token is None:
                each.outcome.error = NOT_FINITE
            else:
                each.slot.append(token.id)
                each.outcome.tokens.append(token)

    def _score(self, placed: Placed) -> None:
        """Gives known tokens their log-probabilities, from a few rows of logits at a time."""
        entry, slot = placed.entry, placed.slot
        wanted = range(
            max(slot.scored.start, entry.start + 1), min(slot.scored.stop, entry.start + entry.count + 1)
        )
        for first in range(0, len(wanted), self._capacity.outputs):
            positions = wanted[first : first + self._capacity.outputs]
            self._picked[: len(positions)] = [
                placed.first_row + position - 1 - entry.start for position in positions
            ]
            self._describe(placed, positions)

    def _describe(self, placed: Placed, positions: range) -> None:
        slot = placed.slot
        for position, logits in zip(positions, self._runner.more_logits(len(positions)), strict=True):
            token = describe(int(slot.tokens[position]), logits.log_softmax(0), slot.sampler.top_n)
            placed.outcome.scored.append(token)
            if np.isnan(token.logprob):
                placed.outcome.error = NOT_FINITE
