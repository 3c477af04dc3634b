"""Sparse attention's ops, which `graph/nodes.py` defines, over caches that are `[blocks * entries, width]`.

Each token has entries of its own, so a program has one token, and a matmul's rows are its heads. A token that
only pads the step has a negative slot, and sees no entry.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.attention import LOG2_E, LOWEST, load_cached, load_dims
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
)
from shardline.backends.triton.kernels.rotary import BLOCK_SIZE


@triton.jit
def cache_rows(blocks: Tile, entry: Tile, live: Tile, RATIO: tl.constexpr) -> Tile:
    """`blocks` points to a sequence's block table."""
    last_token = (entry + 1) * RATIO - 1
    block = tl.load(blocks + last_token // BLOCK_SIZE, live, 0).to(tl.int64)
    return block * ((BLOCK_SIZE + RATIO - 1) // RATIO) + last_token % BLOCK_SIZE // RATIO


@triton.jit
def tokens_seen(positions: Pointer, slots: Pointer, row: Tile, live: Tile) -> Several:
    """Gives each row's slot, and how many tokens its sequence has up to it."""
    slot = tl.load(slots + row, live, -1)
    return slot, tl.where(slot >= 0, tl.load(positions + row, live, 0) + 1, 0)


@triton.jit(do_not_specialize=["table_stride", "rows"])
def store_entries(
    cache: Pointer,
    new: Pointer,
    positions: Pointer,
    slots: Pointer,
    block_tables: Pointer,
    new_stride: Number,
    table_stride: Number,
    rows: Number,
    width: Number,
    RATIO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot, seen = tokens_seen(positions, slots, row, row < rows)
    completes = (seen > 0) & (seen % RATIO == 0)
    place = cache_rows(block_tables + slot * table_stride, seen // RATIO - 1, completes, RATIO)
    present = completes & (column < width)
    values = tl.load(new + row * new_stride + column, present, 0.0).to(tl.float32)
    tl.store(cache + place * width + column, narrow(values, cache.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["table_stride"])
def pool(
    out: Pointer,
    cache: Pointer,
    biases: Pointer,
    positions: Pointer,
    slots: Pointer,
    block_tables: Pointer,
    table_stride: Number,
    DIM: tl.constexpr,
    RATIO: tl.constexpr,
    HALVES: tl.constexpr,
    MEMBERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is tokens, and tiles of columns. It takes `MEMBERS` of a group's tokens at a time."""
    if OVERLAP:
        follow_last_kernel()
    WIDTH: tl.constexpr = HALVES * DIM * (1 if biases is None else 2)
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    slot, seen = tokens_seen(positions, slots, row, row >= 0)
    end = tl.where(seen % RATIO == 0, seen, 0)
    total, mass = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    highest = tl.full([COLUMNS], LOWEST, tl.float32)
    for first in range(tl.maximum(end - HALVES * RATIO, 0), end, MEMBERS):
        token = first + tl.arange(0, MEMBERS)[:, None]
        present = (token < end) & (column[None, :] < DIM)
        # The group before this one gives its first half, and this one its last.
        within = tl.where(token < end - RATIO, 0, (HALVES - 1) * DIM) + column[None, :]
        places = (
            cache + cache_rows(block_tables + slot * table_stride, token, token < end, 1) * WIDTH + within
        )
        gates = tl.zeros([MEMBERS, COLUMNS], tl.float32)
        if biases is not None:
            gates = tl.load(places + HALVES * DIM, present, 0.0).to(tl.float32)
            gates += tl.load(biases + token % RATIO * (HALVES * DIM) + within, present, 0.0)
        gates = tl.where(present, gates, MINUS_INFINITY)
        higher = tl.maximum(highest, tl.max(gates, 0))
        weights, rescale = tl.exp(gates - higher[None, :]), tl.exp(highest - higher)
        total = total * rescale + tl.sum(weights * tl.load(places, present, 0.0).to(tl.float32), 0)
        highest, mass = higher, mass * rescale + tl.sum(weights, 0)
    result = narrow(total / tl.where(mass == 0, 1.0, mass), out.dtype.element_ty)
    tl.store(out + row.to(tl.int64) * DIM + column, result, column < DIM)


@triton.jit(do_not_specialize=["table_stride", "merits_stride", "first_row", "count"])
def score_entries(
    merits: Pointer,
    q: Pointer,
    weights: Pointer,
    cache: Pointer,
    positions: Pointer,
    slots: Pointer,
    block_tables: Pointer,
    merits_stride: Number,
    q_stride: Number,
    weights_stride: Number,
    table_stride: Number,
    first_row: Number,
    count: Number,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    RATIO: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    DIM_TILE: tl.constexpr,
    ENTRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is the tokens from `first_row` on, and programs that take turns at a token's entries.

    A token that has no more than `count` entries needs no merits.
    """
    if OVERLAP:
        follow_last_kernel()
    row, head = (first_row + tl.program_id(0)).to(tl.int64), tl.arange(0, HEADS_TILE)
    slot, seen = tokens_seen(positions, slots, row, row >= 0)
    end = tl.where(seen // RATIO > count, seen // RATIO, 0)
    queries = load_dims(q + row * q_stride + head * DIM, head < HEADS, 0, DIM, DIM_TILE)
    factors = tl.full([HEADS_TILE], 1.0, tl.float32)
    if weights is not None:
        factors = tl.load(weights + row * weights_stride + head, head < HEADS, 0.0).to(tl.float32)
    for first in range(tl.program_id(1) * ENTRIES, end, tl.num_programs(1) * ENTRIES):
        entry = first + tl.arange(0, ENTRIES)
        places = cache + cache_rows(block_tables + slot * table_stride, entry, entry < end, RATIO) * DIM
        keys = load_dims(places, entry < end, 0, DIM, DIM_TILE)
        if keys.dtype == tl.uint8:
            keys = from_fp8(keys, queries.dtype)
        scores = dot(queries, tl.trans(keys), tl.zeros([HEADS_TILE, ENTRIES], tl.float32))
        merit = tl.sum(tl.maximum(scores, 0.0) * factors[:, None], 0)
        tl.store(merits + tl.program_id(0).to(tl.int64) * merits_stride + entry, merit, entry < end)


@triton.jit
def ranks_of(places: Tile, live: Tile) -> Tile:
    """Gives integers in the order of the floats, with one zero."""
    merit = tl.load(places, live, 0.0)
    bits = tl.where(merit == 0, 0, merit.to(tl.int32, bitcast=True))
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["merits_stride", "first_row", "rows", "count"])
def choose_entries(
    out: Pointer,
    merits: Pointer,
    positions: Pointer,
    slots: Pointer,
    merits_stride: Number,
    first_row: Number,
    rows: Number,
    count: Number,
    RATIO: tl.constexpr,
    EACH: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Finds the least merit that is chosen, bit by bit, and then lists the entries in order.

    An entry is listed as `EACH` numbers: its own, or those of its tokens.
    """
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    within = tl.arange(0, ENTRIES)[None, :]
    _, seen = tokens_seen(positions, slots, first_row + row, row < rows)
    complete = seen // RATIO
    scored = tl.where(complete > count, complete, 0)
    own_merits = merits + row * merits_stride + within
    least = tl.full([ROWS, 1], -(1 << 31), tl.int32)
    # So many entries have more than the least merit: as many as reach the last bound that was too high.
    better = tl.zeros([ROWS, 1], tl.int32)
    longest = tl.max(scored)
    for turn in range(tl.where(longest > 0, 32, 0)):
        bound = least ^ (tl.full([ROWS, 1], 1, tl.int32) << (31 - turn))
        reaching = tl.zeros([ROWS, ENTRIES], tl.int32)
        for first in range(0, longest, ENTRIES):
            live = first + within < scored
            reaching += (live & (ranks_of(own_merits + first, live) >= bound)).to(tl.int32)
        reached = tl.sum(reaching, 1, keep_dims=True)
        least = tl.where(reached >= count, bound, least)
        better = tl.where(reached >= count, better, reached)

    width = (count + 1) * EACH - 1
    lists = out + (first_row + row) * width
    listed, ties_left = tl.zeros([ROWS, 1], tl.int32), count - better
    for first in range(0, tl.max(complete), ENTRIES):
        entry = first + within
        rank = ranks_of(own_merits + first, entry < scored)
        ties = ((entry < scored) & (rank == least)).to(tl.int32)
        is_kept_tie = (ties > 0) & (tl.cumsum(ties, 1) <= ties_left)
        chosen = ((entry < complete) & ((scored == 0) | (rank > least) | is_kept_tie)).to(tl.int32)
        place = (listed + tl.cumsum(chosen, 1) - 1) * EACH
        for token in range(EACH):
            tl.store(lists + place + token, (entry * EACH + token).to(tl.float32), chosen > 0)
        listed += tl.sum(chosen, 1, keep_dims=True)
        ties_left -= tl.sum(ties, 1, keep_dims=True)
    for first in range(0, width, ENTRIES):
        spare = first + within - listed * EACH
        number = tl.where(spare < seen % EACH, complete * EACH + spare, -1).to(tl.float32)
        tl.store(lists + first + within, number, (row < rows) & (spare >= 0) & (first + within < width))


@triton.jit
def attend_to_entries(
    state: Several,
    queries: Several,
    source: Several,
    selected: Pointer,
    places_listed: Number,
    token: Several,
    WIDTH: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES_AT: tl.constexpr,
    RATIO: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> Several:
    """Runs the online softmax over one cache's entries, in base 2."""
    total, highest, mass = state
    front_q, back_q = queries
    cache, blocks, window = source
    seen, scale = token
    FRONT_DIM: tl.constexpr = KEY_DIM if VALUES_AT > 0 else VALUE_DIM
    oldest, complete = tl.maximum(seen - window, 0) // RATIO, seen // RATIO
    # A list has its entries first, and never more than there are.
    end = complete - oldest if selected is None else tl.minimum(places_listed, complete)
    for first in range(0, end, ENTRIES):
        index = first + tl.arange(0, ENTRIES)
        if selected is None:
            entry = oldest + index
        else:
            entry = tl.load(selected + index, index < end, -1.0).to(tl.int32)
        live = (entry >= oldest) & (entry < complete)
        places = cache + cache_rows(blocks, entry, live, RATIO) * WIDTH
        front = load_cached(places, live, 0, FRONT_DIM, KEY_DIM, None, front_q, front_q.dtype)
        scores = dot(front_q, tl.trans(front), tl.zeros([front_q.shape[0], ENTRIES], tl.float32))
        if FRONT_DIM < KEY_DIM:
            back = load_cached(places, live, FRONT_DIM, KEY_DIM, KEY_DIM, None, back_q, front.dtype)
            scores = dot(back_q, tl.trans(back), scores)
        scores = tl.where(live[None, :], scores * (scale * LOG2_E), MINUS_INFINITY)
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        values = front
        if VALUES_AT > 0:
            values = load_cached(places + VALUES_AT, live, 0, VALUE_DIM, VALUE_DIM, None, total, front.dtype)
        total = dot(narrow(weights, values.dtype), values, total * rescale[:, None])
        highest, mass = higher, mass * rescale + tl.sum(weights, 1)
    return total, highest, mass


@triton.jit(do_not_specialize=["table_stride", "heads", "group", "skipped", "window", "second_window"])
def attend_sparse(
    out: Pointer,
    q: Pointer,
    selected: Pointer,
    sinks: Pointer,
    positions: Pointer,
    slots: Pointer,
    cache: Pointer,
    block_tables: Pointer,
    window: Number,
    second_cache: Pointer,
    second_tables: Pointer,
    second_window: Number,
    q_stride: Number,
    table_stride: Number,
    places_listed: Number,
    heads: Number,
    group: Number,
    skipped: Number,
    scale: Number,
    WIDTH: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES_AT: tl.constexpr,
    RATIO: tl.constexpr,
    SECOND_RATIO: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    BACK_TILE: tl.constexpr,
    HEADS: tl.constexpr,
    ENTRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is tokens, KV heads, and tiles of a KV head's query heads.

    A key is multiplied as a front that is as wide as the value, and a back. The values start at `VALUES_AT`
    in an entry, and at 0 they are the front itself.
    """
    if OVERLAP:
        follow_last_kernel()
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index = tl.program_id(2) * HEADS + tl.arange(0, HEADS)
    head = kv_head * group + index - skipped
    live = (index < group) & (head >= 0) & (head < heads)
    query_rows = q + row * q_stride + head * KEY_DIM
    front_q = load_dims(query_rows, live, 0, VALUE_DIM, VALUE_TILE)
    back_q = front_q
    if VALUE_DIM < KEY_DIM:
        back_q = load_dims(query_rows, live, VALUE_DIM, KEY_DIM, BACK_TILE)
    highest, mass = tl.full([HEADS], LOWEST, tl.float32), tl.zeros([HEADS], tl.float32)
    if sinks is not None:
        highest, mass = tl.load(sinks + head, live, 0.0) * LOG2_E, mass + 1
    state = (tl.zeros([HEADS, VALUE_TILE], tl.float32), highest, mass)
    slot, seen = tokens_seen(positions, slots, row, row >= 0)
    own_list = None if selected is None else selected + row * places_listed
    # fmt: off
    state = attend_to_entries(
        state, (front_q, back_q), (cache + kv_head * KEY_DIM, block_tables + slot * table_stride, window),
        own_list, places_listed, (seen, scale), WIDTH, KEY_DIM, VALUE_DIM, VALUES_AT, RATIO, ENTRIES,
    )
    if second_cache is not None:
        source = (second_cache + kv_head * KEY_DIM, second_tables + slot * table_stride, second_window)
        state = attend_to_entries(
            state, (front_q, back_q), source,
            None, places_listed, (seen, scale), WIDTH, KEY_DIM, VALUE_DIM, VALUES_AT, SECOND_RATIO, ENTRIES,
        )
    # fmt: on
    total, _, mass = state
    result = narrow(total / tl.where(mass == 0, 1.0, mass)[:, None], out.dtype.element_ty)
    column = tl.arange(0, VALUE_TILE)[None, :]
    places = out + (row * heads + head[:, None]) * VALUE_DIM + column
    tl.store(places, result, live[:, None] & (column < VALUE_DIM))
