"""Experts that stay in RAM and are computed on the CPU, so that only activations cross the bus to the GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from shardline.graph.attributes import Experts
from shardline.graph.backend import ExpertHost
from shardline.graph.execution import HostNode, Tensors
from shardline.graph.nodes import MixExperts, Node, Value
from shardline.graph.ops import Ops

# Once each expert can expect so many of a step's rows, copying it to the GPU is quicker than computing here.
STREAMED_FROM_ROWS = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuExperts(HostNode):
    op = MixExperts.op
    x: Value
    routes: Value
    experts: Experts
    host: ExpertHost
    # This computes a long prompt on the GPU instead, from the same bytes in RAM.
    streamed: HostNode

    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        x, routes = tensors[self.x], tensors[self.routes]
        if len(x) * (routes.shape[1] // 2) >= STREAMED_FROM_ROWS * self.experts.count:
            return self.streamed.compute(ops, tensors)
        return self.host.mix(self.experts, x.cpu(), routes.cpu()).to(x.device)

    def stubs(self) -> Sequence[Node]:
        return self.streamed.stubs()
