"""What a shard does to start on Triton's kernels: test them, choose the graphs, and measure the workspace."""

import gc
import os
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from loguru import logger

from shardline.distributed.collectives import Collective
from shardline.engine.engine import Engine
from shardline.graph.interface import CacheGroup, Capacity
from shardline.graph.trace import Trace
from shardline.models.loader import ServedModel
from shardline.problems import Problem
from shardline.proto import control_pb2 as control

if TYPE_CHECKING:
    pass

SAMPLING = "sampling"


class TritonStart:
    def __init__(
        self, deployment: control.Deployment, device: torch.device, dtype: torch.dtype, collective: Collective
    ) -> None:
        # Triton reads this as it is imported.
        os.environ["TRITON_INTERPRET"] = str(int(device.type == "cpu"))
        from shardline.backends.triton.backend import TritonBackend
        from shardline.backends.triton.queue import queue_for

        self.backend: TritonBackend = TritonBackend(queue_for(device), dtype, collective)
        self._deployment, self._samples_on_device = deployment, True
        self.warnings: list[str] = []

    def prepare(self, model: ServedModel, trace: Trace) -> None:
        """All ranks do this together, and come to the same choices."""
        from shardline.backends.triton.sampler import find_fault
        from shardline.backends.triton.self_test import fault_of, find_faults

        backend, began = self.backend, time.monotonic()
        names = [*trace.op_names(), SAMPLING]
        faults = {SAMPLING: fault_of(lambda: find_fault(backend, model.vocabulary), backend.queue)}
        # Replacing an op undoes its fusions, which brings other kernels into use.
        while faults := self._of_any_rank(
            names, faults | find_faults(backend, model, self._deployment.max_step_tokens)
        ):
            for op, fault in faults.items():
                self._replace(op, fault)
            faults = {}
        if backend.collective.plan.rank == 0:
            logger.info(
                f"Tested the Triton kernels against the reference in {time.monotonic() - began:.1f} s"
            )
        backend.graph_batches = self._graph_batches(trace)

    def engine(self, model: ServedModel, capacity: Capacity, blocks: dict[CacheGroup, int]) -> Engine:
        from shardline.engine.overlapped import OverlappedEngine

        kind = OverlappedEngine if self._samples_on_device else Engine
        return kind(self.backend, model, model.vocabulary, capacity, blocks)

    def measure(self, model: ServedModel, trace: Trace, capacity: Capacity, held: Callable[[], int]) -> int:
        """What `held` gives once an engine with next to no cache has recorded and run its largest steps."""
        engine = self.engine(model, capacity, dict.fromkeys(trace.groups, 1))
        engine.run_largest_steps()
        found = held()
        del engine
        # A graph that is collected during a later capture would spoil that.
        gc.collect()
        return found

    def _of_any_rank(self, names: Sequence[str], faults: dict[str, str]) -> dict[str, str]:
        failed = torch.tensor(
            [[float(bool(faults.get(name))) for name in names]], device=self.backend.queue.device
        )
        (counts,) = self.backend.collective.sum(failed).tolist()
        return {
            name: faults.get(name) or "it failed on another rank"
            for name, count in zip(names, counts, strict=True)
            if count
        }

    def _replace(self, op: str, fault: str) -> None:
        message = f"the Triton kernel for `{op}` failed its self-test: {fault}"
        if self._deployment.kernels_named:
            raise Problem(
                "kernels", "--kernels", message, "`--kernels auto` replaces such a kernel with plain torch"
            )
        self._warn(f"T{message[1:]}. Plain torch takes its place, which is much slower")
        if op == SAMPLING:
            self._samples_on_device = False
        else:
            self.backend.replaced.add(op)

    def _graph_batches(self, trace: Trace) -> Sequence[int]:
        deployment = self._deployment
        obstacles = {
            "plain torch stands in for some kernels": bool(self.backend.replaced),
            "this model runs through transformers": not trace.replayable,
            "gloo goes through the host": deployment.device == "cuda" and deployment.collective == "gloo",
        }
        for reason, holds in obstacles.items():
            if holds and deployment.graph_batches:
                self._warn(f"No CUDA graphs are recorded, since {reason}")
                return ()
        if deployment.graph_batches and self.backend.collective.plan.rank == 0:
            logger.info(f"Recording decode steps of {','.join(map(str, deployment.graph_batches))} sequences")
        return list(deployment.graph_batches)

    def _warn(self, message: str) -> None:
        self.warnings.append(message)
        if self.backend.collective.plan.rank == 0:
            logger.warning(message)
