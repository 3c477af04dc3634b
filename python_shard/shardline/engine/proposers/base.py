"""Draws draft tokens one after another, with the noise that the model will use at the same positions.

Sampling adds noise to the logits and takes the highest, and the noise follows from the seed and the position
alone. So a draft whose logits are near the model's draws the model's own token, at any temperature.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from shardline.engine.proposers.runner import DraftRunner, Span
from shardline.engine.slot import Placed
from shardline.graph.backend import Runner
from shardline.graph.sampling import SampleRow, SamplingParams
from shardline.models.drafts.draft import Draft
from shardline.proto import shard_pb2 as protocol

Drafting = list[tuple[Placed, Span]]


class Proposer(ABC):
    def __init__(self, draft: Draft, runner: DraftRunner, model: Runner, vocabulary: int) -> None:
        """`vocabulary` is the model's."""
        self.draft, self.runner, self.model = draft, runner, model
        self._vocabulary = min(vocabulary, draft.graph.vocabulary)

    def propose(self, wanted: Sequence[Placed]) -> None:
        """Gives each entry up to its `propose` draft tokens. All ranks call this together, and draw alike."""
        positions = self.runner.capacity.positions
        fitting = [placed for placed in wanted if placed.slot.length + placed.propose <= positions]
        drafting = self.first_spans(fitting[: self.runner.capacity.sequences])
        rows = {placed: self._sample_row(number, placed) for number, (placed, _) in enumerate(drafting)}
        while drafting:
            logits = self.runner.run([span for _, span in drafting])
            spans = self.next_spans(drafting, logits)
            sampled = self.runner.sampler.sample(logits, [rows[placed] for placed, _ in drafting])
            self.runner.sampler.fence()()
            entries, drafting = drafting, []
            for (placed, _), span, token in zip(entries, spans, sampled(), strict=True):
                drawn = token.id if isinstance(token, protocol.Token) else token
                if drawn is None or drawn >= self._vocabulary:
                    continue
                placed.drafts.append(drawn)
                # The slot's tokens past its length are free for this. The next span views this one.
                rows[placed].all_tokens[rows[placed].position] = drawn
                rows[placed].position += 1
                rows[placed].allowed = placed.slot.allowed
                if len(placed.drafts) < placed.propose:
                    drafting.append((placed, span))

    @abstractmethod
    def first_spans(self, wanted: Sequence[Placed]) -> Drafting:
        """Gives the span whose logits are for the first draft token, for each entry that can have one."""

    def next_spans(self, drafting: Drafting, logits: Tensor) -> list[Span]:
        """Follows each run, and may change its logits. Each new span has the token drawn from them."""
        return [self.span_after(placed, span) for placed, span in drafting]

    def follow(self, batch: Sequence[Placed]) -> None:  # noqa: B027
        """Is told of each of the model's forward passes, other than of its plain decodes."""

    def forget(self, slot_number: int) -> None:  # noqa: B027
        """The slot's sequence has left."""

    @staticmethod
    def span_after(placed: Placed, span: Span) -> Span:
        position = placed.slot.length + len(placed.drafts)
        return replace(span, start=span.end, tokens=placed.slot.all_tokens[position : position + 1])

    def _sample_row(self, number: int, placed: Placed) -> SampleRow:
        params = self._params_of(placed.slot.params)
        self.runner.sampler.admit(number, params, placed.slot.tokens)
        slot = placed.slot
        return SampleRow(number, params, slot.all_tokens, slot.length, placed.allowed or slot.allowed)

    def _params_of(self, params: SamplingParams) -> SamplingParams:
        bias = params.logit_bias
        if bias and bias.ids.max() >= self._vocabulary:
            bias = None
        return replace(params, logprobs=protocol.Sampling.NONE, top_n=0, logit_bias=bias)
