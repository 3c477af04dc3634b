"""Cuts a run of nodes wherever Python must step in, so that a back end can replay what lies between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from shardline.graph.nodes import Node, TensorSpec


@dataclass(frozen=True, eq=False)
class Segment:
    nodes: tuple[Node, ...]
    # Whether Python runs its nodes one by one: offloaded matmuls, or collectives over gloo.
    on_host: bool

    @property
    def written(self) -> list[TensorSpec]:
        return [tensor for node in self.nodes for tensor in node.outputs]

    @property
    def live_in(self) -> list[TensorSpec]:
        """The tensors that it reads from earlier segments."""
        written = set(self.written)
        read = dict.fromkeys(value.tensor for node in self.nodes for value in node.inputs)
        return [tensor for tensor in read if tensor not in written]


def split(nodes: Sequence[Node], runs_on_host: Callable[[Node], bool]) -> list[Segment]:
    return [Segment(tuple(run), on_host) for on_host, run in groupby(nodes, runs_on_host)]
