"""Runs the launcher's steps on any back end. Every rank decides alike, so all enter the same collectives.

A step is one forward pass over prompt chunks and decode tokens together, and then sampling. That is the
shard's side of continuous batching and chunked prefill.

On a GPU, `begin` only queues the step, so that the next can be queued while it runs. Ranks read their tokens
at different moments, so no decision may depend on a token unless all ranks wait for it. They wait only to
verify draft tokens, and for bans that depend on the latest tokens.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, uint8

from shardline.adapters.slots import AdapterSlots
from shardline.arithmetic import ceil_div
from shardline.engine import lookahead
from shardline.engine.conditioning import Adapters, Conditioning
from shardline.engine.image_encoder import ImageEncoder
from shardline.engine.images import Images
from shardline.engine.input_writer import InputWriter
from shardline.engine.masks import NO_MASKS, Masks
from shardline.engine.pooler import Pooler
from shardline.engine.proposers import start_proposer
from shardline.engine.slot import Placed, PlainDecodes, Slot
from shardline.engine.validation import NOT_FINITE, NOTHING_ALLOWED, BadEntry, Validator
from shardline.graph.backend import Backend
from shardline.graph.cache import RECURRENT, CacheGroup
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.models.drafts.draft import Draft
from shardline.models.pooling import Pooling
from shardline.proto import shard_pb2 as protocol

# Calls that move a sampler's results into the step's outcomes, in the order in which they were queued.
Readers = deque[Callable[[], None]]
Entries = list[tuple[protocol.Entry, protocol.Outcome]]
NO_DECODES = PlainDecodes()


@dataclass(frozen=True)
class Extras:
    """What a model has beside its graph."""

    adapter_slots: AdapterSlots | None = None
    image_encoder: ImageEncoder | None = None
    pooling: Pooling | None = None
    # How many token ids it takes, if its logits are not for those.
    vocabulary: int = 0
    # A draft comes with a back end that has chosen its kernels for it.
    draft: tuple[Draft, Backend] | None = None
    spare_states: int = 0


NO_EXTRAS = Extras()


class Engine:
    def __init__(
        self,
        backend: Backend,
        graph: Graph,
        capacity: Capacity,
        blocks: Mapping[CacheGroup, int],
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self._capacity = capacity
        self._blocks = blocks
        self._vocabulary = graph.vocabulary
        # The spare states lie after those that the launcher hands out.
        spare_states = range(blocks.get(RECURRENT, 0), blocks.get(RECURRENT, 0) + extras.spare_states)
        pools = {**blocks, RECURRENT: spare_states.stop} if spare_states else blocks
        self._pools, self._caches = pools, graph.caches
        self._runner = backend.compile(graph, capacity, pools)
        self._sampler = self._runner.make_sampler()
        proposer = None
        if extras.draft:
            draft, its_backend = extras.draft
            proposer = start_proposer(its_backend, draft, self._runner, pools, graph.vocabulary)
        self._speculator = lookahead.Speculator(self._runner, self._sampler, proposer, spare_states)
        inputs = self._runner.inputs
        self.block_size = inputs.block_size
        self._inputs = InputWriter(inputs, bool(graph.rotary_limit), self._sampler.is_asynchronous)
        self._validator = Validator(
            *(capacity, extras.vocabulary or graph.vocabulary, inputs.block_size, blocks, graph.rotary_limit),
            keeps_own_cache=bool(graph.own_cache),
            takes_adapters=bool(extras.adapter_slots),
            takes_images=bool(extras.image_encoder),
            has_proposer=bool(proposer),
            has_spare_states=bool(spare_states),
        )
        self._pooler = extras.pooling and Pooler(extras.pooling, capacity.sequences)
        self._conditionings: list[Conditioning] = [self._pooler] if self._pooler else []
        if extras.adapter_slots:
            self._conditionings.append(Adapters(extras.adapter_slots, capacity.sequences))
        if extras.image_encoder:
            self._conditionings.append(Images(extras.image_encoder, capacity.sequences))
        self._torch_model = graph.torch_model
        self._slots: dict[int, Slot] = {}
        self._readers: Readers = deque()
        # How many steps may have begun and not yet finished.
        self.max_unfinished = 2 if self._sampler.is_asynchronous else 1

    def run(self, step: protocol.Step, may_admit: bool, masks: Masks = NO_MASKS) -> protocol.StepResult:
        return self.begin(step, may_admit, masks)()

    def begin(
        self, step: protocol.Step, may_admit: bool, masks: Masks = NO_MASKS
    ) -> Callable[[], protocol.StepResult]:
        """Runs or queues the step, and gives the call that waits for its result. Any thread may make it."""
        result = protocol.StepResult(generation=step.generation, number=step.number)
        readers = self._readers = deque()
        if step.freed_slots:
            self._free(step.freed_slots)
        plain, others = self._take_plain_decodes(step, result)
        batch, resumed = self._place_entries(plain, others, may_admit)
        while resumed:
            placed, kept_logits = resumed.pop()
            self._sample(kept_logits, [placed])
        if plain or batch:
            self._run_batch(plain, batch, masks)
        wait = self._sampler.fence()

        def finish() -> protocol.StepResult:
            wait()
            _read_all(readers)
            return result

        return finish

    def memory_of(self, group: CacheGroup) -> list[Tensor]:
        """Gives a uint8 `[blocks, bytes]` view of each of the group's layers."""
        layers = (self._runner.cache_of(cache) for cache in self._caches if cache.group == group)
        return [layer.view(uint8).view(self._pools[group], -1) for layer in layers if layer.numel()]

    def warm_up(self) -> None:
        """Runs two tokens through everything, so that a fault shows before the first request."""
        sampling = protocol.Sampling(temperature=1, top_p=0.9, logprobs=protocol.Sampling.RAW, top_n=1)
        entry = protocol.Entry(
            admission=protocol.Admission(tokens=[0], sampling=sampling),
            new_blocks=[protocol.Blocks(ids=[0]) for _ in self._blocks],
            count=1,
            sample=not self._pooler,
        )
        self._run_own(protocol.Step(entries=[entry]))
        if entry.sample:
            propose = int(
                bool(self._speculator.proposer) and min(self._capacity.tokens, self._capacity.positions) > 2
            )
            self._run_own(
                protocol.Step(entries=[protocol.Entry(start=1, count=1, sample=True, propose=propose)])
            )
        self._free(list(self._slots))

    def run_largest_steps(self) -> None:
        """Runs the two steps that need the most memory. All their sequences share the first block."""
        capacity = self._capacity
        sampling = protocol.Sampling(temperature=1, top_p=0.9, logprobs=protocol.Sampling.RAW, top_n=5)
        samples = not self._pooler
        most_sequences = (capacity.sequences, 0)
        longest_scored = (ceil_div(capacity.tokens, capacity.positions), (capacity.logits_rows + 1) * samples)
        for sequences, score_until in (most_sequences, longest_scored):
            step = protocol.Step()
            for slot in range(sequences):
                count = min(capacity.positions, len(range(slot, capacity.tokens, sequences)))
                admission = protocol.Admission(tokens=[0] * count, sampling=sampling, score_until=score_until)
                blocks = [protocol.Blocks(ids=[0] * ceil_div(count, self.block_size)) for _ in self._blocks]
                step.entries.add(
                    slot=slot, admission=admission, new_blocks=blocks, count=count, sample=samples
                )
            self._run_own(step)
        self._free(list(self._slots))

    def _free(self, slots: Iterable[int]) -> None:
        for number in slots:
            self._forget(number)
            if self._torch_model:
                self._torch_model.forget(number)

    def _forget(self, number: int) -> None:
        if self._slots.pop(number, None):
            if self._speculator.proposer:
                self._speculator.proposer.forget(number)
            for conditioning in self._conditionings:
                conditioning.forget(number)

    def _run_own(self, step: protocol.Step) -> None:
        """Runs a step of made-up tokens. Their logits need not be finite, but no entry may be refused."""
        for outcome in self.run(step, may_admit=True).outcomes:
            if outcome.error not in ("", NOT_FINITE):
                raise RuntimeError(f"a warm-up step was refused: {outcome.error}")

    def _take_plain_decodes(
        self, step: protocol.Step, result: protocol.StepResult
    ) -> tuple[PlainDecodes, Entries]:
        """Gives every entry its outcome, and sets those apart that are no plain decodes."""
        plain, others = PlainDecodes(), Entries()
        untaken, add_outcome = dict(self._slots), result.outcomes.add
        for entry in step.entries:
            slot = untaken.pop(entry.slot, None)
            if slot is not None and slot.length <= slot.plain_until:
                # One comparison costs less than reading the fields.
                slot.plain_entry.start = slot.length - 1
                if entry == slot.plain_entry:
                    plain.slots.append(slot)
                    plain.outcomes.append(add_outcome())
                    continue
            others.append((entry, add_outcome()))
        return plain, others

    def _place_entries(
        self, plain: PlainDecodes, entries: Entries, may_admit: bool
    ) -> tuple[list[Placed], list[tuple[Placed, Tensor]]]:
        """Gives the entries that take rows of the step, and those that only sample from kept logits."""
        batch: list[Placed] = []
        resumed: list[tuple[Placed, Tensor]] = []
        taken_slots = {slot.number for slot in plain.slots} if entries else set()
        rows = len(plain)
        spare_logits_rows = self._capacity.logits_rows - rows - sum(entry.sample for entry, _ in entries)
        slots, validator = self._slots, self._validator
        for entry, outcome in entries:
            number = entry.slot
            try:
                if number in taken_slots:
                    raise BadEntry(f"slot {number} is in this step twice")
                slot = self._admit(entry, may_admit) if entry.HasField("admission") else slots.get(number)
                if slot is None:
                    raise BadEntry(f"slot {number} holds no sequence")
                if entry.new_blocks:
                    validator.check_new_blocks(entry, slot)
                    self._inputs.append_blocks(entry, slot)
                slot.plain_until = 0
                placed = Placed(entry, slot, rows, outcome)
                drafts = len(placed.drafts) + placed.propose
                if placed.allowed or placed.mask_follows:
                    validator.check_mask(placed)
                if placed.count == 0 and slot.kept_logits is not None:
                    validator.check_resumption(placed)
                    resumed.append((placed, slot.kept_logits))
                else:
                    if drafts or placed.further:
                        validator.check_lookahead(placed, spare_logits_rows)
                    if placed.copies_state:
                        validator.check_snapshots(entry)
                    validator.check_positions(placed, placed.count + drafts)
                    for conditioning in self._conditionings:
                        conditioning.place(placed)
                    batch.append(placed)
            except BadEntry as error:
                outcome.error = str(error)
                continue
            slot.kept_logits = None
            taken_slots.add(number)
            rows += placed.count + drafts
            spare_logits_rows -= drafts
        return batch, resumed

    def _admit(self, entry: protocol.Entry, may_admit: bool) -> Slot:
        number = entry.slot
        self._forget(number)
        self._validator.check_admission(entry, may_admit)
        slot = Slot(number, entry.admission, self._capacity.positions, len(self._blocks))
        self._slots[number] = slot
        try:
            for conditioning in self._conditionings:
                conditioning.admit(slot, entry.admission)
        except BadEntry:
            self._forget(number)
            raise
        self._inputs.reset_block_tables(number)
        self._sampler.admit(number, slot.params, slot.tokens)
        return slot

    def _run_batch(self, plain: PlainDecodes, batch: Sequence[Placed], masks: Masks) -> None:
        for entry in (placed.entry for placed in batch if placed.copies_state):
            if entry.HasField("restore_state"):
                self._runner.copy_state(entry.restore_state, self._inputs.state_block(entry.slot))
        if drafting := [placed for placed in batch if placed.drafts or placed.propose]:
            for placed in drafting:
                if placed.propose and placed.mask_follows:
                    # The first draft token is drawn under the mask.
                    placed.allowed = masks.for_next_tokens().get(placed.slot.number, b"")
            self._speculator.draft(batch)
        if self._pooler:
            self._forward_and_pool(self._pooler, batch)
        else:
            self._forward_and_sample(plain, batch, masks)
        for entry in (placed.entry for placed in batch if placed.copies_state and not placed.states):
            if entry.HasField("save_state"):
                self._runner.copy_state(self._inputs.state_block(entry.slot), entry.save_state)
        for placed in batch:
            if placed.start < placed.slot.scored.stop:
                self._score(placed)
        for further in lookahead.further_passes(batch):
            self._forward_and_sample(NO_DECODES, further, masks)

    def _forward(self, plain: PlainDecodes, batch: Sequence[Placed], logits_indices: Sequence[int]) -> Tensor:
        self._inputs.write_logits_indices(logits_indices)
        tokens = self._inputs.write_batch(plain.slots, batch)
        if self._conditionings:
            slots = self._inputs.slots_of_rows(len(plain) + len(batch))
            for conditioning in self._conditionings:
                conditioning.write(self._runner.inputs, slots)
        return self._runner.step(tokens, len(logits_indices))

    def _forward_and_pool(self, pooler: Pooler, batch: Sequence[Placed]) -> None:
        rows = [at - placed.start + placed.first_row for placed in batch for at in pooler.wanted(placed)]
        pooler.take(batch, self._forward(NO_DECODES, batch, rows).cpu().numpy())

    def _forward_and_sample(self, plain: PlainDecodes, batch: Sequence[Placed], masks: Masks) -> None:
        sampling = [placed for placed in batch if placed.samples]
        drafting = [placed for placed in sampling if placed.drafts]
        # The logits have a row for each entry that samples, and then one for each draft token.
        logits_indices = [*range(len(plain)), *(placed.last_known_row for placed in sampling)]
        first_draft = len(logits_indices)
        logits_indices += (
            row for placed in drafting for row in range(placed.last_known_row + 1, placed.end_row)
        )
        guided = [placed for placed in drafting if placed.is_guided]
        # The caller works on the draft tokens' masks during the pass. A GPU has the pass queued first, so
        # that it is busy while the host reads those tokens.
        if guided and not self._sampler.is_asynchronous:
            masks.ask_after({placed.slot.number: placed.drafts for placed in guided})
        logits = self._forward(plain, batch, logits_indices)
        if batch and self._speculator.proposer:
            self._speculator.proposer.follow(batch)
            self._speculator.proposer.read_drafts()
        if guided and self._sampler.is_asynchronous:
            masks.ask_after({placed.slot.number: placed.drafts for placed in guided})
        if any(placed.mask_follows for placed in sampling):
            sampling = self._take_masks(logits[len(plain) :], sampling, masks.for_next_tokens())
        if rows := len(plain) + len(sampling):
            self._sample(logits[:rows] if rows < len(logits_indices) else logits, sampling, plain)
        if guided:
            self._take_draft_masks([each for each in guided if each in sampling], masks.after_drafts())
        if drafting:
            self._speculator.verify(logits[first_draft:], drafting, self._sample, self._read_tokens)

    def _take_draft_masks(self, guided: Sequence[Placed], runs: Mapping[int, Sequence[bytes]]) -> None:
        for placed in guided:
            run = list(runs.get(placed.slot.number, ()))
            if any(map(self._validator.allows_nothing, run)):
                placed.outcome.error = NOTHING_ALLOWED
            else:
                placed.draft_masks = run

    def _take_masks(
        self, logits: Tensor, sampling: Sequence[Placed], masks: Mapping[int, bytes]
    ) -> list[Placed]:
        """Gives the entries that still sample, and moves their logits to the first rows.

        An entry that got no mask keeps a copy of its row. The memory plan has one such row for each slot,
        which otherwise holds the raw log-probabilities of a slot that samples.
        """
        ready: list[Placed] = []
        for row, placed in enumerate(sampling):
            if placed.mask_follows:
                if placed.slot.number not in masks:
                    placed.slot.kept_logits = logits[row : row + 1].clone()
                    continue
                placed.allowed = masks[placed.slot.number]
                if self._validator.allows_nothing(placed.allowed):
                    placed.outcome.error = NOTHING_ALLOWED
                    continue
            if len(ready) < row:
                logits[len(ready)].copy_(logits[row])
            ready.append(placed)
        return ready

    def _sample(self, logits: Tensor, sampling: Sequence[Placed], plain: PlainDecodes = NO_DECODES) -> None:
        """Samples a token from each row of the `[plain + sampling, vocabulary]` logits."""
        must_wait = not self._sampler.is_asynchronous
        # A step with draft tokens waits once they are verified, which is in time for the next step's bans.
        waits_later = any(placed.drafts for placed in sampling)
        for placed in sampling:
            slot = placed.slot
            slot.plain_until = self._validator.plain_until(slot)
            allowed = slot.sample_row.allowed = placed.allowed or slot.allowed
            if slot.bans:
                slot.sample_row.banned = slot.bans.after(slot.tokens, allowed, self._vocabulary)
                must_wait |= slot.bans.reads_tokens and not waits_later
        slots = plain.slots + [placed.slot for placed in sampling]
        outcomes = plain.outcomes + [placed.outcome for placed in sampling]
        positions = [slot.length for slot in slots]
        for slot in slots:
            slot.sample_row.position = slot.length
            slot.length += 1
        sampled = self._sampler.sample(logits, [slot.sample_row for slot in slots])
        for placed in sampling:
            placed.slot.sample_row.allowed = b""

        def read() -> None:
            # Copying this costs half as much as adding a token to an empty outcome.
            lone = protocol.Outcome()
            lone_token, empty = lone.tokens.add(), len(plain)
            for row, token in enumerate(sampled()):
                slot, outcome = slots[row], outcomes[row]
                # Whatever follows a failed sample was computed from some other token.
                if token is None or slot.failed:
                    slot.failed = True
                    outcome.error = NOT_FINITE
                elif not isinstance(token, int):
                    slot.all_tokens[positions[row]] = token.id
                    outcome.tokens.append(token)
                elif row < empty:
                    lone_token.id = slot.all_tokens[positions[row]] = token
                    outcome.CopyFrom(lone)
                else:
                    outcome.tokens.add().id = slot.all_tokens[positions[row]] = token

        self._readers.append(read)
        if must_wait:
            self._read_tokens()

    def _read_tokens(self) -> None:
        """Waits until all that this step has sampled is in its outcomes."""
        self._sampler.fence()()
        _read_all(self._readers)

    def _score(self, placed: Placed) -> None:
        """Gives known tokens their log-probabilities (prompt logprobs), a few rows of logits at a time."""
        start, scored = placed.start, placed.slot.scored
        # A token is scored by the logits of the one before it.
        wanted = range(max(scored.start, start + 1), min(scored.stop, start + placed.count + 1))
        at_once = self._capacity.logits_rows
        for first in range(0, len(wanted), at_once):
            self._score_positions(placed, wanted[first : first + at_once])

    def _score_positions(self, placed: Placed, positions: range) -> None:
        slot = placed.slot
        first_row = placed.first_row + positions.start - 1 - placed.start
        self._inputs.write_logits_indices(range(first_row, first_row + len(positions)))
        logits = self._runner.more_logits(len(positions))
        scored = self._sampler.score(logits, slot.tokens[positions], slot.params.top_n)

        def read() -> None:
            tokens = scored()
            placed.outcome.scored.extend(tokens)
            if any(np.isnan(token.logprob) for token in tokens):
                placed.outcome.error = NOT_FINITE

        self._readers.append(read)


def _read_all(readers: Readers) -> None:
    while readers:
        readers.popleft()()
