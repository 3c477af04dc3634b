"""The self-test. The candidate kernels are the instruction sets, each checked against the portable one."""

import os

import numpy as np
import torch
from loguru import logger

from shardline.backends.native.library import Machine, supports
from shardline.backends.native.store import Packed, packed_shape
from shardline.problems import Problem
from shardline.weights.packed import Layout
from shardline.weights.quantized import CodeTile, CodeType, Coding
from shardline.weights.superblocks import UNIT, Factors, Grid, SuperblockCoding, SuperblockLayout

FASTEST_FIRST = ("amx", "avx512", "avx2", "portable")
VARIABLE = "SHARDLINE_CPU"
CODINGS = (
    Coding(4, None),
    Coding(8, 128),
    Coding(4, 0, CodeType.TABLE, tuple(range(8, -8, -1))),
    Coding(8, 0, CodeType.FP8),
    Coding(4, 0, CodeType.NVFP4),
)
# Between them, these use every instruction that superblocks are unpacked and multiplied with.
SUPERBLOCK_CODINGS = (
    SuperblockCoding(4, Factors.SCALE_AND_OFFSET, scale_bits=6, offset_bits=6),
    SuperblockCoding(8, Factors.NONE, zero=128, scale_bits=16),
    SuperblockCoding(
        4,
        Factors.SCALE,
        group_size=16,
        scale_bits=3,
        table=tuple(range(-24, 24, 3)),
        grid=Grid.of(np.random.default_rng(0).integers(4, size=(512, 8)), signs=4),
    ),
)


def candidates() -> list[str]:
    """Gives the instruction sets to try, in order."""
    usable = [isa for isa in FASTEST_FIRST if supports(isa)]
    forced = os.environ.get(VARIABLE)
    if not forced:
        return usable
    if forced not in usable:
        message = f"`{VARIABLE}` is `{forced}`, but this CPU runs only {', '.join(usable)}"
        raise Problem("device", VARIABLE, message, f"Unset `{VARIABLE}` to get the fastest")
    return usable[usable.index(forced) :]


def start_machine(threads: int, dtype: torch.dtype) -> Machine:
    expected = _exercise(Machine("portable", 1), dtype)
    for isa in candidates()[:-1]:
        machine = Machine(isa, threads)
        found = _exercise(machine, dtype)
        # Attention's weights may be rounded to bf16.
        slack = dict.fromkeys(found, 1e-3) | ({"attend": 4e-3} if dtype == torch.bfloat16 else {})
        wrong = [op for op in found if not torch.allclose(found[op], expected[op], 1e-3, slack[op])]
        if not wrong:
            return machine
        logger.warning(f"The {isa} kernels get `{wrong[0]}` wrong on this CPU, so slower ones are used")
    return Machine("portable", threads)


def _exercise(machine: Machine, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Runs every tile shape of the matmuls, and the vectorised loops, on fixed inputs."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape: int) -> torch.Tensor:
        # These are exact in every dtype, so that no path's rounding hides or fakes a fault.
        return torch.randint(-8, 9, shape, generator=generator) / 8

    max_rows, width, outputs = 13, 48, 70
    x = values(max_rows, width)
    weights = values(outputs, width).to(dtype)
    packed = torch.zeros(packed_shape(outputs, width), dtype=dtype)
    machine.run_once("pack", [packed, weights], [0, 0], rows=outputs)
    names = ("linear", "attend", "rms_norm", "silu")
    results: dict[str, list[torch.Tensor]] = {name: [] for name in names}
    quantized = [_quantized(coding, outputs, width) for coding in CODINGS]
    quantized += [_in_superblocks(coding, outputs, width) for coding in SUPERBLOCK_CODINGS]
    cache = torch.zeros(3, 16 * 2 * width, dtype=dtype)
    table = torch.tensor([[2, 0, 1]], dtype=torch.int32)

    def attend(out: torch.Tensor, x: torch.Tensor, start: int) -> None:
        arrays = [cache, out, x, x, x, torch.tensor([[0, start, len(out)]], dtype=torch.int32), table]
        machine.run_once("attend", arrays, [1, 1, 1, 0, 0.25, 0, 0, 0, 0], rows=len(out))

    attend(torch.zeros(20, width), values(20, width), start=0)
    for rows in (1, 2, 3, 4, 5, 6, max_rows):
        multiplied = torch.zeros(rows, outputs)
        attended = torch.zeros(rows, width)
        normed = torch.zeros(rows, width)
        activated = torch.zeros(rows, width)
        machine.run_once("linear", [packed, multiplied, x], rows=rows)
        attend(attended, x, start=20)
        machine.run_once("rms_norm", [normed, x, x[:1]], [1e-5], rows=rows)
        machine.run_once("silu", [activated, x], rows=rows)
        for name, result in zip(names, (multiplied, attended, normed, activated), strict=True):
            results[name].append(result)
        for matrix in quantized:
            op = f"linear{matrix.op_suffix}"
            results.setdefault(op, []).append(multiplied := torch.zeros(rows, outputs))
            numbers = [*matrix.numbers, dtype != torch.float32]
            machine.run_once(op, [*matrix.arrays, multiplied, x], numbers, rows=rows)
    return {name: torch.cat(parts) for name, parts in results.items()}


def _quantized(coding: Coding, outputs: int, inputs: int) -> Packed:
    random = np.random.default_rng(0)
    layout = Layout(coding, (inputs - 19, 19), np.array([0, 2], dtype=np.int32), None)
    codes, zeros = (
        random.integers(1 << coding.bits, size=(outputs, size), dtype=np.uint8) for size in (inputs, 4)
    )
    panels = torch.zeros(layout.shape(outputs), dtype=torch.int32)
    scales = random.random((outputs, 4), np.float32) / np.float32(100)
    layout.write(panels.numpy(), 0, CodeTile(codes, scales, zeros, scales.max(1)))
    return Packed.quantized(0, outputs, panels, layout)


def _in_superblocks(coding: SuperblockCoding, outputs: int, inputs: int) -> Packed:
    lanes = np.arange(inputs + -inputs % UNIT, dtype=np.int32)
    layout = SuperblockLayout.of(coding, (len(lanes) // UNIT,), np.where(lanes < inputs, lanes, -1))
    words = np.random.default_rng(0).integers(1 << 32, size=layout.shape(outputs), dtype=np.uint32)
    # The header's first word holds float16s, which must be small and finite.
    words[:, 0] &= 0x8FFF8FFF
    return Packed.quantized(0, outputs, torch.from_numpy(words.view(np.int32)), layout)
