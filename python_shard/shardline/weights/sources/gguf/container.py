"""The header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package maps a whole local file, trusts its counts, and takes many seconds over a vocabulary. We
need headers of files that are remote, cut short or malformed, in bounded time and memory.
"""

import io
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from shardline.problems import Problem, size_text
from shardline.weights.sources.files import GGUF_MAGIC, damaged
from shardline.weights.sources.ggml_tensor import TYPES, GgmlTensor
from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import FileTensor

VERSIONS = (2, 3)
DEFAULT_ALIGNMENT = 32
# Each of these is several times what the largest models have.
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 15
MAX_STRINGS = 1 << 21
MAX_NAME_BYTES = 1024
MAX_DIMENSIONS = 4
# A longer value stays in its file until it is asked for. Arrays with a value for each layer are shorter.
MAX_KEPT_BYTES = 1 << 14
MIN_READ_BYTES, MAX_READ_BYTES = 64 << 10, 2 << 20

LENGTH = struct.Struct("<Q")
NUMBERS = {
    GGUFValueType.UINT8: "<u1",
    GGUFValueType.INT8: "<i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}
DENSE_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
    GGMLQuantizationType.F64: torch.float64,
}
# These are types that llama.cpp has dropped or added lately, and ik_llama.cpp's own.
OTHER_TYPES = {
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    42: "Q2_0",
    43: "F8_E4M3",
    133: "Q6_0",
    137: "IQ2_K",
    138: "IQ3_K",
    139: "IQ4_K",
    140: "IQ5_K",
    141: "IQ6_K",
    144: "IQ4_KS",
}


@dataclass(frozen=True)
class Deferred:
    """A long value, such as the vocabulary, as its place in the file."""

    value_type: int
    start: int
    # An array's number of values, or a string's of bytes.
    length: int


@dataclass(frozen=True)
class Container:
    path: Path
    metadata: dict[str, Any]
    tensors: list[StoredTensor]


