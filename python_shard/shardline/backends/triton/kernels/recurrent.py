"""The recurrent ops, which `graph/nodes.py` defines.

Given `skips`, the delta rule's kernels run Mamba-2's scan.

A program has some columns of one span at a time. The programs take turns at the spans.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.attention_plan import (
    ALL_SPANS,
    COUNT,
    FIELDS,
    FIRST_ROW,
    SINGLE_SPANS,
    SLOT,
    START,
)
from shardline.backends.triton.kernels.common import (
    Number,
    Pointer,
    Several,
    Tile,
    dot,
    follow_last_kernel,
    narrow,
    softplus,
)


@triton.jit
def open_span(span: Pointer, block_tables: Pointer, table_stride: Number) -> Several:
    block = tl.load(block_tables + tl.load(span + SLOT) * table_stride).to(tl.int64)
    return block, tl.load(span + START), tl.load(span + COUNT), tl.load(span + FIRST_ROW).to(tl.int64)


@triton.jit
def inputs_at(token: Tile, live: Tile, sources: Several, EARLIER: tl.constexpr) -> Tile:
    """Tokens before the span's first are in the state."""
    x, x_stride, state, width, start = sources
    new = tl.load(x + token.to(tl.int64) * x_stride, live & (token >= 0), 0.0).to(tl.float32)
    return new + tl.load(
        state + (token + EARLIER) * width, live & (token < tl.where(start > 0, 0, -EARLIER)), 0.0
    )


@triton.jit(do_not_specialize=["table_stride"])
def convolve(
    out: Pointer,
    x: Pointer,
    taps: Pointer,
    bias: Pointer,
    states: Pointer,
    spans: Pointer,
    span_counts: Pointer,
    block_tables: Pointer,
    copies: Pointer,
    x_stride: Number,
    table_stride: Number,
    width: Number,
    EARLIER: tl.constexpr,
    ACTIVATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is spans, and tiles of columns. `ROWS` is at least `EARLIER`."""
    if OVERLAP:
        follow_last_kernel()
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.arange(0, ROWS)[:, None]
    for span in range(tl.program_id(0), tl.load(span_counts + ALL_SPANS), tl.num_programs(0)):
        block, start, count, first_row = open_span(spans + span * FIELDS, block_tables, table_stride)
        state = states + block * EARLIER * width + column
        sources = (x + first_row * x_stride + column, x_stride, state, width, start)
        for first in range(0, count, ROWS):
            token = first + row
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            live = (token < count) & (column < width)
            for tap in tl.static_range(EARLIER + 1):
                weights = tl.load(taps + tap * width + column, column < width, 0.0)
                total += weights * inputs_at(token + (tap - EARLIER), live, sources, EARLIER)
            if bias is not None:
                total += tl.load(bias + column, column < width, 0.0)
            if ACTIVATED:
                total /= 1 + tl.exp(-total)
            result = narrow(total, out.dtype.element_ty)
            tl.store(out + (first_row + token) * width + column, result, mask=live)
        kept = (row < EARLIER) & (column < width)
        if tl.load(copies + first_row + count - 1) > 0:
            for after in range(count):
                copy = tl.load(copies + first_row + after).to(tl.int64)
                if copy > 0:
                    then = inputs_at(after + 1 - EARLIER + row, kept, sources, EARLIER)
                    tl.store(states + (copy * EARLIER + row) * width + column, then, mask=kept)
        latest = inputs_at(count - EARLIER + row, kept, sources, EARLIER)
        tl.debug_barrier()
        tl.store(state + row * width, latest, mask=kept)


@triton.jit
def to_unit_length(x: Tile) -> Tile:
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit(do_not_specialize=["table_stride", "heads", "key_heads", "group", "skipped"])
def recur(
    out: Pointer,
    qkv: Pointer,
    gates: Pointer,
    rates: Pointer,
    offsets: Pointer,
    skips: Pointer,
    states: Pointer,
    spans: Pointer,
    span_counts: Pointer,
    block_tables: Pointer,
    qkv_stride: Number,
    gates_stride: Number,
    table_stride: Number,
    heads: Number,
    key_heads: Number,
    group: Number,
    skipped: Number,
    least: Number,
    most: Number,
    copies: Pointer,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Goes token by token, with the state in registers. It takes the spans of one token, or `ALL`.

    The grid is spans, tiles of heads, and tiles of the values' columns. Given `copies`, it takes the spans
    that want copies of their states, makes those, and changes nothing else.
    """
    if OVERLAP:
        follow_last_kernel()
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None, None]
    dim = tl.arange(0, KEY_TILE)[None, :, None]
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    has_key = (head < heads) & (dim < KEY_DIM)
    has_value = (head < heads) & (column < VALUE_DIM)
    rate = tl.load(rates + head, head < heads, 0.0)
    offset = tl.load(offsets + head, head < heads, 0.0)
    query_at = (head + skipped) // group * KEY_DIM + dim
    value_at = head * VALUE_DIM + column
    end_span = tl.load(span_counts + (ALL_SPANS if ALL else SINGLE_SPANS))
    for span in range(tl.program_id(0), end_span, tl.num_programs(0)):
        block, start, count, first_row = open_span(spans + span * FIELDS, block_tables, table_stride)
        places = states + ((block * heads + head) * KEY_DIM + dim) * VALUE_DIM + column
        if copies is not None:
            count = tl.where(tl.load(copies + first_row + count - 1) > 0, count, 0)
        state = tl.load(places, has_value & (dim < tl.where(tl.minimum(start, count) > 0, KEY_DIM, 0)), 0.0)
        for token in range(count):
            row = first_row + token
            own = qkv + row * qkv_stride
            own_gates = gates + row * gates_stride + head
            q = tl.load(own + query_at, has_key, 0.0).to(tl.float32)
            k = tl.load(own + key_heads * KEY_DIM + query_at, has_key, 0.0).to(tl.float32)
            v = tl.load(own + 2 * key_heads * KEY_DIM + value_at, has_value, 0.0).to(tl.float32)
            b = tl.load(own_gates, head < heads, 0.0).to(tl.float32)
            if skips is None:
                q, k = to_unit_length(q), to_unit_length(k)
                a = tl.load(own_gates + heads, head < heads, 0.0).to(tl.float32)
                state *= tl.exp(-rate * softplus(a + offset))
                state += k * ((v - tl.sum(state * k, 1, keep_dims=True)) / (1 + tl.exp(-b)))
                result = tl.sum(state * q, 1, keep_dims=True) * (KEY_DIM**-0.5)
            else:
                step = tl.minimum(tl.maximum(softplus(b + offset), least), most)
                state = state * tl.exp(-rate * step) + k * (v * step)
                result = tl.sum(state * q, 1, keep_dims=True) + tl.load(skips + head, head < heads, 0.0) * v
            if copies is None:
                result = narrow(result, out.dtype.element_ty)
                tl.store(out + row * heads * VALUE_DIM + value_at, result, has_value)
            else:
                copy = tl.load(copies + row).to(tl.int64)
                if copy > 0:
                    elsewhere = places + (copy - block) * heads * (KEY_DIM * VALUE_DIM)
                    tl.store(elsewhere, state, mask=has_value & (dim < KEY_DIM))
        if copies is None:
            tl.store(places, state, mask=has_value & (dim < KEY_DIM))


