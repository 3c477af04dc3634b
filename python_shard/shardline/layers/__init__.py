"""Building blocks that model families share. They compute only through `Ops`."""

from collections.abc import Callable

from shardline.graph.interface import Ops, Rows

Layer = Callable[[Ops, Rows], Rows]
