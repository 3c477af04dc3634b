"""Runs steps: by replaying a recording if there is one, and else launch by launch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardline.backends.host_sampler import HostSampler
from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.reference.sampler import sample_tokens
from shardline.backends.triton.candidates import PLAIN_TORCH, SAMPLING, ChosenKernels, KernelChoice, ops_of
from shardline.backends.triton.card import BLOCK_SIZE
from shardline.backends.triton.fusion import fuse
from shardline.backends.triton.inputs import DeviceInputs, StepShape
from shardline.backends.triton.node_kernels import Resources
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.recorded_steps import RecordedSteps
from shardline.backends.triton.sampler import DeviceSampler
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective
from shardline.graph.backend import Borrowed
from shardline.graph.cache import CacheGroup, CacheSpec
from shardline.graph.execution import HostNode, Interpreter, Tensors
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
        borrowed: Borrowed = None,
    ) -> None:
        self.queue = queue
        self.store = store
        self.choice = choice
        self.inputs = StepInputs(capacity, blocks, BLOCK_SIZE)
        self.device_inputs = DeviceInputs(queue, self.inputs)
        self.reference = ReferenceKernels(store, collective, graph, self.inputs, blocks, borrowed)
        resources = Resources(store, self.device_inputs, self.reference, collective, choice.small_all_reduce)
        ops = ops_of(graph)
        self.kernels = ChosenKernels(choice, ops, queue, resources)
        self._uses_plain_torch = any(choice.of(op) is PLAIN_TORCH for op in ops)
        self.graph = fuse(graph, may_fuse=lambda node: not choice.has_stepped_down(node.op))
        self._interpreter = Interpreter(self.graph, self.kernels, self.inputs)
        self._logits = queue.empty(capacity.logits_rows, graph.vocabulary, dtype=torch.float32)
        self.recorded = RecordedSteps(
            *(queue, self.graph, self.kernels, self._interpreter.liveness, self.device_inputs),
            *(store.dtype, self._logits),
            runs_on_host=lambda node: isinstance(node, HostNode) or choice.of(node.op) is PLAIN_TORCH,
        )
        # These outlast the latest step, if that was replayed.
        self._replayed: Tensors | None = None

    def step(self, tokens: int, logits_rows: int) -> Tensor:
        shape = self.recorded.shape_for(self.device_inputs.shape_of(tokens))
        self._send(tokens, logits_rows, shape)
        if shape:
            self._replayed = self.recorded.run_hidden(tokens)
        else:
            self._replayed = None
            self._interpreter.run_hidden()
        return self._run_logits(logits_rows)

    def more_logits(self, logits_rows: int) -> Tensor:
        self.device_inputs.send_logits_inputs(logits_rows)
        if self._uses_plain_torch:
            self.reference.copy_inputs(Rows.LOGITS, logits_rows)
        return self._run_logits(logits_rows)

    def hidden(self, tokens: int) -> Tensor:
        result = self.graph.entry_points["hidden"].result
        return (self._replayed[result] if self._replayed else self._interpreter.hidden())[:tokens]

    def cache_of(self, cache: CacheSpec) -> Tensor:
        return self.reference.caches[cache]

    def copy_state(self, source: int, target: int) -> None:
        self.reference.copy_state(source, target)

    def make_sampler(self) -> Sampler:
        candidate = self.choice.of(SAMPLING)
        if candidate is PLAIN_TORCH:
            return HostSampler(sample_tokens)
        queue = candidate.queue(self.queue)
        return DeviceSampler(queue, self.graph.vocabulary, self.device_inputs.last_sampled, self.graph.ranks)

    def _send(self, tokens: int, logits_rows: int, shape: StepShape | None) -> None:
        PROGRESS.count += 1
        for table, rows in self.reference.position_tables.rows_of_step(tokens):
            if rows.is_cpu:
                self.queue.send(rows.view(torch.int32).numpy(), table.view(torch.int32))
            else:
                table.copy_(rows)
        self.device_inputs.send(tokens, logits_rows, shape)
        if self._uses_plain_torch:
            self.reference.begin_step(tokens, logits_rows)
            # Only the device has the tokens that the last step sampled.
            self.reference.named[StepInput.TOKEN_IDS] = self.kernels.read_input(StepInput.TOKEN_IDS)[:tokens]

    def _run_logits(self, logits_rows: int) -> Tensor:
        if logits_rows and self._replayed:
            self.recorded.run_logits(self._replayed, logits_rows)
        elif logits_rows:
            self._logits[:logits_rows].copy_(self._interpreter.run_logits())
        return self._logits[:logits_rows]
