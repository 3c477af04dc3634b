"""Launches RoPE, the write to the KV cache, and paged attention."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.attention_plans import NO_LIMIT, Plan, Plans, PlanSettings
from shardline.backends.triton.card import AttentionTile, tile_of
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.kernels import attention, integer_cache
from shardline.backends.triton.kernels import rotary as rotary_kernels
from shardline.backends.triton.kernels.attention_plan import ALL_KEYS, OWN_KEYS
from shardline.backends.triton.queue import Queue
from shardline.backends.triton.rowwise import stride_of
from shardline.graph.attributes import Rotary, Scoring
from shardline.graph.cache import CODE_GROUP, CacheSpec, LayerCache
from shardline.graph.inputs import StepInput
from shardline.graph.nodes import Rotate
from shardline.graph.positions import Table, is_by_row
from shardline.weights.sharding import HeadShare

# A tensor core multiplies tiles of at least this size.
MIN_TILE = 16
# A prompt's keys are not split into fewer than so many tiles of them, since its partial results are large.
MIN_PROMPT_KEY_TILES = 4


class Operands(NamedTuple):
    """One layer's attention in one step."""

    # `[tokens, heads * value_dim]`.
    out: Tensor
    # `[tokens, heads * key_dim]`.
    q: Tensor
    # `[rows, KV heads, width]`: the KV cache, which `cache` describes.
    keys: Tensor
    cache: LayerCache
    heads: HeadShare
    scoring: Scoring
    sinks: Tensor | None = None
    # `[tokens, heads]`: each query's log-sum-exp, where the keys are attended to in two parts.
    masses: Tensor | None = None

    @property
    def group(self) -> int:
        """Of a group of heads that several ranks share, only the local ones need rows."""
        return len(self.heads.queries) if self.cache.heads == 1 else self.heads.group

    @property
    def skipped(self) -> int:
        return 0 if self.cache.heads == 1 else self.heads.skipped


