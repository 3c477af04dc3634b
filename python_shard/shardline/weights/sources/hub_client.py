"""Requests to one repository on the hub. `huggingface_hub` sends them, with its token, proxies and retries.

It has no call that reads a part of a file, which `check` and a resumed download need, so that is here.
"""

import io
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
)
from loguru import logger

from shardline.problems import Problem, size_text

# Most headers fit, which saves a second request.
READ_AHEAD_BYTES = 256 << 10
# As in the client, there is one short try where the cache can stand in, and else there are long ones.
QUICK_TIMEOUT_SECONDS = 10
PATIENT_TIMEOUT_SECONDS = 60
MAX_RETRIES = 5
RECONNECT_SECONDS = 1
# Besides `HF_ENDPOINT`, the token goes only here, where a mirror may redirect to. A CDN never sees it.
HUB_URLS = ("https://huggingface.co/", "https://hf.co/")
TOKEN_HINT = "Set `HF_TOKEN` to a token that may read it"
NETWORK_HINT = "Check the network, the proxy and `HF_ENDPOINT`"


class Unavailable(Problem):
    """The hub gave no answer, or one that another try may change."""


class UnknownRevision(Problem):
    """The repository exists, and the revision does not."""


class HubClient:
    """Every method raises a `Problem` in place of the library's errors."""

    def __init__(self, model_id: str, cache_folder: Path) -> None:
        self.id, self.cache_folder = model_id, cache_folder
        _forward_logs()

    def model_info(self, revision: str, patient: bool) -> hub.ModelInfo:
        """The library's own `model_info` gives up at the first 429."""
        url = f"{constants.ENDPOINT}/api/models/{self.id}/revision/{quote(revision, safe='')}"
        with self.explained(revision):
            response = http_backoff(
                "GET",
                url,
                headers=build_hf_headers(),
                timeout=_timeout(patient),
                max_retries=MAX_RETRIES if patient else 0,
            )
            hf_raise_for_status(response)
        try:
            info = hub.ModelInfo(**response.json())  # type: ignore[no-untyped-call]
        except (ValueError, TypeError, KeyError) as error:
            raise self._not_a_hub() from error
        self._check_names(info.sha)
        return info

    def metadata(self, name: str, revision: str, patient: bool = True) -> hub.HfFileMetadata:
        with self.explained(revision):
            url = hub.hf_hub_url(self.id, name, revision=revision)
            found = hub.get_hf_file_metadata(url, timeout=_timeout(patient), retry_on_errors=patient)
        self._check_names(found.commit_hash, found.etag)
        return found

    def download(self, name: str, commit: str, **options: Any) -> Any:
        """By commit, a cached file costs no request, and no branch in the cache moves."""
        with self.explained(commit):
            return hub.hf_hub_download(self.id, name, revision=commit, cache_dir=self.cache_folder, **options)

    def read(self, name: str, commit: str, found: hub.HfFileMetadata, wanted: range) -> Iterator[bytes]:
        """Yields these bytes of a file. The library retries a request, and we reconnect after a cut."""
        position, failures = wanted.start, 0
        stop = None if wanted.stop == found.size else wanted.stop
        while position < wanted.stop:
            with self.explained(commit), self._stream(found.location, position, stop) as (pieces, offset):
                cause = "the answer ended early"
                try:
                    for piece in pieces:
                        # A server may ignore the range, and send the file from its start.
                        new = piece[max(0, position - offset) : wanted.stop - offset]
                        offset += len(piece)
                        if new:
                            position, failures = position + len(new), 0
                            yield new
                        # An answer that is read to its end leaves the connection open for the next request.
                        if offset > wanted.stop:
                            break
                except Exception as error:
                    if not _is_network_error(error):
                        raise
                    cause = str(error) or type(error).__name__
            if position < wanted.stop:
                if (failures := failures + 1) > MAX_RETRIES:
                    raise Unavailable("download", name, f"the connection keeps breaking ({cause})")
                logger.warning(f"Resuming `{name}` at {size_text(position)}: {cause}")
                time.sleep(RECONNECT_SECONDS)
                # A CDN's signed address expires.
                found = self.metadata(name, commit)

    @contextmanager
    def _stream(self, url: str, start: int, stop: int | None) -> Iterator[tuple[Iterator[bytes], int]]:
        """Yields the bytes that the server sends, and the offset that they really start at."""
        headers = build_hf_headers(token=None if _is_hub(url) else False)
        headers |= {"Range": f"bytes={start}-{stop - 1 if stop else ''}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            span = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            offset = int(span[1]) if span else 0
            if offset > start:
                raise self._not_a_hub()
            yield response.iter_bytes(), offset

    @contextmanager
    def explained(self, revision: str) -> Iterator[None]:
        """Turns the library's errors into problems."""
        try:
            yield
        except Exception as error:
            # The library reports a failed request for a file that is not cached as a miss in the cache.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
            if problem := self._explain(cause or error, revision):
                raise problem from error
            raise

    def _explain(self, error: BaseException, revision: str) -> Problem | None:
        if isinstance(error, errors.HFValidationError):
            return Problem("download", self.id, f"`{self.id}` is neither a folder nor a hub id")
        if isinstance(error, errors.HfHubHTTPError):
            return self._explain_status(error, revision)
        if isinstance(error, errors.OfflineModeIsEnabled):
            return Unavailable("download", self.id, "`HF_HUB_OFFLINE` is set")
        if isinstance(error, errors.FileMetadataError):
            return self._not_a_hub()
        if _is_network_error(error):
            return Unavailable("download", self.id, f"the hub cannot be reached ({error})", NETWORK_HINT)
        if isinstance(error, OSError) and error.errno:
            message = f"`{self.id}` cannot be saved in `{self.cache_folder}`: {error}"
            return Problem(
                "download", self.id, message, "Choose another place with `--huggingface-hub-cache`"
            )
        if isinstance(error, OSError):
            return Unavailable("download", self.id, f"the download of `{self.id}` failed: {error}")
        return None

    def _explain_status(self, error: errors.HfHubHTTPError, revision: str) -> Problem:
        if isinstance(error, errors.GatedRepoError):
            hint = f"Accept its terms at {constants.ENDPOINT}/{self.id}. {TOKEN_HINT}"
            return Problem("download", self.id, f"`{self.id}` is gated, and access was denied", hint)
        if isinstance(error, errors.RevisionNotFoundError):
            message = f"`{self.id}` has no revision `{revision}`"
            return UnknownRevision("download", self.id, message, "Check `--revision`")
        status = error.response.status_code
        answer = f"status {status}" + (f": {error.server_message[:200]}" if error.server_message else "")
        if isinstance(error, errors.EntryNotFoundError):
            name = Path(error.response.url.path).name
            return Problem("download", name, f"the hub lists `{name}` in `{self.id}`, and does not have it")
        if status == 403:
            return Problem("download", self.id, f"access to `{self.id}` was denied ({answer})", TOKEN_HINT)
        if status in (401, 404):
            message = f"`{self.id}` is not a folder, and the hub has no such model for us ({answer})"
            hint = f"Check the spelling. If the model is private: {TOKEN_HINT}"
            return Problem("download", self.id, message, hint)
        return Unavailable("download", self.id, f"the hub answered with {answer}")

    def _check_names(self, *hashes: object) -> None:
        """Commits and ETags become names in the cache."""
        if not all(isinstance(each, str) and re.fullmatch(r"[\w-]+", each) for each in hashes):
            raise self._not_a_hub()

    def _not_a_hub(self) -> Problem:
        message = f"`{constants.ENDPOINT}` does not answer as a hub does: a login page may be in the way"
        return Unavailable("download", self.id, message, NETWORK_HINT)


class RemoteFile(io.RawIOBase):
    """A file of known size, read by range requests."""

    def __init__(self, client: HubClient, name: str, commit: str, found: hub.HfFileMetadata) -> None:
        self._client, self._file = client, (name, commit, found)
        self._size, self._position = found.size or 0, 0
        # Readers return to a file's start, which then costs no request.
        self._start = self._fetch(READ_AHEAD_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        found = self._start[self._position : self._position + len(buffer)] or self._fetch(len(buffer))
        buffer[: len(found)] = found
        self._position += len(found)
        return len(found)

    def _fetch(self, count: int) -> bytes:
        wanted = range(self._position, min(self._position + count, self._size))
        return b"".join(self._client.read(*self._file, wanted))


class _LogForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # The query of a CDN's address grants access to the file.
        message = re.sub(r"(https?://[^\s?]+)\?\S+", r"\1", record.getMessage())
        logger.log("WARNING" if record.levelno >= logging.WARNING else "INFO", message)


@cache
def _forward_logs() -> None:
    """The library says when it waits for a rate limit or retries, which belongs in our log."""
    logging.getLogger("huggingface_hub").handlers = [_LogForwarder()]


def _timeout(patient: bool) -> int:
    if patient:
        return max(PATIENT_TIMEOUT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)
    return min(QUICK_TIMEOUT_SECONDS, constants.HF_HUB_ETAG_TIMEOUT)


def _is_hub(url: str) -> bool:
    def origin(address: str) -> tuple[str, str | None, int]:
        parts = urlsplit(address)
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)

    return origin(url) in map(origin, (constants.ENDPOINT, *HUB_URLS))


def _is_network_error(error: BaseException) -> bool:
    """The library's HTTP package is `httpx` or `httpx2`, depending on its version."""
    return type(error).__module__.startswith("httpx")
