"""Launches the kernels of LoRA adapters."""

from typing import NamedTuple

from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.kernels import adapters
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import stride_of
from shardline.backends.triton.store import Store
from shardline.graph.attributes import AdapterSite

# These are a tile's rows, its ranks, its outputs and its inputs.
ROWS, RANKS, COLUMNS, DEPTH = 16, 16, 128, 64


class Pairs(NamedTuple):
    """Says that each row is a pair of a token and one of its experts."""

    routes: Tensor
    first_expert: int
    experts: int


class Adapters:
    def __init__(self, queue: Queue, store: Store) -> None:
        self._queue = queue
        self._store = store

    def after_matmul(
        self,
        y: Tensor | None,
        x: Tensor,
        slots: Tensor,
        site: AdapterSite,
        width: int,
        blank: float = 0.0,
        pairs: Pairs | None = None,
    ) -> Tensor:
        """With `pairs`, `slots` has a row for each token, and `x` for each token or each pair."""
        queue = self._queue
        directory, pool = self._store.vectors[site.directory], self._store.vectors[site.pool]
        like = x if y is None else y
        rows, inputs = len(like), x.shape[1]
        routes, first_expert, experts = pairs or (None, 0, 0)
        chosen = 0 if routes is None else routes.shape[1] // 2
        arrays = (x, slots, routes, directory, pool)
        strides = (x.stride(0), directory.stride(0), pool.stride(0))
        place = (site.number, first_expert, experts, rows // len(x))
        tile = {"ROWS": ROWS, "RANKS": RANKS, "DEPTH": DEPTH, "CHOSEN": chosen}

        rank_tiles = max(1, ceil_div(site.max_rank, RANKS))
        shrunk = queue.empty(rows, rank_tiles * RANKS, dtype=pool.dtype)
        queue.launch(
            adapters.shrink, (rows, rank_tiles), shrunk, *arrays, *strides, rows, inputs, *place, **tile
        )
        out = queue.empty(rows, width, dtype=like.dtype)
        queue.launch(
            adapters.expand,
            (rows, ceil_div(width, COLUMNS)),
            *(out, y, shrunk, *arrays, stride_of(y), shrunk.stride(0), *strides),
            *(rows, width, inputs, *place, float(blank)),
            COLUMNS=COLUMNS,
            **tile,
        )
        return out

    def after_look_up(self, y: Tensor, token_ids: Tensor, slots: Tensor, site: AdapterSite) -> Tensor:
        directory, pool = self._store.vectors[site.directory], self._store.vectors[site.pool]
        out, columns = self._queue.empty(*y.shape, dtype=y.dtype), 8 * COLUMNS
        self._queue.launch(
            adapters.adapt_embedding,
            (len(y), ceil_div(y.shape[1], columns)),
            *(out, y, token_ids, slots, directory, pool, directory.stride(0), pool.stride(0)),
            *(y.shape[1], site.number),
            COLUMNS=columns,
        )
        return out
