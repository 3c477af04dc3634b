"""Where a model's files are read from.

The probe reads them by their paths, and notes which it opened. The launcher then pins those: it holds them
open for as long as it runs (`supervisor/pinned.rs`). Every later job reads the pinned files and sees no
others, so a restart is not changed by a file that is replaced, added or deleted, or by a link that is moved.
"""

import errno
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

# For each pinned file's path, the name of the launcher's descriptor under `/proc`. Empty in the probe.
_PINS: dict[Path, Path] = {}
_DESCRIPTOR = re.compile(r"/proc/\d+/fd/\d+")
_LIFTED = ContextVar("lifted", default=False)
_RECORDINGS: list[dict[Path, os.stat_result]] = []


def use(pins: Mapping[str, str]) -> None:
    _PINS.clear()
    _PINS.update({Path(path): Path(descriptor) for path, descriptor in pins.items()})


def locate(path: Path) -> Path:
    """The name under which the file that had this path at the start can be opened."""
    # A file that the launcher opened later comes as its descriptor, followed by its name for messages.
    if _DESCRIPTOR.fullmatch(str(path.parent)):
        return path.parent
    if _PINS and path not in _PINS and not _LIFTED.get():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    return _PINS.get(path, path)


def open_file(path: Path, buffering: int = -1) -> BinaryIO:
    file = locate(path).open("rb", buffering)
    for opened in _RECORDINGS:
        opened.setdefault(path, os.fstat(file.fileno()))
    return file


def exists(path: Path) -> bool:
    return path in _PINS if _PINS else path.exists()


def files_in(folder: Path) -> list[Path]:
    return sorted((path for path in _PINS if path.parent == folder) if _PINS else folder.iterdir())


def are_in_use() -> bool:
    return bool(_PINS)


@contextmanager
def lifted() -> Iterator[None]:
    """Lets this thread read files that are not the model's."""
    token = _LIFTED.set(True)
    try:
        yield
    finally:
        _LIFTED.reset(token)


@contextmanager
def recording() -> Iterator[dict[Path, os.stat_result]]:
    """Collects the files that are opened meanwhile, each as it was when it was first opened."""
    _RECORDINGS.append({})
    try:
        yield _RECORDINGS[-1]
    finally:
        _RECORDINGS.pop()
