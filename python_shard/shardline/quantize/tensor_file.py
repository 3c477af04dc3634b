"""A safetensors file that is filled in any order. The library writes only tensors that are all in memory."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shardline.weights.sources.safetensors import DTYPES
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import FileTensor, read_matrix, width_of

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Entry:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFile:
    """It has another name until `commit`."""

    def __init__(self, path: Path, entries: Mapping[str, Entry]) -> None:
        self.path, self.entries = path, entries
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._offsets, end = {}, 0
        # The widest types come first, so that every tensor is aligned.
        for name, entry in sorted(entries.items(), key=lambda item: (-item[1].dtype.itemsize, item[0])):
            self._offsets[name], end = end, end + entry.bytes
            span = [self._offsets[name], end]
            header[name] = {"dtype": DTYPE_NAMES[entry.dtype], "shape": entry.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._start = path.write_bytes(len(text).to_bytes(8, "little") + text)
        self._unwritten = {name for name, entry in entries.items() if entry.bytes}

    def write(self, name: str, rows: Tensor, first_row: int = 0) -> None:
        entry = self.entries[name]
        stored = rows.to("cpu", entry.dtype).contiguous().reshape(-1).view(torch.uint8)
        with self.path.open("r+b") as file:
            file.seek(
                self._start
                + self._offsets[name]
                + first_row * math.prod(entry.shape[-1:]) * entry.dtype.itemsize
            )
            file.write(stored.numpy().data)
        self._unwritten.discard(name)

    def copy(self, name: str, tensor: StoredTensor) -> None:
        if self.entries[name].bytes:
            for first, piece in tensor.read(range(math.prod(tensor.shape[:-1])), range(width_of(tensor))):
                self.write(name, piece, first)

    def read(self, name: str) -> Tensor:
        entry = self.entries[name]
        offset = self._start + self._offsets[name]
        return read_matrix(FileTensor(name, entry.shape, entry.dtype, self.path, offset)).view(entry.shape)

    def commit(self, path: Path) -> None:
        assert not self._unwritten, f"`{min(self._unwritten)}` was never written"
        commit(self.path, path)


def commit(draft: Path, path: Path) -> None:
    """After a crash or a power cut, `path` is whole or as it was before."""
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(path)
