"""The layers that model families share. They compute only through `Ops`."""

from collections.abc import Callable

from shardline.graph.nodes import Value
from shardline.graph.ops import Ops

Layer = Callable[[Ops, Value], Value]
