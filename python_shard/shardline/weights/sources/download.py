"""Downloads a hub model's weights into the hub client's cache.

The client downloads whatever the hub stores in Xet. Over plain HTTP it would throw a partial file away when
its process ends, and check no hash. Weights can take hours, so there we keep a partial file for the next
run, verify it, and let the client link it into its cache.
"""

import hashlib
import importlib.util
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from huggingface_hub import HfFileMetadata, constants
from huggingface_hub.utils import WeakFileLock, tqdm  # type: ignore[attr-defined]
from loguru import logger

from shardline.problems import Problem, size_text
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import weight_files
from shardline.weights.sources.hub import HubModel
from shardline.weights.sources.hub_client import Unavailable

FILES_AT_ONCE = 4

Advance = Callable[[int], None]


@dataclass(frozen=True)
class Blob:
    name: str
    metadata: HfFileMetadata
    # It is named after the file's ETag, which for a large file is its SHA-256.
    path: Path
    # This is the client's lock for this file, so that `hf download` and other servers wait for us, and we for
    # them.
    lock: Path
    # This says whether the cache has the content already, from another commit or another repository.
    is_cached: bool

    @property
    def size(self) -> int:
        return self.metadata.size or 0

    @property
    def partial(self) -> Path:
        return self.path.with_suffix(".partial")

    def missing_bytes(self) -> int:
        if self.is_cached:
            return 0
        return self.size - (self.partial.stat().st_size if self.partial.exists() else 0)


def fetch_weights(source: control.ModelSource, start_bar: Callable[[str, int], Advance]) -> None:
    model = HubModel(source)
    wanted = weight_files(model).names
    for name in wanted:
        model.require(name)
        _verify_cached(model, name)
    if names := [name for name in wanted if not model.has(name)]:
        with model.client.explained(model.commit), ThreadPool(FILES_AT_ONCE) as pool:
            blobs = pool.map(lambda name: _look_up(model, name), names)
            for blob in blobs:
                _remove_leftovers(blob)
            _check_disk(model, blobs)
            advance = start_bar(f"Downloading {model.id}", sum(blob.size for blob in blobs))
            # Results come unordered, so that the first failure is reported without waiting for the other
            # files.
            for _ in pool.imap_unordered(lambda blob: _fetch(model, blob, advance), blobs):
                pass
        logger.info(f"Downloaded `{model.id}` to `{model.folder}`")
    else:
        logger.info(f"`{model.id}` is complete in `{model.folder}`")
    model.record_revision(model.commit)


def _look_up(model: HubModel, name: str) -> Blob:
    metadata = model.client.metadata(name, model.commit)
    path = model.storage / "blobs" / str(metadata.etag)
    lock = model.cache / ".locks" / model.storage.name / f"{metadata.etag}.lock"
    # Only the client knows its store of the Xet files that repositories share.
    is_cached = path.exists() or (
        _uses_xet(metadata) and model.client.download(name, model.commit, dry_run=True).is_cached
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    lock.parent.mkdir(parents=True, exist_ok=True)
    return Blob(name, metadata, path, lock, is_cached)


def _uses_xet(metadata: HfFileMetadata) -> bool:
    is_available = not constants.HF_HUB_DISABLE_XET and importlib.util.find_spec("hf_xet") is not None
    return is_available and metadata.xet_file_data is not None


def _remove_leftovers(blob: Blob) -> None:
    """A client that is killed leaves its temporary file for good, so restarts would fill the disk."""
    if leftovers := list(blob.path.parent.glob(f"{blob.path.name}.*.incomplete")):
        with WeakFileLock(blob.lock):
            for path in leftovers:
                path.unlink(missing_ok=True)


def _check_disk(model: HubModel, blobs: list[Blob]) -> None:
    # Files with the same content share a blob.
    needed = sum({blob.path: blob.missing_bytes() for blob in blobs}.values())
    disk = shutil.disk_usage(model.storage)
    # A mounted bucket may report no size at all.
    if disk.total and needed > disk.free:
        message = (
            f"`{model.id}` needs {size_text(needed)}, and `{model.cache}` has {size_text(disk.free)} free"
        )
        raise Problem("download", model.id, message, "Free some disk, or set `--huggingface-hub-cache`")


def _fetch(model: HubModel, blob: Blob, advance: Advance) -> None:
    done = 0

    def count(more: int) -> None:
        nonlocal done
        more = min(more, blob.size - done)
        done += more
        advance(more)

    fits_http = 0 < blob.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
    if blob.is_cached or not fits_http:
        _fetch_with_client(model, blob, count)
    elif blob.partial.exists() or not _uses_xet(blob.metadata):
        _fetch_resumably(model, blob, count)
    else:
        try:
            _fetch_with_client(model, blob, count)
        except Problem as cause:
            # Xet has hosts of its own, which a firewall or a mirror may not let through.
            logger.warning(f"Fetching `{blob.name}` over plain HTTP, because Xet failed: {cause}")
            count(-done)
            _fetch_resumably(model, blob, count)
    count(blob.size)


def _fetch_with_client(model: HubModel, blob: Blob, advance: Advance) -> None:
    class Bar(tqdm):
        """Draws nothing. With `update_transfer`, Xet makes one bar, and `update` counts the bytes on disk."""

        def __init__(self, *_: object, **__: object) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]

        def update(self, count: float | None = 1) -> None:
            advance(int(count or 0))

        def update_transfer(self, *_: object, **__: object) -> None:
            pass

        set_transfer_postfix_str = update_transfer

    try:
        model.client.download(blob.name, model.commit, tqdm_class=Bar)
    except Problem:
        raise
    except Exception as error:
        # Xet's errors share no class.
        raise Problem("download", blob.name, f"`{blob.name}` cannot be downloaded: {error}") from error


