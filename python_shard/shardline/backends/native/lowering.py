"""Turns a recorded op into the kernels' own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardline.backends.native.library import Machine, Program
from shardline.backends.native.store import Packed, Store, zero_pages
from shardline.graph.interface import (
    RECURRENT,
    Activation,
    CacheGroup,
    Clamped,
    Experts,
    LayerCache,
    LayerState,
    StepInputs,
)
from shardline.graph.positions import PositionTables, follows_length
from shardline.graph.trace import ROOM, Trace
from shardline.memory.kv_cache import block_stride
from shardline.weights.handles import Matrix, Vector


class Lowering:
    """Holds what ops use beside their arguments: the cache, position tables and the step's inputs."""

    def __init__(
        self,
        machine: Machine,
        store: Store,
        trace: Trace,
        inputs: StepInputs,
        blocks: Mapping[CacheGroup, int],
    ) -> None:
        self.machine, self.store, self.inputs = machine, store, inputs
        self.tables = PositionTables(trace.position_tables, inputs, torch.device("cpu"))
        self._row_numbers = torch.arange(inputs.capacity.tokens, dtype=torch.int32).view(-1, 1)
        self._caches: dict[LayerCache | LayerState, Tensor] = {}
        self._pools: dict[CacheGroup, Tensor] = {}
        for group in trace.groups:
            layers = [each for each in trace.kept if each.group == group]
            sizes = [each.block_bytes(store.dtype) for each in layers]
            self._pools[group] = pool = _pool(blocks[group], sum(sizes))
            for layer, part in zip(layers, pool.split(sizes, dim=1), strict=True):
                self._caches[layer] = part.view(layer.kept_as(store.dtype))

    def copy_state(self, source: int, target: int) -> None:
        self._pools[RECURRENT][target] = self._pools[RECURRENT][source]

    def push(self, program: Program, op: str, out: Tensor, arguments: Sequence[Any], picked: bool) -> None:
        """Activations among the arguments must be tensors by now."""
        inputs = self.inputs

        def push(name: str, arrays: Sequence[Tensor | Vector | None], numbers: Sequence[float] = ()) -> None:
            given = (array for array in arrays if array is not None)
            tensors = [self.store.vectors[array] if isinstance(array, Vector) else array for array in given]
            program.push(name, tensors, numbers, picked)

        call: tuple[Any, ...] = (op, *arguments)
        match call:
            case "embed", table, first, by:
                (packed,) = self.store.matrices[table]
                arrays = [*packed.arrays, out, inputs.token_ids if by == "token" else inputs.positions]
                push(
                    "embed_quantized" if packed.numbers else "embed",
                    arrays,
                    [*packed.numbers, first, table.outputs],
                )
            case "linear", x, matrix, bias:
                self._linear(program, matrix, out, x, bias and self.store.vectors[bias], picked)
            case "linear_by_head", x, matrix:
                heads = zip(
                    self.store.matrices[matrix],
                    x.chunk(matrix.heads, 1),
                    out.chunk(matrix.heads, 1),
                    strict=True,
                )
                for packed, head, result in heads:
                    self._product(
                        program, packed, [result[:, : packed.outputs], head[:, : matrix.inputs]], picked
                    )
                    if head.shape[1] > matrix.inputs:
                        push("scale", [result[:, packed.outputs :], head[:, matrix.inputs :]], [1])
            case (("add" | "all_reduce"), *operands):
                push(op, [out, *operands])
            case (("scale" | "rms_norm" | "layer_norm"), *operands, number):
                push(op, [out, *operands], [number])
            case "activate", x, function, times:
                name, numbers = _activation(function)
                push(name, [out, x, times], numbers)
            case "rotate", x, rotary, head_dim, first:
                rows = self._row_numbers if follows_length(rotary) else inputs.positions
                push(op, [out, x, rows, self.tables[rotary]], [head_dim, first, rotary.adjacent])
            case "attend", q, k, v, cache, heads, scoring, alibi, sinks:
                tables = [inputs.spans, sinks, inputs.tables[cache.group], self.tables.get(alibi)]
                numbers = [len(heads.queries), cache.heads, heads.group, heads.skipped]
                numbers += [scoring.scale, cache.group.window, scoring.cap, cache.latent]
                push(op, [self._caches[cache], out, q, k, v, *tables], numbers)
            case "convolve", x, taps, state:
                push(op, [self._caches[state], inputs.spans, inputs.tables[state.group], out, x, taps])
            case "recur", qkv, gates, rates, offsets, state, heads:
                kept = [self._caches[state], inputs.spans, inputs.tables[state.group]]
                push(op, [*kept, out, qkv, gates, rates, offsets], [heads.group, heads.skipped])
            case "route", logits, bias, how, factors:
                numbers = [how.sigmoid, how.groups, how.groups_kept, how.ranked_by, how.normalize, how.factor]
                push(op, [out, logits, bias, factors], [bias is not None, *numbers])
            case "experts", x, routes, experts, *room:
                programs = [self._expert(experts, place, *room) for place in range(len(experts.downs))]
                program.push(op, [out, x, routes, room[0], room[-1]], [experts.first], picked, programs)
            case "pick", x:
                push(op, [out, x, inputs.picked])
            case "all_gather", x, local:
                push(op, [out, x], [local.start])
            case _ if op != ROOM:
                raise NotImplementedError(f"the native kernels have no op `{op}`")

    def _linear(
        self,
        program: Program,
        matrix: Matrix,
        out: Tensor,
        x: Tensor,
        bias: Tensor | None = None,
        picked: bool = False,
    ) -> None:
        for packed in self.store.matrices[matrix]:
            local = slice(packed.first, packed.first + packed.outputs)
            self._product(
                program, packed, [out[:, local], x, None if bias is None else bias[:, local]], picked
            )

    def push_fused(
        self,
        program: Program,
        matrix: Matrix,
        out: Tensor,
        operands: Sequence[Tensor],
        bias: Vector | None,
        finish: int,
        picked: bool,
    ) -> None:
        (packed,) = self.store.matrices[matrix]
        self._product(
            program, packed, [out, *operands, self.store.vectors[bias] if bias else None], picked, finish
        )

    def _product(
        self, program: Program, packed: Packed, given: Sequence[Tensor | None], picked: bool, finish: int = 0
    ) -> None:
        arrays = [*packed.arrays, *(array for array in given if array is not None)]
        if packed.numbers:
            may_quantize = self.store.dtype != torch.float32
            program.push("linear_quantized", arrays, [*packed.numbers, may_quantize, finish], picked)
        else:
            program.push("linear", arrays, [finish], picked)

    def _expert(
        self, experts: Experts, place: int, x: Tensor, halves: Tensor, inner: Tensor, out: Tensor
    ) -> Program:
        program = Program(self.machine)
        ups, down = experts.gates_and_ups[place], experts.downs[place]
        biases = [
            self.store.vectors[bias] if (bias := experts.biases.get(each)) else None for each in (ups, down)
        ]
        name, numbers = _activation(experts.activation)
        self._linear(program, ups, halves, x, biases[0])
        program.push(name, [inner, *halves.chunk(2, 1)], numbers)
        self._linear(program, down, out, inner, biases[1])
        return program


def _activation(function: Activation) -> tuple[str, list[float]]:
    return ("clamped", [function.slope, function.limit]) if isinstance(function, Clamped) else (function, [])


def _pool(blocks: int, size: int) -> Tensor:
    """A block's layers lie together, so huge pages are taken only as blocks are used."""
    stride = block_stride(size)
    return zero_pages(blocks * stride, torch.uint8, huge=True).view(blocks, stride)[:, :size]
