"""Turns a model's calls of `Ops` into a graph. It reads no weights, so the memory plan uses it too."""

import torch
from torch import Tensor

from shardline.graph.graph import EagerModel, EntryPoint, Graph
from shardline.graph.inputs import Rows, StepInput
from shardline.graph.nodes import External, Node, TensorSpec, Value
from shardline.graph.ops import Model, Ops
from shardline.weights.handles import Vector


class Tracer(Ops):
    """Collects nodes, and computes nothing. To torch code, one row of zeros stands for the step."""

    def __init__(self, ranks: int = 1) -> None:
        super().__init__(ranks)
        self._nodes: list[Node] = []
        self.has_met_torch = False

    def placeholder(self, width: int, rows: Rows = Rows.TOKENS) -> Value:
        """An input for tracing only a part of a model. No node writes it."""
        return TensorSpec(rows, width).whole

    def take_nodes(self) -> tuple[Node, ...]:
        """Gives the nodes that were made since the last call."""
        taken, self._nodes = tuple(self._nodes), []
        return taken

    def _emit(self, node: Node) -> Value:
        self._nodes.append(node)
        return node.out.whole

    def from_torch(self, x: Tensor, rows: Rows = Rows.TOKENS) -> Value:
        self.has_met_torch = True
        return self._emit(External(out=TensorSpec(rows, x.shape[1])))

    def to_torch(self, x: Value) -> Tensor:
        return torch.zeros(1, x.width)

    def read_input(self, name: StepInput) -> Tensor:
        return torch.zeros(1, dtype=torch.int64)

    def read_vector(self, vector: Vector) -> Tensor:
        return torch.zeros(vector.size)


def trace(model: Model, ranks: int = 1) -> Graph:
    """One graph serves prefill and decode alike, since ops learn their number of rows as they run."""
    tracer = Tracer(ranks)
    hidden = model.hidden(tracer)
    hidden_nodes = tracer.take_nodes()
    logits = model.logits(tracer, hidden)
    return Graph(
        {"hidden": EntryPoint(hidden_nodes, hidden), "logits": EntryPoint(tracer.take_nodes(), logits)},
        ranks,
        EagerModel(model) if tracer.has_met_torch else None,
    )
