"""The ops over runs of columns, and over the streams of hyper-connections. `graph/nodes.py` defines them."""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import (
    MINUS_INFINITY,
    Number,
    Pointer,
    follow_last_kernel,
    narrow,
)


@triton.jit(do_not_specialize=["rows", "first"])
def dot_runs(
    out: Pointer,
    a: Pointer,
    b: Pointer,
    a_stride: Number,
    b_stride: Number,
    rows: Number,
    width: Number,
    run: Number,
    first: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is tiles of rows, and runs."""
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    end = tl.minimum((tl.program_id(1) + 1) * run - first, width)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(tl.maximum(tl.program_id(1) * run - first, 0), end, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        present = (row < rows) & (column < end)
        left = tl.load(a + row * a_stride + column, present, 0.0).to(tl.float32)
        total += left * tl.load(b + row * b_stride + column, present, 0.0).to(tl.float32)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(total, 1, keep_dims=True), row < rows)


@triton.jit(do_not_specialize=["rows", "first"])
def norm_runs(
    out: Pointer,
    x: Pointer,
    squares: Pointer,
    weight: Pointer,
    x_stride: Number,
    squares_stride: Number,
    rows: Number,
    width: Number,
    run: Number,
    first: Number,
    epsilon: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (row < rows) & (column < width)
    sums = tl.load(squares + row * squares_stride + (first + column) // run, present, 1.0)
    y = tl.load(x + row * x_stride + column, present, 0.0).to(tl.float32)
    y *= tl.rsqrt(sums / run + epsilon) * tl.load(weight + column, column < width, 0.0)
    tl.store(out + row * width + column, narrow(y, out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["rows"])
def mix_streams(
    out: Pointer,
    x: Pointer,
    weights: Pointer,
    x_stride: Number,
    weights_stride: Number,
    rows: Number,
    width: Number,
    dim: Number,
    SOURCES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (row < rows) & (column < width)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for source in tl.static_range(SOURCES):
        term = tl.load(x + row * x_stride + source * dim + column % dim, present, 0.0).to(tl.float32)
        if weights is not None:
            place = weights + row * weights_stride + column // dim * SOURCES + source
            term *= tl.load(place, present, 0.0).to(tl.float32)
        total += term
    tl.store(out + row * width + column, narrow(total, out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["rows", "iterations"])
def stream_weights(
    out: Pointer,
    logits: Pointer,
    scales: Pointer,
    bases: Pointer,
    logits_stride: Number,
    rows: Number,
    iterations: Number,
    epsilon: Number,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Tiles are `[rows, source, target]`."""
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None, None]
    source, target = tl.arange(0, TILE)[None, :, None], tl.arange(0, TILE)[None, None, :]
    # The first two rows of this tile are the weights that read the streams, and those that write to them.
    column = source * STREAMS + target
    exists = (target < STREAMS) & (source < 2) & (column < WIDTH)
    x = tl.load(logits + row * logits_stride + column, exists & (row < rows), 0.0).to(tl.float32)
    x = 1 / (1 + tl.exp(-x * tl.load(scales + column, exists, 0.0) - tl.load(bases + column, exists, 0.0)))
    tl.store(out + row * WIDTH + column, tl.where(source == 0, x + epsilon, 2 * x), exists & (row < rows))
    if WIDTH > STREAMS:
        column += 2 * STREAMS
        exists = (source < STREAMS) & (target < STREAMS)
        x = tl.load(logits + row * logits_stride + column, exists & (row < rows), 0.0).to(tl.float32)
        x = x * tl.load(scales + column, exists, 0.0) + tl.load(bases + column, exists, 0.0)
        x = tl.where(target < STREAMS, x, MINUS_INFINITY)
        x = tl.exp(x - tl.max(x, 2, keep_dims=True))
        x = tl.where(exists, x / tl.sum(x, 2, keep_dims=True) + epsilon, 0.0)
        x /= tl.sum(x, 1, keep_dims=True) + epsilon
        for _ in range(iterations - 1):
            x /= tl.sum(x, 2, keep_dims=True) + epsilon
            x /= tl.sum(x, 1, keep_dims=True) + epsilon
        tl.store(out + row * WIDTH + (2 + target) * STREAMS + source, x, exists & (row < rows))
