"""Turns a recorded op into the kernels' own."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline.ops.interface import CacheGroup, Experts, StepInputs
from shardline.ops.native.library import Machine, Program
from shardline.ops.native.store import Packed, Store, zero_pages
from shardline.ops.trace import ROOM, Trace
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
        self._tables = {each: each.table(inputs.capacity.positions) for each in trace.position_tables}
        pages = partial(zero_pages, dtype=store.dtype, huge=False)
        self._caches = {
            cache: pages(blocks[cache.group] * cache.block_elements).view(-1, cache.block_elements)
            for cache in trace.caches
        }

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
                        program, packed, result[:, : packed.outputs], head[:, : matrix.inputs], None, picked
                    )
                    if head.shape[1] > matrix.inputs:
                        push("scale", [result[:, packed.outputs :], head[:, matrix.inputs :]], [1])
            case (("add" | "sum_shards"), *operands):
                push(op, [out, *operands])
            case (("scale" | "rms_norm" | "layer_norm"), *operands, number):
                push(op, [out, *operands], [number])
            case "activate", x, function, times:
                push(function, [out, x, times])
            case "rotate", x, rotary, head_dim, first:
                push(op, [out, x, inputs.positions, self._tables[rotary]], [head_dim, first, rotary.adjacent])
            case "attend", q, k, v, cache, heads, scoring, alibi:
                tables = [inputs.spans, inputs.tables[cache.group], self._tables.get(alibi)]
                numbers = [len(heads.queries), cache.heads, heads.group, heads.skipped]
                numbers += [scoring.scale, cache.group.window, scoring.cap, cache.latent]
                push(op, [self._caches[cache], out, q, k, v, *tables], numbers)
            case "route", logits, bias, how:
                numbers = [how.sigmoid, how.groups, how.groups_kept, how.ranked_by, how.normalize, how.factor]
                push(op, [out, logits, bias], numbers)
            case "experts", x, routes, experts, *room:
                programs = [self._expert(experts, place, *room) for place in range(len(experts.downs))]
                program.push(op, [out, x, routes, room[0], room[-1]], [experts.first], picked, programs)
            case "pick", x:
                push(op, [out, x, inputs.picked])
            case "gather_shards", x, ours:
                push(op, [out, x], [ours.start])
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
            ours = slice(packed.first, packed.first + packed.outputs)
            self._product(program, packed, out[:, ours], x, None if bias is None else bias[:, ours], picked)

    def _product(
        self, program: Program, packed: Packed, out: Tensor, x: Tensor, bias: Tensor | None, picked: bool
    ) -> None:
        arrays = [*packed.arrays, out, x, *([] if bias is None else [bias])]
        if packed.numbers:
            program.push(
                "linear_quantized", arrays, [*packed.numbers, self.store.dtype != torch.float32], picked
            )
        else:
            program.push("linear", arrays, (), picked)

    def _expert(
        self, experts: Experts, place: int, x: Tensor, halves: Tensor, inner: Tensor, out: Tensor
    ) -> Program:
        program = Program(self.machine)
        self._linear(program, experts.gates_and_ups[place], halves, x)
        program.push(experts.activation, [inner, *halves.chunk(2, 1)])
        self._linear(program, experts.downs[place], out, inner)
        return program
