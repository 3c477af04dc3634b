"""The terms that all back ends' workspace formulas share. They count floats of four bytes."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

from shardline.graph.graph import Graph
from shardline.graph.inputs import Capacity
from shardline.graph.liveness import BufferShape, Liveness
from shardline.graph.positions import table_floats

FLOAT_BYTES = 4

Buffers = Callable[[Graph], list[BufferShape]]


def remembered(buffers_of: Buffers) -> Buffers:
    """The plan tries hundreds of capacities on the same graph, so its passes run only once."""
    known: WeakKeyDictionary[Graph, list[BufferShape]] = WeakKeyDictionary()
    return lambda graph: known.get(graph) or known.setdefault(graph, buffers_of(graph))


@remembered
def _buffers(graph: Graph) -> list[BufferShape]:
    return Liveness(graph).buffers


def activation_floats(graph: Graph, capacity: Capacity) -> int:
    return sum(shape.elements(capacity) for shape in _buffers(graph))


def step_floats(graph: Graph, capacity: Capacity, block_size: int) -> int:
    """The position tables, the block tables (whose int32 is as wide), and the sampler's copy of the logits.

    The sampler keeps each row's raw log-probabilities while it samples. A slot whose mask is late does not
    sample, and keeps its logits instead.
    """
    position_tables = sum(table_floats(table, capacity) for table in graph.position_tables)
    block_tables = len(graph.groups) * capacity.sequences * capacity.positions // block_size
    own = graph.own_cache.scratch_bytes * capacity.positions // FLOAT_BYTES if graph.own_cache else 0
    return own + position_tables + block_tables + capacity.sequences * graph.vocabulary
