"""The index of a file that `torch.save` wrote, as a zip archive or in the layout before torch 1.6."""

import io
import math
import struct
import zipfile
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import torch

from shardline import pinned
from shardline.problems import Problem, size_text, unreadable
from shardline.weights.sources.files import damaged
from shardline.weights.sources.safetensors import check_spans
from shardline.weights.sources.source import Header, StoredTensor
from shardline.weights.sources.stored import FileTensor, Pieces, Transposed
from shardline.weights.sources.unpickler import Strided, Unpickler, plain

OLD_MAGIC = b"\x8a\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# Trainers keep the weights under these keys, beside their own state.
WRAPPERS = ("model", "module", "state_dict", "model_state_dict")
SETTINGS = ("cfg", "args")
MAX_INDEX_BYTES = 100_000_000


@dataclass(frozen=True)
class Member:
    """A tensor in a zip archive. Finding where its bytes start takes a read, so that waits for loading."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int
    row_stride: int | None
    record: int

    def read(self, rows: range, columns: range) -> Pieces:
        try:
            with pinned.open_file(self.path) as file:
                start = _skip_record_header(file, self.record, self.path) + self.offset
        except OSError as error:
            raise unreadable(self.path, "file", error) from error
        return FileTensor(self.name, self.shape, self.dtype, self.path, start, self.row_stride).read(
            rows, columns
        )


def share_storage(one: StoredTensor, other: StoredTensor) -> bool:
    """A pickle stores tied weights once, under both names."""
    return isinstance(one, FileTensor | Member) and replace(one, name=other.name) == other


def read_header(file: BinaryIO, size: int, path: Path) -> Header:
    start = file.read(32)
    zipped = start.startswith(b"PK\x03\x04")
    if not zipped and OLD_MAGIC not in start:
        raise damaged(path, f"is not a PyTorch checkpoint: its {size_text(size)} start with {start[:16]!r}")
    try:
        content, places = _read_archive(file, path) if zipped else _read_old(file)
        weights = next((content[key] for key in WRAPPERS if isinstance(content.get(key), dict)), content)
        tensors = [
            _locate(str(name), view, path, places[view.storage.key], zipped)
            for name, view in weights.items()
            if isinstance(view, Strided)
        ]
    except Problem:
        raise
    except zipfile.BadZipFile as error:
        raise damaged(
            path, f"is cut short: its {size_text(size)} lack the archive's closing index"
        ) from error
    except Exception as error:
        # A damaged pickle can raise nearly anything.
        raise damaged(path, f"is cut short or damaged: {type(error).__name__}: {error}") from error
    if not tensors:
        message = f"`{path.name}` holds no named tensors"
        raise Problem("file", path.name, message, "Save the model's `state_dict()`, not the model itself")
    spans = [] if zipped else [(place.start, place.stop, key) for key, place in places.items()]
    extras = {key: plain(content.get(key)) for key in SETTINGS}
    return Header(tensors, list(check_spans(path, spans, size)), extras)


def _read_archive(file: BinaryIO, path: Path) -> tuple[Any, dict[str, range]]:
    """Each storage's range starts at its record's header, and is as long as its data."""
    records = {record.filename.partition("/")[2]: record for record in zipfile.ZipFile(file).infolist()}
    index = records["data.pkl"]
    if any(records[name].compress_type != zipfile.ZIP_STORED for name in records if name.startswith("data")):
        message = f"`{path.name}` is compressed, so slices of it cannot be read"
        raise Problem("file", path.name, message, "Load it and save it again with `torch.save`")
    if index.file_size > MAX_INDEX_BYTES:
        raise damaged(path, f"has an index of {size_text(index.file_size)}, far more than any model needs")
    file.seek(_skip_record_header(file, index.header_offset, path))
    places = {
        name.removeprefix("data/"): range(record.header_offset, record.header_offset + record.file_size)
        for name, record in records.items()
    }
    return Unpickler(io.BytesIO(file.read(index.file_size))).load(), places


def _read_old(file: BinaryIO) -> tuple[Any, dict[str, range]]:
    file.seek(0)
    # There are five pickles: a magic number, a version, the writer's machine, the content, and the storages'
    # order.
    for _ in range(3):
        Unpickler(file).load()
    unpickler = Unpickler(file)
    content, keys = unpickler.load(), Unpickler(file).load()
    sizes = [unpickler.storages[key].size for key in keys]
    # Each storage follows its length, in 8 bytes.
    starts = accumulate((size + 8 for size in sizes), initial=file.tell() + 8)
    return content, {key: range(at, at + size) for key, at, size in zip(keys, starts, sizes, strict=False)}


def _skip_record_header(file: BinaryIO, record: int, path: Path) -> int:
    file.seek(record)
    header = file.read(30)
    if len(header) < 30 or not header.startswith(b"PK\x03\x04"):
        raise damaged(path, f"is damaged at byte {record:,}, where a record should start")
    return record + 30 + int(sum(struct.unpack("<HH", header[26:])))


def _locate(name: str, view: Strided, path: Path, place: range, zipped: bool) -> StoredTensor:
    shape = view.shape
    strides = view.strides
    size = view.dtype.itemsize
    if not all(type(count) is int and count >= 0 for count in (view.offset, *shape, *strides)):
        raise damaged(path, f"is damaged: `{name}` has no valid shape")
    last = view.offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if math.prod(shape) and (last + 1) * size > len(place):
        raise damaged(path, f"is damaged: `{name}` reaches past its storage")
    if len(shape) == 2 and strides[0] == 1 < strides[1] and shape[1] > 1:
        flipped = view._replace(shape=shape[::-1], strides=strides[::-1])
        return Transposed(name, shape, _locate(name, flipped, path, place, zipped))
    row_stride = strides[0] if len(shape) == 2 and strides[0] > shape[1] else None
    usual = [row_stride, 1] if row_stride else [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if any(
        length > 1 and expected != stride
        for length, expected, stride in zip(shape, usual, strides, strict=True)
    ):
        return Scattered(name, shape, view.dtype, path)
    if zipped:
        return Member(name, shape, view.dtype, path, view.offset * size, row_stride, place.start)
    return FileTensor(name, shape, view.dtype, path, place.start + view.offset * size, row_stride)


@dataclass(frozen=True)
class Scattered:
    """A view that is neither rows nor columns. That matters only if the model needs it."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path

    def read(self, rows: range, columns: range) -> Pieces:
        message = f"`{self.name}` in `{self.path.name}` is a view whose elements are not adjacent"
        raise Problem("tensor", self.name, message, "Save it again after `.contiguous()`")
