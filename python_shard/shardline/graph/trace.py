"""Records a model's step as a list of ops. It needs no weights, so the memory plan uses it too."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from shardline.graph.interface import (
    Activation,
    Alibi,
    CacheGroup,
    Capacity,
    Experts,
    LayerCache,
    LayerState,
    Model,
    Rotary,
    RotaryLimit,
    Routing,
    Scoring,
)
from shardline.weights.handles import Matrix, Vector
from shardline.weights.sharding import HeadShare

COLLECTIVES = ("all_reduce", "all_gather")
# Nodes that only stand for a buffer: an op's working room, and what a model computed in torch.
ROOM, TORCH = "room", "torch"


@dataclass(frozen=True)
class Shape:
    width: int
    # Whether there is a row for each picked row, rather than for each token.
    picked: bool

    def rows(self, capacity: Capacity) -> int:
        return capacity.outputs if self.picked else capacity.tokens


@dataclass(frozen=True)
class Value:
    """Some columns of what the `producer`th node wrote."""

    producer: int
    start: int
    width: int
    picked: bool


@dataclass(frozen=True)
class Node:
    op: str
    shape: Shape
    arguments: tuple[Any, ...]


def matrices_of(node: Node) -> list[Matrix]:
    if node.op == "experts":
        experts = node.arguments[2]
        return [each for pair in zip(experts.gates_and_ups, experts.downs, strict=True) for each in pair]
    return [each for each in node.arguments if isinstance(each, Matrix)]


def vectors_of(node: Node) -> list[Vector]:
    if node.op == "experts":
        return list(node.arguments[2].biases.values())
    return [each for each in node.arguments if isinstance(each, Vector)]


class Recorder:
    """`Ops` that compute nothing."""

    def __init__(self, ranks: int) -> None:
        self.nodes: list[Node] = []
        self._ranks = ranks

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Value:
        return self._record("embed", Shape(table.inputs, False), table, first, by)

    def linear(self, x: Value, matrix: Matrix, bias: Vector | None) -> Value:
        return self._record("linear", Shape(matrix.outputs, x.picked), x, matrix, bias)

    def linear_by_head(self, x: Value, matrix: Matrix) -> Value:
        width = x.width - matrix.heads * matrix.inputs + matrix.outputs
        return self._record("linear_by_head", Shape(width, x.picked), x, matrix)

    def columns(self, x: Value, widths: Sequence[int]) -> list[Value]:
        return [
            replace(x, start=x.start + sum(widths[:index]), width=width) for index, width in enumerate(widths)
        ]

    def add(self, a: Value, b: Value) -> Value:
        return self._record_alike("add", a, b)

    def scale(self, x: Value, number: float, factors: Vector | None = None) -> Value:
        return self._record_alike("scale", x, factors, number)

    def rms_norm(self, x: Value, weight: Vector, epsilon: float) -> Value:
        return self._record_alike("rms_norm", x, weight, epsilon)

    def layer_norm(self, x: Value, weight: Vector, bias: Vector, epsilon: float) -> Value:
        return self._record_alike("layer_norm", x, weight, bias, epsilon)

    def activate(self, x: Value, function: Activation, times: Value | None = None) -> Value:
        return self._record("activate", Shape((times or x).width, x.picked), x, function, times)

    def rotate(self, x: Value, rotary: Rotary, head_dim: int, first: int = 0) -> Value:
        return self._record_alike("rotate", x, rotary, head_dim, first)

    def attend(
        self,
        q: Value,
        k: Value | None,
        v: Value | None,
        cache: LayerCache,
        heads: HeadShare,
        scoring: Scoring,
    ) -> Value:
        shape = Shape(len(heads.queries) * cache.value_dim, False)
        return self._record("attend", shape, q, k, v, cache, heads, scoring, scoring.alibi, scoring.sinks)

    def convolve(self, x: Value, taps: Vector, state: LayerState) -> Value:
        return self._record_alike("convolve", x, taps, state)

    def recur(
        self, qkv: Value, gates: Value, rates: Vector, offsets: Vector, state: LayerState, heads: HeadShare
    ) -> Value:
        shape = Shape(state.shape[0] * state.shape[2], False)
        return self._record("recur", shape, qkv, gates, rates, offsets, state, heads)

    def route(self, logits: Value, routing: Routing, bias: Vector | None) -> Value:
        return self._record(
            "route", Shape(2 * routing.chosen, logits.picked), logits, bias, routing, routing.factors
        )

    def experts(self, x: Value, routes: Value, experts: Experts) -> Value:
        inner = experts.downs[0].inputs
        # One expert's input, its two halves, their product and its result.
        room = [self._record(ROOM, Shape(width, x.picked)) for width in (x.width, 2 * inner, inner, x.width)]
        return self._record_alike("experts", x, routes, experts, *room)

    def pick(self, x: Value) -> Value:
        return self._record("pick", Shape(x.width, True), x)

    def all_reduce(self, x: Value) -> Value:
        return x if self._ranks == 1 else self._record_alike("all_reduce", x)

    def all_gather(self, x: Value, local: range, width: int) -> Value:
        return x if self._ranks == 1 else self._record("all_gather", Shape(width, x.picked), x, local)

    def from_torch(self, x: torch.Tensor, picked: bool) -> Value:
        return self._record(TORCH, Shape(x.shape[1], picked))

    def to_torch(self, x: Value | Vector | Literal["token", "position"]) -> torch.Tensor:
        """One row of zeros stands for the step."""
        if isinstance(x, Value):
            return torch.zeros(1, x.width)
        return torch.zeros(x.size) if isinstance(x, Vector) else torch.zeros(1, dtype=torch.int64)

    def _record_alike(self, op: str, x: Value, *others: object) -> Value:
        return self._record(op, Shape(x.width, x.picked), x, *others)

    def _record(self, op: str, shape: Shape, *arguments: object) -> Value:
        self.nodes.append(Node(op, shape, arguments))
        return Value(len(self.nodes) - 1, 0, shape.width, shape.picked)


class Trace:
    def __init__(self, model: Model, ranks: int) -> None:
        recorder = Recorder(ranks)
        hidden = model.hidden(recorder)
        # The nodes from here on make logits, and can be run again for other rows.
        self.head_start = len(recorder.nodes)
        self.logits: Value = model.logits(recorder, hidden)
        self.nodes = recorder.nodes
        self.buffers: list[Shape] = []
        self.buffer_of_node: list[int] = []
        self._assign_buffers(kept={hidden.producer, self.logits.producer})
        self.caches: list[LayerCache] = self._arguments_of_type(LayerCache)
        self.states: list[LayerState] = self._arguments_of_type(LayerState)
        self.kept: list[LayerCache | LayerState] = [*self.caches, *self.states]
        self.position_tables: list[Rotary | Alibi] = self._arguments_of_type(Rotary, Alibi)
        self.replayable = all(node.op != TORCH for node in self.nodes)
        self.groups: list[CacheGroup] = list(dict.fromkeys(each.group for each in self.kept))

    @property
    def rotary_limit(self) -> RotaryLimit | None:
        """A model has at most one."""
        limits = (each.limit for each in self.position_tables if isinstance(each, Rotary))
        return next(filter(None, limits), None)

    def op_names(self) -> list[str]:
        return sorted({node.op for node in self.nodes}.difference(COLLECTIVES, [ROOM, TORCH]))

    def _arguments_of_type(self, *wanted: type) -> list[Any]:
        found = (
            argument for node in self.nodes for argument in node.arguments if isinstance(argument, wanted)
        )
        return list(dict.fromkeys(found))

    def _assign_buffers(self, kept: set[int]) -> None:
        """Hands a buffer to a later node of the same shape once its last reader has run."""
        last_reader = list(range(len(self.nodes)))
        for index, node in enumerate(self.nodes):
            for argument in node.arguments:
                if isinstance(argument, Value):
                    # A product may be fused with the next op, and then fills that one's buffer.
                    last_reader[argument.producer] = max(
                        last_reader[argument.producer], index + (node.op == "linear")
                    )
        released_after = defaultdict(list)
        for producer, reader in enumerate(last_reader):
            if producer not in kept:
                released_after[reader].append(producer)
        free: defaultdict[Shape, list[int]] = defaultdict(list)
        for index, node in enumerate(self.nodes):
            if not free[node.shape]:
                free[node.shape].append(len(self.buffers))
                self.buffers.append(node.shape)
            self.buffer_of_node.append(free[node.shape].pop())
            for producer in released_after[index]:
                free[self.nodes[producer].shape].append(self.buffer_of_node[producer])
