"""Runs steps: decode steps as CUDA graphs, and the others launch by launch."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from shardline.backends.host_sampler import HostSampler
from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.reference.sampler import sample_tokens
from shardline.backends.triton.candidates import (
    OURS,
    PLAIN_TORCH,
    SAMPLING,
    ChosenKernels,
    KernelChoice,
    ops_of,
)
from shardline.backends.triton.card import BLOCK_SIZE
from shardline.backends.triton.cuda_graphs import DecodeGraphs
from shardline.backends.triton.fusion import fuse
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.node_kernels import TritonKernels
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import Rowwise
from shardline.backends.triton.sampler import DeviceSampler
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective
from shardline.graph.cache import CacheGroup
from shardline.graph.execution import Interpreter
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, Rows, StepInput, StepInputs
from shardline.graph.sampling import Sampler
from shardline.progress import PROGRESS


class TritonRunner:
    """When a call returns, its work has only been queued."""

    def __init__(
        self,
        queue: Queue,
        store: Store,
        collective: Collective,
        choice: KernelChoice,
        graph: Graph,
        capacity: Capacity,
        blocks: Mapping[CacheGroup, int],
    ) -> None:
        self.queue = queue
        self.store = store
        self.choice = choice
        self.inputs = StepInputs(capacity, blocks, BLOCK_SIZE)
        self.device_inputs = DeviceInputs(queue, self.inputs)
        self.reference = ReferenceKernels(store, collective, graph, self.inputs, blocks)
        self.triton = TritonKernels(queue, store, self.device_inputs, self.reference, collective)
        ops = ops_of(graph)
        self.kernels = ChosenKernels(choice, ops, self.triton, self.reference)
        self._uses_plain_torch = choice.uses_plain_torch(ops)
        self.graph = fuse(graph, may_fuse=lambda node: choice.of(node.op) is OURS)
        self._interpreter = Interpreter(self.graph, self.kernels)
        self._logits = queue.empty(capacity.logits_rows, graph.vocabulary, dtype=torch.float32)
        # It is no method, since the graphs would then keep a runner alive until the next collection.
        self._deliver_logits = partial(_deliver_logits, self.triton.rowwise, self._logits)
        liveness = self._interpreter.liveness
        self._decode_graphs = DecodeGraphs(
            queue, self.graph, self.kernels, liveness, self.device_inputs, store.dtype, self._deliver_logits
        )

    def capture(self, batches: Sequence[int]) -> None:
        self._decode_graphs.capture(batches)

    def step(self, tokens: int, logits_rows: int) -> Tensor:
        PROGRESS.count += 1
        for table, rows in self.reference.position_tables.rows_of_step(tokens):
            self.queue.send(rows.view(torch.int32).numpy(), table.view(torch.int32))
        if batch := self._decode_graphs.batch_for(tokens, logits_rows):
            self.device_inputs.send(tokens, logits_rows, padded_to=batch)
            self._interpreter.tensors = self._decode_graphs.replay(batch, tokens, logits_rows)
            return self._logits[:logits_rows]
        self.device_inputs.send(tokens, logits_rows)
        if self._uses_plain_torch:
            self.reference.begin_step(tokens, logits_rows)
            # Only the device has the tokens that the last step sampled.
            self.reference.named[StepInput.TOKEN_IDS] = self.triton.read_input(StepInput.TOKEN_IDS)
        self._interpreter.run_hidden()
        if logits_rows:
            self._deliver_logits(self._interpreter.run_logits())
        return self._logits[:logits_rows]

    def more_logits(self, logits_rows: int) -> Tensor:
        self.device_inputs.send_logits_inputs(logits_rows)
        if self._uses_plain_torch:
            self.reference.copy_inputs(Rows.LOGITS, logits_rows)
        self._deliver_logits(self._interpreter.run_logits())
        return self._logits[:logits_rows]

    def copy_state(self, source: int, target: int) -> None:
        self.reference.copy_state(source, target)

    def make_sampler(self) -> Sampler:
        if self.choice.of(SAMPLING) is PLAIN_TORCH:
            return HostSampler(sample_tokens)
        return DeviceSampler(
            self.queue, self.graph.vocabulary, self.device_inputs.last_sampled, self.graph.ranks
        )


def _deliver_logits(rowwise: Rowwise, buffer: Tensor, logits: Tensor) -> None:
    """Converts them to float32, in the buffer that the sampler is given."""
    rowwise.combine(logits, out=buffer[: len(logits)])