class Attention:
    def __init__(
        self,
        queue: Queue,
        step: DeviceInputs,
        caches: Mapping[CacheSpec, Tensor],
        tables: Mapping[Table, Tensor],
    ) -> None:
        self._queue = queue
        self._card = queue.card
        self._step = step
        self._caches = caches
        self._tables = tables
        self._plans = Plans(queue, step)

    def rotate(self, node: Rotate, x: Tensor) -> Tensor:
        rotary, head_dim = node.rotary, node.head_dim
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
            FIRST=node.first,
            PAIRS=table.shape[1] // 2,
            ADJACENT=rotary.adjacent,
            BY_ROW=is_by_row(rotary),
            SHIFT=node.shift,
            BACKWARDS=node.backwards,
            HEADS=at_once,
        )
        return out

    def write(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, rotary: Rotary | None) -> Tensor:
        """Writes `k` and `v`, each `[tokens, KV heads * dim]`, to the KV cache, and returns `q`.

        With `rotary`, RoPE is applied to `k` on its way, and to `q`, which is `[tokens, heads * key_dim]`.
        """
        if cache.code_bits:
            assert rotary is None
            self._write_quantized(k, v, cache)
            return q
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
            BY_ROW=rotary is not None and is_by_row(rotary),
            HEADS=at_once,
        )
        return rotated

    def invert_hadamard(self, x: Tensor, head_dim: int) -> Tensor:
        """Takes `[tokens, heads * head_dim]`: the queries for an integer cache, or the result from one."""
        out = self._queue.empty(*x.shape, dtype=x.dtype)
        heads = x.shape[1] // head_dim
        at_once, _ = self._card.row_tile(head_dim)
        self._queue.launch(
            integer_cache.invert_hadamard,
            (ceil_div(len(x) * heads, at_once),),
            *(out, x, x.stride(0), len(x), heads),
            DIM=head_dim,
            TILE=tile_of(head_dim),
            HEADS=at_once,
        )
        return out

    def _write_quantized(self, k: Tensor, v: Tensor, cache: LayerCache) -> None:
        assert cache.code_bits
        step, block_tables = self._step, self._step.block_tables[cache.group]
        tile = tile_of(max(cache.key_dim, cache.value_dim), CODE_GROUP)
        at_once, _ = self._card.row_tile(tile)
        self._queue.launch(
            integer_cache.write_integer_cache,
            (ceil_div(len(k) * cache.heads, at_once),),
            *(self._cache(cache), k, v, step[StepInput.POSITIONS], step.slots, block_tables),
            *(*map(stride_of, (k, v, block_tables)), len(k), cache.heads),
            KEY_DIM=cache.key_dim,
            VALUE_DIM=cache.value_dim,
            KEY_BITS=cache.code_bits.keys,
            VALUE_BITS=cache.code_bits.values,
            TILE=tile,
            HEADS=at_once,
        )

    def operands(
        self, q: Tensor, cache: LayerCache, heads: HeadShare, scoring: Scoring, sinks: Tensor | None
    ) -> Operands:
        out = self._queue.empty(len(q), len(heads.queries) * cache.value_dim, dtype=q.dtype)
        return Operands(out, q, self._cache(cache), cache, heads, scoring, sinks)

    def max_short_count(self, operands: Operands) -> int:
        """A short span has no more tokens than fit in the tiles that one token needs."""
        return max(1, self._tile(operands, short=True).rows // operands.group)

    def attend_short(self, operands: Operands) -> None:
        """Serves the short spans: decode tokens, and a few draft tokens."""
        counts = range(1, self.max_short_count(operands) + 1)
        self._attend(operands, self._tile(operands, short=True), counts, ALL_KEYS.value)

    def attend_long(self, operands: Operands, min_count: int, covers: int = ALL_KEYS.value) -> None:
        """Serves the spans of at least `min_count` tokens."""
        self._attend(operands, self._tile(operands, short=False), range(min_count, NO_LIMIT), covers)

    def _tile(self, operands: Operands, short: bool) -> AttentionTile:
        width = max(operands.cache.key_dim, operands.cache.value_dim)
        is_integer = operands.cache.code_bits is not None
        return self._card.attention_tile(width, operands.group, short, operands.q.dtype, is_integer)

    def _attend(self, operands: Operands, tile: AttentionTile, counts: range, covers: int) -> None:
        queue, step = self._queue, self._step
        cache, scoring = operands.cache, operands.scoring
        short = counts.start == 1
        paged = covers != OWN_KEYS.value
        window = min(cache.group.window or NO_LIMIT, NO_LIMIT)
        spare = ceil_div(self._card.attention_programs(short), cache.heads)
        min_share = tile.keys * (1 if short else MIN_PROMPT_KEY_TILES)
        splits = paged and not self._card.safe_tiles and min(step.capacity.positions, window) > min_share
        settings = PlanSettings(
            tile, operands.group, window, counts, covers, spare, min_share if splits else NO_LIMIT
        )
        plan = self._plans.of(settings)
        partial_rows = 2 * spare * cache.heads * tile.rows if splits else 1
        partials = queue.empty(partial_rows, cache.value_dim, dtype=torch.float32)
        partial_masses = queue.empty(partial_rows, dtype=torch.float32)

        whole_tile = max(MIN_TILE, tile_of(cache.key_dim + 1) // 2)
        front = cache.value_dim if cache.latent else min(cache.key_dim, whole_tile)
        key_bits, value_bits = cache.code_bits or (None, None)
        block_tables = step.block_tables[cache.group] if paged else None
        alibi = self._tables[scoring.alibi] if scoring.alibi else None
        reaches = [step[name] if name else None for name in (scoring.ahead, scoring.behind)]
        layout = (len(operands.heads.queries), cache.heads, operands.group, operands.skipped)
        queue.launch(
            attention.attend,
            (settings.likely_items(step) * cache.heads,),
            *(operands.out, operands.masses, partials, partial_masses, operands.q, operands.keys),
            *(plan.items, plan.totals, block_tables, alibi, operands.sinks, *reaches),
            *(*map(stride_of, (operands.q, block_tables, alibi)), *layout, window),
            *(float(scoring.scale), float(scoring.cap)),
            KEY_DIM=cache.key_dim,
            VALUE_DIM=cache.value_dim,
            FRONT_DIM=front,
            KEY_BITS=key_bits,
            VALUE_BITS=value_bits,
            LATENT=cache.latent,
            CAPPED=bool(scoring.cap),
            CHUNKED=scoring.chunked,
            ALWAYS_MASKED=short or bool(cache.group.window or scoring.behind),
            FRONT_TILE=tile_of(front, MIN_TILE),
            BACK_TILE=tile_of(cache.key_dim - front, MIN_TILE),
            VALUE_TILE=tile_of(cache.value_dim, MIN_TILE),
            ROWS=tile.rows,
            KEYS=tile.keys,
            STAGES=tile.stages,
            **tile.options,
        )
        if splits:
            self._join(operands, plan, tile, (partials, partial_masses), layout)

    def _join(
        self,
        operands: Operands,
        plan: Plan,
        tile: AttentionTile,
        partials: tuple[Tensor, Tensor],
        layout: tuple[int, ...],
    ) -> None:
        value_dim = operands.cache.value_dim
        at_once = min(tile.rows, tile.rows // 4 * self._card.stretch)
        columns = min(128, tile_of(value_dim))
        self._queue.launch(
            attention.join_splits,
            (len(plan.joins) * operands.cache.heads, tile.rows // at_once, ceil_div(value_dim, columns)),
            *(operands.out, operands.masses, *partials, plan.items, plan.joins, plan.totals, *layout),
            VALUE_DIM=value_dim,
            ROWS=tile.rows,
            ROWS_AT_ONCE=at_once,
            SPLITS_AT_ONCE=max(2, 64 // at_once),
            COLUMNS=columns,
            maxnreg=255,
        )

    def _cache(self, cache: LayerCache) -> Tensor:
        """The kernels convert FP8 themselves, so they need no card that has it."""
        kept = self._caches[cache]
        if cache.code_bits:
            return kept.view(torch.int16)
        return kept.view(torch.uint8) if kept.dtype.itemsize == 1 else kept
