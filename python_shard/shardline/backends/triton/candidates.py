"""The candidate kernels for each op, best first. An op gets the first that has not failed its self-test."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from torch import Tensor

from shardline.backends.reference.kernels import ReferenceKernels
from shardline.backends.triton.node_kernels import TritonKernels
from shardline.graph.execution import HostNode, Kernels, Tensors
from shardline.graph.graph import Graph
from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Node
from shardline.weights.handles import Vector

# The sampler is tested and replaced under this name, as if it were an op.
SAMPLING = "sampling"


@dataclass(frozen=True)
class Candidate:
    """Its kernels must read no value on the host, so that a CUDA graph can capture them."""

    # Its name in `/status`.
    name: str
    # Gives its kernels for one runner, which may build on that runner's own two sets.
    bind: Callable[[TritonKernels, ReferenceKernels], Kernels]
    # The ops that it computes, if not all.
    ops: Container[str] | None = None


OURS = Candidate("triton", lambda triton, reference: triton)
# It is the last resort, and the one exception: it reads values on the host, so
# a step that uses it cannot be captured.
PLAIN_TORCH = Candidate("reference", lambda triton, reference: reference)
CANDIDATES = (OURS, PLAIN_TORCH)


def ops_of(graph: Graph) -> list[str]:
    """Gives the ops that a step computes, those inside offloaded nodes too."""
    inner = (stub.op for node in graph.nodes if isinstance(node, HostNode) for stub in node.stubs())
    return sorted({*graph.op_names(), *inner})


def ops_on_superblocks(graph: Graph) -> list[str]:
    """Gives the ops that only plain torch can compute, since no Triton kernel reads that layout."""
    nodes = (
        each for node in graph.nodes for each in (node.stubs() if isinstance(node, HostNode) else [node])
    )
    return sorted({node.op for node in nodes if any(matrix.has_superblocks for matrix in node.matrices)})


class KernelChoice:
    def __init__(self) -> None:
        self._failed: set[tuple[str, Candidate]] = set()

    def of(self, op: str) -> Candidate:
        able = (each for each in CANDIDATES if each.ops is None or op in each.ops)
        return next(each for each in able if (op, each) not in self._failed)

    def step_down(self, op: str) -> None:
        self._failed.add((op, self.of(op)))

    def uses_plain_torch(self, ops: list[str]) -> bool:
        return any(self.of(op) is PLAIN_TORCH for op in ops)


class ChosenKernels:
    """Gives each node to its op's candidate. Fused nodes and collectives have no op, and are always ours."""

    def __init__(
        self, choice: KernelChoice, ops: list[str], triton: TritonKernels, reference: ReferenceKernels
    ) -> None:
        self._triton = triton
        chosen = {op: choice.of(op) for op in ops}
        bound = {candidate: candidate.bind(triton, reference) for candidate in set(chosen.values())}
        self._by_op = {op: bound[candidate] for op, candidate in chosen.items()}

    def compute(self, node: Node, tensors: Tensors) -> Tensor:
        return self._by_op.get(node.op, self._triton).compute(node, tensors)

    def adopt(self, x: Tensor) -> Tensor:
        return self._triton.adopt(x)

    def read_input(self, name: StepInput) -> Tensor:
        return self._triton.read_input(name)

    def read_vector(self, vector: Vector) -> Tensor:
        return self._triton.read_vector(vector)
