"""Stores weights packed, and turns a trace into native programs."""

import mmap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from shardline.ops.collective import Collective, SharedMemory
from shardline.ops.interface import CacheGroup, Model, StepInputs
from shardline.ops.native.library import Machine, Program
from shardline.ops.trace import COLLECTIVES, Node, Trace, Value
from shardline.weights.handles import Matrix, Vector, Weight

# Outputs in a row of a packed matrix; see `kernels/src/ops/matrix.rs`.
GROUP = 64

# Part of a step, given the step's numbers of tokens and of picked rows.
Segment = Callable[[int, int], None]


def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
    return -(-outputs // GROUP), GROUP * (inputs + inputs % 2)


def zero_pages(count: int, dtype: torch.dtype, huge: bool) -> Tensor:
    """Zeros that take memory only as they are written."""
    memory = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # A kernel built without huge pages refuses the advice.
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


class NativeBackend:
    name = "native"

    def __init__(self, machine: Machine, dtype: torch.dtype, collective: Collective) -> None:
        self.machine, self.dtype, self.collective = machine, dtype, collective
        self.stored: dict[Weight, Tensor] = {}

    def load(self, weights: Sequence[Weight], advance: Callable[[int], None]) -> None:
        shapes = {
            weight: packed_shape(weight.outputs, weight.inputs)
            for weight in weights
            if isinstance(weight, Matrix)
        }
        # One run of huge pages, which a step reads from end to end.
        sizes = [rows * width for rows, width in shapes.values()]
        places = dict(zip(shapes, zero_pages(sum(sizes), self.dtype, huge=True).split(sizes), strict=True))
        for weight in weights:
            if isinstance(weight, Vector):
                self.stored[weight] = weight.load()[None]
            else:
                packed = self.stored[weight] = places[weight].view(shapes[weight])
                for output, first_input, piece in weight.pieces(self.dtype):
                    self.machine.run_once("pack", [packed, piece], [output, first_input], rows=len(piece))
            advance(weight.bytes(self.dtype))

    def bind(self, model: Model, inputs: StepInputs, blocks: Mapping[CacheGroup, int]) -> "NativeRunner":
        return NativeRunner(self, Trace(model, self.collective.plan.ranks), inputs, blocks)

    def draw(self, logits: Tensor, settings: Tensor) -> list[int]:
        tokens = torch.empty(len(logits), 1, dtype=torch.int32)
        self.machine.run_once("draw", [tokens, logits, settings], rows=len(logits))
        return [token for (token,) in tokens.tolist()]


class NativeRunner:
    """Ops take their row counts when they run, so one recording serves every prefill and decode step."""

    def __init__(
        self, backend: NativeBackend, trace: Trace, inputs: StepInputs, blocks: Mapping[CacheGroup, int]
    ) -> None:
        self._backend, self._trace, self._inputs = backend, trace, inputs
        self._buffers = [torch.zeros(shape.rows(inputs.capacity), shape.width) for shape in trace.buffers]
        self._tables = {rotary: rotary.table(inputs.capacity.positions) for rotary in trace.rotaries}
        self._caches = {
            cache: zero_pages(blocks[cache.group] * cache.block_elements, backend.dtype, huge=False).view(
                -1, cache.block_elements
            )
            for cache in trace.caches
        }
        self.segments = self._compile(0)
        self._head_segments = self._compile(trace.head_start)
        self._logits = self._tensor(trace.logits)

    def step(self, tokens: int, outputs: int) -> Tensor:
        for segment in self.segments:
            segment(tokens, outputs)
        return self._logits[:outputs]

    def more_logits(self, outputs: int) -> Tensor:
        for segment in self._head_segments:
            segment(0, outputs)
        return self._logits[:outputs]

    def _compile(self, first_node: int) -> list[Segment]:
        """One program, unless collectives that are not ours have to run in between."""
        backend = self._backend
        program = Program(backend.machine)
        segments: list[Segment] = [program.run]
        for index, node in list(enumerate(self._trace.nodes))[first_node:]:
            out = self._buffers[self._trace.buffer_of_node[index]]
            if node.op in COLLECTIVES and not isinstance(backend.collective, SharedMemory):
                program = Program(backend.machine)
                segments += [self._collective_segment(node, out), program.run]
            else:
                op, arrays, numbers = self._lower(node, out)
                tensors = [self._tensor(array) for array in arrays if array is not None]
                program.push(op, tensors, numbers, node.shape.picked)
        return segments

    def _collective_segment(self, node: Node, out: Tensor) -> Segment:
        collective, part = self._backend.collective, self._tensor(node.arguments[0])

        def run(tokens: int, outputs: int) -> None:
            rows = outputs if node.shape.picked else tokens
            if rows and node.op == "sum_shards":
                out[:rows] = collective.sum(part[:rows])
            elif rows:
                out[:rows] = collective.gather(part[:rows], node.arguments[1], node.shape.width)

        return run

    def _lower(
        self, node: Node, out: Tensor
    ) -> tuple[str, list[Tensor | Value | Weight | None], list[float]]:
        inputs = self._inputs
        call: tuple[Any, ...] = (node.op, *node.arguments)
        match call:
            case "embed", table, first, by:
                indexes = inputs.token_ids if by == "token" else inputs.positions
                return "embed", [table, out, indexes], [first, table.outputs]
            case "linear", x, matrix, bias:
                return "linear", [matrix, out, x, bias], []
            case (("add" | "sum_shards"), *operands):
                return node.op, [out, *operands], []
            case (("rms_norm" | "layer_norm"), *operands, epsilon):
                return node.op, [out, *operands], [epsilon]
            case "activate", x, function, times:
                return function, [out, x, times], []
            case "rotate", x, rotary:
                return "rotate", [out, x, inputs.positions, self._tables[rotary]], []
            case "attend", q, k, v, cache, heads, scale:
                arrays = [self._caches[cache], out, q, k, v, inputs.spans, inputs.tables[cache.group]]
                return "attend", arrays, [len(heads.queries), cache.heads, heads.group, heads.skipped, scale]
            case "pick", x:
                return "pick", [out, x, inputs.picked], []
            case "gather_shards", x, ours:
                return "gather_shards", [out, x], [ours.start]
        raise NotImplementedError(f"the native kernels have no op `{node.op}`")

    def _tensor(self, array: Tensor | Value | Weight) -> Tensor:
        if isinstance(array, Value):
            return self._buffers[self._trace.buffer_of_node[array.producer]].narrow(
                1, array.start, array.width
            )
        return array if isinstance(array, Tensor) else self._backend.stored[array]
