"""Matmuls with dense or packed weights, for one matrix or for a layer's experts together.

Weights are the left operand, so totals are `[outputs, rows]`. The left operand is the one that needs 64 rows
on Hopper, and the one that a tensor core takes from registers, where unpacked weights already are.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import (
    Number,
    Pointer,
    Several,
    Tile,
    dot,
    follow_last_kernel,
    is_last_to_arrive,
    narrow,
)
from shardline.backends.triton.kernels.packed import factors_of, first_words, weights_of_run

# These are the fields of an expert's row of `places`. Its arrays are so many `ALIGNMENT` elements after the
# first expert's.
WEIGHTS, STARTS, SOURCES, RUNS, LINES, FIELDS = map(tl.constexpr, range(6))
ALIGNMENT = tl.constexpr(16)


@triton.jit
def multiply_dense(
    weight_rows: Tile,
    x_rows: Tile,
    live: Tile,
    inputs: Number,
    first_run: Number,
    end_run: Number,
    RUN: tl.constexpr,
) -> Tile:
    total = tl.zeros([weight_rows.shape[0], x_rows.shape[0]], tl.float32)
    for run in range(first_run, end_run):
        column = run * RUN + tl.arange(0, RUN)
        weights = tl.load(weight_rows[:, None] + column[None, :], mask=column[None, :] < inputs, other=0.0)
        present = live[None, :] & (column[:, None] < inputs)
        x = tl.load(x_rows[None, :] + column[:, None], mask=present, other=0.0)
        total = dot(weights, x.to(weights.dtype), total)
    return total


@triton.jit
def multiply_packed(
    columns: Tile,
    x_rows: Tile,
    x_scales: Tile,
    live: Tile,
    starts: Pointer,
    table: Pointer,
    first_run: Number,
    end_run: Number,
    BITS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    ZERO: tl.constexpr,
    QUADS: tl.constexpr,
    SUPERBLOCKS: tl.constexpr,
    RUN: tl.constexpr,
    STAGES: tl.constexpr,
) -> Tile:
    """Scales each run's sums instead of its weights, which is less work and is exact in the weights.

    Loads that wait for `starts` get only half of the stages.
    """
    zeros = tl.zeros([columns.shape[0], x_rows.shape[0]], tl.float32)
    total = zeros
    for run in tl.range(first_run, end_run, num_stages=STAGES if starts is None else 2 * STAGES - 1):
        values, scales = weights_of_run(
            columns,
            starts,
            table,
            run,
            x_rows.dtype.element_ty,
            BITS,
            CODE_TYPE,
            ZERO,
            QUADS,
            SUPERBLOCKS,
            RUN,
        )
        x = tl.load(x_rows[None, :] + (run * RUN + tl.arange(0, RUN))[:, None], mask=live[None, :], other=0)
        if x.dtype == tl.uint8:
            values = values.to(tl.float8e4nv, bitcast=True)
            x = x.to(tl.float8e4nv, bitcast=True)
        sums = dot(values, x, zeros)
        if x_scales is not None:
            sums *= tl.load(x_scales + run)[None, :]
        total += sums * scales[:, None]
    return total


@triton.jit
def find_expert(counts: Pointer, experts: Number, ROWS: tl.constexpr, EXPERTS: tl.constexpr) -> Several:
    """Gives the expert that this tile of rows belongs to, the tile's first member, and the expert's count."""
    expert = tl.arange(0, EXPERTS)
    count = tl.load(counts + expert, mask=expert < experts, other=0)
    tiles = (count + ROWS - 1) // ROWS
    passed = tl.cumsum(tiles, 0) <= tl.program_id(0)
    found = tl.minimum(tl.sum(passed.to(tl.int32)), experts - 1)
    first = (tl.program_id(0) - tl.sum(tl.where(expert < found, tiles, 0))) * ROWS
    return found, first, tl.load(counts + found)


@triton.jit(do_not_specialize=["rows", "runs", "lines", "splits", "experts", "pairs_a_row"])
def matmul(
    out: Pointer,
    x: Pointer,
    x_scales: Pointer,
    weights: Pointer,
    starts: Pointer,
    table: Pointer,
    bias: Pointer,
    partials: Pointer,
    arrivals: Pointer,
    places: Pointer,
    members: Pointer,
    counts: Pointer,
    out_stride: Number,
    x_stride: Number,
    rows: Number,
    outputs: Number,
    inputs: Number,
    runs: Number,
    lines: Number,
    splits: Number,
    experts: Number,
    pairs_a_row: Number,
    BITS: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    ZERO: tl.constexpr,
    QUADS: tl.constexpr,
    SUPERBLOCKS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    EXPERTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is tiles of rows, tiles of outputs, and splits of the runs. Dense weights have no `BITS`.

    With `places`, a row of `out` is a pair of a token and one of its experts, and `pairs_a_row` of them share
    a row of `x`. Each expert has `rows` places in `members` to list its pairs in.
    """
    if OVERLAP:
        follow_last_kernel()
    if places is None:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        live, x_row = row < rows, row
    else:
        expert, first, count = find_expert(counts, experts, ROWS, EXPERTS)
        place = places + expert * FIELDS
        own_runs = tl.load(place + RUNS).to(tl.int32)
        lines = tl.load(place + LINES).to(tl.int32)
        # An expert without runs is stored otherwise, and left to another launch.
        if (first >= count) | (own_runs == 0):
            return
        if BITS is not None:
            runs = own_runs
        live = first + tl.arange(0, ROWS) < count
        row = tl.load(members + expert * rows + first + tl.arange(0, ROWS), mask=live, other=0)
        x_row = row // pairs_a_row
        weights += tl.load(place + WEIGHTS) * ALIGNMENT
        if bias is not None:
            bias += expert * out_stride
        if starts is not None:
            starts += tl.load(place + STARTS) * ALIGNMENT
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split = tl.program_id(2)
    x_rows = x + x_row.to(tl.int64) * x_stride
    first_run = runs * split // splits
    end_run = runs * (split + 1) // splits
    if BITS is None:
        # A tile that overhangs reads the first outputs again, so its loads need no mask.
        weight_rows = weights + (output % outputs).to(tl.int64) * inputs
        total = multiply_dense(weight_rows, x_rows, live, inputs, first_run, end_run, RUN)
    else:
        columns = first_words(weights, output, outputs, lines)
        row_scales = None if x_scales is None else x_scales + tl.where(live, x_row, 0) * (x_stride // RUN)
        # fmt: off
        total = multiply_packed(
            columns, x_rows, row_scales, live, starts, table, first_run, end_run,
            BITS, CODE_TYPE, ZERO, QUADS, SUPERBLOCKS, RUN, STAGES,
        )
        # fmt: on
        total *= factors_of(columns, lines, CODE_TYPE)[:, None]

    if partials is not None:
        if splits > 1:
            tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
            within = tl.arange(0, ROWS)[None, :] * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
            tile_partials = partials + tile * splits * (ROWS * OUTPUTS) + within
            tl.store(tile_partials + split * (ROWS * OUTPUTS), total, mask=live[None, :])
            if is_last_to_arrive(arrivals + tile, splits):
                whole = add_partials(tile_partials, live, splits, 128 // ROWS)
                finish(out, whole, bias, out_stride, row, live, output, outputs)
            return
    finish(out, total, bias, out_stride, row, live, output, outputs)


@triton.jit
def add_partials(tile_partials: Tile, live: Tile, splits: Number, AT_ONCE: tl.constexpr) -> Tile:
    total = tl.zeros(tile_partials.shape, tl.float32)
    for first in range(0, splits, AT_ONCE):
        for each in tl.static_range(AT_ONCE):
            place = tile_partials + (first + each) * (tile_partials.shape[0] * tile_partials.shape[1])
            present = tl.where(live, first + each, splits)[None, :] < splits
            total += tl.load(place, present, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def finish(
    out: Pointer,
    total: Tile,
    bias: Pointer,
    out_stride: Number,
    row: Tile,
    live: Tile,
    output: Tile,
    outputs: Number,
) -> None:
    if bias is not None:
        total += tl.load(bias + output, mask=output < outputs, other=0.0)[:, None]
    places = out + row.to(tl.int64)[None, :] * out_stride + output[:, None]
    tl.store(places, narrow(total, out.dtype.element_ty), mask=live[None, :] & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["rows"])
def matmul_by_head(
    out: Pointer,
    x: Pointer,
    weights: Pointer,
    out_stride: Number,
    x_stride: Number,
    rows: Number,
    outputs: Number,
    inputs: Number,
    kept: Number,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is tiles of rows, tiles of outputs, and heads. A head's last `kept` columns are copied."""
    if OVERLAP:
        follow_last_kernel()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    head = tl.program_id(2)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    live = row < rows
    x_rows = x + row.to(tl.int64) * x_stride + head * (inputs + kept)
    weight_rows = weights + (head * outputs + output % outputs).to(tl.int64) * inputs
    total = multiply_dense(weight_rows, x_rows, live, inputs, 0, (inputs + RUN - 1) // RUN, RUN)
    out += head * (outputs + kept)
    finish(out, total, None, out_stride, row, live, output, outputs)
    for first in range(tl.program_id(1) * OUTPUTS, kept, tl.num_programs(1) * OUTPUTS):
        column = first + tl.arange(0, OUTPUTS)[None, :]
        present = live[:, None] & (column < kept)
        values = tl.load(x_rows[:, None] + inputs + column, mask=present)
        tl.store(out + row.to(tl.int64)[:, None] * out_stride + outputs + column, values, mask=present)
