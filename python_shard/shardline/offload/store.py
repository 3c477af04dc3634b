"""The offload store, where a group's packed pieces wait: in a file, or in RAM beside a GPU."""

import errno
import fcntl
import hashlib
import mmap
import os
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from loguru import logger
from torch import Tensor

from shardline.problems import Problem
from shardline.progress import PROGRESS
from shardline.proto import control_pb2 as control
from shardline.weights.storage import zero_pages

# Nothing writes to mapped weights.
warnings.filterwarnings("ignore", "The given buffer is not writable", module=__name__)

DISK_HINT = "Free some space, or choose another disk with `--offload-dir`"
CUT_SHORT = "a file of offloaded weights was cut short"


class DamagedFile(RuntimeError):
    """This is no `Problem`, since a restart writes the file again."""


def folder_of(deployment: control.Deployment, rank: int) -> Path:
    """Each checkpoint and way of sharding it has one folder, so stale files do not pile up."""
    if not deployment.offload_dir:
        # `/tmp` is often memory.
        return Path(os.environ.get("TMPDIR") or "/var/tmp")
    options = {field.name: value for field, value in deployment.model_options.ListFields()}
    # Only the options that are set count, so a new option moves no folder that does without it.
    key = (deployment.weights_path, deployment.dtype, options.pop("quantize", ""), deployment.device)
    digest = hashlib.sha256(repr((*key, *options.items())).encode()).hexdigest()[:16]
    return Path(deployment.offload_dir, f"shardline-{digest}", f"rank-{rank}-of-{deployment.shards}")


def file_name(group: str) -> str:
    return f"{group.replace(' ', '-')}.packed"


class Files:
    """Makes a rank's files. Without `--offload-dir` they have no name, and vanish with the process."""

    def __init__(self, deployment: control.Deployment, rank: int) -> None:
        self._folder = folder_of(deployment, rank)
        self._kept = bool(deployment.offload_dir)
        self.reused = 0
        # Other programs can reach these files. Each has its status from when its content was known to be
        # right.
        self._named: dict[BinaryIO, tuple[Path, os.stat_result]] = {}

    def provide(
        self, group: str, stamp: bytes, size: int, pieces: Iterable[Tensor], buffer: Tensor
    ) -> BinaryIO:
        """A file is its pieces, the stamp of all that they depend on, and the pieces' CRC-32."""
        with self.explained():
            if not self._kept:
                return _write(self.nameless(), stamp, pieces)
            path = self._folder / file_name(group)
            with self._locked():
                if path.exists():
                    found = path.open("rb")
                    before = os.fstat(found.fileno())
                    if _is_sound(found, stamp, size, buffer):
                        self._named[found] = path, before
                        self.reused += 1
                        return found
                path.unlink(missing_ok=True)
                temporary = self._folder / "draft"
                try:
                    file = _write(temporary.open("w+b"), stamp, pieces)
                    temporary.replace(path)
                finally:
                    temporary.unlink(missing_ok=True)
                self._named[file] = path, os.fstat(file.fileno())
                return file

    def nameless(self) -> BinaryIO:
        return tempfile.TemporaryFile(dir=self._folder)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Wraps all writing. It makes the folder too, which a cleaner of temporary files may have removed."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            state = "is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "cannot be written"
            message = f"the disk of `{self._folder}`, where offloaded weights go, {state}: {error.strerror}"
            raise Problem("disk", "--offload-dir", message, DISK_HINT) from error

    def check_unchanged(self, holder: BinaryIO | Tensor) -> None:
        """Call this after reading, and before any result leaves the shard."""
        if isinstance(holder, Tensor) or holder not in self._named:
            return
        path, then = self._named[holder]
        now = os.fstat(holder.fileno())
        # Removing a file changes its ctime too, and a server that shares the folder may do that.
        is_changed = now.st_nlink > 0 and now.st_ctime_ns != then.st_ctime_ns
        if is_changed or (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise DamagedFile(f"`{path}`, a file of offloaded weights, changed while it was in use")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Servers may share the folder."""
        with (self._folder / "lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _write(file: BinaryIO, stamp: bytes, pieces: Iterable[Tensor]) -> BinaryIO:
    checksum = 0
    for piece in pieces:
        file.write(piece.numpy().data)
        checksum = zlib.crc32(piece.numpy().data, checksum)
    file.write(stamp + checksum.to_bytes(4))
    file.flush()
    return file


def _is_sound(file: BinaryIO, stamp: bytes, size: int, buffer: Tensor) -> bool:
    ending = os.pread(file.fileno(), len(stamp) + 5, size)
    checksum = 0
    if ending[:-4] != stamp:
        logger.info(f"`{file.name}` is stale or cut short, and is written again")
    else:
        for offset in range(0, size, len(buffer)):
            checksum = zlib.crc32(read(file, offset, buffer[: size - offset]).numpy().data, checksum)
        if ending[-4:] == checksum.to_bytes(4):
            return True
        logger.warning(f"`{file.name}` is damaged, and is written again")
    file.close()
    return False


def read(file: BinaryIO, offset: int, into: Tensor) -> Tensor:
    PROGRESS.count += 1
    if os.preadv(file.fileno(), [into.numpy().data], offset) != len(into):
        raise DamagedFile(CUT_SHORT)
    return into


def mapped(file: BinaryIO, offset: int, size: int) -> Tensor:
    """Gives the page cache's own pages, which spares a copy. They stay mapped until the tensor is dropped."""
    PROGRESS.count += 1
    # This reads ahead better than page faults do, and gives an error where they would give SIGBUS.
    with Path(os.devnull).open("wb") as nowhere:
        if os.sendfile(nowhere.fileno(), file.fileno(), offset, size) != size:
            raise DamagedFile(CUT_SHORT)
    skipped = offset % mmap.PAGESIZE
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    memory = mmap.mmap(file.fileno(), skipped + size, flags, mmap.PROT_READ, offset=offset - skipped)
    return torch.frombuffer(memory, dtype=torch.uint8, offset=skipped)


class Pinner:
    """Host memory for copies to a GPU. torch's own pinned memory is rounded up to a power of two."""

    def __init__(self, device: torch.device) -> None:
        self._pins = device.type == "cuda"

    def memory(self, size: int) -> Tensor:
        memory = zero_pages(size, torch.uint8, huge=True)
        if self._pins:
            # A failure stays with its thread, where torch would take it for the next kernel's.
            with ThreadPoolExecutor(1) as elsewhere:
                self._pins = elsewhere.submit(_pin, memory, torch.cuda.current_device()).result()
            if self._pins:
                # The quantizer goes on without its model, and must not be left with that memory locked.
                weakref.finalize(memory, _unpin, memory.untyped_storage()).atexit = False
            else:
                logger.warning("No more memory can be pinned, so some weights reach the GPU more slowly")
        return memory


def _pin(memory: Tensor, gpu: int) -> bool:
    torch.cuda.set_device(gpu)
    return int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(memory), 0)) == 0


def _unpin(memory: torch.UntypedStorage) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
