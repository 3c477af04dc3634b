"""RoPE, and the write to the KV cache, which can rotate queries and keys on its way.

The table of angles has a row for each position or, under `BY_ROW`, for each row of the step.
"""

import triton
import triton.language as tl

from shardline.backends.triton import card
from shardline.backends.triton.kernels.common import (
    Number,
    Pointer,
    Several,
    Tile,
    follow_last_kernel,
    narrow,
)

BLOCK_SIZE = tl.constexpr(card.BLOCK_SIZE)


@triton.jit
def copy_rotated(
    out_heads: Tile,
    heads: Tile,
    live: Tile,
    angles: Tile,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    BACKWARDS: tl.constexpr = False,
) -> None:
    """Each argument has a row for each head. `angles` points at its position's cosines, then sines."""
    column = tl.arange(0, TILE)[None, :]
    present = live & (column < DIM)
    x = tl.load(heads + column, present, 0.0).to(tl.float32)
    if PAIRS > 0:
        at = column - FIRST
        rotates = live & (at >= 0) & (at < 2 * PAIRS)
        if ADJACENT:
            pair, partner, is_low = at // 2, at ^ 1, at % 2 == 0
        else:
            pair = at % PAIRS
            partner = (at + PAIRS) % (2 * PAIRS)
            is_low = at < PAIRS
        other = tl.load(heads + FIRST + partner, rotates, 0.0).to(tl.float32)
        cos = tl.load(angles + pair, rotates, 1.0)
        sin = tl.load(angles + PAIRS + pair, rotates, 0.0)
        x = x * cos + tl.where(is_low, -other, other) * (-sin if BACKWARDS else sin)
    if out_heads.dtype.element_ty == tl.uint8:
        # It rounds twice as the reference does, since FP8's steps are too wide to round differently.
        x = narrow(x, heads.dtype.element_ty).to(tl.float32)
    tl.store(out_heads + column, narrow(x, out_heads.dtype.element_ty), mask=present)


@triton.jit
def heads_of_tile(tile: Number, rows: Number, heads: Number, HEADS: tl.constexpr) -> Several:
    """All rows' heads are counted through. Gives each one's row and head, and whether it exists."""
    index = (tile * HEADS + tl.arange(0, HEADS))[:, None]
    return (index // heads).to(tl.int64), index % heads, index < rows * heads


@triton.jit
def rows_in_cache(
    row: Tile, live: Tile, positions: Pointer, slots: Pointer, block_tables: Pointer, table_stride: Number
) -> Several:
    """Gives each token's row of the KV cache, its position, and whether it is no padding."""
    position = tl.load(positions + row, live, 0)
    slot = tl.load(slots + row, live, -1)
    block = tl.load(block_tables + slot * table_stride + position // BLOCK_SIZE, slot >= 0, 0).to(tl.int64)
    return block * BLOCK_SIZE + position % BLOCK_SIZE, position, slot >= 0


@triton.jit(do_not_specialize=["rows", "heads"])
def rotate(
    out: Pointer,
    x: Pointer,
    positions: Pointer,
    table: Pointer,
    x_stride: Number,
    rows: Number,
    heads: Number,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    FIRST: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    BY_ROW: tl.constexpr,
    SHIFT: tl.constexpr,
    BACKWARDS: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row, head, live = heads_of_tile(tl.program_id(0), rows, heads, HEADS)
    angles = table + (row if BY_ROW else tl.maximum(tl.load(positions + row, live, 0) - SHIFT, 0)) * (
        2 * PAIRS
    )
    to = out + (row * heads + head) * DIM
    source = x + row * x_stride + head * DIM
    copy_rotated(to, source, live, angles, DIM, TILE, FIRST, PAIRS, ADJACENT, BACKWARDS)


@triton.jit(do_not_specialize=["rows", "heads", "kv_heads", "kv_tiles", "table_stride"])
def write_cache(
    cache: Pointer,
    rotated_q: Pointer,
    q: Pointer,
    front: Pointer,
    back: Pointer,
    positions: Pointer,
    slots: Pointer,
    block_tables: Pointer,
    table: Pointer,
    q_stride: Number,
    front_stride: Number,
    back_stride: Number,
    table_stride: Number,
    rows: Number,
    heads: Number,
    kv_heads: Number,
    kv_tiles: Number,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    TILE: tl.constexpr,
    PAIRS: tl.constexpr,
    ADJACENT: tl.constexpr,
    BY_ROW: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A head's place in the cache is `front`, rotated, and then `back`. A negative slot marks padding.

    The programs after the first `kv_tiles` rotate the queries.
    """
    if OVERLAP:
        follow_last_kernel()
    if tl.program_id(0) < kv_tiles:
        row, head, live = heads_of_tile(tl.program_id(0), rows, kv_heads, HEADS)
        cache_row, position, live = rows_in_cache(row, live, positions, slots, block_tables, table_stride)
        to = cache + (cache_row * kv_heads + head) * (FRONT + BACK)
        angles = table + (row if BY_ROW else position) * (2 * PAIRS)
        source = front + row * front_stride + head * FRONT
        copy_rotated(to, source, live, angles, FRONT, TILE, 0, PAIRS, ADJACENT)
        copy_rotated(
            to + FRONT, back + row * back_stride + head * BACK, live, angles, BACK, TILE, 0, 0, False
        )
    elif PAIRS > 0:
        row, head, live = heads_of_tile(tl.program_id(0) - kv_tiles, rows, heads, HEADS)
        angles = table + (row if BY_ROW else tl.load(positions + row, live, 0)) * (2 * PAIRS)
        rotated = rotated_q + (row * heads + head) * FRONT
        source = q + row * q_stride + head * FRONT
        copy_rotated(rotated, source, live, angles, FRONT, TILE, 0, PAIRS, ADJACENT)
