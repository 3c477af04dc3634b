"""Runs nodes one by one, on any back end's kernels. Back ends use this where they cannot replay."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from torch import Tensor

from shardline.graph.graph import Graph, Rewrite
from shardline.graph.inputs import Rows, StepInput, StepInputs
from shardline.graph.liveness import Liveness
from shardline.graph.nodes import Node, TensorSpec, Value
from shardline.graph.ops import Ops
from shardline.weights.handles import Vector


class Tensors:
    """The tensors that exist at some point of a step. Indexing with a `Value` gives its columns."""

    def __init__(self, held: MutableMapping[TensorSpec, Tensor] | None = None) -> None:
        self.held = {} if held is None else held

    def __getitem__(self, value: Value) -> Tensor:
        whole = self.held[value.tensor]
        return whole if value.width == value.tensor.width else whole.narrow(1, value.start, value.width)

    def optional(self, value: Value | None) -> Tensor | None:
        return None if value is None else self[value]

    def copy(self) -> "Tensors":
        return Tensors(dict(self.held))


class Kernels(Protocol):
    """A back end's ops, bound to its weights, its KV cache and the current step's inputs."""

    def compute(self, node: Node, tensors: Tensors) -> Tensor:
        """Gives the node's `out`. A node with further outputs adds those to `tensors`."""

    def adopt(self, x: Tensor) -> Tensor:
        """Gives a tensor from torch the dtype and layout that the kernels read."""

    def read_input(self, name: StepInput) -> Tensor: ...

    def read_vector(self, vector: Vector) -> Tensor: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class HostNode(Node, ABC):
    """The base of nodes that a pass or a layer defines in Python, in terms of ordinary ops.

    Each ends a segment.
    """

    @abstractmethod
    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        """Gives `out`. The `ops` run at once."""

    @abstractmethod
    def stubs(self) -> Sequence[Node]:
        """Gives ordinary nodes that use the same kernels on a few rows of weights, for a self-test."""


def run_node(node: Node, kernels: Kernels, tensors: Tensors) -> None:
    if isinstance(node, HostNode):
        tensors.held[node.out] = kernels.adopt(node.compute(EagerOps(kernels, ranks=1), tensors))
    else:
        tensors.held[node.out] = kernels.compute(node, tensors)


def run_nodes(nodes: Iterable[Node], kernels: Kernels, tensors: Tensors, liveness: Liveness) -> None:
    for node in nodes:
        run_node(node, kernels, tensors)
        for dead in liveness.dead_after[node]:
            tensors.held.pop(dead, None)


class EagerOps(Ops):
    """Runs each op as it is called. A tensor lives for as long as the caller holds a `Value` of it."""

    def __init__(self, kernels: Kernels, ranks: int, rewrites: Sequence[Rewrite] = ()) -> None:
        super().__init__(ranks)
        self._kernels = kernels
        self._rewrites = rewrites
        self._tensors = Tensors(WeakKeyDictionary())

    def _emit(self, node: Node) -> Value:
        for rewrite in self._rewrites:
            node = rewrite(node)
        run_node(node, self._kernels, self._tensors)
        return node.out.whole

    def from_torch(self, x: Tensor, rows: Rows = Rows.TOKENS) -> Value:
        tensor = TensorSpec(rows, x.shape[1])
        self._tensors.held[tensor] = self._kernels.adopt(x)
        return tensor.whole

    def to_torch(self, x: Value) -> Tensor:
        return self._tensors[x]

    def read_input(self, name: StepInput) -> Tensor:
        return self._kernels.read_input(name)

    def read_vector(self, vector: Vector) -> Tensor:
        return self._kernels.read_vector(vector)


class Interpreter:
    """Runs a graph's entry points with no replay. An eager model's own code drives its steps."""

    def __init__(self, graph: Graph, kernels: Kernels, inputs: StepInputs) -> None:
        if graph.torch_model:
            graph.torch_model.attach(inputs)
        self._graph = graph
        self._kernels = kernels
        self.liveness = Liveness(graph)
        # What `run_logits` needs of the latest step. A runner that replays a step puts its tensors here.
        self.tensors = Tensors()
        self._eager_ops = EagerOps(kernels, graph.ranks, graph.eager.rewrites if graph.eager else ())

    def run_hidden(self) -> None:
        if self._graph.eager:
            self._eager_hidden = self._graph.eager.model.hidden(self._eager_ops)
        else:
            self.tensors = Tensors()
            run_nodes(self._graph.entry_points["hidden"].nodes, self._kernels, self.tensors, self.liveness)

    def hidden(self) -> Tensor:
        """Gives what `run_hidden` has computed."""
        if self._graph.eager:
            return self._eager_ops.to_torch(self._eager_hidden)
        return self.tensors[self._graph.entry_points["hidden"].result]

    def run_logits(self) -> Tensor:
        """Gives `[logits rows, vocabulary]`."""
        if self._graph.eager:
            ops = self._eager_ops
            return ops.to_torch(self._graph.eager.model.logits(ops, self._eager_hidden))
        tensors = self.tensors.copy()
        run_nodes(self._graph.entry_points["logits"].nodes, self._kernels, tensors, self.liveness)
        return tensors[self._graph.logits]
