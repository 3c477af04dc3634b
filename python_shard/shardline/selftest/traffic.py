"""Drives an engine as the launcher's scheduler would: continuous batching, with chunked prefill."""

import random
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardline.arithmetic import ceil_div
from shardline.engine.engine import Engine
from shardline.graph.cache import RECURRENT, CacheGroup
from shardline.graph.inputs import Capacity
from shardline.proto import shard_pb2 as protocol
from shardline.selftest.process import StageFailure


@dataclass
class Stream:
    # This is its first entry, which admits it.
    admission: protocol.Entry
    prompt_tokens: int
    # It ends once it has computed so many tokens.
    end: int
    computed: int = 0


class Traffic:
    def __init__(
        self, engine: Engine, capacity: Capacity, blocks: Mapping[CacheGroup, int], vocabulary: int
    ) -> None:
        self._engine = engine
        self._capacity = capacity
        self._vocabulary = vocabulary
        self._free_blocks = {group: list(range(count)) for group, count in blocks.items()}
        self._free_slots = list(range(capacity.sequences))
        self._unfinished: deque[Callable[[], protocol.StepResult]] = deque()
        self._random = random.Random(0)
        self.streams: list[Stream] = []
        # The log-probabilities of the prompt tokens that were scored, in order.
        self.logprobs: list[float] = []

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def add(
        self, tokens_in: int, tokens_out: int, sampling: protocol.Sampling | None = None, scored: bool = False
    ) -> None:
        tokens = self._random.choices(range(self._vocabulary), k=tokens_in)
        admission = protocol.Admission(
            tokens=tokens, sampling=sampling, score_from=1, score_until=tokens_in * scored
        )
        entry = protocol.Entry(slot=self._free_slots.pop(), admission=admission)
        for group, free in self._free_blocks.items():
            count = 1 if group == RECURRENT else ceil_div(tokens_in + tokens_out, self._engine.block_size)
            entry.new_blocks.add(ids=[free.pop() for _ in range(count)])
        self.streams.append(Stream(entry, tokens_in, tokens_in + tokens_out - 1))

    def step(self, max_tokens: int = 0) -> None:
        """Begins a step, and waits until the engine can take another."""
        step, room = protocol.Step(), max_tokens or self._capacity.tokens
        for stream in self.streams:
            if count := min(room, max(1, stream.prompt_tokens - stream.computed)):
                start, stream.computed = stream.computed, stream.computed + count
                sample = stream.computed >= stream.prompt_tokens
                entry = step.entries.add(slot=stream.admission.slot, start=start, count=count, sample=sample)
                if not start:
                    entry.MergeFrom(stream.admission)
                room -= count
        self._unfinished.append(self._engine.begin(step, may_admit=True))
        self._remove([stream for stream in self.streams if stream.computed == stream.end])
        while len(self._unfinished) >= self._engine.max_unfinished:
            self._finish_oldest()

    def prefill(self) -> None:
        while any(stream.computed < stream.prompt_tokens for stream in self.streams):
            self.step()
        self.wait()

    def wait(self) -> None:
        while self._unfinished:
            self._finish_oldest()

    def seconds_of(self, work: Callable[[], object], repeats: int = 1) -> float:
        """Gives the mean, up to the end of the steps that the work begins."""
        self.wait()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        self.wait()
        return (time.perf_counter() - began) / repeats

    def clear(self) -> None:
        self.wait()
        self._remove(list(self.streams))

    def _remove(self, ended: list[Stream]) -> None:
        for stream in ended:
            self.streams.remove(stream)
            self._free_slots.append(stream.admission.slot)
            for free, held in zip(self._free_blocks.values(), stream.admission.new_blocks, strict=True):
                free += held.ids

    def _finish_oldest(self) -> None:
        for outcome in self._unfinished.popleft()().outcomes:
            if outcome.error:
                raise StageFailure(f"a step failed: {outcome.error}")
            self.logprobs += (token.logprob for token in outcome.scored)
