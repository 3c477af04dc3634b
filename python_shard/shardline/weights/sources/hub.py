"""A model on the hub. Its small files are fetched into the usual cache; its weights only when asked."""

import io
import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from loguru import logger

from shardline.problems import Problem
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import (
    ADAPTER_CONFIG,
    CONFIG_FILE,
    INDEX_FILES,
    SIDE_FILES,
    SINGLE_FILE,
    Folder,
    configured_weights,
    gguf_variants,
    is_inside,
    offers_gguf,
    split_quant,
    weight_files,
)
from shardline.weights.sources.gguf.variants import is_gguf_name, select, variants_among
from shardline.weights.sources.hub_client import (
    READ_AHEAD_BYTES,
    HubClient,
    RemoteFile,
    Unavailable,
    UnknownRevision,
)

TOKENIZER_FILE = "tokenizer.json"
SMALL_FILES = (
    CONFIG_FILE,
    # This comes early, so that an interrupted start cannot leave a snapshot that hides its adapter.
    ADAPTER_CONFIG,
    "generation_config.json",
    TOKENIZER_FILE,
    # These are for certain versions of transformers, and `fast_tokenizer_files` lists them.
    "tokenizer.[0-9]*.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    # These are sentence-transformers'.
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
    *INDEX_FILES,
    *SIDE_FILES,
)
# These are fetched only where there is no `tokenizer.json`.
OLD_TOKENIZER_FILES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "tiktoken.model")
# A repository's own code may import or open these.
CODE_FILES = ("*.py", "*.tiktoken", "*.model", "vocab.*", "merges.txt")


