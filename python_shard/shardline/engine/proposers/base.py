"""Draws draft tokens one after another, with the noise that the model will use at the same positions.

Sampling adds noise to the logits and takes the highest, and the noise follows from the seed and the position
alone. So a draft whose logits are near the model's draws the model's own token, at any temperature.

On a GPU the host waits for none of them. Each passes to the draft's next step, and then to the model's, on
the device. `Placed.drafts` only names them until `read_drafts`, once the verifying pass is queued.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardline.engine.proposers.runner import DraftRunner, Span
from shardline.engine.slot import Placed
from shardline.graph.backend import Runner
from shardline.graph.inputs import last_sampled_by
from shardline.graph.sampling import Sampled, SampleRow, SamplingParams
from shardline.models.drafts.draft import Draft
from shardline.proto import shard_pb2 as protocol

Drafting = list[tuple[Placed, Span]]


class Proposer(ABC):
    def __init__(self, draft: Draft, runner: DraftRunner, model: Runner, vocabulary: int) -> None:
        """`vocabulary` is the model's."""
        self.draft, self.runner, self.model = draft, runner, model
        self._vocabulary = min(vocabulary, draft.graph.vocabulary)
        # These are the entries whose draft tokens the host has not read yet, the copy that is on its way, and
        # the call that waits for it.
        self._unread: tuple[Sequence[Placed], Tensor, Callable[[], object]] | None = None

    def propose(self, wanted: Sequence[Placed]) -> None:
        """Gives each entry up to its `propose` draft tokens. All ranks call this together, and draw alike."""
        positions = self.runner.capacity.positions
        fitting = [placed for placed in wanted if placed.slot.length + placed.propose <= positions]
        drafting = self.first_spans(fitting[: self.runner.capacity.sequences])
        rows = {placed: self._sample_row(number, placed) for number, (placed, _) in enumerate(drafting)}
        sampler = self.runner.sampler
        # For each depth, this has the `[sequences]` tokens of an asynchronous sampler.
        on_device: list[Tensor] = []
        while drafting:
            logits = self.runner.run([span for _, span in drafting])
            spans = self.next_spans(drafting, logits)
            entries, drafting = [placed for placed, _ in drafting], []
            read = sampler.sample(logits, [rows[placed] for placed in entries])
            sampled = read() if sampler.last_sampled is None else None
            for index, (placed, span) in enumerate(zip(entries, spans, strict=True)):
                row = rows[placed]
                if sampled is None:
                    token = last_sampled_by(row.slot)
                    place = len(on_device) * self.runner.capacity.sequences + row.slot
                    placed.drafts.append(self.model.inputs.drafted_id(place))
                else:
                    # The slot's tokens past its length are free for this, and the penalties read them.
                    token = row.all_tokens[row.position] = self._id_of(sampled[index])
                    placed.drafts.append(token)
                row.position, row.allowed = row.position + 1, placed.slot.allowed
                if len(placed.drafts) < placed.propose:
                    drafting.append((placed, replace(span, tokens=np.array([token], np.int32))))
            if sampler.last_sampled is not None:
                on_device.append(sampler.last_sampled.clamp(0, self._vocabulary - 1))
        if on_device:
            drafted = self.model.inputs.drafted = torch.cat(on_device)
            self._unread = list(rows), drafted.to("cpu", non_blocking=True, copy=True), sampler.fence()

    def read_drafts(self) -> None:
        """Puts the tokens that only the device had into `Placed.drafts`. It waits for no later work."""
        if self._unread:
            (entries, drafted, wait), self._unread, self.model.inputs.drafted = self._unread, None, None
            wait()
            by_entry = drafted.view(-1, self.runner.capacity.sequences).T.tolist()
            for placed, tokens in zip(entries, by_entry, strict=False):
                placed.drafts[:] = tokens[: len(placed.drafts)]

    @abstractmethod
    def first_spans(self, wanted: Sequence[Placed]) -> Drafting:
        """Gives the span whose logits are for the first draft token, for each entry that can have one."""

    def next_spans(self, drafting: Drafting, logits: Tensor) -> list[Span]:
        """Follows each run, and may change its logits. Each new span will get the token drawn from them."""
        return [replace(span, start=span.end) for _, span in drafting]

    def follow(self, batch: Sequence[Placed]) -> None:  # noqa: B027
        """Is told of each of the model's forward passes, other than of its plain decodes."""

    def forget(self, slot_number: int) -> None:  # noqa: B027
        """The slot's sequence has left."""

    def _id_of(self, token: Sampled) -> int:
        """Any token does as a draft, so neither logits that are not finite nor an unknown id are a fault."""
        return min(token.id if isinstance(token, protocol.Token) else token or 0, self._vocabulary - 1)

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
