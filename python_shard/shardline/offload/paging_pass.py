"""The offload pass: each node whose matrices are offloaded becomes one that borrows them, piece by piece.

All other nodes stay as they are, so resident layers keep their fusion and their replay.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

import torch
from torch import Tensor

from shardline.graph import nodes
from shardline.graph.attributes import Experts
from shardline.graph.backend import ExpertHost
from shardline.graph.execution import HostNode, Tensors
from shardline.graph.graph import Graph
from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Node, Value
from shardline.graph.ops import Ops
from shardline.graph.trace import Tracer
from shardline.offload.cpu_experts import CpuExperts
from shardline.offload.pager import Pager
from shardline.offload.piece import Piece
from shardline.offload.pieces import STAGING_BUFFERS, slices_in
from shardline.offload.tables import StoredTable
from shardline.weights.handles import Matrix, Vector
from shardline.weights.packed import GROUP


class OffloadedWeights:
    def __init__(
        self,
        graph: Graph,
        pager: Pager,
        pieces: Mapping[Matrix, Sequence[Piece]],
        tables: Mapping[Matrix, StoredTable],
        on_cpu: Mapping[Matrix, ExpertHost],
    ) -> None:
        """`pieces` has every offloaded matrix. One that never travels, such as a table, has none."""
        self._on_cpu = on_cpu
        self.pager = pager
        self.pieces = pieces
        self.tables = tables
        self._read_ahead = _read_ahead(graph, pieces)
        self._stubs: dict[Hashable, Matrix] = {}

    def rewrite(self, node: Node) -> Node:
        match node:
            case nodes.Embed() if node.table in self.pieces:
                return StoredEmbed(
                    out=node.out, indexes=node.indexes, table=self.tables[node.table], first=node.first
                )
            case nodes.Linear() if node.matrix in self.pieces:
                return PagedLinear(out=node.out, x=node.x, matrix=node.matrix, bias=node.bias, weights=self)
            case nodes.LinearByHead() if node.matrix in self.pieces:
                return PagedLinearByHead(out=node.out, x=node.x, matrix=node.matrix, weights=self)
            case nodes.MixExperts() if node.experts.gates_and_ups[0] in self.pieces:
                paged = PagedExperts(
                    out=node.out,
                    x=node.x,
                    routes=node.routes,
                    experts=node.experts,
                    slots=node.slots,
                    weights=self,
                )
                if host := self._on_cpu.get(node.experts.gates_and_ups[0]):
                    return CpuExperts(
                        out=node.out,
                        x=node.x,
                        routes=node.routes,
                        experts=node.experts,
                        host=host,
                        streamed=paged,
                    )
                return paged
        return node

    def expect(self, matrices: Sequence[Matrix], first_of_node: Matrix) -> None:
        """Tells the pager what a node will borrow, and what the nodes after it will."""
        own = (piece for matrix in matrices for piece in self.pieces[matrix])
        self.pager.expect([*own, *self._read_ahead[first_of_node]])

    def linear(self, ops: Ops, x: Value, matrix: Matrix, bias: Vector | None) -> Value:
        """Multiplies by the pager's next pieces, which must be this matrix's."""
        if len(self.pieces[matrix]) == 1:
            with self.pager.borrow() as whole:
                return ops.linear(x, whole, bias)
        out: Tensor | None = None
        done = 0
        while done < matrix.outputs:
            with self.pager.borrow() as piece:
                columns = ops.to_torch(ops.linear(x, piece, None))
            if out is None:
                out = columns.new_empty(len(columns), matrix.outputs)
            out[:, done : done + piece.outputs] = columns
            done += piece.outputs
        assert out is not None
        return ops.from_torch(out.add_(ops.read_vector(bias)) if bias else out)

    def stub_of(self, matrix: Matrix) -> Matrix:
        """Gives the matrix's first few outputs, or its first head. Matrices of one kind share a stub."""
        outputs = matrix.outputs // matrix.heads if matrix.heads else min(matrix.outputs, GROUP)
        slices = tuple(slices_in(matrix, range(outputs)))
        stub = replace(matrix, slices=slices, outputs=outputs, heads=min(matrix.heads, 1))
        return self._stubs.setdefault(
            (stub.outputs, stub.inputs, stub.heads, stub.bytes(torch.float16)), stub
        )


def _read_ahead(graph: Graph, pieces: Mapping[Matrix, Sequence[Piece]]) -> dict[Matrix, list[Piece]]:
    """For each paged node's first matrix, gives the pieces that come next, in this step or the following."""
    paged = [node for node in graph.nodes if node.matrices and not isinstance(node, nodes.Embed)]
    paged = [node for node in paged if node.matrices[0] in pieces]
    # Which experts a step needs is known only when it reaches them, so reading ahead stops there.
    turns: list[Sequence[Piece | None]] = [
        [None] if isinstance(node, nodes.MixExperts) else pieces[node.matrices[0]] for node in paged
    ]
    following: dict[Matrix, list[Piece]] = {}
    for index, node in enumerate(paged):
        ahead = following[node.matrices[0]] = []
        # After a step's last paged node comes the next step's first.
        for piece in chain.from_iterable(islice(cycle(turns), index + 1, None)):
            if piece is None or len(ahead) == STAGING_BUFFERS:
                break
            ahead.append(piece)
    return following


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredEmbed(HostNode):
    """Reads only the rows that the step needs."""

    op = nodes.Embed.op
    indexes: StepInput
    table: StoredTable
    first: int

    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        indexes = ops.read_input(self.indexes)
        return self.table.look_up(indexes.cpu() - self.first).to(indexes.device)

    def stubs(self) -> Sequence[Node]:
        """It uses no kernel."""
        return ()


