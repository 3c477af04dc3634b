"""Keeps tensors in memory while the budget allows, and on disk after that. Results do not depend on which."""

import weakref
from itertools import count
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from shardline.memory import host


class Kept(Protocol):
    def __call__(self, first_row: int = 0) -> Tensor:
        """Gives the tensor from this row on, on the device that computes. It must not be changed."""


def held(tensor: Tensor, device: torch.device | None = None) -> Kept:
    return lambda first_row=0: tensor[first_row:].to(device)


class Spill:
    def __init__(self, folder: Path, limit_bytes: int, device: torch.device) -> None:
        """`limit_bytes` is what the whole process may hold between two operations."""
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._device = device
        self._numbers = count()
        self.written_bytes = 0

    def keep(self, tensor: Tensor) -> Kept:
        tensor, device = tensor.cpu().contiguous(), self._device
        if not tensor.numel() or self._fits_in_memory():
            return held(tensor, device)
        path = self._folder / str(next(self._numbers))
        shape = tensor.shape
        dtype = tensor.dtype
        path.write_bytes(tensor.view(torch.uint8).numpy().data)
        self.written_bytes += tensor.nbytes

        def read(first_row: int = 0) -> Tensor:
            rows = torch.empty(shape[0] - first_row, *shape[1:], dtype=dtype)
            with path.open("rb") as file:
                file.seek(first_row * shape[1:].numel() * dtype.itemsize)
                if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
                    raise OSError(f"`{path}` was cut short")
            return rows.to(device)

        weakref.finalize(read, path.unlink, missing_ok=True)
        return read

    def _fits_in_memory(self) -> bool:
        if host.resident_bytes() > self._limit_bytes:
            host.return_free_memory()
        return host.resident_bytes() <= self._limit_bytes
