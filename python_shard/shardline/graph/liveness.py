"""The one liveness pass: when each tensor dies, and which tensors can share a fixed buffer."""

from collections import defaultdict
from typing import NamedTuple

from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity, Rows
from shardline.graph.nodes import Node, TensorSpec


class BufferShape(NamedTuple):
    rows: Rows
    width: int

    def elements(self, capacity: Capacity) -> int:
        return capacity.rows(self.rows) * self.width


class Liveness:
    def __init__(self, graph: Graph) -> None:
        # For each node, the tensors that nothing needs once it has run.
        self.dead_after: dict[Node, list[TensorSpec]] = {node: [] for node in graph.nodes}
        self.buffers: list[BufferShape] = []
        # Each tensor's index among the `buffers`.
        self.buffer_of: dict[TensorSpec, int] = {}

        last_user: dict[TensorSpec, Node] = {}
        for node in graph.nodes:
            for tensor in (*node.outputs, *node.temporaries, *(value.tensor for value in node.inputs)):
                last_user[tensor] = node
        lasting = _lasting(graph)
        for tensor, node in last_user.items():
            if tensor not in lasting:
                self.dead_after[node].append(tensor)
        self._assign_buffers(graph)

    def _assign_buffers(self, graph: Graph) -> None:
        """A buffer passes to a later tensor of the same shape. A node never writes to one that it reads."""
        free: defaultdict[BufferShape, list[int]] = defaultdict(list)
        for node in graph.nodes:
            for tensor in (*node.temporaries, *node.outputs):
                shape = BufferShape(tensor.rows, tensor.width)
                if not free[shape]:
                    free[shape].append(len(self.buffers))
                    self.buffers.append(shape)
                self.buffer_of[tensor] = free[shape].pop()
            for tensor in self.dead_after[node]:
                buffer = self.buffer_of[tensor]
                free[self.buffers[buffer]].append(buffer)


def _lasting(graph: Graph) -> set[TensorSpec]:
    """Each entry point's result, and what it reads from outside itself, since it may be run again."""
    lasting = set()
    for entry in graph.entry_points.values():
        read = {value.tensor for node in entry.nodes for value in node.inputs}
        written = {tensor for node in entry.nodes for tensor in node.outputs}
        lasting |= (read - written) | {entry.result.tensor}
    return lasting
