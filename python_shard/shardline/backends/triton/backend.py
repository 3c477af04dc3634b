"""Triton's kernels, with the reference's ops in place of any that cannot be trusted."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from shardline.backends.reference.backend import ReferenceBackend
from shardline.backends.reference.sampler import DrawSettings, draw
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.runner import TritonRunner
from shardline.backends.triton.store import Store
from shardline.distributed.collectives import Collective
from shardline.graph.interface import CacheGroup, Model, StepInputs
from shardline.weights.handles import Weight


class TritonBackend:
    name = "triton"

    def __init__(self, queue: Queue, dtype: torch.dtype, collective: Collective) -> None:
        self.queue, self.collective = queue, collective
        self._reference = ReferenceBackend(queue.device, dtype, collective)
        # Under the interpreter too, so that it rounds where a card does.
        self._reference.compute_dtype = dtype
        self.store = self.storage = Store(self._reference, queue.card)
        # These two hold for the runners that are bound afterwards.
        self.replaced: set[str] = set()
        self.graph_batches: Sequence[int] = ()

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        self.store.load(weights, advance)

    def bind(self, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]) -> TritonRunner:
        reference = self._reference.bind(model, inputs, blocks)
        replaced = set(self.replaced)
        runner = TritonRunner(self.queue, self.store, self.collective, model, inputs, reference, replaced)
        runner.record(self.graph_batches)
        return runner

    def draw(self, logits: Tensor, settings: DrawSettings) -> list[int]:
        """Waits for the device. An engine only comes here if the sampling kernels failed their test."""
        return draw(logits, settings)
