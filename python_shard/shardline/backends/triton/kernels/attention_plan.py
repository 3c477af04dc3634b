"""Cuts a step's attention into items of like size, on the device, so that one CUDA graph serves any lengths.

A span is one sequence's tokens in a step. A tile's rows count through a span's tokens and, within each token,
the query heads of one KV head. An item is one tile with one run of its keys. A tile with far more keys than
the others is split into several items (split-K, as in flash decoding), whose results are joined afterwards.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import (
    Number,
    Pointer,
    Several,
    Tile,
    follow_last_kernel,
)

# These are the fields of a row of `spans`.
SLOT, START, COUNT, FIRST_ROW, FIELDS = map(tl.constexpr, range(5))
# These are the fields of `span_counts`. The spans of one token come first.
SINGLE_SPANS, ALL_SPANS = map(tl.constexpr, range(2))
# An item starts with its span's fields. A tile's splits have the rows of `partials` from `PARTIAL` on.
TILE, FIRST_KEY, END_KEY, SPLIT, SPLITS, PARTIAL, ITEM_FIELDS = map(tl.constexpr, range(4, 11))
# These are the fields of `totals`.
ITEMS, JOINS = map(tl.constexpr, range(2))
# A plan covers all keys, those that earlier steps cached, or those of the span's own tokens.
ALL_KEYS, EARLIER_KEYS, OWN_KEYS = map(tl.constexpr, range(3))
MAX_SPLITS = tl.constexpr(64)


@triton.jit
def measure(span: Tile, live: Tile, settings: Several, ROWS: tl.constexpr, COVERS: tl.constexpr) -> Several:
    """Gives each span's tiles, and the most keys that one of them sees. Another plan's spans have none."""
    group, window, min_count, max_count = settings
    start = tl.load(span + START, live, 0)
    count = tl.load(span + COUNT, live, 0)
    count = tl.where((count >= min_count) & (count <= max_count), count, 0)
    if COVERS == EARLIER_KEYS:
        keys = start
    elif COVERS == OWN_KEYS:
        keys = count
    else:
        keys = tl.minimum(start + count, window + tl.minimum(count, ROWS))
    return (count * group + ROWS - 1) // ROWS, keys


@triton.jit
def splits_of(keys: Tile, share: Number) -> Tile:
    return tl.minimum(tl.maximum((keys + share - 1) // share, 1), MAX_SPLITS)


@triton.jit(do_not_specialize=["group", "window", "min_count", "max_count", "spare", "min_share"])
def plan_attention(
    items: Pointer,
    joins: Pointer,
    totals: Pointer,
    spans: Pointer,
    span_counts: Pointer,
    group: Number,
    window: Number,
    min_count: Number,
    max_count: Number,
    spare: Number,
    min_share: Number,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    COVERS: tl.constexpr,
    SPANS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program writes `AT_ONCE` items. `joins` gets the first item of each tile that is split.

    An item takes a `spare`th of all the work, or less. So splitting adds at most `spare` items, at most
    `spare` tiles are split, and their splits number at most twice that.
    """
    if OVERLAP:
        follow_last_kernel()
    settings = (group, window, min_count, max_count)
    index = tl.arange(0, SPANS)
    tiles, keys = measure(
        spans + index * FIELDS, index < tl.load(span_counts + ALL_SPANS), settings, ROWS, COVERS
    )
    work = tl.sum(tiles.to(tl.int64) * keys)
    share = tl.minimum(tl.maximum((work + spare - 1) // spare, min_share), 1 << 30).to(tl.int32)
    splits = splits_of(keys, share)
    item_counts = tiles * splits
    join_counts = tl.where(splits > 1, tiles, 0)
    all_items = tl.sum(item_counts)
    tl.store(totals + ITEMS, all_items, mask=tl.program_id(0) == 0)
    tl.store(totals + JOINS, tl.sum(join_counts), mask=tl.program_id(0) == 0)

    item = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    live = item < all_items
    # `[items, spans]`: whether all of the span's items come before this one.
    passed = tl.cumsum(item_counts, 0)[None, :] <= item[:, None]
    span = spans + tl.max(tl.where(passed, index[None, :] + 1, 0), 1) * FIELDS
    within = item - tl.sum(tl.where(passed, item_counts[None, :], 0), 1)
    first_join = tl.sum(tl.where(passed, join_counts[None, :], 0), 1)
    first_partial = tl.sum(tl.where(passed, (join_counts * splits)[None, :], 0), 1)

    own_tiles, own_keys = measure(span, live, settings, ROWS, COVERS)
    own_splits = splits_of(own_keys, share)
    split = within % own_splits
    # A prompt's last tiles have the most keys, so they go first.
    tile = own_tiles - 1 - within // own_splits
    start = tl.load(span + START, live, 0)
    count = tl.load(span + COUNT, live, 0)
    first_key = tl.maximum(start + tile * ROWS // group + 1 - window, 0)
    end_key = start + tl.minimum(count, (tile * ROWS + ROWS - 1) // group + 1)
    if COVERS == EARLIER_KEYS:
        end_key = start
    elif COVERS == OWN_KEYS:
        first_key = start
    run = (end_key - first_key + own_splits * KEYS - 1) // (own_splits * KEYS) * KEYS
    first_key += split * run

    record = items + item * ITEM_FIELDS
    for field in tl.static_range(FIELDS):
        tl.store(record + field, tl.load(span + field, live, 0), live)
    tl.store(record + TILE, tile, live)
    tl.store(record + FIRST_KEY, first_key, live)
    tl.store(record + END_KEY, tl.minimum(end_key, first_key + run), live)
    tl.store(record + SPLIT, split, live)
    tl.store(record + SPLITS, own_splits, live)
    tl.store(record + PARTIAL, first_partial + within - split, live)
    tl.store(joins + first_join + within // own_splits, item, live & (own_splits > 1) & (split == 0))
