"""What the host has free, and what our processes hold of it."""

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
# For version 2 and version 1: the limit's file, the usage's file, and the statistics of the page cache.
CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def free_bytes(membership: Path = Path("/proc/self/cgroup"), root: Path = CGROUPS) -> int:
    """The least of what the host and each enclosing cgroup could still give."""
    return min([_field(Path("/proc/meminfo"), "MemAvailable:") * 1024, *_cgroup_room(membership, root)])


def _cgroup_room(membership: Path, root: Path) -> Iterator[int]:
    for line in membership.read_text().splitlines():
        _, controllers, place = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_file, usage_file, cache_fields = CGROUP_FILES[bool(controllers)]
        inner = Path(place.lstrip("/"))
        for folder in (root / controllers / part for part in (inner, *inner.parents)):
            if (folder / limit_file).exists() and (
                limit := (folder / limit_file).read_text().strip()
            ) != "max":
                reclaimable = sum(_field(folder / "memory.stat", name) for name in cache_fields)
                yield int(limit) - int((folder / usage_file).read_text()) + reclaimable


def resting_bytes() -> int:
    """The proportional set sizes of the launcher, the fork parent and this child, before it has done much."""
    parent = os.getppid()
    launcher = _field(Path(f"/proc/{parent}/status"), "PPid:")
    return sum(map(_proportional_bytes, (os.getpid(), parent, launcher)))


def resident_bytes() -> int:
    """This process's own, which is quick to read and never less than its proportional set size."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def return_free_memory() -> None:
    """glibc keeps what has been freed, which would count against the memory budget."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _proportional_bytes(pid: int) -> int:
    # Sandboxed kernels have no rollup.
    rollup = Path(f"/proc/{pid}/smaps_rollup")
    return _field(rollup if rollup.exists() else rollup.with_name("smaps"), "Pss:") * 1024


def _field(path: Path, name: str) -> int:
    """The sum of the numbers on the lines that start with this name."""
    text = path.read_text(errors="replace") if path.exists() else ""
    return sum(map(int, re.findall(rf"^{name}\s+(\d+)", text, re.MULTILINE)))
