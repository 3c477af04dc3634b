"""An engine that only queues each step, so that the next one can be queued while it runs.

When a step's results are read differs from rank to rank, so no decision may depend on them. A sampled token
takes its place in the slot at once, and reaches the next step on the device. A step waits only if it has
guesses, or bans that depend on the latest tokens. A step whose masks follow it queues its forward pass, and
queues its sampling when they have come.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
from torch import Tensor

from shardline.backends.triton.backend import TritonBackend
from shardline.backends.triton.inputs import drawn_by
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.sampler import DeviceSampler, Row
from shardline.engine.engine import NOT_FINITE, AwaitMasks, Engine, Placed
from shardline.engine.slot import Slot
from shardline.graph.interface import CacheGroup, Capacity, Model
from shardline.progress import PROGRESS
from shardline.proto import shard_pb2 as protocol


class OverlappedEngine(Engine):
    max_unfinished = 2

    def __init__(
        self,
        backend: TritonBackend,
        model: Model,
        vocabulary: int,
        capacity: Capacity,
        blocks: Mapping[CacheGroup, int],
    ) -> None:
        super().__init__(backend, model, vocabulary, capacity, blocks)
        assert isinstance(self._runner, TritonRunner)
        self._queue = backend.queue
        self._sampler = DeviceSampler(self._queue, vocabulary, self._runner.inputs.last_drawn)
        self._readers: list[Callable[[], None]] = []

    def begin(
        self, step: protocol.Step, may_admit: bool, await_masks: AwaitMasks = dict
    ) -> Callable[[], protocol.StepResult]:
        readers: list[Callable[[], None]] = []
        self._readers = readers
        result = super().begin(step, may_admit, await_masks)
        wait = self._queue.mark()

        def finish() -> protocol.StepResult:
            self._read(wait, readers)
            return result()

        return finish

    def _wait_for_tokens(self) -> None:
        self._read(self._queue.mark(), self._readers)

    def _read(self, wait: Callable[[], object], readers: list[Callable[[], None]]) -> None:
        # NCCL's calls only queue their work, so this is where a rank really waits for the others.
        with PROGRESS.waiting_for_ranks() if self._backend.collective.plan.ranks > 1 else nullcontext():
            wait()
        PROGRESS.count += 1
        while readers:
            readers.pop(0)()

    def _admit(self, entry: protocol.Entry) -> Slot:
        slot = super()._admit(entry)
        self._sampler.admit(entry.slot, slot.sampler, slot.tokens)
        return slot

    def _place(self, entry: protocol.Entry, slot: Slot, index: int, row: int) -> None:
        super()._place(entry, slot, index, row)
        if entry.start + entry.count == slot.length > slot.admitted:
            self._token_ids[row + entry.count - 1] = drawn_by(entry.slot)

    def _sample(self, logits: Tensor, sampling: Sequence[Placed]) -> None:
        wanted = [
            Row(each.entry.slot, each.slot.sampler, each.slot.length, each.allowed) for each in sampling
        ]
        for each, row in zip(sampling, wanted, strict=True):
            if row.sampler.bans:
                row.banned = row.sampler.bans.after(each.slot.tokens, row.allowed, self._vocabulary)
        chosen = self._sampler.sample(logits, wanted)
        for each in sampling:
            each.slot.append(0)

        def read() -> None:
            for each, row, token in zip(sampling, wanted, chosen(), strict=True):
                # What follows a failed draw was computed from some other token.
                if token is None or each.slot.failed:
                    each.slot.failed, each.outcome.error = True, NOT_FINITE
                else:
                    each.slot.tokens[row.position] = token.id
                    each.outcome.tokens.append(token)

        self._readers.append(read)
        if any(row.sampler.bans.reads_tokens for row in wanted):
            self._wait_for_tokens()

    def _describe(self, placed: Placed, positions: range) -> None:
        tokens = placed.slot.tokens[positions]
        logits = self._runner.more_logits(len(positions))
        scored = self._sampler.score(logits, tokens, placed.slot.sampler.top_n)

        def read() -> None:
            placed.outcome.scored.extend(found := scored())
            if any(np.isnan(token.logprob) for token in found):
                placed.outcome.error = NOT_FINITE

        self._readers.append(read)
