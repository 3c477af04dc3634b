"""Launches RoPE, the write to the KV cache, and paged attention."""

from collections.abc import Mapping

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import MAX_KEY_SPLITS, tile_of
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.kernels import attention
from shardline.backends.triton.kernels import rotary as rotary_kernels
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import stride_of
from shardline.graph.attributes import Alibi, Rotary, Scoring
from shardline.graph.cache import CacheSpec, LayerCache
from shardline.graph.inputs import StepInput
from shardline.graph.positions import follows_length
from shardline.weights.sharding import HeadShare

# A tensor core multiplies tiles of at least this size.
MIN_TILE = 16
NO_WINDOW = 1 << 30


class Attention:
    def __init__(
        self,
        queue: Queue,
        step: DeviceInputs,
        caches: Mapping[CacheSpec, Tensor],
        tables: Mapping[Rotary | Alibi, Tensor],
    ) -> None:
        self._queue = queue
        self._card = queue.card
        self._step = step
        self._caches = caches
        self._tables = tables

    def rotate(self, x: Tensor, rotary: Rotary, head_dim: int, first: int) -> Tensor:
        """Applies RoPE to `[tokens, heads * head_dim]`, from each head's `first` dimension on."""
        out = self._queue.empty(*x.shape, dtype=x.dtype)
        table = self._tables[rotary]
        heads = x.shape[1] // head_dim
        at_once, _ = self._card.row_tile(head_dim)
        self._queue.launch(
            rotary_kernels.rotate,
            (ceil_div(len(x) * heads, at_once),),
            *(out, x, self._step[StepInput.POSITIONS], table, x.stride(0), len(x), heads),
            DIM=head_dim,
            TILE=tile_of(head_dim),
            FIRST=first,
            PAIRS=table.shape[1] // 2,
            ADJACENT=rotary.adjacent,
            BY_ROW=follows_length(rotary),
            HEADS=at_once,
        )
        return out

    def write(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, rotary: Rotary | None) -> Tensor:
        """Writes `k` and `v`, each `[tokens, KV heads * dim]`, to the KV cache, and returns `q`.

        With `rotary`, RoPE is applied to `k` on its way, and to `q`, which is `[tokens, heads * key_dim]`.
        """
        step = self._step
        rows = len(q)
        heads = q.shape[1] // cache.key_dim
        front, back = (v, k) if cache.latent else (k, v)
        dims = [each.shape[1] // cache.heads for each in (front, back)]
        at_once, _ = self._card.row_tile(max(dims))
        kv_tiles = ceil_div(rows * cache.heads, at_once)
        block_tables = step.block_tables[cache.group]
        rotated = self._queue.empty(*q.shape, dtype=q.dtype) if rotary else q
        # Without a rotary no angle is read, but the kernel needs something to point at.
        table = self._tables[rotary] if rotary else q
        self._queue.launch(
            rotary_kernels.write_cache,
            (kv_tiles + (ceil_div(rows * heads, at_once) if rotary else 0),),
            *(self._cache(cache), rotated, q, front, back),
            *(step[StepInput.POSITIONS], step.slots, block_tables, table),
            *(*map(stride_of, (q, front, back, block_tables)), rows, heads, cache.heads, kv_tiles),
            FRONT=dims[0],
            BACK=dims[1],
            TILE=tile_of(max(dims)),
            PAIRS=table.shape[1] // 2 if rotary else 0,
            ADJACENT=rotary is not None and rotary.adjacent,
            BY_ROW=rotary is not None and follows_length(rotary),
            HEADS=at_once,
        )
        return rotated

    def attend(
        self, q: Tensor, cache: LayerCache, heads: HeadShare, scoring: Scoring, sinks: Tensor | None
    ) -> Tensor:
        """Takes `[tokens, heads * key_dim]`, and gives `[tokens, heads * value_dim]`.

        Prefill spans get one launch, and decode spans of one token get another.
        """
        out = self._queue.empty(len(q), len(heads.queries) * cache.value_dim, dtype=q.dtype)
        if self._step.span_count > self._step.single_spans:
            self._attend(out, q, cache, heads, scoring, sinks, one_token=False)
        if self._step.single_spans:
            self._attend(out, q, cache, heads, scoring, sinks, one_token=True)
        return out

    def _attend(
        self,
        out: Tensor,
        q: Tensor,
        cache: LayerCache,
        share: HeadShare,
        scoring: Scoring,
        sinks: Tensor | None,
        one_token: bool,
    ) -> None:
        queue, step, heads = self._queue, self._step, len(share.queries)
        # Of a group that several ranks share, only the local heads need rows.
        group, skipped = (heads, 0) if cache.heads == 1 else (share.group, share.skipped)
        tile = self._card.attention_tile(max(cache.key_dim, cache.value_dim), group, one_token, q.dtype)
        partials = masses = None
        if one_token:
            tiles = step.single_spans * ceil_div(group, tile.rows)
            splits = self._card.key_splits(tiles * cache.heads)
            partial_rows = step.single_spans * heads * splits if splits > 1 else 1
            partials = queue.empty(partial_rows, cache.value_dim, dtype=torch.float32)
            masses = queue.empty(partial_rows, 1, dtype=torch.float32)
        else:
            tiles = step.tokens * group // tile.rows + step.span_count - step.single_spans
            splits = 1
        whole_tile = max(MIN_TILE, tile_of(cache.key_dim + 1) // 2)
        front = cache.value_dim if cache.latent else min(cache.key_dim, whole_tile)
        block_tables = step.block_tables[cache.group]
        alibi = self._tables[scoring.alibi] if scoring.alibi else None
        queue.launch(
            attention.attend,
            (tiles * cache.heads, splits),
            *(out, partials, masses, q, self._cache(cache), step.spans, block_tables, alibi, sinks),
            *(*map(stride_of, (q, block_tables, alibi)), step.single_spans, step.span_count),
            *(heads, cache.heads, group, skipped, min(cache.group.window or NO_WINDOW, NO_WINDOW), splits),
            *(float(scoring.scale), float(scoring.cap)),
            KEY_DIM=cache.key_dim,
            VALUE_DIM=cache.value_dim,
            FRONT_DIM=front,
            LATENT=cache.latent,
            CAPPED=bool(scoring.cap),
            WINDOWED=bool(cache.group.window),
            ONE_TOKEN=one_token,
            FRONT_TILE=tile_of(front, MIN_TILE),
            BACK_TILE=tile_of(cache.key_dim - front, MIN_TILE),
            VALUE_TILE=tile_of(cache.value_dim, MIN_TILE),
            ROWS=tile.rows,
            KEYS=tile.keys,
            **tile.options,
        )
        if splits > 1:
            at_once = self._card.stretch
            columns = min(128, tile_of(cache.value_dim))
            queue.launch(
                attention.join_splits,
                (step.single_spans, ceil_div(heads, at_once), ceil_div(cache.value_dim, columns)),
                *(out, partials, masses, step.spans, heads, splits),
                VALUE_DIM=cache.value_dim,
                HEADS=at_once,
                SPLITS=MAX_KEY_SPLITS,
                COLUMNS=columns,
            )

    def _cache(self, cache: LayerCache) -> Tensor:
        """The kernels convert FP8 themselves, so they need no card that has it."""
        kept = self._caches[cache]
        return kept.view(torch.uint8) if kept.dtype.itemsize == 1 else kept
