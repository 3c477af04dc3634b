"""What several kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra import cuda
from triton.language.target_info import cuda_capability_geq

# Triton gives `int` and `float` annotations a meaning, so arguments are annotated as what they become.
Pointer: TypeAlias = tl.tensor
Number: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Several: TypeAlias = tl.tuple
# The interpreter holds bfloat16 as integers. It can only convert them to float32, and cuts where it should
# round.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
MINUS_INFINITY = tl.constexpr(float("-inf"))
MAX_FP8 = tl.constexpr(448.0)


@triton.jit
def follow_last_kernel() -> None:
    """Comes first in a kernel that was launched to overlap: it then starts up while the last one ends."""
    cuda.gdc_wait()
    cuda.gdc_launch_dependents()


@triton.jit
def count_to(table: Pointer, END: tl.constexpr) -> Tile:
    """Gives what `tl.arange` does, from a table of whole numbers.

    Triton unpacks an operand in the tensor core's own layout only if it is made of loads and constants alone.
    Else the unpacked tile goes through shared memory, with bank conflicts.
    """
    return tl.load(table + tl.arange(0, END))


@triton.jit
def small_fp8(codes: Tile) -> Tile:
    """FP8's bits make a float16 that is 256 times smaller, on cards without FP8 too."""
    return (
        ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    )


@triton.jit
def from_fp8(codes: Tile, DTYPE: tl.constexpr) -> Tile:
    """Takes bytes. Cards from sm_89 on convert two of them with one instruction."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(DTYPE)
    else:
        values = narrow(small_fp8(codes.to(tl.int32)) * 256, DTYPE)
    return values


@triton.jit
def fp8_bits(x: Tile) -> Tile:
    """Quantizes float32 of a size that FP8 can hold."""
    size = tl.abs(x)
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    bits = size.to(tl.int32, bitcast=True) - (120 << 23)
    # Floats near 2 ** 14 are spaced like FP8's subnormals.
    small = (size + 16384.0).to(tl.int32, bitcast=True)
    rounded = tl.where(size < 1 / 64, small, (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20)
    return (sign | rounded & 0x7F).to(tl.uint8)


@triton.jit
def narrow(x: Tile, DTYPE: tl.constexpr) -> Tile:
    """Rounds float32 to the nearest. Bytes stand for FP8."""
    if DTYPE == tl.uint8:
        result = fp8_bits(tl.minimum(tl.maximum(x, -MAX_FP8), MAX_FP8))
    elif INTERPRETED and DTYPE == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1), bits | 0x400000)
        result = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def dot(a: Tile, b: Tile, total: Tile) -> Tile:
    if INTERPRETED and a.dtype == tl.bfloat16:
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    elif a.dtype == tl.float32:
        # Left to itself, a float32 matmul rounds its inputs to TF32.
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def tanh(x: Tile) -> Tile:
    # Near zero the quotient cancels, and a cap of 50 would multiply its error.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.02, series, 2 / (1 + tl.exp(-2 * x)) - 1)


@triton.jit
def is_last_to_arrive(counter: Pointer, expected: Number) -> Number:
    """Is true in one of the programs that share a counter, which then sees what all have stored.

    That one adds the partial sums in order, so a split costs no second launch and its sum is repeatable.
    The counter is left at zero for the next launch.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.debug_barrier()
    tl.store(counter, 0, mask=last)
    return last


@triton.jit
def softplus(x: Tile) -> Tile:
    # Below this, adding 1 would lose the digits that a square root or a long recurrence brings out.
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small * (1 / 3)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
