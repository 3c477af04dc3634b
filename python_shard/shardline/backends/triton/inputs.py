"""A step's inputs on the device, in fixed buffers, so that a recorded step reads each new step's."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.kernels import sampling
from shardline.backends.triton.queue import Queue
from shardline.graph.inputs import Rows, StepInput, StepInputs
from shardline.weights.quantized import Indexes

# A span's fields are its slot, its first position, its token count and its first row.
SPAN_FIELDS = 4
# A row that pads a step is in no slot and in no span, and so touches no cache.
NO_SLOT = -1
# Kernels are compiled for buffers that are aligned to so many elements.
ALIGNMENT = 16


class StepShape(NamedTuple):
    """All that a step's launches depend on. Kernels read the rest from the device."""

    # This counts the padding too.
    tokens: int
    # A mixed step may have spans of several tokens: prompt chunks, or draft tokens. A decode step has none.
    is_mixed: bool


def recall_tokens(queue: Queue, token_ids: Tensor, last_sampled: Tensor) -> None:
    """Replaces each `last_sampled_by(slot)` among the ids with that token."""
    grid = (ceil_div(len(token_ids), 256),)
    queue.launch(sampling.recall_tokens, grid, token_ids, last_sampled, len(token_ids), ROWS=256)


class DeviceInputs:
    def __init__(self, queue: Queue, inputs: StepInputs) -> None:
        self._queue = queue
        self._inputs = inputs
        self.capacity = capacity = inputs.capacity
        # The named inputs, each token's slot, the spans and their counts lie in one buffer, which a step
        # copies once.
        sizes = [capacity.rows(name.rows) for name in StepInput]
        sizes += [capacity.tokens, capacity.sequences * SPAN_FIELDS, 2]
        sizes = [ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes]
        self._host = np.zeros(sum(sizes), np.int32)
        self._device = self._zeros(sum(sizes))
        host_parts = np.split(self._host, np.cumsum(sizes)[:-1])
        *host_named, self._host_slots, self._host_spans, self._host_span_counts = host_parts
        *named, self.slots, self.spans, self.span_counts = self._device.split(sizes)
        self._host_named = dict(zip(StepInput, host_named, strict=True))
        # These are what the engine writes.
        self._written = {name: buffer.numpy()[:, 0] for name, buffer in inputs.named.items()}
        self._written_spans = inputs.spans.numpy()
        self._named: dict[StepInput, Tensor] = dict(zip(StepInput, named, strict=True))
        self.block_tables = {group: self._zeros(*table.shape) for group, table in inputs.block_tables.items()}
        # `[slots]`: the token that each slot sampled last.
        self.last_sampled = self._zeros(capacity.sequences)
        # These are what launches are made for: the step that is running, or the one that is being recorded.
        self.shape = StepShape(0, False)
        self.logits_rows = 0
        # This grows with each of those, so that work which is done once a step can tell when it is due.
        self.number = 0
        # `[spans, SPAN_FIELDS]`: the host's copy of the spans that were sent last.
        self.sent_spans = self._host_spans.reshape(-1, SPAN_FIELDS)[:0]

    def __getitem__(self, name: StepInput) -> Tensor:
        return self._named[name][: self.shape.tokens if name.rows is Rows.TOKENS else self.logits_rows]

    @property
    def max_spans(self) -> int:
        return min(self.shape.tokens, self.capacity.sequences)

    def spans_of(self, tokens: int) -> Indexes:
        spans = self._written_spans
        # Rows after the step's own are left from earlier steps.
        return spans[: np.searchsorted(spans[:, 2].cumsum(), tokens) + 1] if tokens else spans[:0]

    def shape_of(self, tokens: int) -> StepShape:
        """Gives the shape, without padding, of the step that the engine has written."""
        return StepShape(tokens, len(self.spans_of(tokens)) < tokens)

    def begin(self, shape: StepShape) -> None:
        self.shape = shape
        self.number += 1

    def send(self, tokens: int, logits_rows: int, shape: StepShape | None = None) -> None:
        """Sends the step that the engine has written, padded to `shape` if one is given."""
        self.begin(shape or self.shape_of(tokens))
        self.logits_rows = logits_rows
        for name, host in self._host_named.items():
            rows = tokens if name.rows is Rows.TOKENS else logits_rows
            host[:rows] = self._written[name][:rows]
            host[rows : self.shape.tokens if name.rows is Rows.TOKENS else None] = 0
        spans = self.spans_of(tokens)
        slot, start, count = spans.T
        self._host_slots[:tokens] = slot.repeat(count)
        self._host_slots[tokens : self.shape.tokens] = NO_SLOT
        self.sent_spans = self._host_spans.reshape(-1, SPAN_FIELDS)[: len(spans)]
        first_rows = count.cumsum() - count
        single_tokens_first = np.argsort(count > 1, kind="stable")
        self.sent_spans[:] = np.column_stack([spans, first_rows])[single_tokens_first]
        self._host_span_counts[:2] = (np.count_nonzero(count == 1), len(spans))
        self._send_new_blocks(slot, ceil_div(start + count, self._inputs.block_size))
        self._queue.send(self._host, self._device)
        if (self._host_named[StepInput.TOKEN_IDS][:tokens] < 0).any():
            drafted = self._inputs.drafted
            unseen = self.last_sampled if drafted is None else torch.cat([self.last_sampled, drafted])
            recall_tokens(self._queue, self._named[StepInput.TOKEN_IDS][:tokens], unseen)

    def send_logits_inputs(self, logits_rows: int) -> None:
        """Rows of padding keep earlier values, which name rows that exist."""
        self.logits_rows = logits_rows
        for name, written in self._written.items():
            if name.rows is Rows.LOGITS:
                self._queue.send(written[:logits_rows], self[name])

    def _send_new_blocks(self, slots: Indexes, needed: Indexes) -> None:
        """The block tables are too large to copy whole for each step."""
        copied = self._inputs.copied_blocks.numpy()
        counts = np.maximum(needed - copied[slots], 0)
        if not counts.any():
            return
        # Each new block gets the row of its slot, and the next of that slot's columns from `copied` on.
        rows = slots.repeat(counts)
        columns = np.arange(len(rows)) + (needed - counts.cumsum()).repeat(counts)
        copied[slots] += counts
        for group, table in self.block_tables.items():
            new = self._inputs.block_tables[group].numpy()[rows, columns]
            offsets, blocks = self._queue.send(
                np.stack([rows * table.shape[1] + columns, new]).astype(np.int32)
            )
            table.view(-1).index_copy_(0, offsets.long(), blocks)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._queue.device)
