"""Safetensors files as a source.

The `safetensors` package maps a whole local file and refuses a damaged one. We need headers of files
that are remote or cut short, and reads that stay within a memory budget.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from loguru import logger

from shardline.problems import LFS_HINT, LFS_SIGNATURE, Problem, Problems, size_text, unreadable
from shardline.weights.files import INDEX_FILE, Files, weight_files
from shardline.weights.source import Source

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
PIECE_BYTES = 2 << 20
# Most headers fit, which saves a remote file a second request.
FIRST_READ_BYTES = 256 << 10
MOST_HEADER_BYTES = 100_000_000
HEADERS_AT_ONCE = 8


@dataclass(frozen=True)
class FileTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def read(self, rows: range, columns: range) -> Iterator[tuple[int, torch.Tensor]]:
        width = self.shape[-1]
        row_bytes = width * self.dtype.itemsize
        buffer = torch.empty(min(len(rows), max(1, PIECE_BYTES // row_bytes)), width, dtype=self.dtype)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + rows.start * row_bytes, os.SEEK_SET)
                for first in range(0, len(rows), len(buffer)):
                    piece = buffer[: len(rows) - first]
                    if file.readinto(piece.view(torch.uint8).numpy().data) != piece.nbytes:
                        message = f"`{self.path.name}` was cut short while `{self.name}` was being read"
                        raise Problem("file", self.path.name, message)
                    yield first, piece[:, columns.start : columns.stop]
        except OSError as error:
            raise unreadable(self.path, "file", error) from error


def open_source(files: Files, problems: Problems) -> Source:
    """Reads every header. The headers are the truth; an index only says which files to look at."""
    names, places = weight_files(files)
    source = Source(paths=[files.folder / name for name in names])
    with ThreadPoolExecutor(HEADERS_AT_ONCE) as pool:
        headers = {name: pool.submit(_read_header, files, name) for name in names}
    for name, header in headers.items():
        try:
            tensors, size = header.result()
        except Problem as problem:
            if places and name not in files.names():
                problem.message += f", though `{INDEX_FILE}` lists it"
            problems.add(problem)
            expected = {tensor for tensor, place in places.items() if place == name}
            source.lost = source.lost | expected if places and source.lost is not None else None
            continue
        with problems.collecting():
            _check_size(files.folder / name, tensors, size)
        for tensor in tensors:
            if (other := source.tensors.get(tensor.name)) and not places:
                message = f"`{other.path.name}` and `{name}` hold the same tensors, and no index chooses"
                problems.add(Problem("file", name, message, "Move the file that is not wanted away"))
            if not other or places.get(tensor.name) == name:
                source.tensors[tensor.name] = tensor
    if not places and INDEX_FILE in files.names():
        logger.warning(f"`{INDEX_FILE}` is taken to be stale, since there is a `{names[0]}`")
    if not places:
        _check_numbering(files, names, source, problems)
    source.promised = {name: place for name, place in places.items() if name not in source.tensors}
    if moved := [
        name
        for name, tensor in source.tensors.items()
        if places.get(name, tensor.path.name) != tensor.path.name
    ]:
        logger.warning(
            f"`{INDEX_FILE}` is stale: {len(moved)} tensors are in other files, such as `{moved[0]}`"
        )
    return source


def _refetch_hint(path: Path) -> str:
    return f"Delete `{path.resolve()}` and download or copy it afresh"


def _read_header(files: Files, name: str) -> tuple[list[FileTensor], int]:
    path = files.folder / name

    def damaged(how: str) -> Problem:
        return Problem("file", name, f"`{name}` {how}", _refetch_hint(path))

    start, size = files.read_start(name, FIRST_READ_BYTES)
    if size == 0:
        raise damaged("is empty (0 bytes)")
    if start.startswith(LFS_SIGNATURE):
        stated = re.search(rb"^size (\d+)", start, re.MULTILINE)
        real = f"the {size_text(int(stated[1]))} of weights" if stated else "the weights"
        raise Problem("file", name, f"`{name}` is a git-lfs pointer of {size} bytes, not {real}", LFS_HINT)
    data_start = 8 + int.from_bytes(start[:8], "little")
    if size > 8 and (start[8:9] != b"{" or data_start > MOST_HEADER_BYTES):
        raise damaged(f"is not a safetensors file: its {size_text(size)} start with {start[:16]!r}")
    if size < data_start:
        raise damaged(f"is cut short: it holds {size_text(size)}, and ends inside its header")
    if len(start) < data_start:
        start, _ = files.read_start(name, data_start)
    try:
        entries = json.loads(start[8:data_start])
        entries.pop("__metadata__", None)
        tensors = []
        for key, entry in entries.items():
            if entry["dtype"] not in DTYPES:
                raise Problem("file", name, f"`{key}` in `{name}` has the unknown type `{entry['dtype']}`")
            begin, end = entry["data_offsets"]
            tensor = FileTensor(key, tuple(entry["shape"]), DTYPES[entry["dtype"]], path, data_start + begin)
            counts = all(isinstance(count, int) and count >= 0 for count in (begin, *tensor.shape))
            if not counts or tensor.end != data_start + end:
                raise damaged(f"has a damaged header: the bytes of `{key}` do not match its shape")
            tensors.append(tensor)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(f"has a damaged header: {type(error).__name__}: {error}") from error
    return tensors, size


def _check_size(path: Path, tensors: list[FileTensor], size: int) -> None:
    tensors = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.end))
    for before, after in pairwise(tensors):
        if before.end > after.offset:
            message = f"`{path.name}` has a damaged header: `{before.name}` overlaps `{after.name}`"
            raise Problem("file", path.name, message, _refetch_hint(path))
    if not tensors or tensors[-1].end == size:
        return
    expected = tensors[-1].end
    sizes = f"it should hold {expected:,} bytes and holds {size:,}"
    if size > expected:
        message = f"`{path.name}` is {size_text(size - expected)} too long: {sizes}"
    else:
        cut = sum(tensor.end > size for tensor in tensors)
        message = f"`{path.name}` ends {size_text(expected - size)} early: {sizes}"
        message += f", so {cut} of its tensors are cut off"
    raise Problem("file", path.name, message, _refetch_hint(path))


def _check_numbering(files: Files, names: list[str], source: Source, problems: Problems) -> None:
    """Without an index, `-00001-of-00003` still says which files there should be."""
    for name in names:
        if numbered := re.fullmatch(r"(.*-)(\d{1,5})(-of-(\d{1,5})\.safetensors)", name):
            for number in range(1, int(numbered[4]) + 1):
                sibling = f"{numbered[1]}{number:0{len(numbered[2])}}{numbered[3]}"
                if sibling not in names and len(names) < int(numbered[4]):
                    problems.add(unreadable(files.folder / sibling, "file", FileNotFoundError()))
                    source.lost = None
            return
