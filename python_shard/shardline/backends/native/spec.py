"""What the plan needs to know of the native back end, and how it starts."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from loguru import logger

from shardline.backends.native import kv_cache, self_test
from shardline.backends.native.backend import NAME, NativeBackend
from shardline.backends.native.fusion import fuse_epilogues
from shardline.backends.shared_memory import collective_of
from shardline.backends.workspace import FLOAT_BYTES, remembered, step_floats
from shardline.graph.backend import Backend, BackendSetup, BackendSpec, Target
from shardline.graph.cache import CacheSpec
from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.graph.liveness import BufferShape, Liveness
from shardline.graph.nodes import Linear, SelectEntries
from shardline.problems import Problem


class NativeSpec(BackendSpec):
    name = NAME
    block_size = kv_cache.BLOCK_SIZE
    uses_multi_step_decoding = True

    def problems(self, target: Target) -> Iterator[Problem]:
        if target.kind == "cuda":
            message = "`--kernels native` cannot run `linear`, or any other op, on a GPU"
            yield Problem("arguments", "--kernels", message, "Use `--kernels auto` or `--device cpu`")
        try:
            self_test.candidates()
        except Problem as problem:
            yield problem

    def identity(self) -> dict[str, str]:
        # Each rank samples the next token for itself, and all must sample the same. AMX changes no bit.
        isa = next(isa for isa in self_test.candidates() if isa != "amx")
        return {f"the instruction set (`{self_test.VARIABLE}`)": isa}

    def block_bytes(self, layers: Sequence[CacheSpec], dtype: torch.dtype) -> int:
        return kv_cache.block_stride(layers, dtype)

    def workspace_bytes(self, graph: Graph, capacity: Capacity, offloaded: bool) -> int:
        floats = sum(shape.elements(capacity) for shape in _buffers(graph))
        floats += step_floats(graph, capacity, self.block_size)
        if graph.eager or offloaded:
            # An op that is not replayed allocates as it goes, and holds temporaries beside its result.
            floats *= 2
        # A matmul packs its activations. Superblocks add a header of 6 floats to each 32.
        linears = [node for node in graph.nodes if isinstance(node, Linear)]
        widths = (node.x.width * 5 // 4 if node.matrix.has_superblocks else node.x.width for node in linears)
        floats += capacity.tokens * max(widths)
        if any(isinstance(node, SelectEntries) for node in graph.nodes):
            # The indexer scores 16 rows at a time, and ranks a copy of each.
            floats += 2 * 16 * capacity.positions
        return FLOAT_BYTES * floats

    def start(self, setup: BackendSetup) -> Backend:
        # Beside the native kernels, torch's own threads would only compete for the cores.
        torch.set_num_threads(1)
        machine = self_test.start_machine(setup.threads, setup.dtype)
        logger.info(f"Computing with {machine.isa} kernels on {setup.threads} of {setup.cores} cores")
        return NativeBackend(machine, setup.dtype, collective_of(setup.link, machine))


@remembered
def _buffers(graph: Graph) -> list[BufferShape]:
    """Which matmuls can be fused shows only as their weights load, so this covers both outcomes."""
    unfused = Counter(Liveness(fuse_epilogues(graph, lambda matrix: False)).buffers)
    fused = Counter(Liveness(fuse_epilogues(graph, lambda matrix: True)).buffers)
    return list((unfused | fused).elements())
