"""The header of a safetensors file.

The `safetensors` package maps a whole local file and refuses a damaged one. We need headers of files
that are remote or cut short, and reads that stay within a memory budget.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import torch

from shardline.problems import Problem, size_text
from shardline.weights.sources.files import damaged
from shardline.weights.sources.source import Header, StoredTensor
from shardline.weights.sources.stored import FileTensor

DTYPES = {
    "C64": torch.complex64,
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True, slots=True)
class OpaqueTensor(FileTensor):
    """The bytes of a tensor whose type we cannot read. That matters only if the model needs the tensor."""

    stored_type: str = ""


def read_header(file: BinaryIO, size: int, path: Path) -> Header:
    start = file.read(16)
    data_start = 8 + int.from_bytes(start[:8], "little")
    if size > 8 and (start[8:9] != b"{" or data_start > MAX_HEADER_BYTES):
        raise damaged(path, f"is not a safetensors file: its {size_text(size)} start with {start!r}")
    if size < data_start:
        raise damaged(path, f"is cut short: it holds {size_text(size)}, and ends inside its header")
    file.seek(8)
    tensors: list[StoredTensor] = []
    spans = []
    try:
        entries = json.loads(file.read(data_start - 8))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            (begin, end) = entry["data_offsets"]
            shape = tuple(entry["shape"])
            dtype, offset = DTYPES.get(entry["dtype"]), data_start + begin
            counts = all(isinstance(count, int) and count >= 0 for count in (begin, end - begin, *shape))
            if not counts or (dtype and math.prod(shape) * dtype.itemsize != end - begin):
                raise damaged(path, f"has a damaged header: the bytes of `{name}` do not match its shape")
            if dtype:
                tensors.append(FileTensor(name, shape, dtype, path, offset))
            else:
                stored_type = str(entry["dtype"])[:20]
                tensors.append(
                    OpaqueTensor(name, (end - begin,), torch.bits8, path, offset, None, stored_type)
                )
            spans.append((data_start + begin, data_start + end, name))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, f"has a damaged header: {type(error).__name__}: {error}") from error
    return Header(tensors, list(check_spans(path, spans, size)))


def check_spans(path: Path, spans: list[tuple[int, int, str]], size: int) -> Iterator[Problem]:
    """Each span is a tensor's first byte, its end and its name. Together they should end the file."""
    spans = sorted(spans)
    for (_, end, before), (start, _, after) in pairwise(spans):
        if end > start:
            yield damaged(path, f"has a damaged header: `{before}` overlaps `{after}`")
            return
    expected = spans[-1][1] if spans else size
    sizes = f"it should hold {expected:,} bytes and holds {size:,}"
    if size > expected:
        yield damaged(path, f"is {size_text(size - expected)} too long: {sizes}")
    elif size < expected:
        cut = sum(end > size for _, end, _ in spans)
        yield damaged(
            path, f"ends {size_text(expected - size)} early: {sizes}, so {cut} of its tensors are cut off"
        )
