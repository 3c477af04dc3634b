"""Launches sparse attention's ops."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.attention import MIN_TILE
from shardline.backends.triton.attention_plans import NO_LIMIT
from shardline.backends.triton.card import MAX_INDEX_MERITS, tile_of
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.kernels import sparse
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import Rowwise, stride_of
from shardline.graph.cache import CacheSpec, EntryCache
from shardline.graph.execution import Tensors
from shardline.graph.inputs import StepInput
from shardline.graph.nodes import AttendSparse, Pool, SelectEntries


class SparseAttention:
    def __init__(
        self, queue: Queue, step: DeviceInputs, caches: Mapping[CacheSpec, Tensor], dtype: torch.dtype
    ) -> None:
        self._queue = queue
        self._card = queue.card
        self._step = step
        self._caches = caches
        self._dtype = dtype

    def pool(self, node: Pool, x: Tensor, biases: Tensor | None) -> Tensor:
        cache, block_tables = self._store(x, node.earlier)
        out = self._queue.empty(len(x), node.out.width, dtype=x.dtype)
        columns = min(tile_of(node.out.width), 128 * self._card.stretch)
        self._queue.launch(
            sparse.pool,
            (len(x), ceil_div(node.out.width, columns)),
            *(out, cache, biases, *self._places, block_tables, block_tables.stride(0)),
            DIM=node.out.width,
            RATIO=node.ratio,
            HALVES=node.halves,
            MEMBERS=min(tile_of(node.halves * node.ratio), 16),
            COLUMNS=columns,
        )
        return out

    def select(self, node: SelectEntries, q: Tensor, weights: Tensor | None, k: Tensor) -> Tensor:
        """Only the device knows how many entries a token has, so each has room for a context's merits."""
        queue, spec = self._queue, node.cache
        cache, block_tables = self._store(k, spec)
        q = Rowwise(queue).cast(q, self._dtype)
        out = queue.empty(len(q), node.out.width, dtype=torch.float32)
        entries = max(1, self._step.capacity.positions // spec.ratio)
        merits = queue.empty(min(len(q), max(1, MAX_INDEX_MERITS // entries)), entries, dtype=torch.float32)
        heads, is_small = q.shape[1] // spec.width, q.dtype == torch.float32 or self._card.safe_tiles
        at_once = (16 if is_small else 64) * self._card.stretch
        together = min(self._card.stretch**2, 64)
        for first in range(0, len(q), len(merits)):
            rows = min(len(merits), len(q) - first)
            turns = min(ceil_div(self._card.attention_programs(short=True), rows), ceil_div(entries, at_once))
            queue.launch(
                sparse.score_entries,
                (rows, turns),
                *(merits, q, weights, cache, *self._places, block_tables),
                *(*map(stride_of, (merits, q, weights, block_tables)), first, node.count),
                HEADS=heads,
                DIM=spec.width,
                RATIO=spec.ratio,
                HEADS_TILE=tile_of(heads, MIN_TILE),
                DIM_TILE=tile_of(spec.width, MIN_TILE),
                ENTRIES=at_once,
                num_stages=1 if is_small else 2,
            )
            queue.launch(
                sparse.choose_entries,
                (ceil_div(rows, together),),
                *(out, merits, *self._places, merits.stride(0), first, rows, node.count),
                RATIO=spec.ratio,
                EACH=spec.ratio if node.as_tokens else 1,
                ROWS=together,
                ENTRIES=2048 // together,
                num_warps=16,
                maxnreg=128,
            )
        return out

    def attend(self, node: AttendSparse, tensors: Tensors, sinks: Tensor | None) -> Tensor:
        q, selected = Rowwise(self._queue).cast(tensors[node.q], self._dtype), tensors.optional(node.selected)
        sources: list[object] = []
        for new, spec in node.writes:
            sources += (*self._store(tensors[new], spec), spec.group.window or NO_LIMIT)
        heads, kv_heads = len(node.heads.queries), len(node.heads.key_values)
        key_dim, value_dim = q.shape[1] // heads, node.out.width // heads
        # Of a group of heads that several ranks share, only the local ones need rows.
        group, skipped = (heads, 0) if kv_heads == 1 else (node.heads.group, node.heads.skipped)
        tile = self._card.attention_tile(key_dim, min(group, MIN_TILE), True, q.dtype, is_integer=False)
        out = self._queue.empty(len(q), node.out.width, dtype=q.dtype)
        self._queue.launch(
            sparse.attend_sparse,
            (len(q), kv_heads, ceil_div(group, tile.rows)),
            *(out, q, selected, sinks, *self._places, *[*sources, None, None, 0][:6]),
            *(q.stride(0), self._step.block_tables[node.cache.group].stride(0), stride_of(selected)),
            *(heads, group, skipped, float(node.scoring.scale)),
            WIDTH=node.cache.width,
            KEY_DIM=key_dim,
            VALUE_DIM=value_dim,
            VALUES_AT=0 if node.latent else kv_heads * key_dim,
            RATIO=node.cache.ratio,
            SECOND_RATIO=node.second_cache.ratio if node.second_cache else 1,
            VALUE_TILE=tile_of(value_dim, MIN_TILE),
            BACK_TILE=tile_of(key_dim - value_dim, MIN_TILE),
            HEADS=tile.rows,
            ENTRIES=tile.keys,
            **tile.options | {"num_stages": min(tile.stages, 2)},
        )
        return out

    @property
    def _places(self) -> tuple[Tensor, Tensor]:
        return self._step[StepInput.POSITIONS], self._step.slots

    def _store(self, new: Tensor, spec: EntryCache) -> tuple[Tensor, Tensor]:
        """Writes each row that completes an entry.

        Gives the cache, with FP8 as bytes, and its block tables.
        """
        cache, block_tables = self._caches[spec], self._step.block_tables[spec.group]
        cache = cache.view(torch.uint8) if cache.dtype.itemsize == 1 else cache
        rows, columns = self._card.row_tile(spec.width)
        self._queue.launch(
            sparse.store_entries,
            (ceil_div(len(new), rows), ceil_div(spec.width, columns)),
            *(cache, new, *self._places, block_tables, new.stride(0), block_tables.stride(0), *new.shape),
            RATIO=spec.ratio,
            ROWS=rows,
            COLUMNS=columns,
        )
        return cache, block_tables
