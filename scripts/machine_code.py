"""Reads a compiled kernel for faults that no interpreter shows: register races and bank conflicts."""

import operator
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import triton
from numpy.typing import NDArray

WARP, BANKS, BANK_BYTES = 32, 32, 4
# The hardware can wait for no more than so many groups of wgmmas.
MAX_GROUPS = 8
GLOBAL_ACCESSES = {"LDG", "STG", "LDGSTS", "ATOMG", "LD", "ST", "RED"}


def cuobjdump(cubin: bytes, option: str) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        # It calls the disassembler that lies beside it.
        environment = os.environ | {"PATH": str(tool.parent)}
        return subprocess.run(
            [tool, option, file.name], capture_output=True, text=True, check=True, env=environment
        ).stdout


class Instruction(NamedTuple):
    address: int
    is_predicated: bool
    # This is the opcode with its modifiers, such as `LDS.128`.
    opcode: str
    operands: list[str]

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


def instructions_of(sass: str) -> list[Instruction]:
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([\w.]+)\s*([^;]*);"
    return [
        Instruction(int(address, 16), bool(predicate), opcode, re.split(r"\s*,\s*", operands.strip()))
        for address, predicate, opcode, operands in re.findall(pattern, sass)
    ]


def accesses_before_wait(instructions: list[Instruction]) -> int:
    """Under dependent launch, counts the accesses to global memory that do not wait for the last kernel."""
    names = [each.name for each in instructions]
    before = names[: names.index("ACQBULK")] if "ACQBULK" in names else names
    return sum(name in GLOBAL_ACCESSES for name in before)


def wgmma_races(instructions: list[Instruction]) -> list[Instruction]:
    """Gives the instructions that, on some path, write a register which a wgmma in flight still reads.

    A wgmma may take its left operand from four registers. It joins a group, which `gsb0` closes, and has
    surely read them only once a `WARPGROUP.DEPBAR` has waited for that group.
    """
    index_of = {each.address: index for index, each in enumerate(instructions)}
    races: dict[int, Instruction] = {}
    # A state is an instruction, and the registers that each group in flight reads. The last group is open.
    pending: list[tuple[int, tuple[frozenset[int], ...]]] = [(0, (frozenset(),))]
    visited = set()
    while pending:
        state = index, groups = pending.pop()
        if state in visited or index == len(instructions):
            continue
        visited.add(state)
        instruction = instructions[index]
        goes_on = True
        if instruction.name.endswith("GMMA"):
            groups = (*groups[:-1], groups[-1] | _registers(instruction.operands[1], 4))
            if "gsb0" in instruction.operands:
                groups = (*groups[-MAX_GROUPS:], frozenset())
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(instruction.operands[-1], 16) :]
        elif instruction.name == "BRA":
            pending.append((index_of[int(instruction.operands[-1], 16)], groups))
            goes_on = instruction.is_predicated or len(instruction.operands) > 1
        elif instruction.name == "EXIT":
            goes_on = instruction.is_predicated
        elif any(group & _written(instruction) for group in groups if group):
            races[index] = instruction
        if goes_on:
            pending.append((index + 1, groups))
    return list(races.values())


def _registers(operand: str, count: int) -> frozenset[int]:
    first = re.match(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def _written(instruction: Instruction) -> frozenset[int]:
    """A store's first operand is an address in brackets, so it names no register here."""
    modifiers = instruction.opcode.split(".")
    count = 1
    if instruction.name == "LDSM" and modifiers[-1] in ("2", "4"):
        count = int(modifiers[-1])
    elif "128" in modifiers:
        count = 4
    elif {"64", "WIDE", "CS2R"} & set(modifiers):
        count = 2
    # Some write a predicate first.
    operands = [each for each in instruction.operands[:2] if not re.fullmatch(r"P[\dT]", each)]
    is_result = instruction.operands[0] in operands or instruction.name in ("SHFL", "LOP3", "ATOMG")
    return (
        _registers(operands[0], count)
        if operands and is_result and instruction.name != "BAR"
        else frozenset()
    )


class Wavefronts(NamedTuple):
    """The passes through shared memory that one warp makes in one iteration of a loop."""

    made: int
    # So many would do without bank conflicts.
    ideal: int


# Each lane's value of a PTX register.
Lanes = NDArray[np.int64]
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "mov": operator.pos,
    "cvt": operator.pos,
    "neg": operator.neg,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "selp": lambda a, b, chosen: np.where(chosen, a, b),
    "bfe.u": lambda a, first, bits: a >> first & (1 << bits) - 1,
    "bfe.s": lambda a, first, bits: a << 64 - first - bits >> 64 - bits,
    **{f"setp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


def wavefronts_of_matmul_loops(ptx: str) -> Iterator[Wavefronts]:
    """Follows the address arithmetic of the first warp, for each basic block that uses the tensor cores.

    A value that depends on the data or the iteration counts as the same in all lanes, as a buffer's index is.
    """
    known: dict[str, Lanes] = {"%tid.x": np.arange(WARP)}
    for block in re.split(r"^\$L__BB\w+:", ptx, flags=re.MULTILINE):
        made = ideal = 0
        for opcode, rest in re.findall(r"^\s*(?:@!?%p\d+\s+)?([a-z][\w.:]*)\s+([^;]*);", block, re.MULTILINE):
            if re.match(r"(ld|st)\.shared|(ld|st)matrix", opcode):
                access = _wavefronts(opcode, rest, known)
                made, ideal = made + access.made, ideal + access.ideal
            else:
                _evaluate(opcode, re.split(r"\s*,\s*", rest), known)
        if re.search(r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)", block):
            yield Wavefronts(made, ideal)


def _value(operand: str, known: dict[str, Lanes]) -> Lanes:
    is_number = re.fullmatch(r"-?(0x[0-9a-fA-F]{1,15}|\d{1,18})", operand)
    return known.get(operand, np.full(WARP, int(operand, 0) if is_number else 0))


def _evaluate(opcode: str, operands: list[str], known: dict[str, Lanes]) -> None:
    result, *sources = operands
    known.pop(result, None)
    function = next((each for name, each in ARITHMETIC.items() if re.match(rf"{name}[.\d]", opcode)), None)
    if function and not re.search(r"\.b?f\d|\.e\dm\d", opcode) and "{" not in "".join(operands):
        known[result] = np.asarray(function(*(_value(each, known) for each in sources)), np.int64)


def _wavefronts(opcode: str, operands: str, known: dict[str, Lanes]) -> Wavefronts:
    """One wavefront serves up to 128 bytes' worth of neighbouring lanes, and one word of each bank."""
    base, offset = re.findall(r"\[\s*([%\w]+)\s*(?:\+\s*(-?\d+))?\s*\]", operands)[0]
    addresses = _value(base, known) + int(offset or 0)
    if matrices := re.search(r"matrix.*\.x(\d)", opcode):
        size, addresses = 16, addresses[: 8 * int(matrices[1])]
    else:
        vector = re.search(r"\.v(\d)", opcode)
        size = int(re.findall(r"\d+$", opcode)[0]) // 8 * (int(vector[1]) if vector else 1)
    together = min(WARP, BANKS * BANK_BYTES // size)
    made = 0
    for first in range(0, len(addresses), together):
        reached = addresses[first : first + together, None] + np.arange(size)
        made += max(Counter((np.unique(reached // BANK_BYTES) % BANKS).tolist()).values())
    return Wavefronts(made, -(-len(addresses) // together))
