"""Loads weights, chooses each op's kernel by the self-test, and compiles a graph for them."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from loguru import logger

from shardline.backends.triton import self_test
from shardline.backends.triton.candidates import (
    PLAIN_TORCH,
    SAMPLING,
    KernelChoice,
    ops_of,
    ops_on_superblocks,
)
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective, Distributed
from shardline.graph.cache import CacheGroup
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.problems import Problem
from shardline.weights.handles import Weight


class TritonBackend:
    def __init__(
        self,
        queue: Queue,
        dtype: torch.dtype,
        collective: Collective,
        graph_batches: Sequence[int] = (),
        is_named: bool = False,
    ) -> None:
        """If `--kernels` has named this back end, a kernel that fails is an error, and is not replaced."""
        self.queue = queue
        self.collective = collective
        self.storage = Store(queue.device, dtype, queue.card)
        self.warnings: list[str] = []
        # These two hold for the runners that are compiled afterwards.
        self.choice = KernelChoice()
        self.graph_batches = graph_batches
        self._is_named = is_named

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        self.storage.load(weights, advance)

    def choose_kernels(self, graph: Graph, capacity: Capacity) -> dict[str, str]:
        """All ranks come to the same choices, since they share their faults."""
        began = time.monotonic()
        ops = [*ops_of(graph), SAMPLING]
        self._leave_superblocks_to_torch(graph, ops)
        faults = {SAMPLING: self_test.sampling_fault(self.queue, graph.vocabulary)}
        # Replacing an op undoes its fusions, which brings other kernels into use.
        while faults := self._of_any_rank(ops, faults | self.find_faults(graph, capacity.tokens)):
            for op, fault in faults.items():
                self._step_down(op, fault)
            faults = {}
        self._log(f"Tested the Triton kernels against the reference in {time.monotonic() - began:.1f} s")
        if self.graph_batches and (obstacle := self._obstacle_to_capture(graph)):
            self._warn(f"No CUDA graphs are recorded, since {obstacle}")
            self.graph_batches = ()
        if self.graph_batches:
            self._log(f"Recording decode steps of {','.join(map(str, self.graph_batches))} sequences")
        return {op: self.choice.of(op).name for op in graph.op_names()}

    def find_faults(self, graph: Graph, max_tokens: int) -> dict[str, str]:
        make_runner = partial(TritonRunner, self.queue, self.storage, self.collective, self.choice, graph)
        return self_test.find_faults(make_runner, graph.groups, max_tokens)

    def compile(self, graph: Graph, capacity: Capacity, blocks: Mapping[CacheGroup, int]) -> TritonRunner:
        runner = TritonRunner(self.queue, self.storage, self.collective, self.choice, graph, capacity, blocks)
        runner.capture(self.graph_batches)
        return runner

    def _of_any_rank(self, ops: Sequence[str], faults: dict[str, str]) -> dict[str, str]:
        failed = torch.tensor([[float(bool(faults.get(op))) for op in ops]], device=self.queue.device)
        (counts,) = self.collective.all_reduce(failed).tolist()
        return {
            op: faults.get(op) or "it failed on another rank"
            for op, count in zip(ops, counts, strict=True)
            if count
        }

    def _leave_superblocks_to_torch(self, graph: Graph, ops: Sequence[str]) -> None:
        for op in self._of_any_rank(ops, dict.fromkeys(ops_on_superblocks(graph), "it has no kernel")):
            self.choice.step_down(op)
            self._warn(
                f"No Triton kernel reads GGUF's quantized types, so plain torch computes `{op}`, "
                "which is much slower"
            )

    def _step_down(self, op: str, fault: str) -> None:
        failure = f"Triton kernel for `{op}` failed its self-test: {fault}"
        if self._is_named:
            hint = "`--kernels auto` replaces such a kernel with plain torch"
            raise Problem("kernels", "--kernels", f"the {failure}", hint)
        self.choice.step_down(op)
        if (replacement := self.choice.of(op)) is PLAIN_TORCH:
            self._warn(f"The {failure}. Plain torch takes its place, which is much slower")
        else:
            self._warn(f"The {failure}. `{replacement.name}` takes its place")

    def _obstacle_to_capture(self, graph: Graph) -> str | None:
        if self.choice.uses_plain_torch(ops_of(graph)):
            return "plain torch stands in for some kernels"
        if graph.eager:
            return "this model runs through transformers"
        over_gloo = isinstance(self.collective, Distributed) and self.collective.transport == "gloo"
        if over_gloo and self.queue.device.type == "cuda":
            return "gloo goes through the host"
        return None

    def _log(self, message: str) -> None:
        if self.collective.plan.rank == 0:
            logger.info(message)

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        if self.collective.plan.rank == 0:
            logger.warning(message)
