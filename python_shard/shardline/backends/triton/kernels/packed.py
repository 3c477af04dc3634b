"""Dequantizes the layout of `shardline.weights.packed` or, under `SUPERBLOCKS`, the other packed layout.

A run is decoded into `RUN` lanes. `backends/triton/matrices.py` says which input each lane holds. Runs that
do not all fill their lanes come with `starts`: each run's header line, and then the count of lines.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import (
    INTERPRETED,
    MAX_FP8,
    Number,
    Pointer,
    Several,
    Tile,
    count_to,
    follow_last_kernel,
    fp8_bits,
    from_fp8,
    narrow,
    small_fp8,
)
from shardline.backends.triton.kernels.superblocks import dequantize_run
from shardline.weights import packed
from shardline.weights.quantized import CodeType

PANEL = tl.constexpr(packed.PANEL)
INTEGER = tl.constexpr(CodeType.INTEGER.value)
TABLE = tl.constexpr(CodeType.TABLE.value)
FP8 = tl.constexpr(CodeType.FP8.value)
NVFP4 = tl.constexpr(CodeType.NVFP4.value)
MXFP4 = tl.constexpr(CodeType.MXFP4.value)
# This computes `$2 & 0x000F000F | $3` as two halves. Left to itself, the compiler takes four instructions for
# this one.
MASK_AND_SPLIT = tl.constexpr("{ .reg .b32 t; lop3.b32 t, $2, 0x000F000F, $3, 0xEA; mov.b32 {$0, $1}, t; }")


@triton.jit
def first_words(panels: Pointer, output: Tile, outputs: Number, lines: Number) -> Tile:
    """A tile that overhangs reads the last panel again, so its loads need no mask."""
    panel = tl.minimum(output // PANEL, (outputs - 1) // PANEL)
    return panels + panel.to(tl.int64) * lines * PANEL + output % PANEL


@triton.jit
def read_run(columns: Tile, starts: Pointer, run: Number, BITS: tl.constexpr, RUN: tl.constexpr) -> Several:
    """Gives a run's headers and its `[outputs, words]`."""
    word = tl.arange(0, RUN * BITS // 32)[None, :]
    if starts is None:
        line = run * (RUN * BITS // 32 + 1)
        words = tl.load(columns[:, None] + (line + 1 + word) * PANEL)
    else:
        line = tl.load(starts + run)
        count = tl.load(starts + run + 1) - line - 1
        words = tl.load(columns[:, None] + (line + 1 + word) * PANEL, mask=word < count, other=0)
    return tl.load(columns + line * PANEL), words


@triton.jit
def bytes_of(words: Tile, table: Pointer) -> Tile:
    """A broadcast lets two threads read one word and take a pair each. `tl.join` would give one all four."""
    spread = words[:, :, None] >> 8 * count_to(table, 4)[None, None, :]
    return tl.reshape(spread, [words.shape[0], 4 * words.shape[1]]) & 0xFF


@triton.jit
def nibbles_of(words: Tile, BASE: tl.constexpr, QUADS: tl.constexpr) -> Tile:
    """Gives 16-bit codes, each added to `BASE`, in the order that a tensor core deals an operand out in.

    Four threads share 32 lanes, taking turns by pairs or, on some cards, by `QUADS`. So here a thread unpacks
    one whole word, a pair with each shift, and nothing passes between threads.
    """
    OUTPUTS: tl.constexpr = words.shape[0]
    fours = tl.reshape(words, [OUTPUTS, words.shape[1] // 4, 4])
    pairs = tl.join(tl.join(fours, fours >> 4), tl.join(fours >> 8, fours >> 12))
    bases = tl.full(pairs.shape, BASE * 0x10001, tl.int32)
    if INTERPRETED:
        pairs = pairs & 0x000F000F | bases
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:
        low, high = tl.inline_asm_elementwise(
            MASK_AND_SPLIT, "=h,=h,r,r", [pairs, bases], (tl.int16, tl.int16), True, 1
        )
    halves = tl.join(low, high)
    dealt = tl.permute(halves, 0, 1, 4, 2, 3, 5) if QUADS else tl.permute(halves, 0, 1, 4, 3, 2, 5)
    return tl.reshape(dealt, [OUTPUTS, 8 * words.shape[1]])


@triton.jit
def factors_of(columns: Tile, lines: Number, CODE_TYPE: tl.constexpr) -> Tile:
    """Gives what multiplies all of an output's scales."""
    if CODE_TYPE >= NVFP4:
        factors = tl.load(columns + (lines - 1) * PANEL).to(tl.float32, bitcast=True)
    else:
        factors = tl.full(columns.shape, 1.0, tl.float32)
    return factors


@triton.jit
def dequantize_fp4(
    codes: Tile, headers: Tile, table: Pointer, GROUP: tl.constexpr, QUADS: tl.constexpr
) -> Tile:
    """Gives the values times their groups' scales, which leaves them exact in any dtype."""
    OUTPUTS: tl.constexpr = codes.shape[0]
    CHUNKS: tl.constexpr = codes.shape[1] // 32
    TOGETHER: tl.constexpr = 4 if QUADS else 2
    word = tl.reshape(count_to(table, CHUNKS * 4), [1, CHUNKS, 1, 4, 1])
    scales = small_fp8(tl.reshape(headers, [OUTPUTS, 1, 1, 1, 1]) >> word * 8 // GROUP * 8) * 2.0**22
    # e2m1's bits make a float16 that is 2 ** 14 times smaller.
    small = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
    by_word = tl.reshape(small.to(tl.float32), [OUTPUTS, CHUNKS, 8 // TOGETHER, 4, TOGETHER])
    return tl.reshape(by_word * scales, [OUTPUTS, CHUNKS * 32])


@triton.jit
def unfolded(headers: Tile, VALUE: tl.constexpr, NEVER: tl.constexpr) -> Tile:
    """Gives a constant for each output, in a way that the compiler cannot fold. No header has these bits.

    With a constant zero point, Triton sends the unpacked codes through shared memory. With a constant scale,
    Triton 3.6 leaves a wgmma in flight while the next iteration overwrites its operand's registers.
    """
    return tl.where(headers == 0x7FFFFFFF, NEVER, VALUE)


@triton.jit
def decode(
    headers: Tile,
    words: Tile,
    table: Pointer,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    ZERO: tl.constexpr,
    QUADS: tl.constexpr,
) -> Several:
    """Gives `[outputs, lanes]` values, and each output's scale. Integers and FP8 are exact in any dtype."""
    if ZERO is None:
        zeros = headers & 0xFF
        scales = (headers & -256).to(tl.float32, bitcast=True)
    else:
        zeros = unfolded(headers, ZERO, 0)
        scales = headers.to(tl.float32, bitcast=True)
    if DTYPE == tl.uint8:
        values = bytes_of(words, table).to(tl.uint8)
    elif CODE_TYPE == FP8:
        values = from_fp8(bytes_of(words, table).to(tl.uint8), DTYPE)
    elif BITS == 4 and (CODE_TYPE == INTEGER and DTYPE != tl.float32):
        # Converting integers is slow. In the low bits of 128 (bfloat16) or 1024 (float16), they count ones.
        BASE: tl.constexpr = 0x4300 if DTYPE == tl.bfloat16 else 0x6400
        raised = nibbles_of(words, BASE, QUADS).to(DTYPE, bitcast=True)
        raised_zeros = (zeros | BASE).to(tl.int16).to(DTYPE, bitcast=True)[:, None]
        if INTERPRETED:
            values = narrow(raised.to(tl.float32) - raised_zeros.to(tl.float32), DTYPE)
        else:
            values = raised - raised_zeros
    else:
        codes = nibbles_of(words, 0, QUADS).to(tl.int32) if BITS == 4 else bytes_of(words, table)
        if CODE_TYPE == INTEGER:
            # In the low bits of 2 ** 23, the codes count ones too.
            floats = (codes | 0x4B000000).to(tl.float32, bitcast=True)
            floats -= (zeros | 0x4B000000).to(tl.float32, bitcast=True)[:, None]
        elif CODE_TYPE == TABLE:
            floats = tl.load(table + codes)
        else:
            floats = dequantize_fp4(codes, headers, table, 16 if CODE_TYPE == NVFP4 else 32, QUADS)
            scales = unfolded(headers, 1.0, 0.0)
        values = narrow(floats, DTYPE)
    return values, scales


@triton.jit
def weights_of_run(
    columns: Tile,
    starts: Pointer,
    table: Pointer,
    run: Number,
    DTYPE: tl.constexpr,
    BITS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    ZERO: tl.constexpr,
    QUADS: tl.constexpr,
    SUPERBLOCKS: tl.constexpr,
    RUN: tl.constexpr,
) -> Several:
    """Gives `[outputs, RUN]` values, and what each output's are still to be multiplied by."""
    if SUPERBLOCKS is None:
        headers, words = read_run(columns, starts, run, BITS, RUN)
        values, scales = decode(headers, words, table, DTYPE, BITS, CODE_TYPE, ZERO, QUADS)
    else:
        values = narrow(dequantize_run(columns, starts, table, run, SUPERBLOCKS, RUN), DTYPE)
        scales = unfolded(tl.load(columns), 1.0, 0.0)
    return values, scales


@triton.jit(do_not_specialize=["first", "outputs", "lines"])
def dequantize(
    out: Pointer,
    panels: Pointer,
    starts: Pointer,
    sources: Pointer,
    table: Pointer,
    out_stride: Number,
    first: Number,
    outputs: Number,
    lines: Number,
    BITS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    ZERO: tl.constexpr,
    QUADS: tl.constexpr,
    SUPERBLOCKS: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes outputs from the `first` tile on as dense `[inputs, outputs]`. The grid is tiles and runs.

    Each input is a row of `out`, so storing it at its source's row undoes act-order at no cost.
    """
    if OVERLAP:
        follow_last_kernel()
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    run = tl.program_id(1)
    columns = first_words(panels, first * OUTPUTS + output, outputs, lines)
    values, scales = weights_of_run(
        columns, starts, table, run, tl.float32, BITS, CODE_TYPE, ZERO, QUADS, SUPERBLOCKS, RUN
    )
    scales *= factors_of(columns, lines, CODE_TYPE)
    source = run * RUN + tl.arange(0, RUN)
    if sources is not None:
        source = tl.load(sources + source)
    places = out + source.to(tl.int64)[None, :] * out_stride + output[:, None]
    tl.store(places, narrow(values * scales[:, None], out.dtype.element_ty), mask=source[None, :] >= 0)


@triton.jit(do_not_specialize=["rows", "first", "outputs", "lines"])
def embed_packed(
    out: Pointer,
    indexes: Pointer,
    panels: Pointer,
    starts: Pointer,
    sources: Pointer,
    table: Pointer,
    out_stride: Number,
    rows: Number,
    first: Number,
    outputs: Number,
    lines: Number,
    BITS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    ZERO: tl.constexpr,
    QUADS: tl.constexpr,
    SUPERBLOCKS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is tiles of rows, and runs."""
    if OVERLAP:
        follow_last_kernel()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    run = tl.program_id(1)
    output = tl.load(indexes + row, mask=row < rows, other=0) - first
    is_local = (output >= 0) & (output < outputs)
    columns = first_words(panels, tl.where(is_local, output, 0), outputs, lines)
    values, scales = weights_of_run(
        columns, starts, table, run, tl.float32, BITS, CODE_TYPE, ZERO, QUADS, SUPERBLOCKS, RUN
    )
    scales *= factors_of(columns, lines, CODE_TYPE)
    source = run * RUN + tl.arange(0, RUN)
    if sources is not None:
        source = tl.load(sources + source)
    weights = narrow(tl.where(is_local[:, None], values * scales[:, None], 0.0), out.dtype.element_ty)
    places = out + row.to(tl.int64)[:, None] * out_stride + source[None, :]
    tl.store(places, weights, mask=(row < rows)[:, None] & (source >= 0)[None, :])


@triton.jit(do_not_specialize=["rows"])
def arrange(
    out: Pointer,
    x: Pointer,
    sources: Pointer,
    x_stride: Number,
    rows: Number,
    lanes: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Puts activations in the order of the lanes. A lane whose source is negative gets zero."""
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lane = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    source = tl.load(sources + lane, mask=lane < lanes, other=-1)
    values = tl.load(x + row * x_stride + source, mask=(row < rows) & (source >= 0), other=0.0)
    tl.store(out + row * lanes + lane, values, mask=(row < rows) & (lane < lanes))


@triton.jit(do_not_specialize=["rows", "runs"])
def quantize_to_fp8(
    out: Pointer,
    scales: Pointer,
    x: Pointer,
    x_stride: Number,
    rows: Number,
    runs: Number,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes activations as bytes of FP8, with a scale for each run. A tile counts through all rows' runs."""
    if OVERLAP:
        follow_last_kernel()
    run = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    lane = tl.arange(0, RUN)[None, :]
    live = run < rows * runs
    place = (run // runs).to(tl.int64) * x_stride + run % runs * RUN
    values = tl.load(x + place + lane, mask=live, other=0.0).to(tl.float32)
    # A run with a NaN must not come out finite.
    largest = tl.max(tl.where(values == values, tl.abs(values), float("inf")), 1)[:, None]
    scale = tl.maximum(largest, 1e-30) / MAX_FP8
    tl.store(scales + run, scale, mask=live)
    tl.store(out + run.to(tl.int64) * RUN + lane, fp8_bits(values * (1 / scale)), mask=live)
