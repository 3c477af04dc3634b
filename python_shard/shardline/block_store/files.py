"""A folder of checksummed files within a size, which any number of ranks, models and servers can share.

In version 1, a file is `MAGIC`, the 32 bytes of its name, the CRC-32 of its contents, and then those. A file
that is cut short, damaged or renamed fails that check, so nothing needs to be synced or written atomically.
"""

import fcntl
import heapq
import os
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shardline.arithmetic import ceil_div

Contents = NDArray[np.uint8]

# Only this subfolder is ever written to, so `--kv-cache-dir` may hold other things.
SUBFOLDER = "prefix-cache-1"
MAGIC = b"shardline kv 1\n"
HEADER_BYTES = len(MAGIC) + 32 + 4
SUFFIX = ".block"
# It holds the bytes of all the files. Its lock is held while one is written.
USAGE_FILE = "usage"
PAGE_BYTES = 4096
# Once the folder is full it is emptied down to this share, since that takes a pass over all its files.
SHARE_KEPT = 0.9
MAX_EVICTED_IN_A_PASS = 16_384


def bytes_on_disk(file_bytes: int) -> int:
    return ceil_div(file_bytes, PAGE_BYTES) * PAGE_BYTES


@contextmanager
def private_folder(parent: Path) -> Iterator[int]:
    """Gives the subfolder's descriptor. The files hold users' prompts, so no other user may have made it."""
    parent.mkdir(0o700, parents=True, exist_ok=True)
    (parent / SUBFOLDER).mkdir(0o700, exist_ok=True)
    folder = os.open(parent / SUBFOLDER, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        found = os.fstat(folder)
        if found.st_uid != os.geteuid():
            raise PermissionError(f"`{SUBFOLDER}` in it is another user's")
        if stat.S_IMODE(found.st_mode) != 0o700:
            os.fchmod(folder, 0o700)
        yield folder
    finally:
        os.close(folder)


class BlockFiles:
    """The files that were used longest ago go first. `index` is a block's place in its sequence."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.parent = parent
        # The folder itself and the usage file count too.
        self._max_bytes = max_bytes - max_bytes // 100 - 2 * PAGE_BYTES
        self._has_counted = False

    def find(self, names: list[bytes], size: int, stops_at_a_gap: bool) -> list[bool]:
        """Takes a sequence's blocks in order, and marks those that it finds as used."""
        found = [False] * len(names)
        with private_folder(self.parent) as folder:
            for index, name in enumerate(names):
                found[index] = _touch(folder, name, size, index)
                if stops_at_a_gap and not found[index]:
                    break
        return found

    def announce(self, names: list[bytes]) -> None:
        """Has the kernel begin to read these, so that the disk is never idle between two files."""
        with private_folder(self.parent) as folder:
            for name in names:
                with suppress(FileNotFoundError):
                    file = _open(folder, _file_name(name), os.O_RDONLY)
                    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_WILLNEED)
                    os.close(file)

    def read(self, name: bytes, contents: Contents) -> Contents | None:
        """Fills `contents` and gives it. A damaged file is deleted, so that it can be written again."""
        with private_folder(self.parent) as folder:
            try:
                with open(_file_name(name), "rb", opener=partial(_open, folder)) as file:
                    header, length = file.read(HEADER_BYTES), file.readinto(contents.data)
            except FileNotFoundError:
                return None
            if length == len(contents) and header == _header(name, contents):
                return contents
            _delete(folder, _file_name(name))
            return None

    def write(self, name: bytes, contents: Contents, index: int) -> bool:
        """Says whether a new file was written."""
        needed, header = bytes_on_disk(HEADER_BYTES + len(contents)), _header(name, contents)
        with private_folder(self.parent) as folder, _locked_usage(folder) as usage:
            if needed > self._max_bytes or _touch(folder, name, len(contents), index):
                return False
            used = int.from_bytes(os.pread(usage, 8, 0))
            if not (self._has_counted and 0 < used <= self._max_bytes - needed):
                used = self._make_room(folder, needed)
            # A kill after this leaves the count too high, until the files are next counted.
            os.pwrite(usage, (used + needed).to_bytes(8), 0)
            _delete(folder, _file_name(name))
            try:
                with open(_file_name(name), "xb", opener=partial(_open, folder)) as file:
                    file.writelines([header, contents.data])
            except OSError:
                _delete(folder, _file_name(name))
                raise
            return _touch(folder, name, len(contents), index)

    def _make_room(self, folder: int, needed: int) -> int:
        """Counts the files, evicts some unless so many more bytes fit, and gives the bytes of the rest."""
        used = sum(size for _, size, _ in _files(folder))
        self._has_counted = True
        while used > self._max_bytes - needed:
            oldest = heapq.nsmallest(MAX_EVICTED_IN_A_PASS, _files(folder))
            if not oldest:
                return 0
            for _, size, file_name in oldest:
                if used <= SHARE_KEPT * (self._max_bytes - needed):
                    break
                _delete(folder, file_name)
                used -= size
        return used


def _file_name(name: bytes) -> str:
    return name.hex() + SUFFIX


def _header(name: bytes, contents: Contents) -> bytes:
    return MAGIC + name + zlib.crc32(contents.data).to_bytes(4)


def _open(folder: int, file_name: str, flags: int) -> int:
    return os.open(file_name, flags | os.O_NOFOLLOW, 0o600, dir_fd=folder)


def _delete(folder: int, file_name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(file_name, dir_fd=folder)


def _touch(folder: int, name: bytes, size: int, index: int) -> bool:
    """A block counts as a second older than the one before it, so that a prefix outlasts what follows it."""
    try:
        if os.stat(_file_name(name), dir_fd=folder, follow_symlinks=False).st_size != HEADER_BYTES + size:
            return False
        os.utime(_file_name(name), (used := time.time() - index, used), dir_fd=folder, follow_symlinks=False)
    except FileNotFoundError:
        return False
    return True


def _files(folder: int) -> Iterator[tuple[float, int, str]]:
    """Gives each one's last use, its bytes on the disk, and its name."""
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                if entry.name.endswith(SUFFIX):
                    found = entry.stat(follow_symlinks=False)
                    yield found.st_mtime, bytes_on_disk(found.st_size), entry.name


@contextmanager
def _locked_usage(folder: int) -> Iterator[int]:
    usage = _open(folder, USAGE_FILE, os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(usage, fcntl.LOCK_EX)
        yield usage
    finally:
        os.close(usage)
