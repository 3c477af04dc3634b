"""Launches the kernels that treat each row by itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import tile_of
from shardline.backends.triton.kernels import experts, rowwise
from shardline.backends.triton.queue import Queue
from shardline.graph.attributes import Activation, Clamped, Routing, Temperature


def stride_of(x: Tensor | None) -> int:
    """A vector serves every row."""
    return x.stride(0) if x is not None and x.dim() == 2 else 0


class Rowwise:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._card = queue, queue.card

    def launch(self, kernel: Any, out: Tensor, *arguments: object, **settings: object) -> None:
        """Covers `out` with tiles of `ROWS` and `COLUMNS`."""
        rows, columns = self._card.row_tile(out.shape[1])
        grid = (ceil_div(len(out), rows), ceil_div(out.shape[1], columns))
        self._queue.launch(kernel, grid, out, *arguments, ROWS=rows, COLUMNS=columns, **settings)

    def take_rows(self, x: Tensor, indexes: Tensor, first: int = 0) -> Tensor:
        """Gives `[indexes, width]`. `x` holds the rows from `first` on, and any other gives zeros."""
        out = self._queue.empty(len(indexes), x.shape[1], dtype=x.dtype)
        self.launch(rowwise.take_rows, out, x, indexes, x.stride(0), *out.shape, first, len(x))
        return out

    def combine(
        self,
        x: Tensor,
        function: Activation | None = None,
        number: float = 1.0,
        times: Tensor | None = None,
        plus: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Gives `function(x) * number * times + plus`, all `[rows, width]`. `times` may be a vector."""
        like = times if times is not None and times.dim() == 2 else x
        out = self._queue.empty(*like.shape, dtype=like.dtype) if out is None else out
        gate = function if isinstance(function, Clamped) else None
        self.launch(
            rowwise.elementwise,
            out,
            *(x, times, plus, *map(stride_of, (out, x, times, plus)), *like.shape, float(number)),
            FUNCTION="clamped" if gate else function,
            SLOPE=gate.slope if gate else None,
            LIMIT=gate.limit if gate else None,
            OFFSET=gate.offset if gate else None,
            LONE_COLUMN=x.shape[1] < like.shape[1],
        )
        return out

    def scale_by_position(self, x: Tensor, positions: Tensor, how: Temperature) -> Tensor:
        out = self._queue.empty(*x.shape, dtype=x.dtype)
        numbers = (x.stride(0), *x.shape, float(how.growth), how.period, how.shift)
        self.launch(rowwise.scale_by_position, out, x, positions, *numbers)
        return out

    def clamp(self, x: Tensor, bounds: Tensor) -> Tensor:
        out = self._queue.empty(*x.shape, dtype=x.dtype)
        self.launch(rowwise.clamp, out, x, bounds, x.stride(0), *x.shape)
        return out

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._queue.empty(len(parts[0]), sum(widths), dtype=parts[0].dtype)
        for part, columns in zip(parts, out.split(widths, dim=1), strict=True):
            self.combine(part, out=columns)
        return out

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if x.dtype == dtype else self.combine(x, out=self._queue.empty(*x.shape, dtype=dtype))

    def norm(
        self, x: Tensor, plus: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
    ) -> tuple[Tensor, Tensor]:
        """Gives `x + plus` and its norm, both `[rows, heads * len(weight)]`.

        Each head is normed by itself.
        """
        out = self._queue.empty(*x.shape, dtype=x.dtype)
        width = len(weight)
        sums = None if plus is None else self._queue.empty(*x.shape, dtype=x.dtype)
        stretches, columns = out.numel() // width, tile_of(width)
        rows, _ = self._card.row_tile(width)
        self._queue.launch(
            rowwise.norm,
            (ceil_div(stretches, rows),),
            *(out, sums, x, plus, weight, bias, x.stride(0), stride_of(plus)),
            *(stretches, x.shape[1] // width, width, float(epsilon)),
            ROWS=rows,
            COLUMNS=columns,
            num_warps=min(16, max(4, columns // 512)),
        )
        return x if sums is None else sums, out

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None, factors: Tensor | None) -> Tensor:
        """Takes `[rows, experts]`, and gives `[rows, 2 * chosen]`: the top-k experts, then their weights."""
        out = self._queue.empty(len(logits), 2 * routing.chosen, dtype=torch.float32)
        members = logits.shape[1] // routing.groups
        rows = self._card.stretch**2
        self._queue.launch(
            experts.route,
            (ceil_div(len(out), rows),),
            *(out, logits, bias, factors, logits.stride(0), len(out), float(routing.factor)),
            CHOSEN=routing.chosen,
            NORMALIZE=routing.normalize,
            SCORES=routing.scores.name,
            GROUPS=routing.groups,
            GROUPS_KEPT=routing.groups_kept,
            RANKED_BY=routing.ranked_by,
            MEMBERS=members,
            ROWS=rows,
            GROUPS_TILE=tile_of(routing.groups),
            MEMBERS_TILE=tile_of(members),
            CHOSEN_TILE=tile_of(routing.chosen),
            # One warp reduces without shared memory.
            num_warps=1,
        )
        return out

    def route_by_token(self, logits: Tensor, routing: Routing, table: Tensor, token_ids: Tensor) -> Tensor:
        out = self._queue.empty(len(logits), 2 * routing.chosen, dtype=torch.float32)
        self._queue.launch(
            experts.route_by_token,
            (len(out),),
            *(out, logits, table, token_ids, logits.stride(0), float(routing.factor)),
            CHOSEN=routing.chosen,
            NORMALIZE=routing.normalize,
            SCORES=routing.scores.name,
            EXPERTS=logits.shape[1],
            EXPERTS_TILE=tile_of(logits.shape[1]),
            CHOSEN_TILE=tile_of(routing.chosen),
        )
        return out
