"""MoE kernels: top-k routing, sorting the tokens by expert, and summing the results.

A token's routes are its experts' numbers and then their weights, in float32. Pair `token * chosen + n` is the
token with its nth expert.
"""

import triton
import triton.language as tl

from shardline.backends.triton.kernels.common import (
    MINUS_INFINITY,
    Number,
    Pointer,
    Tile,
    follow_last_kernel,
    narrow,
    softplus,
)
from shardline.backends.triton.kernels.matmuls import ALIGNMENT, FIELDS, RUNS, SOURCES

LOWEST = tl.constexpr(-3e38)


@triton.jit
def first_best(merits: Tile, numbers: Tile) -> Tile:
    """Gives the lowest number with the best merit along the last axis, which is kept."""
    AXIS: tl.constexpr = len(merits.shape) - 1
    best = tl.max(merits, AXIS, keep_dims=True)
    return tl.min(tl.where(merits == best, numbers, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def scores_of(logits: Tile, exists: Tile, SCORES: tl.constexpr) -> Tile:
    if SCORES == "SIGMOID":
        scores = 1 / (1 + tl.exp(-logits))
    elif SCORES == "SQRT_SOFTPLUS":
        scores = tl.sqrt(softplus(logits))
    else:
        scores = tl.where(exists, logits, MINUS_INFINITY)
        scores = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    return scores


@triton.jit
def route_by_token(
    out: Pointer,
    logits: Pointer,
    table: Pointer,
    token_ids: Pointer,
    logits_stride: Number,
    factor: Number,
    CHOSEN: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCORES: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_TILE: tl.constexpr,
    CHOSEN_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program has one row."""
    if OVERLAP:
        follow_last_kernel()
    row = tl.program_id(0)
    expert, choice = tl.arange(0, EXPERTS_TILE)[None, :], tl.arange(0, CHOSEN_TILE)
    own_logits = tl.load(logits + row * logits_stride + expert, expert < EXPERTS, 0.0).to(tl.float32)
    scores = scores_of(own_logits, expert < EXPERTS, SCORES)
    numbers = tl.load(table + tl.load(token_ids + row) * CHOSEN + choice, choice < CHOSEN, -1.0)
    weights = tl.sum(tl.where(numbers.to(tl.int32)[:, None] == expert, scores, 0.0), 1)
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    are_same = (numbers[:, None] == numbers[None, :]).to(tl.int32)
    is_repeat = tl.sum(tl.where(choice[None, :] < choice[:, None], are_same, 0), 1) > 0
    weights = tl.where(is_repeat, 0.0, weights * tl.sum(are_same, 1) * factor)
    tl.store(out + row * (2 * CHOSEN) + choice, tl.where(is_repeat, EXPERTS, numbers), choice < CHOSEN)
    tl.store(out + row * (2 * CHOSEN) + CHOSEN + choice, weights, choice < CHOSEN)


@triton.jit(do_not_specialize=["rows"])
def route(
    out: Pointer,
    logits: Pointer,
    bias: Pointer,
    factors: Pointer,
    logits_stride: Number,
    rows: Number,
    factor: Number,
    CHOSEN: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCORES: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_KEPT: tl.constexpr,
    RANKED_BY: tl.constexpr,
    MEMBERS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS_TILE: tl.constexpr,
    MEMBERS_TILE: tl.constexpr,
    CHOSEN_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Tiles are `[rows, groups, members]`. Even a row of NaN gets distinct experts that exist."""
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    place = tl.arange(0, GROUPS_TILE * MEMBERS_TILE)[None, :]
    expert = place // MEMBERS_TILE * MEMBERS + place % MEMBERS_TILE
    exists = (place // MEMBERS_TILE < GROUPS) & (place % MEMBERS_TILE < MEMBERS)
    scores = tl.load(logits + row * logits_stride + expert, (row < rows) & exists, 0.0).to(tl.float32)
    scores = scores_of(scores, exists, SCORES)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + expert, exists, 0.0)
    merits = tl.where(exists, tl.where(merits > -1e30, merits, -1e30), MINUS_INFINITY)

    if GROUPS_KEPT < GROUPS:
        group = tl.arange(0, GROUPS_TILE)[None, :]
        member = tl.arange(0, MEMBERS_TILE)[None, None, :]
        grouped = tl.reshape(merits, [ROWS, GROUPS_TILE, MEMBERS_TILE])
        left = grouped
        standing = tl.zeros([ROWS, GROUPS_TILE], tl.float32)
        for _ in range(RANKED_BY):
            standing += tl.max(left, 2)
            left = tl.where(member == first_best(left, member), MINUS_INFINITY, left)
        kept = tl.zeros([ROWS, GROUPS_TILE], tl.int1)
        for _ in range(GROUPS_KEPT):
            kept |= group == first_best(tl.where(kept, MINUS_INFINITY, standing), group)
        grouped = tl.where(kept[:, :, None], grouped, tl.minimum(grouped, LOWEST))
        merits = tl.reshape(grouped, [ROWS, GROUPS_TILE * MEMBERS_TILE])

    choice = tl.arange(0, CHOSEN_TILE)[None, :]
    numbers = tl.zeros([ROWS, CHOSEN_TILE], tl.int32)
    weights = tl.zeros([ROWS, CHOSEN_TILE], tl.float32)
    for turn in range(CHOSEN):
        best = first_best(merits, place)
        numbers = tl.where(choice == turn, best // MEMBERS_TILE * MEMBERS + best % MEMBERS_TILE, numbers)
        weight = tl.sum(tl.where(place == best, scores, 0.0), 1, keep_dims=True)
        weights = tl.where(choice == turn, weight, weights)
        merits = tl.where(place == best, MINUS_INFINITY, merits)
    if NORMALIZE:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    present = (row < rows) & (choice < CHOSEN)
    if factors is not None:
        weights *= tl.load(factors + numbers, present, 0.0)
    tl.store(out + row * (2 * CHOSEN) + choice, numbers.to(tl.float32), mask=present)
    tl.store(out + row * (2 * CHOSEN) + CHOSEN + choice, weights * factor, mask=present)


@triton.jit(do_not_specialize=["rows", "first"])
def list_members(
    members: Pointer,
    counts: Pointer,
    routes: Pointer,
    rows: Number,
    first: Number,
    CHOSEN: tl.constexpr,
    CHOSEN_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program lists one expert's pairs, in order."""
    if OVERLAP:
        follow_last_kernel()
    expert = tl.program_id(0)
    choices = tl.arange(0, CHOSEN_TILE)[None, :]
    count = 0
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)
        present = (row[:, None] < rows) & (choices < CHOSEN)
        numbers = tl.load(routes + row[:, None] * (2 * CHOSEN) + choices, present, -1.0).to(tl.int32)
        choice = tl.max(tl.where(numbers == first + expert, choices, -1), 1)
        found = (choice >= 0).to(tl.int32)
        place = members + expert * rows + count + tl.cumsum(found, 0) - 1
        tl.store(place, row * CHOSEN + choice, mask=choice >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["pairs", "first", "experts", "chosen", "pairs_a_row"])
def arrange_pairs(
    out: Pointer,
    x: Pointer,
    routes: Pointer,
    sources: Pointer,
    places: Pointer,
    x_stride: Number,
    pairs: Number,
    lanes: Number,
    first: Number,
    experts: Number,
    chosen: Number,
    pairs_a_row: Number,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Puts each pair's activations in the order of its own expert's lanes."""
    if OVERLAP:
        follow_last_kernel()
    pair = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    lane = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    expert = tl.load(routes + pair // chosen * chosen + pair, pair < pairs, -1.0).to(tl.int32) - first
    is_local = (expert >= 0) & (expert < experts)
    present = lane < tl.load(places + expert * FIELDS + RUNS, is_local, 0).to(tl.int32) * RUN
    expert_sources = sources + tl.load(places + expert * FIELDS + SOURCES, is_local, 0) * ALIGNMENT
    source = tl.load(expert_sources + lane, present, -1)
    values = tl.load(x + (pair // pairs_a_row).to(tl.int64) * x_stride + source, source >= 0, 0.0)
    tl.store(out + pair.to(tl.int64) * lanes + lane, values, mask=is_local & (lane < lanes))


@triton.jit(do_not_specialize=["rows", "first", "experts"])
def mix(
    out: Pointer,
    results: Pointer,
    routes: Pointer,
    rows: Number,
    width: Number,
    first: Number,
    experts: Number,
    CHOSEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sums each token's results from the experts that this rank holds. The others' were never written."""
    if OVERLAP:
        follow_last_kernel()
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for choice in tl.static_range(CHOSEN):
        expert = tl.load(routes + row * (2 * CHOSEN) + choice, row < rows, -1.0).to(tl.int32) - first
        weight = tl.load(routes + row * (2 * CHOSEN) + CHOSEN + choice, row < rows, 0.0)
        present = (expert >= 0) & (expert < experts) & (column < width)
        total += (
            tl.load(results + (row * CHOSEN + choice) * width + column, present, 0.0).to(tl.float32) * weight
        )
    tl.store(out + row * width + column, narrow(total, out.dtype.element_ty), (row < rows) & (column < width))
