"""Runs steps: decode steps as recordings, by batch size, and the others call by call."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from shardline.backends.reference.backend import ReferenceRunner
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.ops import TritonOps
from shardline.backends.triton.program import Program, tensor_of
from shardline.backends.triton.queue import Call, Queue
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective
from shardline.graph.interface import Model, StepInputs
from shardline.graph.trace import Trace
from shardline.progress import PROGRESS


class TritonRunner:
    """Its logits are only queued when a call returns."""

    def __init__(
        self,
        queue: Queue,
        store: Store,
        collective: Collective,
        model: Model,
        inputs: StepInputs,
        reference: ReferenceRunner,
        replaced: Collection[str],
    ) -> None:
        self._queue = queue
        self._model = model
        self._replaced = replaced
        self.reference = reference
        self.trace = Trace(model, collective.plan.ranks)
        self.program = Program(self.trace, replaced)
        self.inputs = DeviceInputs(queue, inputs)
        self.ops = TritonOps(queue, store, self.inputs, reference, collective)
        for op in replaced:
            setattr(self.ops, op, getattr(reference, op))
        self._logits = queue.empty(inputs.capacity.outputs, self.trace.logits.width, dtype=torch.float32)
        self._tensors: dict[int, Tensor] = {}
        self.batches: list[int] = []
        self._recordings: dict[int, tuple[Call, dict[int, Tensor]]] = {}

    def record(self, batches: Sequence[int]) -> None:
        """All ranks must do so together. The batches hold only padding, so no cache is written."""
        capacity = self.inputs.capacity
        self.batches = sorted({min(batch, capacity.sequences, capacity.tokens) for batch in batches})
        if self.batches:
            # The largest goes first, so that the others fit into its memory.
            falling = self.batches[::-1]
            self.inputs.send(0, 0, falling[0])
            works = [partial(self._decode, batch) for batch in falling]
            self._recordings = dict(zip(falling, self._queue.record(works), strict=True))

    def step(self, tokens: int, outputs: int) -> Tensor:
        PROGRESS.count += 1
        for table, rows in self.reference.tables.rows_of_step(tokens):
            self._queue.send(rows.view(torch.int32).numpy(), table.view(torch.int32))
        place = bisect_left(self.batches, tokens)
        if place < len(self.batches) and 0 < outputs <= tokens == len(self.inputs.spans_of(tokens)):
            self.inputs.send(tokens, outputs, self.batches[place])
            replay, tensors = self._recordings[self.batches[place]]
            replay()
            self._tensors = dict(tensors)
        else:
            self.inputs.send(tokens, outputs)
            if self._replaced:
                self.reference.read_inputs(tokens, outputs)
                self.reference.indexes["token"] = self.inputs.token_ids.long()
            self._run_body()
            if outputs:
                self._run_head()
        return self._logits[:outputs]

    def more_logits(self, outputs: int) -> Tensor:
        self.inputs.send_picked(outputs)
        if self._replaced:
            self.reference.pick_rows(outputs)
        self._run_head()
        return self._logits[:outputs]

    def copy_state(self, source: int, target: int) -> None:
        self.reference.copy_state(source, target)

    def _decode(self, batch: int) -> dict[int, Tensor]:
        self.inputs.shape_as(batch)
        self._run_body()
        self._run_head()
        return self._tensors

    def _run_body(self) -> None:
        self._tensors = {}
        if self.trace.replayable:
            self.program.run(self.program.body, self.ops, self._tensors)
        else:
            self._hidden = self._model.hidden(self.ops)

    def _run_head(self) -> None:
        if self.trace.replayable:
            tensors = dict(self._tensors)
            self.program.run(self.program.head, self.ops, tensors)
            logits = tensor_of(self.program.logits, tensors)
        else:
            logits = self._model.logits(self.ops, self._hidden)
        self.ops.rowwise.combine(logits, out=self._logits[: len(logits)])