def read_container(file: BinaryIO, path: Path) -> Container:
    cursor = _Cursor(file, path)
    if (magic := cursor.take(4)) != GGUF_MAGIC:
        raise damaged(path, f"is not a GGUF file: its {size_text(cursor.size)} start with {magic!r}")
    _check_version(cursor.number(4), path)
    tensor_count = cursor.count(MAX_TENSORS, "tensors")
    metadata: dict[str, Any] = {}
    for _ in range(cursor.count(MAX_KEYS, "keys")):
        key = cursor.name("a key")
        if key in metadata:
            raise cursor.malformed(f"it has the key `{key}` twice")
        metadata[key] = cursor.value(key, cursor.number(4), defers=True)
    alignment = metadata.get("general.alignment", DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.malformed(f"`general.alignment` is {str(alignment)[:40]}, not a power of two")
    entries = [_read_entry(cursor) for _ in range(tensor_count)]
    data_start = cursor.position + -cursor.position % alignment
    _check_layout(entries, data_start, alignment, cursor)
    return Container(path, metadata, [entry.tensor(path, data_start) for entry in entries])


def read_deferred(file: BinaryIO, path: Path, key: str, deferred: Deferred) -> Any:
    return _Cursor(file, path, deferred.start).value(key, deferred.value_type, defers=False)


def _check_version(version: int, path: Path) -> None:
    if version in VERSIONS:
        return
    hint = "Convert the model again with a current llama.cpp"
    if int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS:
        raise Problem(
            "file", path.name, f"`{path.name}` is a big-endian GGUF file, which cannot be served", hint
        )
    message = f"`{path.name}` is in version {version} of GGUF, and only versions 2 and 3 can be served"
    raise Problem("file", path.name, message, hint)


@dataclass(frozen=True, slots=True)
class _Entry:
    name: str
    # This is in torch's order, the reverse of the file's.
    shape: tuple[int, ...]
    ggml_type: GGMLQuantizationType
    # This counts from the start of the data.
    offset: int

    @property
    def byte_shape(self) -> tuple[int, ...]:
        weights, size = GGML_QUANT_SIZES[self.ggml_type]
        return (*self.shape[:-1], self.shape[-1] // weights * size)

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.byte_shape)

    def tensor(self, path: Path, data_start: int) -> StoredTensor:
        start = data_start + self.offset
        if dtype := DENSE_TYPES.get(self.ggml_type):
            return FileTensor(self.name, self.shape, dtype, path, start)
        blocks = FileTensor(self.name, self.byte_shape, torch.uint8, path, start)
        return GgmlTensor(self.name, self.shape, self.ggml_type, blocks)


def _read_entry(cursor: "_Cursor") -> _Entry:
    name = cursor.name("a tensor's name")
    dimensions = cursor.number(4)
    if not 1 <= dimensions <= MAX_DIMENSIONS:
        raise cursor.malformed(f"`{name}` has {dimensions} dimensions")
    shape = tuple(reversed([cursor.number(8) for _ in range(dimensions)]))
    type_id = cursor.number(4)
    if type_id not in DENSE_TYPES and type_id not in TYPES:
        raise _unknown_type(name, type_id, cursor.path)
    ggml_type = GGMLQuantizationType(type_id)
    block = GGML_QUANT_SIZES[ggml_type][0]
    if 0 in shape:
        raise cursor.malformed(f"`{name}` has the shape {list(shape)}")
    if shape[-1] % block:
        raise cursor.malformed(
            f"`{name}` has rows of {shape[-1]}, and {ggml_type.name} has blocks of {block}"
        )
    return _Entry(name, shape, ggml_type, cursor.number(8))


def _unknown_type(name: str, type_id: int, path: Path) -> Problem:
    known = OTHER_TYPES | {int(each): each.name for each in GGMLQuantizationType}
    what = (
        f"the ggml type {known[type_id]} ({type_id})"
        if type_id in known
        else f"the unknown ggml type {type_id}"
    )
    message = f"`{name}` in `{path.name}` has {what}, which cannot be served"
    return Problem("tensor", name, message, "Use another variant of the model, such as Q4_K_M")


def _check_layout(entries: list[_Entry], data_start: int, alignment: int, cursor: "_Cursor") -> None:
    """Tensors follow each other with only padding between, so a damaged type or shape cannot go unseen."""
    end, before = 0, "the header"
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.offset != end + -end % alignment:
            raise cursor.malformed(f"`{entry.name}` does not begin where {before} ends")
        end, before = entry.end, f"`{entry.name}`"
    expected, size = data_start + end, cursor.size
    sizes = f"it should hold {expected:,} bytes and holds {size:,}"
    if size > expected + -expected % alignment:
        raise damaged(cursor.path, f"is {size_text(size - expected)} too long: {sizes}")
    if cut := sum(data_start + entry.end > size for entry in entries):
        how = f"ends {size_text(expected - size)} early: {sizes}, so {cut} of its tensors are cut off"
        raise damaged(cursor.path, how)


class _Cursor:
    """Reads a header's fields in order, and holds only a window of the file."""

    def __init__(self, file: BinaryIO, path: Path, position: int = 0) -> None:
        self._file, self.path, self.position = file, path, position
        self.size = file.seek(0, io.SEEK_END)
        self._window, self._window_start = b"", position

    def malformed(self, how: str) -> Problem:
        return damaged(self.path, f"has a malformed GGUF header: {how}")

    def skip(self, count: int) -> None:
        self.position += count
        if self.position > self.size:
            how = f"is cut short or malformed: it holds {size_text(self.size)}, and ends inside its header"
            raise damaged(self.path, how)
        if self.position > MAX_HEADER_BYTES:
            raise self.malformed(f"it would be longer than {size_text(MAX_HEADER_BYTES)}")

    def take(self, count: int) -> bytes:
        start = self.position
        self.skip(count)
        if self.position > self._window_start + len(self._window):
            # Reads grow with the header, so that a remote one takes few requests and little beyond its end.
            ahead = min(max(start // 2, MIN_READ_BYTES), MAX_READ_BYTES)
            self._file.seek(start)
            self._window, self._window_start = self._file.read(max(count, ahead)), start
            if len(self._window) < count:
                raise damaged(self.path, "was cut short while its header was being read")
        return self._window[start - self._window_start : self.position - self._window_start]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, maximum: int, what: str) -> int:
        if (count := self.number(8)) > maximum:
            raise self.malformed(f"it claims {count:,} {what}, and the limit is {maximum:,}")
        return count

    def name(self, what: str) -> str:
        name = self._text(self.take(self.count(MAX_NAME_BYTES, f"bytes for {what}")), what)
        if not name.isprintable():
            raise self.malformed(f"{what} is {name[:80]!r}")
        return name

    def value(self, key: str, value_type: int, defers: bool) -> Any:
        """Gives a number, a string or a list. With `defers`, a long one is passed over."""
        start = self.position
        if value_type == GGUFValueType.STRING:
            length = self.count(MAX_HEADER_BYTES, f"bytes for `{key}`")
            if defers and length > MAX_KEPT_BYTES:
                self.skip(length)
                return Deferred(value_type, start, length)
            return self._text(self.take(length), f"`{key}`")
        if value_type != GGUFValueType.ARRAY:
            return _shortest(self._numbers(self._dtype(key, value_type), 1)[0])
        item_type = self.number(4)
        count = self.count(MAX_STRINGS, f"values for `{key}`")
        if item_type == GGUFValueType.STRING:
            if not defers:
                return [self._text(self.take(self.number(8)), f"a value of `{key}`") for _ in range(count)]
            self._skip_strings(count)
            return Deferred(value_type, start, count)
        dtype = self._dtype(key, item_type)
        if defers and count * dtype.itemsize > MAX_KEPT_BYTES:
            self.skip(count * dtype.itemsize)
            return Deferred(value_type, start, count)
        return self._numbers(dtype, count).tolist()

    def _skip_strings(self, count: int) -> None:
        """Every process that opens the file passes over the vocabulary, so the inner loop is kept bare."""
        while count:
            self.skip(self.number(8))
            count -= 1
            window, unpack = self._window, LENGTH.unpack_from
            first = at = self.position - self._window_start
            last = len(window) - LENGTH.size
            while count and at <= last:
                at += LENGTH.size + unpack(window, at)[0]
                count -= 1
            self.skip(at - first)

    def _dtype(self, key: str, value_type: int) -> np.dtype[Any]:
        if value_type not in NUMBERS:
            raise self.malformed(f"`{key}` has a value of the unknown type {value_type}")
        return np.dtype(NUMBERS[GGUFValueType(value_type)])

    def _numbers(self, dtype: np.dtype[Any], count: int) -> np.ndarray[Any, Any]:
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _text(self, encoded: bytes, what: str) -> str:
        try:
            return encoded.decode()
        except UnicodeDecodeError as error:
            raise self.malformed(f"{what} is not UTF-8") from error


def _shortest(number: Any) -> Any:
    """Gives a float32 as the decimal that it was rounded from, such as 1e-05."""
    return float(str(number)) if isinstance(number, np.float32) else number.item()
