"""Loads weights for the native kernels, and compiles a graph for them."""

from collections.abc import Callable, Mapping, Sequence

import torch

from shardline.backends.native.fusion import fuse_epilogues
from shardline.backends.native.kv_cache import BLOCK_SIZE, KvCache
from shardline.backends.native.library import Machine
from shardline.backends.native.lowering import Lowering
from shardline.backends.native.runner import EagerRunner, ReplayRunner
from shardline.backends.native.store import Store
from shardline.distributed.collectives import Collective
from shardline.graph.backend import Borrowed
from shardline.graph.cache import CacheGroup
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, StepInputs
from shardline.graph.positions import PositionTables
from shardline.weights.handles import Weight

NAME = "native"


class NativeBackend:
    def __init__(self, machine: Machine, dtype: torch.dtype, collective: Collective) -> None:
        self.machine = machine
        self.collective = collective
        self.storage = Store(machine, dtype)
        self.warnings: list[str] = []

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        self.storage.load(weights, advance)

    def choose_kernels(self, graph: Graph, capacity: Capacity) -> dict[str, str]:
        """The self-test has chosen among the instruction sets already, since the weights' layout follows."""
        return dict.fromkeys(graph.op_names(), NAME)

    def companion(self, max_replayed: int) -> "NativeBackend":
        return self

    def compile(
        self, graph: Graph, capacity: Capacity, blocks: Mapping[CacheGroup, int], borrowed: Borrowed = None
    ) -> ReplayRunner | EagerRunner:
        inputs = StepInputs(capacity, blocks, BLOCK_SIZE)
        cache = KvCache(graph.caches, self.storage.dtype, blocks, borrowed or {})
        tables = PositionTables(graph.position_tables, inputs, torch.device("cpu"))
        lowering = Lowering(self.machine, self.storage, cache, tables, inputs)
        if graph.eager:
            return EagerRunner(graph, lowering, self.collective)
        fused = fuse_epilogues(graph, lambda matrix: len(self.storage.matrices[matrix]) == 1)
        return ReplayRunner(fused, lowering, self.collective)
