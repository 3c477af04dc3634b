"""Reads single rows of a table that is too large to load, from the checkpoint's own files."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from shardline import pinned
from shardline.problems import Problem, unreadable
from shardline.progress import PROGRESS
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import FileTensor


class RowReader:
    """The table is its `parts`, one below the other. Only the page cache keeps any of it."""

    def __init__(self, parts: Sequence[StoredTensor]) -> None:
        self._parts = parts
        *self._firsts, self.rows = accumulate((part.shape[0] for part in parts), initial=0)

    def read(self, indexes: Tensor) -> Tensor:
        """Gives `[indexes, width]`, in float32."""
        distinct, which = indexes.unique(return_inverse=True)
        rows = torch.empty(len(distinct), self._parts[0].shape[1], dtype=self._parts[0].dtype)
        memory, places = rows.view(torch.uint8).numpy(), [self._place(index) for index in distinct.tolist()]
        try:
            # The disk then works on all the rows at once.
            for path, offset in places:
                os.posix_fadvise(
                    self._files[path][0].fileno(), offset, memory.shape[1], os.POSIX_FADV_WILLNEED
                )
            for row, (path, offset) in zip(memory, places, strict=True):
                PROGRESS.count += 1
                os.preadv(self._files[path][0].fileno(), [row.data], offset)
        except OSError as error:
            raise unreadable(path, "file", error) from error
        for path in {path for path, _ in places}:
            file, stamp = self._files[path]
            if _stamp_of(file) != stamp:
                message = f"`{path}` has changed since the server started, and steps read a table from it"
                raise Problem("file", path.name, message, "Start the server again to serve it as it is now")
        return rows.float()[which]

    def _place(self, index: int) -> tuple[Path, int]:
        number = bisect_right(self._firsts, index) - 1
        part = self._parts[number]
        if not isinstance(part, FileTensor):
            message = f"the rows of `{part.name}` do not lie one after another in `{part.path.name}`"
            raise Problem("tensor", part.name, message, "Save the model as safetensors")
        stride = (part.row_stride or part.shape[1]) * part.dtype.itemsize
        return part.path, part.offset + (index - self._firsts[number]) * stride

    @cached_property
    def _files(self) -> dict[Path, tuple[BinaryIO, tuple[int, int]]]:
        """They are opened in the first step, and stay open."""
        files = {path: pinned.open_file(path, buffering=0) for path in {part.path for part in self._parts}}
        for file in files.values():
            # Reading ahead would fetch dozens of pages for each row.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        return {path: (file, _stamp_of(file)) for path, file in files.items()}


def _stamp_of(file: BinaryIO) -> tuple[int, int]:
    found = os.fstat(file.fileno())
    return found.st_size, found.st_mtime_ns
