"""Paged attention, causal, over a KV cache that is `[blocks * BLOCK_SIZE, KV heads, width]`.

A span is one sequence's tokens in a step. A tile's rows count through a span's tokens and, within each token,
the query heads of one KV head, so keys are read once for the whole group. Scores are kept in base 2.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import (
    MINUS_INFINITY,
    Number,
    Pointer,
    Several,
    Tile,
    dot,
    follow_last_kernel,
    narrow,
    small_fp8,
    tanh,
)
from shardline.backends.triton.kernels.rotary import BLOCK_SIZE

# These are the fields of a row of `spans`. A span that only pads a batch starts at -1, and so sees no key.
SLOT, START, COUNT, FIRST_ROW, FIELDS = map(tl.constexpr, range(5))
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
    rows: Tile, live: Tile, FIRST: tl.constexpr, END: tl.constexpr, TILE: tl.constexpr, DTYPE: tl.constexpr
) -> Tile:
    values = load_dims(rows, live, FIRST, END, TILE)
    if values.dtype == tl.uint8:
        values = narrow(small_fp8(values.to(tl.int32)) * 256, DTYPE)
    return values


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
    LATENT: tl.constexpr,
    CAPPED: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> Several:
    """Runs the online softmax over these keys.

    Without `MASKED`, every row sees every key, and they are a whole number of tiles.
    """
    total, highest, mass = state
    front_q, back_q = queries
    cache, blocks, place_stride = keys
    scale, cap, window = scoring
    for first in range(first_key, end_key, KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < end_key if MASKED else tl.full([KEYS], 1, tl.int1)
        block = tl.load(blocks + key // BLOCK_SIZE, mask=live, other=0)
        places = cache + (block * BLOCK_SIZE + key % BLOCK_SIZE).to(tl.int64) * place_stride
        front = load_cached(places, live, 0, FRONT_DIM, front_q.shape[1], front_q.dtype)
        scores = dot(front_q, tl.trans(front), tl.zeros([front_q.shape[0], KEYS], tl.float32))
        if FRONT_DIM < KEY_DIM:
            scores = dot(
                back_q,
                tl.trans(load_cached(places, live, FRONT_DIM, KEY_DIM, back_q.shape[1], front.dtype)),
                scores,
            )
        if CAPPED:
            scores = tanh(scores * (scale / cap)) * (cap * LOG2_E)
        else:
            scores *= scale * LOG2_E
        if biases is not None:
            scores += tl.load(biases[:, None] + key[None, :], mask=live[None, :], other=0.0) * LOG2_E
        if MASKED:
            age = position[:, None] - key[None, :]
            scores = tl.where(live[None, :] & (age >= 0) & (age < window), scores, MINUS_INFINITY)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        rescale = tl.exp2(highest - higher)
        values = (
            front
            if LATENT
            else load_cached(places, live, KEY_DIM, KEY_DIM + VALUE_DIM, total.shape[1], front.dtype)
        )
        total = dot(narrow(weights, values.dtype), values, total * rescale[:, None])
        highest, mass = higher, mass * rescale + tl.sum(weights, 1)
    return total, highest, mass


@triton.jit(
    do_not_specialize=[
        *("table_stride", "alibi_stride", "first_span", "end_span", "heads", "kv_heads", "group", "skipped"),
        *("window", "splits"),
    ]
)
def attend(
    out: Pointer,
    partials: Pointer,
    partial_masses: Pointer,
    q: Pointer,
    cache: Pointer,
    spans: Pointer,
    block_tables: Pointer,
    alibi: Pointer,
    sinks: Pointer,
    q_stride: Number,
    table_stride: Number,
    alibi_stride: Number,
    first_span: Number,
    end_span: Number,
    heads: Number,
    kv_heads: Number,
    group: Number,
    skipped: Number,
    window: Number,
    splits: Number,
    scale: Number,
    cap: Number,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FRONT_DIM: tl.constexpr,
    LATENT: tl.constexpr,
    CAPPED: tl.constexpr,
    WINDOWED: tl.constexpr,
    ONE_TOKEN: tl.constexpr,
    FRONT_TILE: tl.constexpr,
    BACK_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is tiles times KV heads, and splits of the keys (split-K, as in flash decoding).

    A key is multiplied as a front and a back, so that a size such as 80 or 576 is not padded to the next
    power of two. In a latent cache the front is also the value.
    """
    if OVERLAP:
        follow_last_kernel()
    # A prompt's last tiles have the most keys, so they go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // kv_heads, program % kv_heads
    if ONE_TOKEN:
        tiles_a_span = (group + ROWS - 1) // ROWS
        span = spans + tile // tiles_a_span * FIELDS
        tile = tile % tiles_a_span
    else:
        # Span `n` has the tiles from `first row * group // ROWS + n` on, which leaves each enough of them.
        low, high = first_span, end_span
        while high - low > 1:
            middle = (low + high) // 2
            reached = (
                tl.load(spans + middle * FIELDS + FIRST_ROW) * group // ROWS + middle - first_span <= tile
            )
            low = tl.where(reached, middle, low)
            high = tl.where(reached, high, middle)
        span = spans + low * FIELDS
        tile -= tl.load(span + FIRST_ROW) * group // ROWS + low - first_span
    start, count = tl.load(span + START), tl.load(span + COUNT)
    if (tile < 0) | (tile * ROWS >= count * group):
        return

    index = tile * ROWS + tl.arange(0, ROWS)
    token = index // group
    head = kv_head * group + index % group - skipped
    live = (token < count) & (head >= 0) & (head < heads)
    row = (tl.load(span + FIRST_ROW) + token).to(tl.int64)
    query_rows = q + row * q_stride + head * KEY_DIM
    front_q = load_dims(query_rows, live, 0, FRONT_DIM, FRONT_TILE)
    back_q = load_dims(query_rows, live, FRONT_DIM, KEY_DIM, BACK_TILE) if FRONT_DIM < KEY_DIM else front_q
    biases = None if alibi is None else alibi + tl.where(live, head, 0) * alibi_stride

    earliest = start + tile * ROWS // group
    first_key = tl.maximum(earliest + 1 - window, 0) if WINDOWED else start * 0
    end_key = start + tl.minimum(count, (tile * ROWS + ROWS - 1) // group + 1)
    if ONE_TOKEN:
        share = (end_key - first_key + splits * KEYS - 1) // (splits * KEYS) * KEYS
        first_key += tl.program_id(1) * share
        end_key = tl.minimum(end_key, first_key + share)

    WIDTH: tl.constexpr = KEY_DIM if LATENT else KEY_DIM + VALUE_DIM
    keys = (cache + kv_head * WIDTH, block_tables + tl.load(span + SLOT) * table_stride, kv_heads * WIDTH)
    queries = (front_q, back_q)
    position = start + token
    scoring = (scale, cap, window)
    highest = tl.full([ROWS], LOWEST, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        # It is one more key of the first split.
        has_sink = live & (head < tl.where(tl.program_id(1) == 0, heads, 0))
        highest = tl.where(has_sink, tl.load(sinks + head, has_sink, 0.0) * LOG2_E, highest)
        mass = has_sink.to(tl.float32)
    state = (tl.zeros([ROWS, VALUE_TILE], tl.float32), highest, mass)
    # fmt: off
    if not ONE_TOKEN and not WINDOWED:
        first_key = earliest // KEYS * KEYS
        state = attend_to_keys(
            state, queries, position, biases, keys, 0, first_key, scoring,
            KEY_DIM, VALUE_DIM, FRONT_DIM, LATENT, CAPPED, KEYS, False,
        )
    total, highest, mass = attend_to_keys(
        state, queries, position, biases, keys, first_key, end_key, scoring,
        KEY_DIM, VALUE_DIM, FRONT_DIM, LATENT, CAPPED, KEYS, True,
    )
    # fmt: on

    result = total / tl.where(mass == 0, 1.0, mass)[:, None]
    column = tl.arange(0, VALUE_TILE)[None, :]
    present = live[:, None] & (column < VALUE_DIM)
    if ONE_TOKEN:
        if splits > 1:
            partial = ((program // kv_heads // tiles_a_span) * heads + head) * splits + tl.program_id(1)
            tl.store(partials + partial[:, None] * VALUE_DIM + column, result, mask=present)
            tl.store(
                partial_masses + partial, tl.where(mass == 0, LOWEST, highest + tl.log2(mass)), mask=live
            )
            return
    places = out + (row * heads + head)[:, None] * VALUE_DIM + column
    tl.store(places, narrow(result, out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["heads", "splits"])
def join_splits(
    out: Pointer,
    partials: Pointer,
    partial_masses: Pointer,
    spans: Pointer,
    heads: Number,
    splits: Number,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Weighs each split's result by its mass. The grid is spans, tiles of heads, and tiles of columns."""
    if OVERLAP:
        follow_last_kernel()
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    split = tl.arange(0, SPLITS)[None, :]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    partial = (tl.program_id(0) * heads + head) * splits + split
    live = (head < heads) & (split < splits)
    masses = tl.load(partial_masses + partial, live, LOWEST)
    present = live[:, :, None] & (column < VALUE_DIM)[None, None, :]
    results = tl.load(partials + partial[:, :, None] * VALUE_DIM + column[None, None, :], present, 0.0)
    weights = tl.exp2(masses - tl.max(masses, 1)[:, None])
    result = tl.sum(results * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    row = tl.load(spans + tl.program_id(0) * FIELDS + FIRST_ROW).to(tl.int64)
    places = out + (row * heads + head) * VALUE_DIM + column[None, :]
    tl.store(places, narrow(result, out.dtype.element_ty), (head < heads) & (column < VALUE_DIM)[None, :])