def _fetch_resumably(model: HubModel, blob: Blob, advance: Advance) -> None:
    with WeakFileLock(blob.lock):
        if not blob.path.exists() and not model.has(blob.name):
            _complete_partial(model, blob, advance)
    if not model.fetch(blob.name).is_symlink():
        # Without symbolic links, the snapshot has a copy of its own.
        blob.path.unlink(missing_ok=True)


def _complete_partial(model: HubModel, blob: Blob, advance: Advance) -> None:
    # Some network file systems grant a lock to all who ask. Without `O_APPEND`, two writers then put the
    # same bytes in the same places.
    with os.fdopen(os.open(blob.partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        advance(start := file.seek(0, os.SEEK_END))
        try:
            # The address that was looked up may have expired while other files were downloaded.
            metadata = model.client.metadata(blob.name, model.commit)
            for piece in model.client.read(blob.name, model.commit, metadata, range(start, blob.size)):
                advance(file.write(piece))
        except Unavailable as cause:
            message = f"`{blob.name}` stopped at {size_text(file.tell())} of {size_text(blob.size)}: {cause}"
            raise Problem("download", blob.name, message, "Start again to resume from there") from cause
        file.flush()
        os.fsync(file.fileno())
    try:
        if blob.partial.stat().st_size != blob.size or not _has_hash(blob.partial, blob.path.name):
            blob.partial.unlink()
            message = f"`{blob.name}` arrived damaged: its SHA-256 is not the one that the hub lists"
            raise Problem(
                "download", blob.name, message, "It has been deleted; start again to fetch it afresh"
            )
        blob.partial.rename(blob.path)
    except FileNotFoundError:
        # The other writer has finished first.
        if not blob.path.exists():
            raise


def _verify_cached(model: HubModel, name: str) -> None:
    link = model.folder / name
    if not (link.is_symlink() and link.exists()):
        return
    # The blob is named after the SHA-256. It may link on to the shared store, which uses another hash.
    blob = Path(os.path.normpath(link.parent / link.readlink()))
    if blob.parent.name == "blobs" and not _has_hash(link, blob.name):
        message = f"`{name}` in the cache is damaged: its SHA-256 is not the one that the hub listed"
        raise Problem("download", name, message, f"Delete `{link.resolve()}` and start again")


def _has_hash(path: Path, etag: str) -> bool:
    """Gives true also where the ETag is no SHA-256. For a file that git itself stores, it covers a header."""
    if not re.fullmatch(r"[0-9a-f]{64}", etag):
        return True

    def digest(header: bytes) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(header)).hexdigest()

    return digest(b"") == etag or digest(b"blob %d\0" % path.stat().st_size) == etag
