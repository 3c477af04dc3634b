"""LoRA adapters, many in one step. `graph/adapter_parts.py` gives the layout and the formula.

The grid has a program for each row. Within a tile of rows, the first with some adapter and site multiplies
for all that have the same, and the others end at once.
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
    narrow,
)

FIRST, COUNT, RANK, A, B, GAIN, OFFSET, RECORD_FIELDS = map(tl.constexpr, range(8))


@triton.jit
def slot_and_site(row: Tile, live: Tile, where: Several, CHOSEN: tl.constexpr) -> Several:
    """With `CHOSEN`, a row is a pair of a token and one of its experts. Another rank's has no adapter."""
    slots, routes, site, first_expert, experts = where
    if CHOSEN:
        token = row // CHOSEN
        expert = tl.load(routes + token * (2 * CHOSEN) + row % CHOSEN, live, -1.0).to(tl.int32) - first_expert
        live = live & (expert >= 0) & (expert < experts)
        return tl.load(slots + token, live, 0.0).to(tl.int32), tl.where(live, site + 2 * expert, site)
    else:
        return tl.load(slots + row, live, 0.0).to(tl.int32), site + 0 * row


@triton.jit
def group_of(rows: Number, where: Several, ROWS: tl.constexpr, CHOSEN: tl.constexpr) -> Several:
    """Gives the tile's rows, those that are like this program's, whether it leads them, its slot and site."""
    own = tl.program_id(0)
    row = own // ROWS * ROWS + tl.arange(0, ROWS)
    slot, site = slot_and_site(row, row < rows, where, CHOSEN)
    own_slot, own_site = tl.max(tl.where(row == own, slot, 0)), tl.max(tl.where(row == own, site, 0))
    alike = (row < rows) & (slot == own_slot) & (site == own_site)
    leads = tl.min(tl.where(alike, row, rows)) == own
    return row.to(tl.int64), alike, leads, own_slot.to(tl.int64), own_site


@triton.jit
def times_transposed(x: Tile, alike: Tile, a: Tile, live: Tile, inputs: Number, DEPTH: tl.constexpr) -> Tile:
    """`x` and `a` point to the starts of rows of `inputs` elements."""
    total = tl.zeros([x.shape[0], a.shape[0]], tl.float32)
    for start in range(0, inputs, DEPTH):
        column = start + tl.arange(0, DEPTH)
        weights = tl.load(a[:, None] + column[None, :], live[:, None] & (column < inputs)[None, :], 0.0)
        values = tl.load(x[:, None] + column[None, :], alike[:, None] & (column < inputs)[None, :], 0.0)
        total = dot(values.to(weights.dtype), tl.trans(weights), total)
    return total


