"""A model on the hub. Its small files are fetched into the usual cache; its weights only when asked."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from loguru import logger

from shardline.problems import Problem
from shardline.proto import control_pb2 as control
from shardline.weights.files import INDEX_FILES, SIDE_FILES, SINGLE_FILE, Folder

SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    "processor_config.json",
    *INDEX_FILES,
    *SIDE_FILES,
)
# Fetched only where there is no `tokenizer.json`.
OLD_TOKENIZER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json")
# What a repository's own code may import or open.
CODE_SUFFIXES = (".py", ".tiktoken", ".model")
# Most headers fit, which saves a second request.
READ_AHEAD_BYTES = 256 << 10
LISTING_TIMEOUT_SECONDS = 10
TOKEN_HINT = "Set `HF_TOKEN` to a token that may read it"


class HubModel:
    """Falls back on the cache alone when the hub cannot be reached."""

    def __init__(self, source: control.ModelSource) -> None:
        self.id, self._trusted = source.model_id, source.trust_remote_code
        self.revision = source.revision or "main"
        self.cache = Path(source.hub_cache or constants.HF_HUB_CACHE).absolute()
        self.storage = self.cache / f"models--{self.id.replace('/', '--')}"
        self.listing = source.listing if source.HasField("listing") else self._list()
        if self.listing.HasField("problem"):
            found = self.listing.problem
            raise Problem(found.kind, found.subject, found.message, found.hint)
        self.commit = self.listing.commit
        self.folder = self.storage / "snapshots" / self.commit

    def names(self) -> list[str]:
        return list(self.listing.names)

    def open(self, name: str) -> BinaryIO:
        if self.has(name):
            return Folder(self.folder).open(name)
        if self.listing.offline:
            raise Unreachable("download", name, f"`{name}` is not in the cache, and {self.listing.offline}")
        if name not in self.listing.names:
            raise Problem("file", name, f"`{name}` is missing from `{self.id}` on the hub")
        return io.BufferedReader(RemoteFile(self, name), READ_AHEAD_BYTES)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def url(self, name: str) -> str:
        return hub.hf_hub_url(self.id, name, revision=self.commit)

    def fetch(self, name: str, revision: str) -> Path:
        return Path(hub.hf_hub_download(self.id, name, revision=revision, cache_dir=self.cache))

    @contextmanager
    def request(self, name: str, wanted: str) -> Iterator[tuple[Iterator[bytes], int, int]]:
        """Asks for a range of a file. Yields the bytes, the offset they really start at, and the size."""
        headers = build_hf_headers() | {"Range": wanted, "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream(
            "GET", self.url(name), headers=headers, follow_redirects=True, timeout=timeout
        ) as response:
            # No range of an empty file can be satisfied.
            if response.status_code == 416:
                yield iter(()), 0, 0
                return
            hf_raise_for_status(response)
            if span := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")):
                yield response.iter_bytes(), int(span[1]), int(span[2])
            else:
                yield response.iter_bytes(), 0, int(response.headers["Content-Length"])

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the hub client's errors into problems."""
        try:
            yield
        except errors.GatedRepoError as error:
            hint = f"Accept its terms at {constants.ENDPOINT}/{self.id}. {TOKEN_HINT}"
            raise Problem(
                "download", self.id, f"`{self.id}` is gated, and access was denied", hint
            ) from error
        except errors.RevisionNotFoundError as error:
            message = f"`{self.id}` has no revision `{self.revision}`"
            raise Problem("download", self.id, message, "Check `--revision`") from error
        except errors.HFValidationError as error:
            raise Problem("download", self.id, f"`{self.id}` is neither a folder nor a hub id") from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (401, 403, 404):
                raise Unreachable("download", self.id, f"the hub answered with status {status}") from error
            message = f"`{self.id}` is not a folder, and the hub has no such model for us (status {status})"
            hint = f"Check the spelling. If the model is private: {TOKEN_HINT}"
            raise Problem("download", self.id, message, hint) from error
        except errors.OfflineModeIsEnabled as error:
            raise Unreachable("download", self.id, "`HF_HUB_OFFLINE` is set") from error
        except Exception as error:
            # The client's HTTP library differs between its versions.
            if type(error).__module__.startswith("httpx") or isinstance(
                error, errors.LocalEntryNotFoundError
            ):
                raise Unreachable("download", self.id, f"the hub cannot be reached ({error})") from error
            if isinstance(error, OSError):
                message = f"`{self.id}` cannot be saved in `{self.cache}`: {error.strerror or error}"
                hint = "Choose another place with `--huggingface-hub-cache`"
                raise Problem("download", self.id, message, hint) from error
            raise

    def _list(self) -> control.HubListing:
        try:
            with self.explained():
                return self._list_online()
        except Unreachable as problem:
            return self._list_cached(problem)

    def _list_online(self) -> control.HubListing:
        info = hub.model_info(self.id, revision=self.revision, timeout=LISTING_TIMEOUT_SECONDS)
        listed = (file.rfilename for file in info.siblings or [])
        # Weights in subfolders are other formats, or other models.
        names = sorted(name for name in listed if "/" not in name or name.endswith((".jinja", ".py")))
        wanted = [*SMALL_FILES, *(() if "tokenizer.json" in names else OLD_TOKENIZER_FILES)]
        wanted += [name for name in names if self._trusted and name.endswith(CODE_SUFFIXES)]
        wanted = [name for name in wanted if name in names]
        commit = info.sha
        if wanted:
            # Asking by the revision's name records its commit, for starts without a network. That commit may
            # be newer than the listing's. Asked by commit, the client sends no request for a cached file.
            commit = self.fetch(wanted[0], self.revision).parents[wanted[0].count("/")].name
            for name in wanted[1:]:
                self.fetch(name, commit)
        return control.HubListing(commit=commit, names=names, pipeline_tag=info.pipeline_tag or None)

    def _list_cached(self, cause: Problem) -> control.HubListing:
        folder = self._cached_folder()
        if folder is None:
            message = f"`{self.id}` is not a folder or in the cache at `{self.cache}`, and {cause}"
            hint = "Where there is a network, run `shardline download-weights` with the same cache"
            raise Problem("download", self.id, message, hint) from cause
        logger.info(f"Using the cached copy of `{self.id}`, because {cause}")
        names = Folder(folder).names()
        # Weights that were never fetched should be reported as that, and not as a damaged model.
        if not any(kind in name for name in names for kind in (".safetensors", ".bin", ".pt")):
            names.append(SINGLE_FILE)
        return control.HubListing(commit=folder.name, names=names, offline=cause.message)

    def _cached_folder(self) -> Path | None:
        reference = self.storage / "refs" / self.revision
        commit = reference.read_text().strip() if reference.is_file() else self.revision
        folder = self.storage / "snapshots" / commit
        return folder if folder.is_dir() else None


class RemoteFile(io.RawIOBase):
    """Reads by range request."""

    def __init__(self, model: HubModel, name: str) -> None:
        self._model, self._name, self._position = model, name, 0
        self._size = 0
        self._start = self._fetch(READ_AHEAD_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        found = self._start[self._position :][: len(buffer)]
        if not found and self._position < self._size:
            found = self._fetch(len(buffer))
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)

    def _fetch(self, count: int) -> bytes:
        model, wanted = self._model, f"bytes={self._position}-{self._position + count - 1}"
        with model.explained(), model.request(self._name, wanted) as (pieces, offset, self._size):
            # A server that ignores the range must not make us keep the whole file, or read past the range.
            found = bytearray()
            while len(found) < count and (piece := next(pieces, b"")):
                found += piece[max(0, self._position - offset) :]
                offset += len(piece)
            return bytes(found[:count])


class Unreachable(Problem):
    """The hub gave no answer, or one that another try may change."""
