"""A step's inputs on the device, in fixed buffers, so that a recorded step reads each new step's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.kernels import sampling
from shardline.backends.triton.queue import Queue
from shardline.graph.interface import BLOCK_TOKENS, StepInputs
from shardline.weights.quantized import Indexes

# Slot, start, count and first row. A row that pads a batch is in no slot, and so writes to no cache.
SPAN_FIELDS, NO_SLOT = 4, -1


def drawn_by(slot: int) -> int:
    """Stands among a step's token ids for the token that the slot drew last."""
    return -1 - slot


def recall_tokens(queue: Queue, token_ids: Tensor, last_drawn: Tensor) -> None:
    grid = (ceil_div(len(token_ids), 256),)
    queue.launch(sampling.recall_tokens, grid, token_ids, last_drawn, len(token_ids), ROWS=256)


class DeviceInputs:
    def __init__(self, queue: Queue, inputs: StepInputs) -> None:
        self._queue = queue
        self._inputs = inputs
        self.capacity = inputs.capacity
        capacity = inputs.capacity
        sizes = [*[capacity.tokens] * 3, capacity.outputs, capacity.sequences * SPAN_FIELDS]
        # Kernels are compiled for aligned buffers.
        sizes = [ceil_div(size, 16) * 16 for size in sizes]
        self._host = np.zeros(sum(sizes), np.int32)
        self._device = self._zeros(sum(sizes))
        self._host_parts = np.split(self._host, np.cumsum(sizes)[:-1])
        parts: Sequence[Tensor] = self._device.split(sizes)
        self._token_ids, self._positions, self.slots, self._picked, self.spans = parts
        self.tables = {group: self._zeros(*table.shape) for group, table in inputs.tables.items()}
        self.last_drawn = self._zeros(capacity.sequences)
        # The spans of one token come first.
        self.tokens = self.outputs = self.single_spans = self.span_count = 0

    @property
    def token_ids(self) -> Tensor:
        return self._token_ids[: self.tokens]

    @property
    def positions(self) -> Tensor:
        return self._positions[: self.tokens]

    @property
    def picked(self) -> Tensor:
        return self._picked[: self.outputs]

    def spans_of(self, tokens: int) -> Indexes:
        spans = self._inputs.spans.numpy()
        # Rows after the step's own are left from earlier steps.
        return spans[: np.searchsorted(spans[:, 2].cumsum(), tokens) + 1] if tokens else spans[:0]

    def send(self, tokens: int, outputs: int, batch: int = 0) -> None:
        """With a `batch`, the step has one token for each sequence, and is padded to that many."""
        inputs, spans = self._inputs, self.spans_of(tokens)
        token_ids, positions, slots, picked, fields = self._host_parts
        slot, start, count = spans.T
        token_ids[:tokens] = inputs.token_ids.numpy()[:tokens, 0]
        positions[:tokens] = inputs.positions.numpy()[:tokens, 0]
        slots[:tokens] = slot.repeat(count)
        picked[:outputs] = inputs.picked.numpy()[:outputs, 0]
        table = fields.reshape(-1, SPAN_FIELDS)
        table[: len(spans)] = np.column_stack([spans, count.cumsum() - count])[
            np.argsort(count > 1, kind="stable")
        ]
        self.tokens, self.outputs = tokens, outputs
        self.single_spans = int((count == 1).sum())
        self.span_count = len(spans)
        if batch:
            token_ids[tokens:batch] = 0
            positions[tokens:batch] = 0
            slots[tokens:batch] = NO_SLOT
            picked[outputs:batch], table[tokens:batch, :3], table[tokens:batch, 3] = (
                0,
                (0, -1, 1),
                range(tokens, batch),
            )
            self.shape_as(batch)
        self._send_new_blocks(slot, ceil_div(start + count, BLOCK_TOKENS))
        self._queue.send(self._host, self._device)
        if (token_ids[:tokens] < 0).any():
            recall_tokens(self._queue, self._token_ids[:tokens], self.last_drawn)

    def shape_as(self, batch: int) -> None:
        self.tokens = self.outputs = self.single_spans = self.span_count = batch

    def send_picked(self, outputs: int) -> None:
        self.outputs = outputs
        self._queue.send(self._inputs.picked.numpy()[:outputs, 0], self.picked)

    def _send_new_blocks(self, slots: Indexes, needed: Indexes) -> None:
        """The tables are too large to copy for each step."""
        copied = self._inputs.copied_blocks.numpy()
        counts = np.maximum(needed - copied[slots], 0)
        if not counts.any():
            return
        rows = slots.repeat(counts)
        columns = np.arange(len(rows)) + (needed - counts.cumsum()).repeat(counts)
        copied[slots] += counts
        for group, table in self.tables.items():
            new = self._inputs.tables[group].numpy()[rows, columns]
            places, blocks = self._queue.send(
                np.stack([rows * table.shape[1] + columns, new]).astype(np.int32)
            )
            table.view(-1).index_copy_(0, places.long(), blocks)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self._queue.device)
