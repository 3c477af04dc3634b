"""Measures how fast this host reads its disk and its memory, for the speed that a plan expects."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardline.offload import store
from shardline.offload.pieces import PIECE_BYTES

# The probe holds this for a moment. It is below what offload's staging buffers take later.
SAMPLE_BYTES = 3 * PIECE_BYTES
# This stands in where nothing can be written, which is a problem of its own.
USUAL_DISK_RATE = 2e9


class Rates(NamedTuple):
    """Both are in bytes a second."""

    disk: float
    memory: float


@cache
def measure(offload_folder: Path, cores: int, read_bytes: int) -> Rates:
    """`read_bytes` is the size of offload's usual read, since a disk gives less in small ones."""
    return Rates(
        _disk_rate(offload_folder, min(max(read_bytes, 1 << 18), PIECE_BYTES // 2)), _memory_rate(cores)
    )


def _disk_rate(folder: Path, size: int) -> float:
    """Writes a nameless file there, drops it from the page cache, and reads it as offload does."""
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    try:
        with tempfile.TemporaryFile(dir=nearest) as file, ThreadPoolExecutor(2) as readers:
            # Some disks would compress zeros.
            file.writelines([np.random.default_rng(0).bytes(1 << 20)] * (SAMPLE_BYTES >> 20))
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            offsets = np.random.default_rng(0).permutation(SAMPLE_BYTES // size) * size
            began = time.perf_counter()
            read = sum(readers.map(lambda at: len(store.mapped(file, int(at), size)), offsets))
            return read / (time.perf_counter() - began)
    except OSError:
        return USUAL_DISK_RATE


def _memory_rate(cores: int) -> float:
    parts = np.array_split(np.ones(SAMPLE_BYTES // 8, np.int64), cores)
    with ThreadPoolExecutor(cores) as threads:

        def seconds() -> float:
            began = time.perf_counter()
            list(threads.map(np.max, parts))
            return time.perf_counter() - began

        return SAMPLE_BYTES / min(seconds() for _ in range(3))
