"""Gated DeltaNet's two ops, which `graph/nodes.py` defines. A program has some columns of one span."""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.attention import COUNT, FIELDS, FIRST_ROW, SLOT, START
from shardline.backends.triton.kernels.common import (
    Number,
    Pointer,
    Several,
    Tile,
    follow_last_kernel,
    narrow,
)


@triton.jit
def open_span(spans: Pointer, block_tables: Pointer, table_stride: Number) -> Several:
    span = spans + tl.program_id(0) * FIELDS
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
    states: Pointer,
    spans: Pointer,
    block_tables: Pointer,
    x_stride: Number,
    table_stride: Number,
    width: Number,
    EARLIER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is spans, and tiles of columns. `ROWS` is at least `EARLIER`."""
    if OVERLAP:
        follow_last_kernel()
    block, start, count, first_row = open_span(spans, block_tables, table_stride)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row = tl.arange(0, ROWS)[:, None]
    state = states + block * EARLIER * width + column
    sources = (x + first_row * x_stride + column, x_stride, state, width, start)
    for first in range(0, count, ROWS):
        token = first + row
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        live = (token < count) & (column < width)
        for tap in tl.static_range(EARLIER + 1):
            weights = tl.load(taps + tap * width + column, column < width, 0.0)
            total += weights * inputs_at(token + (tap - EARLIER), live, sources, EARLIER)
        result = narrow(total / (1 + tl.exp(-total)), out.dtype.element_ty)
        tl.store(out + (first_row + token) * width + column, result, mask=live)
    # A span that only pads the batch has no state.
    kept = (row < tl.where(start < 0, 0, EARLIER)) & (column < width)
    latest = inputs_at(count - EARLIER + row, kept, sources, EARLIER)
    tl.debug_barrier()
    tl.store(state + row * width, latest, mask=kept)


@triton.jit
def load_unit(places: Tile, live: Tile) -> Tile:
    x = tl.load(places, live, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + 1e-6)


@triton.jit(do_not_specialize=["table_stride", "heads", "key_heads", "group", "skipped"])
def recur(
    out: Pointer,
    qkv: Pointer,
    gates: Pointer,
    rates: Pointer,
    offsets: Pointer,
    states: Pointer,
    spans: Pointer,
    block_tables: Pointer,
    qkv_stride: Number,
    gates_stride: Number,
    table_stride: Number,
    heads: Number,
    key_heads: Number,
    group: Number,
    skipped: Number,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is spans, tiles of heads, and tiles of the values' columns. The state stays in registers."""
    if OVERLAP:
        follow_last_kernel()
    block, start, count, first_row = open_span(spans, block_tables, table_stride)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None, None]
    dim = tl.arange(0, KEY_TILE)[None, :, None]
    column = (tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    has_key = (head < heads) & (dim < KEY_DIM)
    has_value = (head < heads) & (column < VALUE_DIM)
    places = states + ((block * heads + head) * KEY_DIM + dim) * VALUE_DIM + column
    state = tl.load(places, has_value & (dim < tl.where(start > 0, KEY_DIM, 0)), 0.0)
    rate = tl.load(rates + head, head < heads, 0.0)
    offset = tl.load(offsets + head, head < heads, 0.0)
    query_at = (head + skipped) // group * KEY_DIM + dim
    value_at = head * VALUE_DIM + column
    for token in range(count):
        row = first_row + token
        own = qkv + row * qkv_stride
        own_gates = gates + row * gates_stride + head
        q = load_unit(own + query_at, has_key)
        k = load_unit(own + key_heads * KEY_DIM + query_at, has_key)
        v = tl.load(own + 2 * key_heads * KEY_DIM + value_at, has_value, 0.0).to(tl.float32)
        b = tl.load(own_gates, head < heads, 0.0).to(tl.float32)
        a = tl.load(own_gates + heads, head < heads, 0.0).to(tl.float32) + offset
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        state += k * ((v - tl.sum(state * k, 1, keep_dims=True)) / (1 + tl.exp(-b)))
        result = tl.sum(state * q, 1, keep_dims=True) * (KEY_DIM**-0.5)
        tl.store(
            out + row * heads * VALUE_DIM + value_at, narrow(result, out.dtype.element_ty), mask=has_value
        )
    tl.store(places, state, mask=has_value & (dim < tl.where(start < 0, 0, KEY_DIM)))
