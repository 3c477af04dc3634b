"""Chooses how a matmul is computed, by its weights and its number of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import (
    FEW_ROWS,
    MAX_PACKED_ROWS,
    MAX_SPLITS,
    MAX_UNQUANTIZED_ROWS,
    MatmulTile,
    tile_of,
)
from shardline.backends.triton.kernels import experts as expert_kernels
from shardline.backends.triton.kernels import matmuls, packed
from shardline.backends.triton.matrices import DeviceSubmatrix, ExpertSubmatrices, Kind
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import Rowwise
from shardline.weights.packed import GROUP

# This bounds the dense copy that a matmul of many rows makes of packed weights.
MAX_DEQUANTIZED_WEIGHTS = 1 << 26


@dataclass(frozen=True)
class Members:
    """A step's pairs of a token and an expert, sorted by expert."""

    routes: Tensor
    first_expert: int
    lists: Tensor
    counts: Tensor

    @property
    def chosen(self) -> int:
        return self.routes.shape[1] // 2

    @property
    def pairs(self) -> int:
        return len(self.routes) * self.chosen


class Matmuls:
    def __init__(self, queue: Queue, dtype: torch.dtype) -> None:
        self._queue = queue
        self._card = queue.card
        self._dtype = dtype
        self._rowwise = Rowwise(queue)
        # Only a matmul with fewer tiles than this is split.
        max_tiles = MAX_SPLITS * self._card.multiprocessors
        self.arrivals = torch.zeros(max_tiles, dtype=torch.int32, device=queue.device)

    def quantizes_to_fp8(self, kind: Kind, rows: int) -> bool:
        return (
            kind.is_fp8
            and self._card.has_fp8
            and self._dtype != torch.float32
            and rows > MAX_UNQUANTIZED_ROWS
        )

    def linear(self, out: Tensor, x: Tensor, submatrix: DeviceSubmatrix, bias: Tensor | None) -> None:
        """Multiplies `x`, `[rows, inputs]`, into `out`, `[rows, outputs]`."""
        kind, rows = submatrix.kind, len(x)
        if kind.coding is None and rows > FEW_ROWS:
            self._call_torch(out, self._rowwise.cast(x, kind.dtype), submatrix.weights.T, bias)
        elif kind.coding and rows > MAX_PACKED_ROWS and not self.quantizes_to_fp8(kind, rows):
            self._multiply_dequantized(out, x, submatrix, bias)
        else:
            self._multiply(out, self._arranged(x, submatrix), submatrix, bias, rows)

    def by_head(self, x: Tensor, submatrix: DeviceSubmatrix, heads: int) -> Tensor:
        """Takes `[rows, heads * (inputs + kept)]`, and gives `[rows, heads * (outputs + kept)]`."""
        kind, rows = submatrix.kind, len(x)
        outputs = kind.outputs // heads
        kept = x.shape[1] // heads - kind.inputs
        out = self._queue.empty(rows, heads * (outputs + kept), dtype=x.dtype)
        tile = self._card.matmul_tile(rows, outputs, False, kind.dtype)
        self._queue.launch(
            matmuls.matmul_by_head,
            (ceil_div(rows, tile.rows), ceil_div(outputs, tile.outputs), heads),
            *(out, x, submatrix.weights, out.stride(0), x.stride(0), rows, outputs, kind.inputs, kept),
            **_settings(tile),
        )
        return out

    def embed(self, indexes: Tensor, submatrix: DeviceSubmatrix, first: int) -> Tensor:
        """Gives `[indexes, inputs]`. The table holds the rows from `first` on, and any other gives zeros."""
        kind = submatrix.kind
        rows = len(indexes)
        at_once = 16 * self._card.stretch
        if kind.coding is None:
            return self._rowwise.take_rows(submatrix.weights, indexes, first)
        out = self._queue.empty(rows, kind.inputs, dtype=self._dtype)
        self._queue.launch(
            packed.embed_packed,
            (ceil_div(rows, at_once), submatrix.runs),
            *(out, indexes, submatrix.weights, submatrix.starts, submatrix.sources, submatrix.table),
            *(out.stride(0), rows, first, kind.outputs, submatrix.lines),
            ROWS=at_once,
            **kind.settings,
        )
        return out

    def sort_by_expert(self, routes: Tensor, first: int, experts: int) -> Members:
        """Takes `[rows, 2 * chosen]`, and lists the pairs of each of the local experts from `first` on."""
        rows, chosen = len(routes), routes.shape[1] // 2
        lists = self._queue.empty(experts, rows, dtype=torch.int32)
        counts = self._queue.empty(experts, dtype=torch.int32)
        self._queue.launch(
            expert_kernels.list_members,
            (experts,),
            *(lists, counts, routes, rows, first),
            CHOSEN=chosen,
            CHOSEN_TILE=tile_of(chosen),
            ROWS=256,
        )
        return Members(routes, first, lists, counts)

    def for_pairs(
        self, x: Tensor, groups: Sequence[ExpertSubmatrices], members: Members, all_experts: int
    ) -> Tensor:
        """Multiplies each pair by its expert, and gives `[pairs, outputs]`.

        `x` is `[tokens, inputs]` or `[pairs, inputs]`. `all_experts` counts those of other ranks too.
        """
        outputs = max(group.first.kind.first + group.first.kind.outputs for group in groups)
        out = self._queue.empty(members.pairs, outputs, dtype=x.dtype)
        # Experts are not chosen evenly, so a tile takes more rows than the mean.
        likely = min(len(members.routes), ceil_div(2 * members.pairs, all_experts))
        for group in groups:
            kind = group.first.kind
            arranged = self._arranged_by_expert(x, group, members) if kind.arranged else x
            columns = out.narrow(1, kind.first, kind.outputs)
            self._multiply(columns, arranged, group.first, group.biases, min(likely, 128), (group, members))
        return out

    def mix(self, results: Tensor, members: Members) -> Tensor:
        """Takes `[pairs, width]`, and gives each token's weighted sum, `[tokens, width]`."""
        rows, width = len(members.routes), results.shape[1]
        out = self._queue.empty(rows, width, dtype=results.dtype)
        self._rowwise.launch(
            expert_kernels.mix,
            out,
            *(results, members.routes, rows, width, members.first_expert, len(members.counts)),
            CHOSEN=members.chosen,
        )
        return out

    def _multiply(
        self,
        out: Tensor,
        x: Tensor,
        submatrix: DeviceSubmatrix,
        bias: Tensor | None,
        rows_together: int,
        grouped: tuple[ExpertSubmatrices, Members] | None = None,
    ) -> None:
        kind, rows = submatrix.kind, len(x)
        x_scales = None
        if self.quantizes_to_fp8(kind, rows_together):
            x, x_scales = self.quantize_to_fp8(x, kind.run)
        operands = x.dtype if kind.coding else kind.dtype
        tile = self._card.matmul_tile(
            rows_together, kind.outputs, bool(kind.coding), operands, kind.is_intricate
        )
        runs = submatrix.runs if kind.coding else ceil_div(kind.inputs, tile.run)
        row_tiles = ceil_div(len(out), tile.rows)
        output_tiles = ceil_div(kind.outputs, tile.outputs)
        lists: tuple[Tensor | None, ...] = (None, None, None)
        experts = 1
        if grouped:
            group, members = grouped
            lists = (group.places, members.lists, members.counts)
            experts, rows = members.lists.shape
            row_tiles = min(len(out), row_tiles + experts - 1)
        splits = self._card.splits(row_tiles * output_tiles, tile, runs)
        # This is given even when unused, so that one compiled kernel serves with and without a split.
        partial_floats = row_tiles * output_tiles * splits * tile.rows * tile.outputs if splits > 1 else 1
        partials = self._queue.empty(partial_floats, dtype=torch.float32) if tile.resident else None
        self._queue.launch(
            matmuls.matmul,
            (row_tiles, output_tiles, splits),
            *(out, x, x_scales, submatrix.weights, submatrix.starts, submatrix.table),
            *(bias, partials, self.arrivals, *lists),
            *(out.stride(0), x.stride(0), rows, kind.outputs, kind.inputs, runs, submatrix.lines, splits),
            *(experts, len(out) // len(x)),
            STAGES=tile.stages,
            EXPERTS=tile_of(experts),
            **_settings(tile) | kind.settings,
        )

    def _multiply_dequantized(
        self, out: Tensor, x: Tensor, submatrix: DeviceSubmatrix, bias: Tensor | None
    ) -> None:
        kind = submatrix.kind
        slabs = ceil_div(kind.outputs * kind.inputs, MAX_DEQUANTIZED_WEIGHTS)
        step = ceil_div(kind.outputs, slabs * GROUP) * GROUP
        dense = self._queue.empty(kind.inputs, step, dtype=x.dtype)
        for first in range(0, kind.outputs, step):
            slab = slice(first, min(first + step, kind.outputs))
            self._queue.launch(
                packed.dequantize,
                (ceil_div(slab.stop - first, GROUP), submatrix.runs),
                *(dense, submatrix.weights, submatrix.starts, submatrix.sources, submatrix.table),
                *(step, first // GROUP, kind.outputs, submatrix.lines),
                OUTPUTS=GROUP,
                num_warps=8,
                **kind.settings,
            )
            self._call_torch(
                out[:, slab], x, dense[:, : slab.stop - first], None if bias is None else bias[slab]
            )

    def _call_torch(self, out: Tensor, x: Tensor, transposed: Tensor, bias: Tensor | None) -> None:
        if bias is None:
            self._queue.call(torch.mm, x, transposed, out=out)
        else:
            self._queue.call(torch.addmm, self._rowwise.cast(bias[None], x.dtype)[0], x, transposed, out=out)

    def _arranged(self, x: Tensor, submatrix: DeviceSubmatrix) -> Tensor:
        if submatrix.sources is None:
            return x
        out = self._queue.empty(len(x), len(submatrix.sources), dtype=x.dtype)
        self._rowwise.launch(packed.arrange, out, x, submatrix.sources, x.stride(0), *out.shape)
        return out

    def _arranged_by_expert(self, x: Tensor, group: ExpertSubmatrices, members: Members) -> Tensor:
        run = group.first.kind.run
        out = self._queue.empty(members.pairs, group.max_runs * run, dtype=x.dtype)
        self._rowwise.launch(
            expert_kernels.arrange_pairs,
            out,
            *(x, members.routes, group.first.sources, group.places, x.stride(0), *out.shape),
            *(members.first_expert, len(members.counts), members.chosen, members.pairs // len(x)),
            RUN=run,
        )
        return out

    def quantize_to_fp8(self, x: Tensor, run: int) -> tuple[Tensor, Tensor]:
        """With one scale for a whole row, perplexity would move by more than the 0.5% that we allow."""
        runs = x.shape[1] // run
        at_once, _ = self._card.row_tile(run, 2048)
        out = self._queue.empty(*x.shape, dtype=torch.uint8)
        scales = self._queue.empty(len(x), runs, dtype=torch.float32)
        grid = (ceil_div(scales.numel(), at_once),)
        self._queue.launch(
            packed.quantize_to_fp8, grid, out, scales, x, x.stride(0), len(x), runs, at_once, run
        )
        return out, scales


def _settings(tile: MatmulTile) -> dict[str, object]:
    sizes = {"ROWS": tile.rows, "OUTPUTS": tile.outputs, "RUN": tile.run}
    return {**sizes, **tile.options}
