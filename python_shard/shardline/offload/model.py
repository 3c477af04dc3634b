"""A model whose offloaded matrices are borrowed from the pager, piece by piece, as its ops reach them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, cycle, islice, takewhile
from typing import Any, Literal

import torch
from torch import Tensor

from shardline.graph.interface import Backend, Experts, Ops, Rows
from shardline.graph.trace import Recorder, Trace, matrices_of
from shardline.models.loader import ServedModel
from shardline.offload.pager import Pager, Piece
from shardline.offload.pieces import SLOTS
from shardline.offload.store import Files
from shardline.offload.stubs import Specimen
from shardline.offload.tables import StoredTable
from shardline.weights.handles import Matrix, Vector


class OffloadedModel:
    def __init__(
        self,
        model: ServedModel,
        trace: Trace,
        pager: Pager,
        pieces: Mapping[Matrix, Sequence[Piece]],
        tables: Mapping[Matrix, StoredTable],
        files: Files,
        compute_dtype: torch.dtype,
    ) -> None:
        """`pieces` has every offloaded matrix. A table that is only looked up has none."""
        self._model, self.pager, self.pieces = model, pager, pieces
        self.tables = tables
        self._files = files
        self.compute_dtype = compute_dtype
        self.vocabulary = model.vocabulary
        self.context = model.context
        self.context_is_fixed = model.context_is_fixed
        users = [node for node in trace.nodes if node.op != "embed" and matrices_of(node)]
        # Which experts a step needs is known only when it reaches them, so reading ahead stops there.
        turns: list[Sequence[Piece | None]] = [
            [None] if node.op == "experts" else pieces[matrices_of(node)[0]]
            for node in users
            if matrices_of(node)[0] in pieces
        ]
        firsts = [matrices_of(node)[0] for node in users if matrices_of(node)[0] in pieces]
        self.following: dict[Matrix, list[Piece]] = {}
        for index, matrix in enumerate(firsts):
            later = chain.from_iterable(islice(cycle(turns), index + 1, None))
            self.following[matrix] = [each for each in takewhile(bool, islice(later, SLOTS)) if each]

    def hidden(self, ops: Ops) -> Rows:
        if type(ops) is Recorder:
            # This keeps the step from being replayed.
            ops.from_torch(torch.empty(0, 1), picked=False)
            return self._model.hidden(ops)
        hidden = self._model.hidden(_Borrowing(ops, self))
        self._files.check_unchanged()
        return hidden

    def logits(self, ops: Ops, hidden: Rows) -> Rows:
        logits = self._model.logits(ops if type(ops) is Recorder else _Borrowing(ops, self), hidden)
        self._files.check_unchanged()
        return logits

    @contextmanager
    def specimen(self, backend: Backend) -> Iterator[ServedModel]:
        """For a self-test, which wants its matrices resident."""
        specimen = Specimen(self._model, self.pieces)
        with specimen.loaded(backend):
            yield specimen


class _Borrowing:
    """`Ops` that give the same results as the back end's own, to which they leave all that is resident."""

    def __init__(self, ops: Ops, model: OffloadedModel) -> None:
        self._ops = ops
        self._model = model
        self._pieces = model.pieces
        self._pager = model.pager

    def __getattr__(self, op: str) -> Any:
        return getattr(self._ops, op)

    def embed(self, table: Matrix, first: int, by: Literal["token", "position"]) -> Rows:
        if table not in self._pieces:
            return self._ops.embed(table, first, by)
        indexes = self._ops.to_torch(by)
        rows = self._model.tables[table].look_up(indexes.cpu() - first, self._model.compute_dtype)
        return self._ops.from_torch(rows.to(indexes.device), picked=False)

    def linear(self, x: Rows, matrix: Matrix, bias: Vector | None) -> Rows:
        if matrix not in self._pieces:
            return self._ops.linear(x, matrix, bias)
        self._pager.expect([*self._pieces[matrix], *self._model.following[matrix]])
        return self._product(x, matrix, bias)

    def linear_by_head(self, x: Rows, matrix: Matrix) -> Rows:
        if matrix not in self._pieces:
            return self._ops.linear_by_head(x, matrix)
        self._pager.expect([*self._pieces[matrix], *self._model.following[matrix]])
        with self._pager.borrow() as whole:
            return self._ops.linear_by_head(x, whole)

    def experts(self, x: Rows, routes: Rows, experts: Experts) -> Rows:
        ops, first = self._ops, experts.gates_and_ups[0]
        if first not in self._pieces:
            return ops.experts(x, routes, experts)
        tokens = ops.to_torch(x)
        (chosen, weights) = ops.to_torch(routes).chunk(2, dim=1)
        places = chosen.long() - experts.first
        used = [place for place in places.unique().tolist() if 0 <= place < len(experts.downs)]
        pairs = [(experts.gates_and_ups[place], experts.downs[place]) for place in used]
        pieces = [piece for pair in pairs for matrix in pair for piece in self._pieces[matrix]]
        self._pager.expect([*pieces, *self._model.following[first]])
        total = torch.zeros_like(tokens, dtype=torch.float32)
        for place, (ups, down) in zip(used, pairs, strict=True):
            rows, ranks = (places == place).nonzero(as_tuple=True)
            both = self._product(ops.from_torch(tokens[rows], picked=False), ups, experts.biases.get(ups))
            gate, up = ops.columns(both, [down.inputs] * 2)
            result = self._product(ops.activate(gate, experts.activation, up), down, experts.biases.get(down))
            total[rows] += ops.to_torch(result) * weights[rows, ranks, None]
        return ops.from_torch(total.to(tokens.dtype), picked=False)

    def _product(self, x: Rows, matrix: Matrix, bias: Vector | None = None) -> Rows:
        ops = self._ops
        if len(self._pieces[matrix]) == 1:
            with self._pager.borrow() as whole:
                return ops.linear(x, whole, bias)
        out: Tensor | None = None
        done = 0
        while done < matrix.outputs:
            with self._pager.borrow() as piece:
                part = ops.to_torch(ops.linear(x, piece, None))
            out = part.new_empty(len(part), matrix.outputs) if out is None else out
            out[:, done : done + piece.outputs] = part
            done += piece.outputs
        assert out is not None
        return ops.from_torch(out if bias is None else out.add_(ops.to_torch(bias)), picked=False)
