"""Finds the products that can do their only reader's work as they deliver their sums. No bit changes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardline.backends.native.store import Packed
from shardline.graph.trace import Trace, Value
from shardline.weights.handles import Matrix
from shardline.weights.packed import GROUP

# Numbered as in `kernels/src/ops/output.rs`.
FINISHES = {"add": 1, "silu": 2, "gelu_tanh": 3}


@dataclass(frozen=True)
class Fused:
    finish: int
    residual: Value | None = None


def fusions(trace: Trace, matrices: Mapping[Matrix, Sequence[Packed]]) -> dict[int, Fused]:
    """By the product's node. The reader is the next one, whose buffer the product must then fill."""
    readers = Counter(
        each.producer for node in trace.nodes for each in node.arguments if isinstance(each, Value)
    )
    found = {}
    for index, (product, reader) in enumerate(zip(trace.nodes, trace.nodes[1:], strict=False)):
        if product.op != "linear" or len(matrices[product.arguments[1]]) > 1 or index + 1 == trace.head_start:
            continue
        width, picked = reader.shape.width, product.shape.picked
        first, second = (Value(index, start, width, picked) for start in (0, width))
        if reader.op == "add" and reader.arguments[1] == first and readers[index] == 1:
            if product.shape.width == width:
                found[index] = Fused(FINISHES["add"], reader.arguments[0])
        elif reader.op == "activate" and reader.arguments[::2] == (first, second) and readers[index] == 2:
            finish = FINISHES.get(reader.arguments[1])
            if finish and product.shape.width == 2 * width and width % GROUP == 0:
                found[index] = Fused(finish)
    return found
