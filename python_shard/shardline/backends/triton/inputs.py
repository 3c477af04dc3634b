"""A step's inputs on the device, in fixed buffers, so that a CUDA graph reads each new step's."""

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
# A row that pads a batch is in no slot, and so writes to no cache.
NO_SLOT = -1
PADDING_SPAN = (0, -1, 1)
# Kernels are compiled for buffers that are aligned to so many elements.
ALIGNMENT = 16


def recall_tokens(queue: Queue, token_ids: Tensor, last_sampled: Tensor) -> None:
    """Replaces each `last_sampled_by(slot)` among the ids with that token."""
    grid = (ceil_div(len(token_ids), 256),)
    queue.launch(sampling.recall_tokens, grid, token_ids, last_sampled, len(token_ids), ROWS=256)


class DeviceInputs:
    def __init__(self, queue: Queue, inputs: StepInputs) -> None:
        self._queue = queue
        self._inputs = inputs
        self.capacity = capacity = inputs.capacity
        # The named inputs, each token's slot and the spans lie in one buffer, which a step copies once.
        sizes = [capacity.rows(name.rows) for name in StepInput]
        sizes += [capacity.tokens, capacity.sequences * SPAN_FIELDS]
        sizes = [ceil_div(size, ALIGNMENT) * ALIGNMENT for size in sizes]
        self._host = np.zeros(sum(sizes), np.int32)
        self._device = self._zeros(sum(sizes))
        *host_named, self._host_slots, self._host_spans = np.split(self._host, np.cumsum(sizes)[:-1])
        *named, self.slots, self.spans = self._device.split(sizes)
        self._host_named = dict(zip(StepInput, host_named, strict=True))
        self._named: dict[StepInput, Tensor] = dict(zip(StepInput, named, strict=True))
        self.block_tables = {group: self._zeros(*table.shape) for group, table in inputs.block_tables.items()}
        # `[slots]`: the token that each slot sampled last.
        self.last_sampled = self._zeros(capacity.sequences)
        # The current step's shape. The spans of one token come first.
        self.tokens = self.logits_rows = self.single_spans = self.span_count = 0

    def __getitem__(self, name: StepInput) -> Tensor:
        return self._named[name][: self.tokens if name.rows is Rows.TOKENS else self.logits_rows]

    def spans_of(self, tokens: int) -> Indexes:
        spans = self._inputs.spans.numpy()
        # Rows after the step's own are left from earlier steps.
        return spans[: np.searchsorted(spans[:, 2].cumsum(), tokens) + 1] if tokens else spans[:0]

    def send(self, tokens: int, logits_rows: int, padded_to: int = 0) -> None:
        """A step that is padded must have one token for each sequence."""
        for name, host in self._host_named.items():
            rows = tokens if name.rows is Rows.TOKENS else logits_rows
            host[:rows] = self._inputs.named[name].numpy()[:rows, 0]
            host[rows:padded_to] = 0
        spans = self.spans_of(tokens)
        slot, start, count = spans.T
        self._host_slots[:tokens] = slot.repeat(count)
        table = self._host_spans.reshape(-1, SPAN_FIELDS)
        first_rows = count.cumsum() - count
        single_tokens_first = np.argsort(count > 1, kind="stable")
        table[: len(spans)] = np.column_stack([spans, first_rows])[single_tokens_first]
        if padded_to:
            self._host_slots[tokens:padded_to] = NO_SLOT
            table[tokens:padded_to, :-1] = PADDING_SPAN
            table[tokens:padded_to, -1] = range(tokens, padded_to)
            self.shape_as(padded_to)
        else:
            self.tokens = tokens
            self.logits_rows = logits_rows
            self.single_spans = int((count == 1).sum())
            self.span_count = len(spans)
        self._send_new_blocks(slot, ceil_div(start + count, self._inputs.block_size))
        self._queue.send(self._host, self._device)
        if (self._host_named[StepInput.TOKEN_IDS][:tokens] < 0).any():
            recall_tokens(self._queue, self._named[StepInput.TOKEN_IDS][:tokens], self.last_sampled)

    def shape_as(self, batch: int) -> None:
        """Makes the current step a decode step of so many sequences."""
        self.tokens = self.logits_rows = self.single_spans = self.span_count = batch

    def send_logits_inputs(self, logits_rows: int) -> None:
        self.logits_rows = logits_rows
        for name, host in self._inputs.named.items():
            if name.rows is Rows.LOGITS:
                self._queue.send(host.numpy()[:logits_rows, 0], self[name])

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