class HubModel:
    """As in the hub's client, the cached copy is used whenever the hub does not give the model."""

    def __init__(self, source: control.ModelSource, needs_weights: bool = True) -> None:
        self.id, self.quant = split_quant(source.model_id)
        self._revision = source.revision or "main"
        self._fetches_code = source.fetches_code
        self._needs_weights = needs_weights
        self.cache = Path(source.hub_cache or constants.HF_HUB_CACHE).expanduser().absolute()
        self.client = HubClient(self.id, self.cache)
        with self.client.explained(self._revision):
            self.storage = self.cache / repo_folder_name(repo_id=self.id, repo_type="model")
        self._ref = self.storage / "refs" / self._revision
        self.listing = source.listing if source.HasField("listing") else self._list()
        if self.listing.HasField("problem"):
            found = self.listing.problem
            raise Problem(found.kind, found.subject, found.message, found.hint)
        self.commit = self.listing.commit
        self.gguf_files: Sequence[str] = list(self.listing.gguf_files)
        self.folder = self._snapshot(self.commit).folder

    def names(self) -> list[str]:
        return list(self.listing.names)

    def gguf_names(self) -> list[str]:
        return list(filter(is_gguf_name, self.listing.names))

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def require(self, name: str) -> None:
        """Refuses a file that is neither cached nor to be had."""
        if self.has(name):
            return
        if self.listing.offline:
            raise Problem("download", name, f"`{name}` is not in the cache, and {self.listing.offline}")
        if name not in self.listing.names:
            raise Problem("file", name, f"`{name}` is missing from `{self.id}` on the hub")

    def fetch(self, name: str) -> Path:
        self.require(name)
        self.client.download(name, self.commit)
        return self.folder / name

    def open(self, name: str) -> BinaryIO:
        self.require(name)
        if not self.has(name):
            found = self.client.metadata(name, self.commit)
            if found.size is not None:
                return io.BufferedReader(RemoteFile(self.client, name, self.commit, found), READ_AHEAD_BYTES)
            # Without its size, a file can be judged only whole.
            self.fetch(name)
        return Folder(self.folder).open(name)

    def record_revision(self, commit: str) -> None:
        """Points the cache's branch or tag at the commit, for starts without the hub.

        The library does that with the first small file, which leaves the branch without weights until they
        have all arrived. So we ask it for files by commit, and move the branch when nothing is lost by it.
        """
        if self._cached_commit() == commit:
            return
        # The cache may be read-only.
        with suppress(OSError):
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            draft = self._ref.with_name(f"{self._ref.name}.{uuid.uuid4().hex}.tmp")
            draft.write_text(commit)
            draft.replace(self._ref)

    def _list(self) -> control.HubListing:
        commit = self._cached_commit()
        cached = self._snapshot(commit)
        is_usable = cached.has_tokenizer() and (cached.has_weights() or not self._needs_weights)
        is_usable |= self._needs_weights and cached.has_gguf()
        try:
            listing = self._list_online(patient=not is_usable)
            if is_usable and self._needs_weights:
                self._ask_for_weights(listing)
        except Problem as cause:
            if cause.kind != "download":
                raise
            # A branch that was deleted is an error, and a commit stays what it was.
            is_deleted = isinstance(cause, UnknownRevision) and commit != self._revision
            is_refused = not isinstance(cause, Unavailable)
            # Where the cache cannot stand in, a refusal says more than the name of a missing file.
            if is_deleted or (is_refused and not is_usable and not cached.has_weights()):
                raise
            return self._list_cached(cached, cause)
        # Another variant than the one asked for is worth keeping too.
        had_weights = cached.has_weights() or Snapshot(cached.folder).has_weights()
        if not had_weights or self._snapshot(listing.commit).has_weights():
            self.record_revision(listing.commit)
        return listing

    def _list_online(self, patient: bool) -> control.HubListing:
        info = self.client.model_info(self._revision, patient)
        names = sorted(filter(is_inside, (file.rfilename for file in info.siblings or [])))
        patterns = SMALL_FILES + (() if TOKENIZER_FILE in names else OLD_TOKENIZER_FILES)
        patterns += CODE_FILES if self._fetches_code else ()
        wanted = [name for pattern in patterns for name in names if fnmatchcase(name, pattern)]
        variants = variants_among(names) if self._needs_weights and offers_gguf(names, self.quant) else []
        if variants and self.quant:
            variants = [select(variants, self.quant, self.id)]
        commit = str(info.sha)
        listed = [name for variant in variants for name in variant.files if name in names] or wanted
        if listed and commit != self._revision:
            # A mirror's listing can lag behind its files. The client goes by the files.
            commit = str(self.client.metadata(listed[0], self._revision, patient).commit_hash)
        # A GGUF file needs no other.
        for name in () if variants else wanted:
            self.client.download(name, commit)
        index = configured_weights(self._snapshot(commit).folder) if self._needs_weights else None
        if index and index.endswith(".json") and index in names:
            self.client.download(index, commit)
        return control.HubListing(commit=commit, names=names, pipeline_tag=info.pipeline_tag or None)

    def _ask_for_weights(self, listing: control.HubListing) -> None:
        """The hub may give a newer commit's small files and refuse its weights. Then the cache stands in."""
        suffixes = (".gguf",) if offers_gguf(listing.names, self.quant) else (".safetensors", ".bin")
        name = next((name for name in listing.names if name.endswith(suffixes)), None)
        if name and not self._snapshot(listing.commit).has_weights():
            self.client.metadata(name, listing.commit, patient=False)

    def _list_cached(self, cached: "Snapshot", cause: Problem) -> control.HubListing:
        if not (names := cached.names()):
            message = f"`{self.id}` is not a folder or in the cache at `{self.cache}`, and {cause}"
            hint = "Where there is a network, run `shardline download-weights` with the same cache"
            raise Problem(
                "download", self.id, message, ". ".join(filter(None, [cause.hint, hint]))
            ) from cause
        if self.quant and not cached.has_gguf():
            message = f"`{self.id}:{self.quant}` is not in the cache at `{self.cache}`, and {cause}"
            cached_ones = ", ".join(f"`{variant.name}`" for variant in gguf_variants(cached))
            raise Problem(
                "download", self.id, message, f"The cache has {cached_ones or 'no GGUF file of it'}"
            )
        level = "INFO" if constants.HF_HUB_OFFLINE else "WARNING"
        logger.log(level, f"Using the cached copy of `{self.id}`, because {cause}")
        # Weights that were never fetched should be reported as that, and not as a damaged model.
        is_adapter = ADAPTER_CONFIG in names and CONFIG_FILE not in names
        if not is_adapter and not any(
            kind in name for name in names for kind in (".safetensors", ".bin", ".pt", ".gguf")
        ):
            names.append(SINGLE_FILE)
        return control.HubListing(commit=cached.folder.name, names=names, offline=cause.message)

    def _cached_commit(self) -> str:
        """A revision that the cache has no branch or tag for is taken to be a commit."""
        try:
            return self._ref.read_text().strip() or self._revision
        except OSError:
            return self._revision

    def _snapshot(self, commit: str) -> "Snapshot":
        return Snapshot(self.storage / "snapshots" / commit, self.quant)


class Snapshot(Folder):
    """What the cache holds of one commit, which may be nothing."""

    def names(self) -> list[str]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self.folder) for name in names)
        return sorted(str(path.relative_to(self.folder)) for path in paths)

    def has_tokenizer(self) -> bool:
        return any(os.access(self.folder / name, os.R_OK) for name in (TOKENIZER_FILE, *OLD_TOKENIZER_FILES))

    def gguf_names(self) -> list[str]:
        return list(filter(is_gguf_name, self.names()))

    def has_gguf(self) -> bool:
        """Says whether the variant that is asked for is complete or, if none is asked for, any variant."""
        variants = gguf_variants(self)
        try:
            wanted = [select(variants, self.quant, self.id)] if self.quant else variants
        except Problem:
            return False
        return any(self._has_all(variant.files) for variant in wanted)

    def has_weights(self) -> bool:
        try:
            return self.has_gguf() or self._has_all(weight_files(self).names)
        except Problem:
            return False

    def _has_all(self, names: Sequence[str]) -> bool:
        return all(os.access(self.folder / name, os.R_OK) for name in names)
