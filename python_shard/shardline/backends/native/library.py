"""The C interface of `libkernels.so`; `kernels/src/ffi.rs` is the other side."""

import ctypes
import mmap
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_double, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import torch

from shardline.progress import PROGRESS

DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int32: 3,
    torch.float64: 4,
    torch.float8_e4m3fn: 5,
}


class _Array(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_uint32),
        ("rows", c_size_t),
        ("width", c_size_t),
        ("stride", c_size_t),
    )


def _load() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).parents[2] / "libkernels.so"))
    lists: list[type] = [POINTER(_Array), c_size_t, POINTER(c_double), c_size_t, POINTER(c_void_p), c_size_t]
    signatures: dict[str, tuple[type | None, Sequence[type]]] = {
        "sl_supports": (c_bool, [c_char_p]),
        "sl_machine_new": (c_char_p, [c_char_p, c_size_t, POINTER(c_void_p)]),
        "sl_machine_free": (None, [c_void_p]),
        "sl_machine_join": (c_char_p, [c_void_p, c_void_p, c_size_t, c_size_t, c_size_t, c_bool]),
        "sl_exchange_bytes": (c_size_t, [c_size_t]),
        "sl_panel_outputs": (c_size_t, [c_void_p]),
        "sl_program_new": (c_void_p, []),
        "sl_program_free": (None, [c_void_p]),
        "sl_program_push": (c_char_p, [c_void_p, c_void_p, c_char_p, c_size_t, *lists]),
        "sl_program_run": (c_char_p, [c_void_p, c_void_p, c_size_t, c_size_t]),
        "sl_progress": (c_uint64, []),
        "sl_waiting": (c_bool, []),
        "sl_spend_flops": (c_uint64, [c_void_p, c_bool]),
        "sl_program_time": (c_char_p, [c_void_p, c_void_p, c_size_t, c_size_t, POINTER(c_double)]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


_library = _load()
PROGRESS.include(_library.sl_progress, _library.sl_waiting)


class KernelError(RuntimeError):
    """The library refused its arguments."""


def _check(error: bytes | None) -> None:
    if error is not None:
        raise KernelError(error.decode())


def supports(isa: str) -> bool:
    return bool(_library.sl_supports(isa.encode()))


def exchange_bytes(ranks: int) -> int:
    return int(_library.sl_exchange_bytes(ranks))


class Machine:
    """An instruction set and a pool of threads. Use it from one thread at a time."""

    def __init__(self, isa: str, threads: int) -> None:
        self.isa, self.threads, self.handle = isa, threads, c_void_p()
        _check(_library.sl_machine_new(isa.encode(), threads, self.handle))
        weakref.finalize(self, _library.sl_machine_free, self.handle)

    def join(self, memory: mmap.mmap, rank: int, ranks: int, crowded: bool) -> None:
        self._shared = torch.frombuffer(memory, dtype=torch.uint8)
        _check(
            _library.sl_machine_join(self.handle, self._shared.data_ptr(), len(memory), rank, ranks, crowded)
        )

    def run_once(
        self, op: str, arrays: Sequence[torch.Tensor], numbers: Sequence[float] = (), *, rows: int
    ) -> None:
        program = Program(self)
        program.push(op, arrays, numbers)
        program.run(rows, 0)

    @property
    def panel_outputs(self) -> int:
        return int(_library.sl_panel_outputs(self.handle))

    def spend_flops(self, in_bytes: bool = False) -> int:
        return int(_library.sl_spend_flops(self.handle, in_bytes))


class Program:
    """Ops over fixed tensors, which it keeps alive."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._handle = machine, _library.sl_program_new()
        self._tensors: list[torch.Tensor] = []
        self._ops: list[str] = []
        weakref.finalize(self, _library.sl_program_free, self._handle)

    def push(
        self,
        op: str,
        arrays: Sequence[torch.Tensor],
        numbers: Sequence[float] = (),
        for_logits: bool = False,
        programs: Sequence["Program"] = (),
    ) -> None:
        """Each op's arguments are listed at its builder in `kernels/src/ops`. It empties `programs`."""
        self._tensors += [*arrays, *(tensor for program in programs for tensor in program._tensors)]
        lists = (
            *((_Array * len(arrays))(*map(_describe, arrays)), len(arrays)),
            *((c_double * len(numbers))(*numbers), len(numbers)),
            *((c_void_p * len(programs))(*(program._handle for program in programs)), len(programs)),
        )
        _check(_library.sl_program_push(self._handle, self._machine.handle, op.encode(), for_logits, *lists))
        self._ops.append(op)

    def time(self, tokens: int, logits_rows: int) -> list[tuple[str, float]]:
        """Runs it, and gives each op's seconds."""
        seconds = (c_double * len(self._ops))()
        _check(_library.sl_program_time(self._handle, self._machine.handle, tokens, logits_rows, seconds))
        return list(zip(self._ops, seconds, strict=True))

    def run(self, tokens: int, logits_rows: int) -> None:
        _check(_library.sl_program_run(self._handle, self._machine.handle, tokens, logits_rows))


def _describe(tensor: torch.Tensor) -> _Array:
    if not tensor.is_cpu or tensor.dim() != 2 or (tensor.stride(1) != 1 and tensor.shape[1] > 1):
        raise KernelError("an array must be a CPU tensor of rows whose elements are adjacent")
    return _Array(tensor.data_ptr(), DTYPE_CODES[tensor.dtype], *tensor.shape, tensor.stride(0))