@dataclass(frozen=True, eq=False, kw_only=True)
class PagedLinear(HostNode):
    op = nodes.Linear.op
    x: Value
    matrix: Matrix
    bias: Vector | None
    weights: OffloadedWeights

    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        self.weights.expect([self.matrix], self.matrix)
        return ops.to_torch(self.weights.linear(ops, ops.from_torch(tensors[self.x]), self.matrix, self.bias))

    def stubs(self) -> Sequence[Node]:
        ops = Tracer()
        ops.linear(ops.placeholder(self.x.width), self.weights.stub_of(self.matrix), None)
        return ops.take_nodes()


@dataclass(frozen=True, eq=False, kw_only=True)
class PagedLinearByHead(HostNode):
    """Its matrix is small, and always one piece."""

    op = nodes.LinearByHead.op
    x: Value
    matrix: Matrix
    weights: OffloadedWeights

    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        self.weights.expect([self.matrix], self.matrix)
        with self.weights.pager.borrow() as whole:
            return ops.to_torch(ops.linear_by_head(ops.from_torch(tensors[self.x]), whole))

    def stubs(self) -> Sequence[Node]:
        ops = Tracer()
        ops.linear_by_head(
            ops.placeholder(self.x.width // self.matrix.heads), self.weights.stub_of(self.matrix)
        )
        return ops.take_nodes()


@dataclass(frozen=True, eq=False, kw_only=True)
class PagedExperts(HostNode):
    """Reads only the experts that some row has chosen."""

    op = nodes.MixExperts.op
    x: Value
    routes: Value
    experts: Experts
    slots: Value | None
    weights: OffloadedWeights

    def compute(self, ops: Ops, tensors: Tensors) -> Tensor:
        experts, x = self.experts, tensors[self.x]
        chosen, route_weights = tensors[self.routes].chunk(2, dim=1)  # Each is [rows, chosen].
        local = chosen.long() - experts.first
        used = [index for index in local.unique().tolist() if 0 <= index < len(experts.downs)]
        pairs = [(experts.gates_and_ups[index], experts.downs[index]) for index in used]
        matrices = [matrix for pair in pairs for matrix in pair]
        pieces = [piece for matrix in matrices for piece in self.weights.pieces[matrix]]
        pager = self.weights.pager
        pager.cache.admit(pieces, may_evict=chosen.numel() <= experts.count)
        if used and len(pieces) == len(matrices) and not self.slots and pager.can_borrow_in_place(pieces):
            # One op does it all, for a mixture that has only these experts, and one more on some other rank.
            renumbered = torch.searchsorted(torch.tensor(used), local)
            renumbered[(local < 0) | (local >= len(experts.downs))] = len(used)
            routes = ops.from_torch(torch.cat([renumbered.to(route_weights), route_weights], dim=1))
            with pager.borrow_in_place(pieces):
                return ops.to_torch(ops.experts(ops.from_torch(x), routes, self._only(pairs, pieces)))
        self.weights.expect(matrices, experts.gates_and_ups[0])
        total = torch.zeros_like(x, dtype=torch.float32)
        for index, (gate_and_up, down) in zip(used, pairs, strict=True):
            rows, choices = (local == index).nonzero(as_tuple=True)
            own, slots = ops.from_torch(x[rows]), self.slots and ops.from_torch(tensors[self.slots][rows])
            both = self.weights.linear(ops, own, gate_and_up, experts.biases.get(gate_and_up))
            if slots:
                both = ops.adapt(both, own, slots, experts.sites_of(index)[0])
            inner = ops.gate(both, experts)
            result = self.weights.linear(ops, inner, down, experts.biases.get(down))
            if slots:
                result = ops.adapt(result, inner, slots, experts.sites_of(index)[1])
            total[rows] += ops.to_torch(result) * route_weights[rows, choices, None]
        return total.to(x.dtype)

    def _only(self, pairs: Sequence[tuple[Matrix, Matrix]], pieces: Sequence[Piece]) -> Experts:
        held = [piece.matrix for piece in pieces]
        biases = zip(held, map(self.experts.biases.get, chain.from_iterable(pairs)), strict=True)
        return replace(
            self.experts,
            gates_and_ups=held[::2],
            downs=held[1::2],
            first=0,
            elsewhere=1,
            biases={matrix: bias for matrix, bias in biases if bias},
        )

    def stubs(self) -> Sequence[Node]:
        ops = Tracer()
        gate_and_up, down = self.experts.gates_and_ups[0], self.experts.downs[0]
        ops.linear(ops.placeholder(self.x.width), self.weights.stub_of(gate_and_up), None)
        ops.linear(
            ops.gate(ops.placeholder(gate_and_up.outputs), self.experts), self.weights.stub_of(down), None
        )
        return ops.take_nodes()