@triton.jit(do_not_specialize=["rows", "site", "first_expert", "experts", "x_share", "directory_stride"])
def shrink(
    shrunk: Pointer,
    x: Pointer,
    slots: Pointer,
    routes: Pointer,
    directory: Pointer,
    pool: Pointer,
    x_stride: Number,
    directory_stride: Number,
    pool_stride: Number,
    rows: Number,
    inputs: Number,
    site: Number,
    first_expert: Number,
    experts: Number,
    x_share: Number,
    ROWS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Gives `x @ A.T`, with the parts side by side. So many rows in a row, `x_share`, have the same `x`."""
    if OVERLAP:
        follow_last_kernel()
    row, alike, leads, slot, own_site = group_of(
        rows, (slots, routes, site, first_expert, experts), ROWS, CHOSEN
    )
    if leads & (slot > 0):
        records, weights = directory + slot * directory_stride, pool + (slot - 1) * pool_stride
        column = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
        # Each column finds its row of some part's A.
        start, done = tl.full([RANKS], -1, tl.int32), 0
        for at in range(tl.load(records + own_site), tl.load(records + own_site + 1), RECORD_FIELDS):
            rank = tl.maximum(tl.load(records + at + RANK), 0)
            inside = (column >= done) & (column < done + rank)
            start = tl.where(inside, tl.load(records + at + A) + (column - done) * inputs, start)
            done += rank
        if tl.program_id(1) * RANKS < done:
            x_rows = x + row // x_share * x_stride
            total = times_transposed(x_rows, alike, weights + start, start >= 0, inputs, DEPTH)
            places = shrunk + row[:, None] * (tl.num_programs(1) * RANKS) + column[None, :]
            tl.store(places, narrow(total, shrunk.dtype.element_ty), alike[:, None])


@triton.jit(do_not_specialize=["rows", "site", "first_expert", "experts", "x_share", "directory_stride"])
def expand(
    out: Pointer,
    y: Pointer,
    shrunk: Pointer,
    x: Pointer,
    slots: Pointer,
    routes: Pointer,
    directory: Pointer,
    pool: Pointer,
    y_stride: Number,
    shrunk_stride: Number,
    x_stride: Number,
    directory_stride: Number,
    pool_stride: Number,
    rows: Number,
    width: Number,
    inputs: Number,
    site: Number,
    first_expert: Number,
    experts: Number,
    x_share: Number,
    blank: Number,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow_last_kernel()
    row, alike, leads, slot, own_site = group_of(
        rows, (slots, routes, site, first_expert, experts), ROWS, CHOSEN
    )
    if leads:
        records, weights = directory + slot * directory_stride, pool + (slot - 1) * pool_stride
        first_column = tl.program_id(1) * COLUMNS
        column = first_column + tl.arange(0, COLUMNS)
        present = alike[:, None] & (column < width)[None, :]
        if y is None:
            total = tl.zeros([ROWS, COLUMNS], tl.float32) + blank
        else:
            total = tl.load(y + row[:, None] * y_stride + column[None, :], present, 0.0).to(tl.float32)
        done = 0
        for at in range(tl.load(records + own_site), tl.load(records + own_site + 1), RECORD_FIELDS):
            record = records + at
            first, count, rank = tl.load(record + FIRST), tl.load(record + COUNT), tl.load(record + RANK)
            if (first < first_column + COLUMNS) & (first + count > first_column):
                own = column - first
                inside = (own >= 0) & (own < count)
                gain, offset = tl.load(record + GAIN), tl.load(record + OFFSET)
                if gain >= 0:
                    total += total * tl.load(weights + gain + own, inside, 0.0).to(tl.float32)[None, :]
                if rank < 0:
                    a = weights + tl.load(record + A) + own * inputs
                    whole = times_transposed(x + row // x_share * x_stride, alike, a, inside, inputs, DEPTH)
                    total = tl.where(inside[None, :], whole, total)
                for start in range(0, rank, RANKS):
                    index = start + tl.arange(0, RANKS)
                    places = shrunk + row[:, None] * shrunk_stride + done + index[None, :]
                    sums = tl.load(places, alike[:, None] & (index < rank)[None, :], 0.0)
                    b = weights + tl.load(record + B) + index[:, None] * count + own[None, :]
                    total = dot(sums, tl.load(b, (index < rank)[:, None] & inside[None, :], 0.0), total)
                if offset >= 0:
                    total += tl.load(weights + offset + own, inside, 0.0).to(tl.float32)[None, :]
            done += tl.maximum(rank, 0)
        tl.store(out + row[:, None] * width + column[None, :], narrow(total, out.dtype.element_ty), present)


@triton.jit(do_not_specialize=["site", "directory_stride"])
def adapt_embedding(
    out: Pointer,
    y: Pointer,
    token_ids: Pointer,
    slots: Pointer,
    directory: Pointer,
    pool: Pointer,
    directory_stride: Number,
    pool_stride: Number,
    width: Number,
    site: Number,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is rows, and tiles of columns."""
    if OVERLAP:
        follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = column < width
    slot = tl.load(slots + row).to(tl.int64)
    records, weights = directory + slot * directory_stride, pool + (slot - 1) * pool_stride
    total = tl.load(y + row * width + column, live, 0.0).to(tl.float32)
    for at in range(tl.load(records + site), tl.load(records + site + 1), RECORD_FIELDS):
        record = records + at
        own, rank = tl.load(token_ids + row) - tl.load(record + FIRST), tl.load(record + RANK)
        if (own >= 0) & (own < tl.load(record + COUNT)):
            a = weights + tl.load(record + A)
            if rank < 0:
                total = tl.load(a + own * width + column, live, 0.0).to(tl.float32)
            for index in range(rank):
                b = tl.load(weights + tl.load(record + B) + index * width + column, live, 0.0)
                total += tl.load(a + own * rank + index).to(tl.float32) * b.to(tl.float32)
    tl.store(out + row * width + column, narrow(total, out.dtype.element_ty), live)
