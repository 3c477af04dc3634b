"""The candidate kernels for each op, and which of them a runner uses. `selection.py` makes the choice."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace

from torch import Tensor

from shardline.backends.triton.node_kernels import Resources, TritonKernels
from shardline.backends.triton.outside.base import OutsideKernels
from shardline.backends.triton.outside.fla import FlaDeltaRule
from shardline.backends.triton.outside.torch_attention import PagedAttention, VariableLengthAttention
from shardline.backends.triton.outside.torch_matmuls import GroupedMatmuls, ScaledMatmuls
from shardline.backends.triton.queue import Queue
from shardline.graph import nodes
from shardline.graph.execution import HostNode, Kernels, Tensors
from shardline.graph.graph import Graph
from shardline.graph.inputs import StepInput
from shardline.weights.handles import Vector

# The sampler is tested and replaced under this name, as if it were an op.
SAMPLING = "sampling"


@dataclass(frozen=True)
class Candidate:
    # Its name in `/status`.
    name: str
    # This says how one of our kernels runs, for the log.
    manner: str = ""
    # There are none for the reference's.
    kernels: type[TritonKernels] | None = TritonKernels
    dependent_launch: bool = True
    safe_tiles: bool = False
    # The ops that it computes, if not all.
    ops: Container[str] | None = None

    def queue(self, queue: Queue) -> Queue:
        dependent_launch = queue.card.dependent_launch and self.dependent_launch
        card = replace(queue.card, dependent_launch=dependent_launch, safe_tiles=self.safe_tiles)
        return queue if card == queue.card else queue.with_card(card)


TILED_OPS = frozenset(
    node.op
    for node in (
        *(nodes.Linear, nodes.LinearByHead, nodes.MixExperts, nodes.Attend, nodes.Recur),
        *(nodes.Scan, nodes.SelectEntries, nodes.AttendSparse),
    )
)

OURS = Candidate("triton")
SERIAL = Candidate("triton-serial", " without dependent launch", dependent_launch=False)
SAFE = Candidate("triton-safe", " in its safe tile", dependent_launch=False, safe_tiles=True, ops=TILED_OPS)
# It is the last resort. It reads values on the host, so it runs between a step's recorded segments.
PLAIN_TORCH = Candidate("reference", kernels=None)
# An op whose kernel fails steps down to the next of these.
LADDER = (OURS, SERIAL, SAFE, PLAIN_TORCH)
# These stand beside `OURS`, and are used where they are right and faster.
OUTSIDE: tuple[type[OutsideKernels], ...] = (
    PagedAttention,
    VariableLengthAttention,
    GroupedMatmuls,
    ScaledMatmuls,
    FlaDeltaRule,
)


def ops_of(graph: Graph) -> list[str]:
    """Gives the ops that a step computes, those inside offloaded nodes too."""
    inner = (stub.op for node in graph.nodes if isinstance(node, HostNode) for stub in node.stubs())
    return sorted({*graph.op_names(), *inner})


def deciding_op(node: nodes.Node) -> str:
    """Gives the op whose candidate computes a node. A fused node's is attention, or its last member's."""
    if not isinstance(node, nodes.Fused):
        return node.op
    return nodes.Attend.op if node.caches else node.members[-1].op


@dataclass
class KernelChoice:
    by_op: dict[str, Candidate] = field(default_factory=dict)
    # This all-reduces in place if the tensor is small enough, and says whether it will.
    small_all_reduce: Callable[[Queue, Tensor], bool] | None = None

    def of(self, op: str) -> Candidate:
        return self.by_op.get(op, OURS)

    def has_stepped_down(self, op: str) -> bool:
        return self.of(op) in LADDER[1:]


class ChosenKernels:
    """Gives each node to its op's candidate. Collectives have no op, and are always ours."""

    def __init__(self, choice: KernelChoice, ops: list[str], queue: Queue, resources: Resources) -> None:
        self.ours = TritonKernels(queue, resources)
        bound: dict[Candidate, Kernels] = {OURS: self.ours, PLAIN_TORCH: resources.reference}
        for candidate in map(choice.of, ops):
            if candidate not in bound and candidate.kernels:
                bound[candidate] = candidate.kernels(candidate.queue(queue), resources)
        self._by_op = {op: bound[choice.of(op)] for op in ops}

    def compute(self, node: nodes.Node, tensors: Tensors) -> Tensor:
        return self._by_op.get(deciding_op(node), self.ours).compute(node, tensors)

    def adopt(self, x: Tensor) -> Tensor:
        return self.ours.adopt(x)

    def read_input(self, name: StepInput) -> Tensor:
        return self.ours.read_input(name)

    def read_vector(self, vector: Vector) -> Tensor:
        return self.ours.read_vector(vector)
