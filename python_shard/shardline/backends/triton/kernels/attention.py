"""Paged attention, causal or two-way, over a KV cache that is `[blocks * BLOCK_SIZE, KV heads, width]`.

It works through the items of `attention_plan.py`. Scores are kept in base 2, and a mass is the logarithm of
the sum of their powers (the log-sum-exp).
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.attention_plan import (
    COUNT,
    END_KEY,
    FIRST_KEY,
    FIRST_ROW,
    ITEM_FIELDS,
    ITEMS,
    JOINS,
    PARTIAL,
    SLOT,
    SPLIT,
    SPLITS,
    START,
    TILE,
)
from shardline.backends.triton.kernels.common import (
    MINUS_INFINITY,
    Number,
    Pointer,
    Several,
    Tile,
    dot,
    follow_last_kernel,
    from_fp8,
    narrow,
    tanh,
)
from shardline.backends.triton.kernels.integer_cache import code_halves, load_dequantized
from shardline.backends.triton.kernels.rotary import BLOCK_SIZE

LOG2_E = tl.constexpr(1.4426950408889634)
# This stands for no score yet. Minus infinity would give NaN when it is subtracted from itself.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def load_dims(rows: Tile, live: Tile, FIRST: tl.constexpr, END: tl.constexpr, TILE: tl.constexpr) -> Tile:
    column = FIRST + tl.arange(0, TILE)[None, :]
    if FIRST + TILE > END:
        values = tl.load(rows[:, None] + column, mask=live[:, None] & (column < END), other=0)
    else:
        values = tl.load(rows[:, None] + column, mask=live[:, None], other=0)
    return values


@triton.jit
def load_cached(
    rows: Tile,
    live: Tile,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    DIM: tl.constexpr,
    BITS: tl.constexpr,
    like: Tile,
    DTYPE: tl.constexpr,
) -> Tile:
    """Gives some of the `DIM` dimensions of keys or values, in a tile as wide as `like`."""
    if BITS is not None:
        values = narrow(load_dequantized(rows, live, FIRST, DIM, BITS, like.shape[1]), DTYPE)
    else:
        values = load_dims(rows, live, FIRST, END, like.shape[1])
        if values.dtype == tl.uint8:
            values = from_fp8(values, DTYPE)
    return values


@triton.constexpr_function
def stored_width(dim: int, bits: int | None) -> int:
    """Gives the elements of the cache that hold one head's key or value."""
    return dim if bits is None else int(code_halves(dim, bits)) + 1


