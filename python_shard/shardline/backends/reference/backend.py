"""Runs a graph node by node, one torch call after another. It has no passes."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from shardline.backends.host_sampler import HostSampler
from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.reference.sampler import sample_tokens
from shardline.backends.reference.store import TorchStore
from shardline.distributed.collectives import Collective
from shardline.graph.backend import Borrowed
from shardline.graph.cache import CacheGroup, CacheSpec
from shardline.graph.execution import Interpreter
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, Rows, StepInputs
from shardline.progress import PROGRESS
from shardline.weights.handles import Weight

NAME = "reference"
# Any size would do. This one lets the back ends be compared on the same block tables.
BLOCK_SIZE = 16


class ReferenceBackend:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, collective: Collective, block_size: int = BLOCK_SIZE
    ) -> None:
        self.collective = collective
        self.storage = TorchStore(device, dtype)
        self.warnings: list[str] = []
        self._block_size = block_size

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        self.storage.load(weights, advance)

    def choose_kernels(self, graph: Graph, capacity: Capacity) -> dict[str, str]:
        """It has no self-test, since it is what the others are tested against."""
        return dict.fromkeys(graph.op_names(), NAME)

    def companion(self, max_replayed: int) -> "ReferenceBackend":
        return self

    def compile(
        self, graph: Graph, capacity: Capacity, blocks: Mapping[CacheGroup, int], borrowed: Borrowed = None
    ) -> "ReferenceRunner":
        inputs = StepInputs(capacity, blocks, self._block_size)
        return ReferenceRunner(
            graph, inputs, ReferenceKernels(self.storage, self.collective, graph, inputs, blocks, borrowed)
        )


class ReferenceRunner:
    def __init__(self, graph: Graph, inputs: StepInputs, kernels: ReferenceKernels) -> None:
        self.inputs = inputs
        self.kernels = kernels
        self._ranks = graph.ranks
        self._interpreter = Interpreter(graph, kernels, inputs)

    def step(self, tokens: int, logits_rows: int) -> Tensor:
        self.kernels.begin_step(tokens, logits_rows)
        self._interpreter.run_hidden()
        return self._logits(logits_rows)

    def more_logits(self, logits_rows: int) -> Tensor:
        self.kernels.copy_inputs(Rows.LOGITS, logits_rows)
        return self._logits(logits_rows)

    def hidden(self, tokens: int) -> Tensor:
        return self._interpreter.hidden()

    def cache_of(self, cache: CacheSpec) -> Tensor:
        return self.kernels.caches[cache]

    def copy_state(self, source: int, target: int) -> None:
        self.kernels.copy_state(source, target)

    def make_sampler(self) -> HostSampler:
        return HostSampler(sample_tokens)

    def _logits(self, rows: int) -> Tensor:
        logits = self._interpreter.run_logits() if rows else torch.empty(0, 0)
        # NCCL's calls only queue their work, so this is where a rank really waits for the others.
        if self.kernels.device.type == "cuda" and self._ranks > 1:
            with PROGRESS.waiting_for_ranks():
                torch.cuda.synchronize()
        return logits.float()
