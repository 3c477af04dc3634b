"""The integer KV cache of `backends/reference/integer_cache.py`, seen as 16-bit halves.

Keys and values are kept under a Walsh-Hadamard transform. Attention works on them as they are, so its queries
are transformed before it, and its result after it.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import (
    Number,
    Pointer,
    Tile,
    follow_last_kernel,
    narrow,
)
from shardline.backends.triton.kernels.rotary import heads_of_tile, rows_in_cache
from shardline.graph import cache as layout

CODE_GROUP = tl.constexpr(layout.CODE_GROUP)
# So many codes of any width make a whole number of halves, and fit in 64 bits.
OCTET = tl.constexpr(8)
SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.constexpr_function
def code_halves(dim: int, bits: int) -> int:
    """One head's key or value is so many halves of codes, and then its scale."""
    group: int = CODE_GROUP.value
    return (dim + group - 1) // group * group * bits // 16


@triton.jit
def butterflies(x: Tile, APART: tl.constexpr) -> Tile:
    pairs = tl.reshape(x, [x.shape[0], x.shape[1] // (2 * APART), 2, APART])
    low, high = tl.split(tl.permute(pairs, 0, 1, 3, 2))
    return tl.reshape(tl.permute(tl.join(low + high, low - high), 0, 1, 3, 2), x.shape)


@triton.jit
def load_transformed(heads: Tile, live: Tile, DIM: tl.constexpr, TILE: tl.constexpr) -> Tile:
    """Gives float32 `[heads, TILE]`. The transform's size is the largest power of two that divides `DIM`."""
    column = tl.arange(0, TILE)[None, :]
    x = tl.load(heads + column, live & (column < DIM), 0.0).to(tl.float32)
    for stage in tl.static_range(12):
        if DIM % (2 << stage) == 0:
            x = butterflies(x, 1 << stage)
    return x


@triton.jit(do_not_specialize=["rows", "heads"])
def invert_hadamard(
    out: Pointer,
    x: Pointer,
    x_stride: Number,
    rows: Number,
    heads: Number,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row, head, live = heads_of_tile(tl.program_id(0), rows, heads, HEADS)
    result = load_transformed(x + row * x_stride + head * DIM, live, DIM, TILE) * (1 / (DIM & (0 - DIM)))
    column = tl.arange(0, TILE)[None, :]
    places = out + (row * heads + head) * DIM + column
    tl.store(places, narrow(result, out.dtype.element_ty), live & (column < DIM))


@triton.jit
def store_quantized(
    places: Tile, heads: Tile, live: Tile, DIM: tl.constexpr, BITS: tl.constexpr, TILE: tl.constexpr
) -> None:
    CENTER: tl.constexpr = (2**BITS - 1) / 2
    x = load_transformed(heads, live, DIM, TILE)
    # A head with a NaN must not come out finite.
    largest = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1)[:, None]
    scale = narrow(tl.div_rn(largest, CENTER), tl.bfloat16)
    steps = tl.div_rn(x, tl.maximum(scale.to(tl.float32), SMALLEST_NORMAL)) + CENTER
    # Adding 2 ** 23 rounds to the nearest, and leaves the integer in the low bits.
    codes = (tl.minimum(tl.maximum(steps, 0.0), 2 * CENTER) + 2.0**23).to(tl.int32, bitcast=True) & 0xFF
    codes = tl.where(tl.arange(0, TILE)[None, :] < DIM, codes, 0).to(tl.int64)
    by_octet = tl.reshape(codes, [x.shape[0], TILE // OCTET, OCTET])
    octets = tl.sum(by_octet << tl.arange(0, OCTET)[None, None, :] * BITS, 2)
    first = tl.arange(0, TILE // OCTET)[None, :] * (BITS // 2)
    present = live & (first < code_halves(DIM, BITS))
    for half in tl.static_range(BITS // 2):
        tl.store(places + first + half, (octets >> 16 * half).to(tl.int16), present)
    tl.store(places + code_halves(DIM, BITS), scale.to(tl.int16, bitcast=True), live)


@triton.jit(do_not_specialize=["rows", "kv_heads", "table_stride"])
def write_integer_cache(
    cache: Pointer,
    k: Pointer,
    v: Pointer,
    positions: Pointer,
    slots: Pointer,
    block_tables: Pointer,
    k_stride: Number,
    v_stride: Number,
    table_stride: Number,
    rows: Number,
    kv_heads: Number,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BITS: tl.constexpr,
    VALUE_BITS: tl.constexpr,
    TILE: tl.constexpr,
    HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    FIRST_VALUE: tl.constexpr = code_halves(KEY_DIM, KEY_BITS) + 1
    row, head, live = heads_of_tile(tl.program_id(0), rows, kv_heads, HEADS)
    cache_row, _, live = rows_in_cache(row, live, positions, slots, block_tables, table_stride)
    places = cache + (cache_row * kv_heads + head) * (FIRST_VALUE + code_halves(VALUE_DIM, VALUE_BITS) + 1)
    store_quantized(places, k + row * k_stride + head * KEY_DIM, live, KEY_DIM, KEY_BITS, TILE)
    store_quantized(
        places + FIRST_VALUE, v + row * v_stride + head * VALUE_DIM, live, VALUE_DIM, VALUE_BITS, TILE
    )


@triton.jit
def load_halves(places: Tile, present: Tile) -> Tile:
    return tl.load(places, present, 0).to(tl.int32) & 0xFFFF


@triton.jit
def load_dequantized(
    places: Tile, live: Tile, FIRST: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, TILE: tl.constexpr
) -> Tile:
    """Gives float32 `[keys, TILE]`, from dimension `FIRST` on. What lies past `DIM` is only finite."""
    half = FIRST * BITS // 16
    if BITS == 6:
        # Three halves hold two runs of four codes.
        half += 3 * tl.arange(0, TILE // OCTET)[None, :]
        present = live[:, None] & (half < code_halves(DIM, BITS))
        low = load_halves(places[:, None] + half, present)
        middle = load_halves(places[:, None] + half + 1, present)
        high = load_halves(places[:, None] + half + 2, present)
        runs = tl.reshape(tl.join(low | middle << 16, middle >> 8 | high << 8), [places.shape[0], TILE // 4])
    else:
        half += tl.arange(0, TILE * BITS // 16)[None, :]
        runs = load_halves(places[:, None] + half, live[:, None] & (half < code_halves(DIM, BITS)))
    codes = runs[:, :, None] >> tl.arange(0, TILE // runs.shape[1])[None, None, :] * BITS & (2**BITS - 1)
    scales = (load_halves(places + code_halves(DIM, BITS), live) << 16).to(tl.float32, bitcast=True)
    steps = tl.reshape(codes, [places.shape[0], TILE]).to(tl.float32) - (2**BITS - 1) / 2
    return steps * scales[:, None]
