"""Runs a draft's graph on spans of tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.graph.backend import Backend, Runner
from shardline.graph.cache import CacheGroup
from shardline.graph.inputs import StepInput
from shardline.graph.sampling import Tokens
from shardline.models.drafts.draft import Draft


@dataclass(frozen=True)
class Span:
    tables: Mapping[CacheGroup, NDArray[np.int32]]
    # This is the first token's place in the KV cache.
    start: int
    tokens: Tokens
    # `[tokens, width]`: the hidden state that goes with each token, for a draft that starts from those.
    states: Tensor | None = None
    # The rotary positions lie so much after the places.
    shift: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def split(self, count: int) -> tuple["Span", "Span"]:
        first, rest = (None, None) if self.states is None else (self.states[:count], self.states[count:])
        return (
            replace(self, tokens=self.tokens[:count], states=first),
            replace(self, start=self.start + count, tokens=self.tokens[count:], states=rest),
        )


class DraftRunner:
    def __init__(
        self, backend: Backend, draft: Draft, model: Runner, of_model: Mapping[CacheGroup, int]
    ) -> None:
        self.block_size = model.inputs.block_size
        self.capacity = draft.capacity(model.inputs.capacity)
        self.blocks = draft.blocks(of_model, model.inputs.capacity, self.block_size)
        borrowed = {own: model.cache_of(theirs) for own, theirs in draft.borrowed.items()}
        self._runner = backend.compile(draft.graph, self.capacity, self.blocks, borrowed)
        self.sampler, self.copy_state = self._runner.make_sampler(), self._runner.copy_state
        self.device = self._runner.cache_of(draft.graph.caches[0]).device
        self._vocabulary = draft.graph.vocabulary
        inputs = self._runner.inputs
        self._named = {name: buffer.numpy()[:, 0] for name, buffer in inputs.named.items()}
        self._tables = {group: table.numpy() for group, table in inputs.block_tables.items()}
        self._spans, self._copied_blocks = inputs.spans.numpy(), inputs.copied_blocks.numpy()
        self._last_rows: list[int] = []

    def run(self, spans: Sequence[Span]) -> Tensor:
        """Gives `[spans, vocabulary]`, the logits after each one's last token."""
        spans = list(spans)
        while sum(len(span.tokens) for span in spans) > self.capacity.tokens:
            longest = max(range(len(spans)), key=lambda index: len(spans[index].tokens))
            first, spans[longest] = spans[longest].split(len(spans[longest].tokens) - 1)
            self.fill_cache(first)
        return self._step(spans, len(spans))

    def fill_cache(self, span: Span) -> None:
        while len(span.tokens):
            chunk, span = span.split(self.capacity.tokens)
            self._step([chunk], 0)

    def last_hidden(self) -> Tensor:
        """Gives `[spans, width]`, for the last token of each span of the latest `run`."""
        hidden = self._runner.hidden(self._last_rows[-1] + 1)
        # Indexing by a list would copy that to a GPU, and wait.
        return torch.stack([hidden[row] for row in self._last_rows])

    def _step(self, spans: Sequence[Span], logits_rows: int) -> Tensor:
        named, row, self._last_rows = self._named, 0, []
        for number, span in enumerate(spans):
            rows = slice(row, row := row + len(span.tokens))
            # A token that the draft lacks, such as one that an adapter adds, only makes its guess worse.
            named[StepInput.TOKEN_IDS][rows] = np.where(span.tokens < self._vocabulary, span.tokens, 0)
            named[StepInput.POSITIONS][rows] = np.arange(span.start, span.end) + span.shift
            self._spans[number] = (number, span.start, len(span.tokens))
            for group, table in self._tables.items():
                used = span.tables[group][: ceil_div(span.end, self.block_size)]
                table[number, : len(used)] = used
            self._last_rows.append(row - 1)
        self._copied_blocks[: len(spans)] = 0
        named[StepInput.LOGITS_INDICES][: len(spans)] = self._last_rows
        if states := [span.states for span in spans if span.states is not None]:
            self._runner.inputs.given = torch.cat(states).float()
            named[StepInput.GIVEN_ROWS][:row] = np.arange(1, row + 1)
        return self._runner.step(row, logits_rows)
