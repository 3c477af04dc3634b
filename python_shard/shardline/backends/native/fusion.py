"""The fusion pass: a matmul or an all-reduce also does its only reader's work. No bit changes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shardline.graph.graph import Graph
from shardline.graph.nodes import Activate, Add, AllReduce, Fused, Linear, Node, Value
from shardline.weights.handles import Matrix, Vector
from shardline.weights.packed import GROUP

# They are numbered as in `kernels/src/ops/output.rs`.
NO_EPILOGUE = 0
ADD_RESIDUAL = 1
GATES = {"silu": 2, "gelu_tanh": 3}


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearWithEpilogue(Fused):
    """A `Linear` that then adds `residual`, or else gates the second half of its outputs by the first."""

    op = Linear.op
    x: Value
    matrix: Matrix
    bias: Vector | None
    epilogue: int
    residual: Value | None


@dataclass(frozen=True, eq=False, kw_only=True)
class AllReduceWithResidual(Fused):
    """An `AllReduce` that then adds `residual`."""

    op = AllReduce.op
    x: Value
    residual: Value


def fuse_epilogues(graph: Graph, is_one_matmul: Callable[[Matrix], bool]) -> Graph:
    """A matrix whose slices differ in format takes several matmuls, and cannot be fused."""

    def fuse(nodes: Sequence[Node]) -> Iterator[Node]:
        index = 0
        while index < len(nodes):
            node = nodes[index]
            fused: Fused | None = None
            if index + 1 < len(nodes):
                reader, reads = nodes[index + 1], graph.read_counts[node.out]
                if isinstance(node, Linear) and is_one_matmul(node.matrix):
                    fused = _with_reader(node, reader, reads)
                elif isinstance(node, AllReduce):
                    fused = _with_residual(node, reader, reads)
            yield fused or node
            index += 2 if fused else 1

    return graph.fused(fuse)


def _with_residual(total: AllReduce, reader: Node, reads: int) -> AllReduceWithResidual | None:
    if isinstance(reader, Add) and reader.b == total.out.whole and reads == 1:
        return AllReduceWithResidual(out=reader.out, members=(total, reader), x=total.x, residual=reader.a)
    return None


def _with_reader(linear: Linear, reader: Node, reads: int) -> LinearWithEpilogue | None:
    width = reader.out.width
    residual = None
    if isinstance(reader, Add) and reader.b == linear.out.whole and reads == 1:
        epilogue, residual = ADD_RESIDUAL, reader.a
    elif isinstance(reader, Activate) and isinstance(reader.function, str) and reader.function in GATES:
        halves = (Value(linear.out, 0, width), Value(linear.out, width, width))
        is_gate = (reader.x, reader.times) == halves and linear.out.width == 2 * width and reads == 2
        if not is_gate or width % GROUP:
            return None
        epilogue = GATES[reader.function]
    else:
        return None
    return LinearWithEpilogue(
        out=reader.out,
        members=(linear, reader),
        x=linear.x,
        matrix=linear.matrix,
        bias=linear.bias,
        epilogue=epilogue,
        residual=residual,
    )