@triton.jit
def inverse_length(rows: Tile) -> Tile:
    wide = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)


@triton.jit
def inverse_of_identity_plus(lower: Tile, CHUNK: tl.constexpr, PRECISION: tl.constexpr) -> Tile:
    """`lower` is strictly lower triangular. It inverts ever larger blocks along the diagonal.

    A power series would take as few matmuls, but its terms grow huge where keys are alike.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    # Two indexes first share a block at the level of the highest bit in which they differ.
    apart = row ^ column
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < CHUNK:
            corner = tl.where(apart >> level == 1, lower, 0.0)
            inverse -= tl.dot(
                tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION
            )
    return inverse


@triton.jit(do_not_specialize=["table_stride", "heads", "key_heads", "group", "skipped"])
def recur_in_chunks(
    out: Pointer,
    qkv: Pointer,
    gates: Pointer,
    rates: Pointer,
    offsets: Pointer,
    skips: Pointer,
    states: Pointer,
    spans: Pointer,
    span_counts: Pointer,
    block_tables: Pointer,
    qkv_stride: Number,
    gates_stride: Number,
    table_stride: Number,
    heads: Number,
    key_heads: Number,
    group: Number,
    skipped: Number,
    least: Number,
    most: Number,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The chunked prefill, for spans of several tokens. The grid is spans, heads, and tiles of columns.

    Token t adds `k[t] u[t]` to the state. Within a chunk, `u[t]` depends linearly on the earlier ones, so all
    follow from one triangular system, and all else is matmuls. In a scan, `u[t]` is just `dt[t] v[t]`. A
    `fading` is the logarithm of a decay.
    """
    if OVERLAP:
        follow_last_kernel()
    head = tl.program_id(1)
    token = tl.arange(0, CHUNK)
    dim = tl.arange(0, KEY_TILE)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rate, offset = tl.load(rates + head), tl.load(offsets + head)
    query_at = (head + skipped) // group * KEY_DIM + dim[None, :]
    value_at = head * VALUE_DIM + column
    first_span = tl.load(span_counts + SINGLE_SPANS) + tl.program_id(0)
    for span in range(first_span, tl.load(span_counts + ALL_SPANS), tl.num_programs(0)):
        block, start, count, first_row = open_span(spans + span * FIELDS, block_tables, table_stride)
        places = states + ((block * heads + head) * KEY_DIM + dim[:, None]) * VALUE_DIM + column
        state = tl.load(places, (column < VALUE_DIM) & (dim[:, None] < tl.where(start > 0, KEY_DIM, 0)), 0.0)
        for first in range(0, count, CHUNK):
            live = first + token < count
            row = first_row + first + token
            own = qkv + row[:, None] * qkv_stride
            has_key = live[:, None] & (dim[None, :] < KEY_DIM)
            has_value = live[:, None] & (column < VALUE_DIM)
            # Keys and queries stay as they are stored, and their lengths are divided out of the products.
            k = tl.load(own + key_heads * KEY_DIM + query_at, has_key, 0.0)  # [tokens, key_dim]
            v = tl.load(own + 2 * key_heads * KEY_DIM + value_at, has_value, 0.0).to(tl.float32)
            own_gates = gates + row * gates_stride + head
            b = tl.load(own_gates, live, 0.0).to(tl.float32)
            if skips is None:
                k_scale = inverse_length(k)
                strength = 1 / (1 + tl.exp(-b))
                step = softplus(tl.load(own_gates + heads, live, 0.0).to(tl.float32) + offset)
            else:
                k_scale = tl.full([CHUNK], 1.0, tl.float32)
                step = tl.minimum(tl.maximum(softplus(b + offset), least), most)
            own_fading = tl.where(live, -rate * step, 0.0)
            fading = tl.cumsum(own_fading, 0)
            # `[tokens, tokens]`: from one token to a later one. A difference of sums would lose digits.
            is_earlier = token[None, :] < token[:, None]
            fading_between = tl.cumsum(tl.where(is_earlier, own_fading[:, None], 0.0), 0)
            carried = tl.where(
                token[None, :] <= token[:, None], tl.exp(fading_between) * k_scale[None, :], 0.0
            )

            zeros = tl.zeros([CHUNK, CHUNK], tl.float32)
            if skips is None:
                overlaps = dot(k, tl.trans(k), zeros) * carried
                lower = tl.where(is_earlier, overlaps * (strength * k_scale)[:, None], 0.0)
                recalled = tl.dot(k.to(tl.float32), state, input_precision=PRECISION)
                recalled *= (tl.exp(fading) * k_scale)[:, None]
                inverse = inverse_of_identity_plus(lower, CHUNK, PRECISION)
                updates = tl.dot(inverse, (v - recalled) * strength[:, None], input_precision=PRECISION)
            else:
                updates = v * step[:, None]

            q = tl.load(own + query_at, has_key, 0.0)
            scores = dot(q, tl.trans(k), zeros) * carried
            result = tl.dot(q.to(tl.float32), state, input_precision=PRECISION) * tl.exp(fading)[:, None]
            result = tl.dot(scores, updates, result, input_precision=PRECISION)
            if skips is None:
                result *= inverse_length(q)[:, None] * (KEY_DIM**-0.5)
            else:
                result += tl.load(skips + head) * v
            tl.store(
                out + row[:, None] * heads * VALUE_DIM + value_at,
                narrow(result, out.dtype.element_ty),
                has_value,
            )

            carried_to_end = tl.sum(tl.where(token[:, None] == CHUNK - 1, carried, 0.0), 0)
            state *= tl.exp(tl.sum(own_fading))
            state = tl.dot(
                tl.trans(k).to(tl.float32),
                updates * carried_to_end[:, None],
                state,
                input_precision=PRECISION,
            )
        tl.store(places, state, mask=(column < VALUE_DIM) & (dim[:, None] < KEY_DIM))
