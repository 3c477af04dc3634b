"""Experts that stay in RAM and are computed on the CPU, so that only activations cross the bus to the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shardline.graph.attributes import Experts
from shardline.graph.backend import ExpertHost
from shardline.graph.execution import HostNode, Tensors
from shardline.graph.nodes import MixExperts, Node, Value
from shardline.graph.ops import Ops
from shardline.offload.pieces import pieces_of
from shardline.weights.handles import Matrix
from shardline.weights.storage import Storage

# Once each expert can expect so many of a step's rows, copying it to the GPU is quicker than computing here.
STREAMED_FROM_ROWS = 32


def can_stream(matrices: Sequence[Matrix], host: Storage, card: Storage) -> bool:
    """Whether one copy in RAM serves both. Quantized matrices are packed alike, and dense ones are not."""

    def is_alike(matrix: Matrix) -> bool:
        ours, theirs = host.array_specs(matrix), card.array_specs(matrix)
        forms = [[(spec.shape, spec.dtype) for spec in specs] for specs in (ours, theirs)]
        is_whole = len(pieces_of(matrix, card.compute_dtype)) == 1
        return is_whole and forms[0] == forms[1] and all(spec.submatrix.layout for spec in ours)

    return all(map(is_alike, matrices))


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuExperts(HostNode):
    op = MixExperts.op
    x: Value
    routes: Value
    experts: Experts
    host: ExpertHost
    # This computes a long prompt on the GPU instead, if these experts can be streamed there.
    streamed: HostNode | None

    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        x, routes = tensors[self.x], tensors[self.routes]
        if self.streamed and len(x) * (routes.shape[1] // 2) >= STREAMED_FROM_ROWS * self.experts.count:
            return self.streamed.compute(ops, tensors)
        return self.host.mix(self.experts, x.cpu(), routes.cpu()).to(x.device)

    def stubs(self) -> Sequence[Node]:
        return self.streamed.stubs() if self.streamed else ()