@triton.jit
def attend_to_keys(
    state: Several,
    queries: Several,
    position: Tile,
    biases: Tile,
    keys: Several,
    first_key: Number,
    end_key: Number,
    scoring: Several,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FRONT_DIM: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    LATENT: tl.constexpr,
    CAPPED: tl.constexpr,
    CHUNKED: tl.constexpr,
    KEYS: tl.constexpr,
    PAGED: tl.constexpr,
    STAGES: tl.constexpr,
    MASKED: tl.constexpr,
) -> Several:
    """Runs the online softmax over these keys.

    Without `MASKED`, every row sees every key, and they are a whole number of tiles. Unless the keys are
    `PAGED`, `blocks` is the row of position 0. Loads that wait for the block table get only half the stages.
    """
    total, highest, mass = state
    front_q, back_q = queries
    cache, blocks, place_stride = keys
    scale, cap, window = scoring
    for first in tl.range(first_key, end_key, KEYS, num_stages=STAGES):
        key = first + tl.arange(0, KEYS)
        live = key < end_key if MASKED else tl.full([KEYS], 1, tl.int1)
        if PAGED:
            row = tl.load(blocks + key // BLOCK_SIZE, mask=live, other=0) * BLOCK_SIZE + key % BLOCK_SIZE
        else:
            row = blocks + key
        places = cache + row.to(tl.int64) * place_stride
        front = load_cached(places, live, 0, FRONT_DIM, KEY_DIM, KEY_BITS, front_q, front_q.dtype)
        scores = dot(front_q, tl.trans(front), tl.zeros([front_q.shape[0], KEYS], tl.float32))
        if FRONT_DIM < KEY_DIM:
            back = load_cached(places, live, FRONT_DIM, KEY_DIM, KEY_DIM, KEY_BITS, back_q, front.dtype)
            scores = dot(back_q, tl.trans(back), scores)
        if CAPPED:
            scores = tanh(scores * (scale / cap)) * (cap * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if biases is not None:
            scores += tl.load(biases[:, None] + key[None, :], mask=live[None, :], other=0.0) * LOG2_E
        if MASKED:
            age = position[:, None] - key[None, :]
            reach = position[:, None] % window + 1 if CHUNKED else window
            scores = tl.where(live[None, :] & (age >= 0) & (age < reach), scores, MINUS_INFINITY)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        rescale = tl.exp2(highest - higher)
        if LATENT:
            values = front
        else:
            places += stored_width(KEY_DIM, KEY_BITS)
            values = load_cached(places, live, 0, VALUE_DIM, VALUE_DIM, VALUE_BITS, total, front.dtype)
        total = dot(narrow(weights, values.dtype), values, total * rescale[:, None])
        highest, mass = higher, mass * rescale + tl.sum(weights, 1)
    return total, highest, mass


@triton.jit
def queries_of(item: Pointer, within: Tile, kv_head: Number, layout: Several, ROWS: tl.constexpr) -> Several:
    """For these rows of an item's tile, gives the token in its span, the head, and whether both exist."""
    heads, group, skipped = layout
    index = tl.load(item + TILE) * ROWS + within
    token = index // group
    head = kv_head * group + index % group - skipped
    return token, head, (token < tl.load(item + COUNT)) & (head >= 0) & (head < heads)


@triton.jit(
    do_not_specialize=["table_stride", "alibi_stride", "heads", "kv_heads", "group", "skipped", "window"]
)
def attend(
    out: Pointer,
    masses: Pointer,
    partials: Pointer,
    partial_masses: Pointer,
    q: Pointer,
    cache: Pointer,
    items: Pointer,
    totals: Pointer,
    block_tables: Pointer,
    alibi: Pointer,
    sinks: Pointer,
    ahead: Pointer,
    behind: Pointer,
    q_stride: Number,
    table_stride: Number,
    alibi_stride: Number,
    heads: Number,
    kv_heads: Number,
    group: Number,
    skipped: Number,
    window: Number,
    scale: Number,
    cap: Number,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FRONT_DIM: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    LATENT: tl.constexpr,
    CAPPED: tl.constexpr,
    CHUNKED: tl.constexpr,
    ALWAYS_MASKED: tl.constexpr,
    FRONT_TILE: tl.constexpr,
    BACK_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The programs take turns at the items, each with one KV head. `masses` is `[tokens, heads]`, if given.

    A key is multiplied as a front and a back, so that a size such as 80 or 576 is not padded to the next
    power of two. In a latent cache the front is also the value. Only an integer cache has `KEY_BITS`.

    Without `block_tables`, `cache` has a row for each of the step's tokens, and the result continues from
    what `out` and `masses` hold for the earlier keys. `ahead` and `behind` are `[tokens]`, as in `Scoring`.
    """
    if OVERLAP:
        follow_last_kernel()
    PAGED: tl.constexpr = block_tables is not None
    WIDTH: tl.constexpr = stored_width(KEY_DIM, KEY_BITS) + (
        0 if LATENT else stored_width(VALUE_DIM, VALUE_BITS)
    )
    turn = tl.program_id(0)
    turns = tl.load(totals + ITEMS) * kv_heads
    while turn < turns:
        item = items + turn // kv_heads * ITEM_FIELDS
        kv_head = turn % kv_heads
        token, head, live = queries_of(item, tl.arange(0, ROWS), kv_head, (heads, group, skipped), ROWS)
        start, first_row = tl.load(item + START), tl.load(item + FIRST_ROW)
        query_rows = q + (first_row + token).to(tl.int64) * q_stride + head * KEY_DIM
        front_q = load_dims(query_rows, live, 0, FRONT_DIM, FRONT_TILE)
        back_q = front_q
        if FRONT_DIM < KEY_DIM:
            back_q = load_dims(query_rows, live, FRONT_DIM, KEY_DIM, BACK_TILE)
        biases = None if alibi is None else alibi + tl.where(live, head, 0) * alibi_stride
        # This counts through all tokens' heads.
        query = ((first_row + token) * heads + head).to(tl.int64)

        total = tl.zeros([ROWS, VALUE_TILE], tl.float32)
        highest = tl.full([ROWS], LOWEST, tl.float32)
        mass = tl.zeros([ROWS], tl.float32)
        if PAGED:
            blocks = block_tables + tl.load(item + SLOT) * table_stride
        else:
            blocks = first_row - start
            total = load_dims(out + query * VALUE_DIM, live, 0, VALUE_DIM, VALUE_TILE).to(tl.float32)
            highest = tl.load(masses + query, live, LOWEST)
            mass += 1
        if sinks is not None:
            # It is one more key of the first split.
            has_sink = live & (head < tl.where(tl.load(item + SPLIT) == 0, heads, 0))
            highest = tl.where(has_sink, tl.load(sinks + head, has_sink, 0.0) * LOG2_E, highest)
            mass = has_sink.to(tl.float32)

        state = (total, highest, mass)
        queries = (front_q, back_q)
        keys = (cache + kv_head * WIDTH, blocks, kv_heads * WIDTH)
        position = start + token
        first_key, end_key = tl.load(item + FIRST_KEY), tl.load(item + END_KEY)
        if ahead is not None:
            # The plan is causal, so the last split takes the later keys too.
            later = tl.load(ahead + first_row + token, live, 0)
            position += later
            if tl.load(item + SPLIT) + 1 == tl.load(item + SPLITS):
                first_key = tl.minimum(first_key, end_key)
                end_key = tl.maximum(end_key, tl.max(tl.where(live, position, 0)) + 1)
            # The window is now counted from the last key that a query sees.
            if behind is not None:
                reach = tl.load(behind + first_row + token, live, 0) + 1 + later
                first_key = tl.maximum(first_key, tl.min(tl.where(live, position + 1 - reach, end_key)))
            else:
                reach = window + later
            scoring = (scale, cap, reach[:, None])
        else:
            scoring = (scale, cap, window)
        # fmt: off
        if not ALWAYS_MASKED:
            seen_by_all = tl.minimum(end_key, start + tl.load(item + TILE) * ROWS // group) - first_key
            first_masked = first_key + tl.maximum(seen_by_all, 0) // KEYS * KEYS
            state = attend_to_keys(
                state, queries, position, biases, keys, first_key, first_masked, scoring,
                KEY_DIM, VALUE_DIM, FRONT_DIM, KEY_BITS, VALUE_BITS,
                LATENT, CAPPED, CHUNKED, KEYS, PAGED, STAGES, False,
            )
            first_key = first_masked
        total, highest, mass = attend_to_keys(
            state, queries, position, biases, keys, first_key, end_key, scoring,
            KEY_DIM, VALUE_DIM, FRONT_DIM, KEY_BITS, VALUE_BITS,
            LATENT, CAPPED, CHUNKED, KEYS, PAGED, STAGES, True,
        )
        # fmt: on

        result = total / tl.where(mass == 0, 1.0, mass)[:, None]
        mass = tl.where(mass == 0, LOWEST, highest + tl.log2(mass))
        column = tl.arange(0, VALUE_TILE)[None, :]
        present = live[:, None] & (column < VALUE_DIM)
        if tl.load(item + SPLITS) > 1:
            own = (tl.load(item + PARTIAL) + tl.load(item + SPLIT)) * kv_heads + kv_head
            partial = own * ROWS + tl.arange(0, ROWS)
            tl.store(partials + partial[:, None] * VALUE_DIM + column, result, present)
            tl.store(partial_masses + partial, mass, live)
        else:
            tl.store(out + query[:, None] * VALUE_DIM + column, narrow(result, out.dtype.element_ty), present)
            if PAGED and masses is not None:
                tl.store(masses + query, mass, live)
        turn += tl.num_programs(0)


@triton.jit(do_not_specialize=["heads", "kv_heads", "group", "skipped"])
def join_splits(
    out: Pointer,
    masses: Pointer,
    partials: Pointer,
    partial_masses: Pointer,
    items: Pointer,
    joins: Pointer,
    totals: Pointer,
    heads: Number,
    kv_heads: Number,
    group: Number,
    skipped: Number,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
    SPLITS_AT_ONCE: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Weighs each split's result by its mass. The grid is tiles times KV heads, rows, and columns."""
    if OVERLAP:
        follow_last_kernel()
    if tl.program_id(0) >= tl.load(totals + JOINS) * kv_heads:
        return
    item = items + tl.load(joins + tl.program_id(0) // kv_heads) * ITEM_FIELDS
    kv_head = tl.program_id(0) % kv_heads
    within = tl.program_id(1) * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    token, head, live = queries_of(item, within, kv_head, (heads, group, skipped), ROWS)
    splits, first_partial = tl.load(item + SPLITS), tl.load(item + PARTIAL)

    total = tl.zeros([ROWS_AT_ONCE, COLUMNS], tl.float32)
    highest = tl.full([ROWS_AT_ONCE], LOWEST, tl.float32)
    mass = tl.zeros([ROWS_AT_ONCE], tl.float32)
    for first in range(0, splits, SPLITS_AT_ONCE):
        split = first + tl.arange(0, SPLITS_AT_ONCE)[None, :]
        partial = ((first_partial + split) * kv_heads + kv_head) * ROWS + within[:, None]
        exists = live[:, None] & (split < splits)
        own_masses = tl.load(partial_masses + partial, exists, MINUS_INFINITY)
        present = exists[:, :, None] & (column < VALUE_DIM)[None, None, :]
        results = tl.load(partials + partial[:, :, None] * VALUE_DIM + column[None, None, :], present, 0.0)
        higher = tl.maximum(highest, tl.max(own_masses, 1))
        weights = tl.exp2(own_masses - higher[:, None])
        rescale = tl.exp2(highest - higher)
        total = total * rescale[:, None] + tl.sum(results * weights[:, :, None], 1)
        mass = mass * rescale + tl.sum(weights, 1)
        highest = higher
    query = ((tl.load(item + FIRST_ROW) + token) * heads + head).to(tl.int64)
    result = narrow(total / mass[:, None], out.dtype.element_ty)
    tl.store(
        out + query[:, None] * VALUE_DIM + column[None, :],
        result,
        live[:, None] & (column < VALUE_DIM)[None, :],
    )
    if masses is not None:
        if tl.program_id(2) == 0:
            tl.store(masses + query, highest + tl.log2(mass), live)
