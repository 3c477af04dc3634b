"""Penalties, masks and the sampling of `backends/reference/sampler.py`, with no sort.

`counts` has a row for each slot with penalties: for each token, twice the count that frequency and presence
go by, plus one if it was seen at all.
"""

import triton
import triton.language as tl

from shardline.backends import host_sampler
from shardline.backends.triton.kernels.common import (
    MINUS_INFINITY,
    Number,
    Pointer,
    Several,
    Tile,
    follow_last_kernel,
)

# These are the fields of a row of `settings`. The first six are float32, and `COUNT` is what the sampled
# token adds to its count.
TEMPERATURE, TOP_P, TYPICAL_P, REPETITION, FREQUENCY, PRESENCE = map(tl.constexpr, range(6))
TOP_K, FIRST_KEY, SECOND_KEY, SLOT, PENALISED, COUNT, MASK, FIELDS = map(tl.constexpr, range(6, 14))
NO_TOKEN = tl.constexpr(host_sampler.NO_TOKEN)
LARGEST = tl.constexpr(3.4028234663852886e38)
INFINITE_BITS = tl.constexpr(0x7F800000)


@triton.jit
def real(settings: Pointer, FIELD: tl.constexpr) -> Number:
    return tl.load(settings + FIELD).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def recall_tokens(
    tokens: Pointer, last_sampled: Pointer, rows: Number, ROWS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """Replaces each `-1 - slot` by the token that the slot sampled last, which the host may not have seen."""
    if OVERLAP:
        follow_last_kernel()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.load(tokens + row, row < rows, 0)
    tl.store(tokens + row, tl.load(last_sampled - 1 - token, token < 0, 0), mask=token < 0)


@triton.jit
def adjust(
    logits: Pointer,
    settings: Pointer,
    counts: Pointer,
    masks: Pointer,
    vocabulary: Number,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is rows and tiles of tokens."""
    if OVERLAP:
        follow_last_kernel()
    settings += tl.program_id(0) * FIELDS
    penalised = tl.load(settings + PENALISED) != 0
    mask = tl.load(settings + MASK)
    if penalised | (mask >= 0):
        token = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        present = token < vocabulary
        places = logits + tl.program_id(0).to(tl.int64) * vocabulary + token
        x = tl.load(places, present, 0.0)
        repetition = real(settings, REPETITION)
        slot_counts = counts + tl.load(settings + SLOT).to(tl.int64) * vocabulary
        count = tl.load(slot_counts + token, token < tl.where(penalised, vocabulary, 0), 0)
        repeated = tl.where(x < 0, x * repetition, x / repetition)
        repeated = tl.where(repeated > LARGEST, LARGEST, tl.where(repeated < -LARGEST, -LARGEST, repeated))
        x = tl.where(count * (repetition != 1).to(tl.int32) > 0, repeated, x)
        x -= tl.where(count > 1, real(settings, FREQUENCY) * (count >> 1) + real(settings, PRESENCE), 0.0)
        bits = masks + mask * ((vocabulary + 31) // 32)
        word = tl.load(bits + token // 32, token < tl.where(mask >= 0, vocabulary, 0), -1)
        tl.store(places, tl.where((word >> token % 32 & 1) != 0, x, MINUS_INFINITY), mask=present)


@triton.jit
def keep_nearest(
    row: Pointer, vocabulary: Number, point: Number, wanted: Number, BY_MASS: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Keeps the tokens nearest to `point` that make up the count or mass `wanted`, ties included.

    It bisects the distances' bit patterns, and moves each bound on to a distance that occurs.
    """
    low = tl.full([], 0, tl.int32)
    high = tl.full([], INFINITE_BITS, tl.int32)
    while low < high:
        middle = low + (high - low) // 2
        amount = tl.zeros([TILE], tl.float32)
        below = tl.zeros([TILE], tl.int32)
        above = tl.full([TILE], INFINITE_BITS, tl.int32)
        for first in range(0, vocabulary, TILE):
            token = first + tl.arange(0, TILE)
            x = tl.load(row + token, token < vocabulary, MINUS_INFINITY)
            distance = tl.abs(x - point).to(tl.int32, bitcast=True)
            near = distance <= middle
            amount += tl.where(near, tl.exp(x) if BY_MASS else 1.0, 0.0)
            below = tl.maximum(below, tl.where(near, distance, 0))
            above = tl.minimum(above, tl.where(near, INFINITE_BITS, distance))
        gathered = tl.sum(amount)
        enough = (gathered >= wanted) & (gathered > 0)
        low = tl.where(enough, low, tl.min(above))
        high = tl.where(enough, tl.max(below), high)
    for first in range(0, vocabulary, TILE):
        token = first + tl.arange(0, TILE)
        x = tl.load(row + token, token < vocabulary, 0.0)
        far = tl.abs(x - point).to(tl.int32, bitcast=True) > high
        tl.store(row + token, tl.where(far, MINUS_INFINITY, x), mask=token < vocabulary)
    tl.debug_barrier()


@triton.jit
def mass_and_mean(row: Pointer, vocabulary: Number, TILE: tl.constexpr) -> Several:
    mass = tl.zeros([TILE], tl.float32)
    moment = tl.zeros([TILE], tl.float32)
    for first in range(0, vocabulary, TILE):
        token = first + tl.arange(0, TILE)
        x = tl.load(row + token, token < vocabulary, MINUS_INFINITY)
        weight = tl.exp(x)
        mass = mass + weight
        moment = moment + tl.where(weight > 0, weight * x, 0.0)
    total = tl.sum(mass)
    return total, tl.sum(moment) / total


@triton.jit
def scramble(bits: Tile) -> Tile:
    bits = (bits ^ bits >> 16) * 0x21F0AAAD
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return bits ^ bits >> 15


@triton.jit
def waiting_times(token: Tile, first_key: Number, second_key: Number) -> Tile:
    bits = scramble(scramble(token.to(tl.uint32) + first_key) ^ second_key)
    # The short times win the race, and `1 - chance` would lose their digits.
    chance = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = chance * (1 + chance * (1 / 2 + chance * (1 / 3 + chance * (1 / 4 + chance / 5))))
    return tl.where(chance < 1 / 16, series, -tl.log(rest))


@triton.jit
def first_highest(row: Pointer, vocabulary: Number, keys: Several, TILE: tl.constexpr) -> Several:
    """Gives the best token and its value, which is infinite if any is NaN. With `keys`, it samples."""
    highest = tl.full([TILE], MINUS_INFINITY, tl.float32)
    at = tl.zeros([TILE], tl.int32)
    for first in range(0, vocabulary, TILE):
        token = first + tl.arange(0, TILE)
        x = tl.load(row + token, token < vocabulary, MINUS_INFINITY)
        x = tl.where(x == x, x, float("inf"))
        if keys is not None:
            x -= tl.log(waiting_times(token, keys[0], keys[1]))
        at = tl.where(x > highest, token, at)
        highest = tl.maximum(highest, x)
    best = tl.max(highest)
    return tl.min(tl.where(highest == best, at, vocabulary - 1)), best


@triton.jit
def sample(
    tokens: Pointer,
    logits: Pointer,
    settings: Pointer,
    counts: Pointer,
    last_sampled: Pointer,
    vocabulary: Number,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program samples one row."""
    if OVERLAP:
        follow_last_kernel()
    row = logits + tl.program_id(0).to(tl.int64) * vocabulary
    settings = settings + tl.program_id(0) * FIELDS
    chosen, highest = first_highest(row, vocabulary, None, TILE)
    finite = tl.abs(highest) <= LARGEST
    temperature = real(settings, TEMPERATURE)
    if finite & (temperature != 0):
        for first in range(0, vocabulary, TILE):
            token = first + tl.arange(0, TILE)
            x = tl.load(row + token, token < vocabulary, 0.0)
            tl.store(row + token, (x - highest) / temperature, mask=token < vocabulary)
        tl.debug_barrier()
        top_k = tl.load(settings + TOP_K)
        if (top_k > 0) & (top_k < vocabulary):
            keep_nearest(row, vocabulary, 0.0, top_k.to(tl.float32), False, TILE)
        for typical in range(2):
            share = tl.where(typical == 1, real(settings, TYPICAL_P), real(settings, TOP_P))
            if share < 1:
                mass, mean = mass_and_mean(row, vocabulary, TILE)
                keep_nearest(row, vocabulary, tl.where(typical == 1, mean, 0.0), share * mass, True, TILE)
        first_key = tl.load(settings + FIRST_KEY).to(tl.uint32, bitcast=True)
        second_key = tl.load(settings + SECOND_KEY).to(tl.uint32, bitcast=True)
        chosen, highest = first_highest(row, vocabulary, (first_key, second_key), TILE)
    tl.store(tokens + tl.program_id(0), tl.where(finite, chosen, NO_TOKEN))
    slot = tl.load(settings + SLOT)
    tl.store(last_sampled + slot, chosen)
    if tl.load(settings + PENALISED) != 0:
        count = counts + slot.to(tl.int64) * vocabulary + chosen
        tl.store(count, (tl.load(count) | 1) + tl.load(settings + COUNT))
