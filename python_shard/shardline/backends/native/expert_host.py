"""Runs routed experts on the native kernels, for a back end that runs the rest of the model on a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from shardline.backends.native.kv_cache import BLOCK_SIZE, KvCache
from shardline.backends.native.library import Machine, Program
from shardline.backends.native.lowering import Lowering
from shardline.backends.native.store import Store, packed_shape, unpack_dense
from shardline.graph.attributes import Experts
from shardline.graph.backend import EXPERT_HOST_ROWS
from shardline.graph.execution import Tensors
from shardline.graph.inputs import Capacity, StepInputs
from shardline.graph.positions import PositionTables
from shardline.graph.trace import Tracer
from shardline.weights.handles import Matrix, Weight
from shardline.weights.storage import ArraySpec, carve


class NativeExpertHost:
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self.storage = Store(machine, dtype)
        inputs = StepInputs(Capacity(EXPERT_HOST_ROWS, 1, 1), (), BLOCK_SIZE)
        tables = PositionTables((), inputs, torch.device("cpu"))
        self._lowering = Lowering(machine, self.storage, KvCache((), dtype, {}, {}), tables, inputs)
        # Every layer's program works in the same buffers, which are told apart by their role and width.
        self._buffer = cache(lambda _role, width: torch.zeros(EXPERT_HOST_ROWS, width))
        self._program = cache(self._compile)

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        self.storage.load(weights, advance)

    def hold(self, matrix: Matrix, pieces: Sequence[tuple[Matrix, Tensor]]) -> None:
        specs: list[ArraySpec] = []
        arrays: list[Tensor] = []
        first = 0
        for piece, memory in pieces:
            own = self.storage.array_specs(piece)
            arrays += carve(memory, own)
            for spec in own:
                spec.submatrix.first += first
            specs += own
            first += piece.outputs
        self.storage.hold(matrix, specs, arrays)

    def arrays_for_gpu(self, memory: Tensor, specs: Sequence[ArraySpec]) -> list[Tensor]:
        # Quantized weights are packed alike for both devices.
        own = [
            spec if spec.submatrix.layout else replace(spec, shape=packed_shape(*spec.shape))
            for spec in specs
        ]
        panel_outputs = self._lowering.machine.panel_outputs
        return [
            array
            if spec.submatrix.layout
            else unpack_dense(array, spec.shape[0], spec.shape[1], panel_outputs)
            for spec, array in zip(specs, carve(memory, own), strict=True)
        ]

    def mix(self, experts: Experts, x: Tensor, routes: Tensor) -> Tensor:
        program, (own_x, own_routes, own_out) = self._program(experts, routes.shape[1])
        out = torch.empty_like(x)
        for first in range(0, len(x), EXPERT_HOST_ROWS):
            rows = min(EXPERT_HOST_ROWS, len(x) - first)
            own_x[:rows], own_routes[:rows] = x[first:][:rows], routes[first:][:rows]
            program.run(rows, 0)
            out[first:][:rows] = own_out[:rows]
        return out

    def _compile(self, experts: Experts, routes_width: int) -> tuple[Program, list[Tensor]]:
        """Gives the program, and the buffers of its two inputs and its result."""
        ops = Tracer()
        x, routes = ops.placeholder(experts.gates_and_ups[0].inputs), ops.placeholder(routes_width)
        ops.experts(x, routes, experts)
        (node,) = ops.take_nodes()
        specs = (x.tensor, routes.tensor, node.out, *node.temporaries)
        buffers = [self._buffer(role, spec.width) for role, spec in enumerate(specs)]
        program = Program(self._lowering.machine)
        self._lowering.lower(node, Tensors(dict(zip(specs, buffers, strict=True))), program)
        return program, buffers[:3]
