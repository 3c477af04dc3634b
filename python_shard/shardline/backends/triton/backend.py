"""Loads weights, chooses kernels by trying them, and compiles a graph for them."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch

from shardline.backends.triton.candidates import KernelChoice, deciding_op
from shardline.backends.triton.outside.symmetric_memory import OneShotAllReduce
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.selection import (
    ALL_REDUCE,
    CUDA_GRAPHS,
    REPLAY,
    Replay,
    Selection,
    queue_for_replay,
)
from shardline.backends.triton.self_test.ops import OpTest
from shardline.backends.triton.step_sizes import StepSizes
from shardline.backends.triton.store import Store
from shardline.backends.triton.trials import Trials, trial_name
from shardline.backends.triton.verdicts import Verdicts
from shardline.distributed.collectives import Collective, Distributed
from shardline.graph.backend import Borrowed, TrialSetup
from shardline.graph.cache import CacheGroup
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.weights.handles import Weight

# At a start, each kernel must give the same bits so many times, which a race would not.
REPEATS = 8


class TritonBackend:
    def __init__(
        self,
        queue: Queue,
        dtype: torch.dtype,
        collective: Collective,
        graph_batches: Sequence[int] = (),
        is_named: bool = False,
        trial_setup: TrialSetup | None = None,
        verdict_folder: Path | None = None,
    ) -> None:
        """If `--kernels` has named this back end, no other's kernel may stand in for one that fails."""
        self.queue = queue
        self.collective = collective
        self.storage = Store(queue.device, dtype, queue.card)
        self.warnings: list[str] = []
        # These three hold for the runners that are compiled afterwards.
        self.choice = KernelChoice()
        self.graph_batches = graph_batches
        self.replay: Replay | None = CUDA_GRAPHS
        self._is_named = is_named
        self._trial_setup = trial_setup or TrialSetup()
        self._verdict_folder = verdict_folder
        self._trials: Trials | None = None

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        self.storage.load(weights, advance)

    def choose_kernels(self, graph: Graph, capacity: Capacity) -> dict[str, str]:
        began, queue = time.monotonic(), self.queue
        verdicts = Verdicts(self._verdict_folder, queue.device, self.storage.dtype, graph)
        trials = self._trials = Trials(queue, self.collective, self._trial_setup, verdicts)
        # The interpreter runs one program at a time, and so has no races.
        repeats = self._trial_setup.repeats or (1 if queue.card.interpreted else REPEATS)
        selection = Selection(
            queue, self.storage, self.collective, graph, capacity, trials, self._is_named, repeats
        )
        selection.choose_kernels()
        self.choice = selection.choice
        self.replay = self._choose_replay(selection, trials, graph) if self.graph_batches else None
        trials.log(f"Tested the Triton kernels against the reference in {time.monotonic() - began:.1f} s")
        if self.replay:
            batches = ",".join(map(str, self.graph_batches))
            way = self.replay.description
            trials.log(f"Recording decode steps of {batches} sequences, and mixed steps, as {way}")
        self.warnings += trials.warnings
        names = {op: self.choice.of(op).name for op in graph.op_names()}
        return names | ({ALL_REDUCE: OneShotAllReduce.name} if self.choice.small_all_reduce else {})

    def companion(self, max_replayed: int) -> "TritonBackend":
        other = copy.copy(self)
        other.graph_batches = [batch for batch in self.graph_batches if batch <= max_replayed]
        other.replay = self.replay if other.graph_batches else None
        return other

    def compile(
        self, graph: Graph, capacity: Capacity, blocks: Mapping[CacheGroup, int], borrowed: Borrowed = None
    ) -> TritonRunner:
        queue, trials = queue_for_replay(self.queue, self.replay), self._trials
        runner = TritonRunner(
            queue, self.storage, self.collective, self.choice, graph, capacity, blocks, borrowed
        )
        if trials and borrowed is None:
            self._check_ends_of_caches(runner, trials, blocks)
        if self.replay:
            with trials.running(trial_name(REPLAY, self.replay.name)) if trials else nullcontext():
                runner.recorded.record(StepSizes.of(self.graph_batches, capacity), self.replay.as_graphs)
        return runner

    def _choose_replay(self, selection: Selection, trials: Trials, graph: Graph) -> Replay | None:
        if graph.eager:
            trials.warn("No CUDA graphs are recorded, since this model runs through transformers")
            return None
        over_gloo = isinstance(self.collective, Distributed) and self.collective.transport == "gloo"
        through_host = over_gloo and self.queue.device.type == "cuda"
        if through_host:
            trials.warn("No CUDA graphs are recorded, since gloo goes through the host")
        return selection.choose_replay(may_capture=not through_host)

    def _check_ends_of_caches(
        self, runner: TritonRunner, trials: Trials, blocks: Mapping[CacheGroup, int]
    ) -> None:
        """Only the real KV cache can overflow an offset. After a fault, the next start steps down."""
        test = OpTest(runner, repeats=1)
        for node in test.distinct_hidden().values():
            op = deciding_op(node)
            if any(blocks[cache.group] > 1 for cache in node.caches):
                with trials.running(trial_name(op, self.choice.of(op).name)):
                    if fault := test.fault_at_end_of_cache(node, blocks):
                        raise RuntimeError(
                            f"in the KV cache's last block, `{op}` fails its self-test: {fault}"
                        )
