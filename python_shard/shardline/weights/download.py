"""Downloads a hub model's weights into the hub client's cache.

The client throws a partial file away when its process ends. Weights can take hours, so we fetch the
bytes ourselves, resuming across runs, and let the client link them into its cache.
"""

import fcntl
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import BinaryIO

import huggingface_hub as hub
from huggingface_hub import constants
from loguru import logger

from shardline.problems import Problem, size_text
from shardline.proto import control_pb2 as control
from shardline.weights.files import weight_files
from shardline.weights.hub import HubModel, Unreachable

FILES_AT_ONCE = 4
PAUSES_SECONDS = (0.2, 1, 2, 4, 8)

Advance = Callable[[int], None]


@dataclass(frozen=True)
class Blob:
    name: str
    size: int
    # Named after the file's hash: SHA-256 for a large file, and git's for a small one.
    path: Path

    @property
    def partial(self) -> Path:
        return self.path.with_suffix(".partial")

    def missing_bytes(self) -> int:
        if self.path.exists():
            return 0
        return self.size - (self.partial.stat().st_size if self.partial.exists() else 0)


def fetch_weights(source: control.ModelSource, start_bar: Callable[[str, int], Advance]) -> None:
    model = HubModel(source)
    wanted = weight_files(model)[0]
    names = [name for name in wanted if not model.has(name)]
    for name in filter(model.has, wanted):
        path = (model.folder / name).resolve()
        if not _has_hash(path, path.name):
            message = f"`{name}` in the cache is damaged: its SHA-256 is not the one that the hub listed"
            raise Problem("download", name, message, f"Delete `{path}` and start again")
    if not names:
        logger.info(f"`{model.id}` is complete in `{model.folder}`")
        return
    with model.explained(), ThreadPool(FILES_AT_ONCE) as pool:
        blobs = pool.map(lambda name: _look_up(model, name), names)
        (model.storage / "blobs").mkdir(parents=True, exist_ok=True)
        needed, free = sum(blob.missing_bytes() for blob in blobs), shutil.disk_usage(model.storage).free
        if needed > free:
            message = (
                f"`{model.id}` needs {size_text(needed)}, and `{model.cache}` has {size_text(free)} free"
            )
            raise Problem("download", model.id, message, "Free some disk, or set `--huggingface-hub-cache`")
        advance = start_bar(f"Downloading {model.id}", sum(blob.size for blob in blobs))
        # Unordered, so that the first failure is reported without waiting for the other files.
        for _ in pool.imap_unordered(lambda blob: _fetch(model, blob, advance), blobs):
            pass
    logger.info(f"Downloaded `{model.id}` to `{model.folder}`")


def _look_up(model: HubModel, name: str) -> Blob:
    # If the file cannot be had, this says why.
    model.open(name).close()
    metadata = hub.get_hf_file_metadata(model.url(name), retry_on_errors=True)
    if metadata.size is None or not re.fullmatch(r"[\w-]+", metadata.etag or ""):
        raise Problem("download", name, f"the hub gave no size or hash for `{name}`")
    return Blob(name, metadata.size, model.storage / "blobs" / str(metadata.etag))


def _fetch(model: HubModel, blob: Blob, advance: Advance) -> None:
    # The largest files are served only through the client's own protocol.
    if blob.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        model.fetch(blob.name, model.commit)
        return advance(blob.size)
    with blob.partial.open("a+b") as file:
        # Another server may be fetching the same file.
        fcntl.flock(file, fcntl.LOCK_EX)
        if blob.path.exists():
            blob.partial.unlink(missing_ok=True)
            advance(blob.size)
        else:
            advance(file.seek(0, os.SEEK_END))
            _complete(model, blob, file, advance)
            _verify(blob, file)
            blob.partial.rename(blob.path)
    model.fetch(blob.name, model.commit)


def _complete(model: HubModel, blob: Blob, file: BinaryIO, advance: Advance) -> None:
    failures, furthest = 0, file.tell()
    while file.tell() < blob.size:
        try:
            with model.explained(), model.request(blob.name, f"bytes={file.tell()}-") as (pieces, offset, _):
                advance(offset - file.tell())
                file.seek(file.truncate(offset))
                for piece in pieces:
                    advance(file.write(piece))
            if file.tell() < blob.size:
                raise Unreachable("download", blob.name, "the hub's answer ended early")
        except Unreachable as cause:
            if file.tell() > furthest:
                failures, furthest = 0, file.tell()
            if failures == len(PAUSES_SECONDS):
                message = (
                    f"`{blob.name}` stopped at {size_text(file.tell())} of {size_text(blob.size)}: {cause}"
                )
                raise Problem("download", blob.name, message, "Start again to resume from there") from cause
            logger.warning(f"Resuming `{blob.name}` at {size_text(file.tell())}, because {cause}")
            time.sleep(PAUSES_SECONDS[failures])
            failures += 1


def _verify(blob: Blob, file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())
    if not _has_hash(blob.partial, blob.path.name):
        blob.partial.unlink()
        message = f"`{blob.name}` arrived damaged: its SHA-256 is not the one that the hub lists"
        raise Problem("download", blob.name, message, "It has been deleted; start again to fetch it afresh")


def _has_hash(path: Path, blob_name: str) -> bool:
    """True also where the blob's name is no SHA-256."""
    if not re.fullmatch(r"[0-9a-f]{64}", blob_name):
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == blob_name
