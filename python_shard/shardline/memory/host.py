"""What the host has free, and what our processes hold of it."""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardline.memory.cgroups import Cgroups

OWN_CGROUPS = Cgroups()
# Shards map about so much of torch again, after `unmap_torchs_code`, and share it.
MAPPED_AGAIN_BYTES = 24 << 20
# While torch is imported, its code is unmapped whenever so much more of any files has been mapped.
UNMAP_EVERY_BYTES = 48 << 20


def free_bytes(cgroups: Cgroups = OWN_CGROUPS) -> int:
    """Gives the minimum of what the host and each enclosing cgroup could still give."""
    return min([_field(Path("/proc/meminfo"), "MemAvailable:") * 1024, *cgroups.free_bytes()])


def cores(cgroups: Cgroups = OWN_CGROUPS) -> int:
    """Gives how many threads can run all the time. The affinity mask reflects a cpuset.

    A quota is rounded down: threads that use it up early are all stopped until its next period.
    """
    return max(1, int(min([len(os.sched_getaffinity(0)), *cgroups.cpu_quotas()])))


def resting_bytes() -> int:
    """Gives the PSS of the launcher, the fork parent and this child, before it has done much."""
    parent = os.getppid()
    launcher = _field(Path(f"/proc/{parent}/status"), "PPid:")
    return sum(map(_proportional_bytes, (os.getpid(), parent, launcher))) + MAPPED_AGAIN_BYTES


def resident_bytes() -> int:
    """Gives this process's RSS, which is quick to read and never less than its proportional set size."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def return_free_memory() -> None:
    """glibc keeps what has been freed, which would count against the memory budget."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def unmap_torchs_code() -> None:
    """Importing torch maps some 200 MB of its libraries and CUDA's, which would count against the budget.

    The pages stay in the page cache, and are mapped again if they are ever run.
    """
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text(errors="replace")):
        code = re.match(r"(\w+)-(\w+) r-[x-]p .*(/nvidia/|/libtorch)", mapping)
        # A page that has been written to would lose its changes.
        if code and re.search(r"^Anonymous: +0 kB", mapping, re.MULTILINE):
            start, end = int(code[1], 16), int(code[2], 16)
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


@contextmanager
def unmapping_torchs_code() -> Iterator[None]:
    """Keeps an import of torch within the budget as it goes, where unmapping after it would be too late."""
    finder = _UnmappingFinder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _UnmappingFinder:
    """Python asks it for every module that is imported. It finds none, and only takes the occasion."""

    def __init__(self) -> None:
        self._mapped = _mapped_file_bytes()

    def find_spec(self, *_: object, **__: object) -> None:
        if _mapped_file_bytes() > self._mapped + UNMAP_EVERY_BYTES:
            unmap_torchs_code()
            self._mapped = _mapped_file_bytes()


def _mapped_file_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[2]) * mmap.PAGESIZE


def _proportional_bytes(pid: int) -> int:
    # Sandboxed kernels have no rollup.
    rollup = Path(f"/proc/{pid}/smaps_rollup")
    return _field(rollup if rollup.exists() else rollup.with_name("smaps"), "Pss:") * 1024


def _field(path: Path, name: str) -> int:
    """Gives the sum of the numbers on the lines that start with this name."""
    text = path.read_text(errors="replace") if path.exists() else ""
    return sum(map(int, re.findall(rf"^{name}\s+(\d+)", text, re.MULTILINE)))
