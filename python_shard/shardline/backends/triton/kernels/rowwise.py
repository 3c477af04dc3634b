"""Ops that treat each row by itself. All compute in float32."""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import Number, Pointer, follow_last_kernel, narrow, tanh


@triton.jit(do_not_specialize=["rows", "first", "held"])
def take_rows(
    out: Pointer,
    x: Pointer,
    indexes: Pointer,
    x_stride: Number,
    rows: Number,
    width: Number,
    first: Number,
    held: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`x` holds `held` rows from `first` on. Any other index gives zeros."""
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (row < rows) & (column < width)
    index = tl.load(indexes + row, mask=row < rows, other=0).to(tl.int64) - first
    values = tl.load(x + index * x_stride + column, mask=present & (index >= 0) & (index < held), other=0.0)
    tl.store(out + row * width + column, values, mask=present)


@triton.jit(do_not_specialize=["rows"])
def elementwise(
    out: Pointer,
    x: Pointer,
    times: Pointer,
    plus: Pointer,
    out_stride: Number,
    x_stride: Number,
    times_stride: Number,
    plus_stride: Number,
    rows: Number,
    width: Number,
    number: Number,
    FUNCTION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
    LONE_COLUMN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Computes `FUNCTION(x) * number * times + plus`. A stride of 0 gives every row the same vector."""
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (row < rows) & (column < width)
    y = tl.load(x + row * x_stride + column * (0 if LONE_COLUMN else 1), present, 0.0).to(tl.float32)
    if FUNCTION == "sigmoid":
        y = 1 / (1 + tl.exp(-y))
    elif FUNCTION == "clamped":
        y = tl.where(y > LIMIT, LIMIT, y)
        y = y / (1 + tl.exp(-SLOPE * y))
    elif FUNCTION == "silu":
        y = y / (1 + tl.exp(-y))
    elif FUNCTION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        y = y / (1 + tl.exp(-1.5957691216057308 * (y + 0.044715 * y * y * y)))
    elif FUNCTION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif FUNCTION == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    elif FUNCTION == "root_sigmoid":
        root = tl.sqrt(tl.maximum(tl.abs(y), 1e-6))
        y = 1 / (1 + tl.exp(tl.where(y < 0, root, tl.where(y > 0, -root, y))))
    elif FUNCTION == "tanh":
        y = tanh(y)
    else:
        tl.static_assert(FUNCTION is None or FUNCTION == "identity")
    y *= number
    if times is not None:
        factor = tl.load(times + row * times_stride + column, present, 0.0).to(tl.float32)
        if FUNCTION == "clamped":
            factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor)) + OFFSET
        y *= factor
    if plus is not None:
        y += tl.load(plus + row * plus_stride + column, present, 0.0).to(tl.float32)
    tl.store(out + row * out_stride + column, narrow(y, out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["rows", "period", "shift"])
def scale_by_position(
    out: Pointer,
    x: Pointer,
    positions: Pointer,
    x_stride: Number,
    rows: Number,
    width: Number,
    growth: Number,
    period: Number,
    shift: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (row < rows) & (column < width)
    periods = (tl.load(positions + row, row < rows, 0) + shift) // period
    y = tl.load(x + row * x_stride + column, present, 0.0).to(tl.float32)
    y *= 1 + growth * tl.log(1 + periods.to(tl.float32))
    tl.store(out + row * width + column, narrow(y, out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["stretches"])
def norm(
    out: Pointer,
    sums: Pointer,
    x: Pointer,
    plus: Pointer,
    weight: Pointer,
    bias: Pointer,
    x_stride: Number,
    plus_stride: Number,
    stretches: Number,
    stretches_a_row: Number,
    width: Number,
    epsilon: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Computes an RMS norm of each stretch of `width`, or with a `bias` a layer norm.

    With `plus`, that is added first, and the sums are written too.
    """
    if OVERLAP:
        follow_last_kernel()
    stretch = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    row = (stretch // stretches_a_row).to(tl.int64)
    within = stretch % stretches_a_row * width + column
    present = (stretch < stretches) & (column < width)
    place = stretch.to(tl.int64) * width + column
    factors = tl.load(weight + column, column < width, 0.0)
    y = tl.load(x + row * x_stride + within, present, 0.0).to(tl.float32)
    if plus is not None:
        y += tl.load(plus + row * plus_stride + within, present, 0.0).to(tl.float32)
        rounded = narrow(y, sums.dtype.element_ty)
        tl.store(sums + place, rounded, mask=present)
        y = rounded.to(tl.float32)
    if bias is not None:
        y = tl.where(present, y - tl.sum(y, 1)[:, None] / width, 0.0)
    y = y * tl.rsqrt(tl.sum(y * y, 1)[:, None] / width + epsilon) * factors
    if bias is not None:
        y += tl.load(bias + column, column < width, 0.0)
    tl.store(out + place, narrow(y, out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["rows"])
def clamp(
    out: Pointer,
    x: Pointer,
    bounds: Pointer,
    x_stride: Number,
    rows: Number,
    width: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    present = (row < rows) & (column < width)
    values = tl.load(x + row * x_stride + column, present, 0.0).to(tl.float32)
    held = tl.minimum(tl.maximum(values, tl.load(bounds)), tl.load(bounds + 1))
    tl.store(out + row * width + column, narrow(held, out.dtype.element_ty), present)
