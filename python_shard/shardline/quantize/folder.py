"""The output folder, and the state that lets an interrupted run continue in it."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from shardline.problems import Problem, read_json
from shardline.quantize.spill import Kept
from shardline.quantize.tensor_file import Entry, TensorFile, commit
from shardline.weights.sources.safetensors import read_header
from shardline.weights.sources.stored import read_matrix

STATE_FILE = "shardline_quantize.json"
FORMAT_VERSION = 1
# This holds what only an unfinished run needs.
WORK_FOLDER = ".shardline-resume"
FRESH_HINT = "Choose another output folder, or delete this one to start afresh"


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _common_mode(paths: Iterable[Path]) -> int:
    """Gives the permissions that all these paths give."""
    mode = 0o777
    for status in map(Path.stat, paths):
        mode &= status.st_mode
        # What we write belongs to our group, whose members are mere others to a file of another group.
        if status.st_gid != os.getegid():
            mode &= 0o707 | (status.st_mode & 0o007) << 3
    return mode


def _restrict(draft: Path, originals: Iterable[Path]) -> None:
    """Takes away each permission that an original lacks. The umask has taken its own already."""
    mode = draft.stat().st_mode & 0o777
    if (narrower := mode & (_common_mode(originals) | 0o400)) != mode:
        try:
            draft.chmod(narrower)
        except OSError as error:
            logger.warning(f"The output's disk does not keep the source's permissions: {error.strerror}")


class Folder:
    """`docs/quantizing.md` describes the state file, which is the report too."""

    def __init__(self, path: Path) -> None:
        """Changes nothing, and refuses a folder that the quantizer did not write."""
        self.path, self.work = path, path / WORK_FOLDER
        self.scratch = self.work / "scratch"
        self.state: dict[str, Any] = {}
        # These are the source's weight files. What is made from them gets no permission that one of them
        # lacks.
        self._sources: Sequence[Path] = ()
        if path.exists() and not path.is_dir():
            raise Problem("output", str(path), f"`{path}` is a file, and the output is a folder")
        if (path / STATE_FILE).exists():
            self.state = self._read_state()
        elif path.exists() and (
            found := sorted({each.name for each in path.iterdir()} - {WORK_FOLDER, "lost+found"})
        ):
            message = f"`{path}` holds files that `shardline quantize` did not write, such as `{found[0]}`"
            raise Problem("output", str(path), message, "Choose a new or empty folder")

    @contextmanager
    def claimed(self, inputs: dict[str, Any], sources: Sequence[Path]) -> Iterator[None]:
        """`inputs` is all that the result depends on, and `sources` are the weight files."""
        before = self.state.get("inputs", inputs)
        if changed := [key for key in inputs if before.get(key) != inputs[key]]:
            old, new = (str(each.get(changed[0]))[:16] for each in (before, inputs))
            message = (
                f"`{self.path}` was started with other inputs: its {changed[0]} was {old}, and is now {new}"
            )
            raise Problem("output", str(self.path), message, FRESH_HINT)
        self._sources = sources
        self.path.mkdir(_common_mode(path.parent for path in sources) | 0o700, parents=True, exist_ok=True)
        with self._locked():
            self.clear_scratch()
            if not self.state:
                self.save(format_version=FORMAT_VERSION, inputs=inputs, blocks_done=0, files={}, layers={})
            self._drop_if_damaged()
            try:
                yield
            finally:
                shutil.rmtree(self.work if self.state.get("complete") else self.scratch, ignore_errors=True)

    def drop_leftovers(self) -> None:
        """A killed run's scratch files would count against the disk space that this one needs."""
        if self.scratch.exists():
            with self._locked():
                shutil.rmtree(self.scratch)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # It holds the calibration tokens, and drafts whose permissions are not set yet.
        self.work.mkdir(0o700, exist_ok=True)
        with (self.work / "lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise Problem("output", str(self.path), f"another run is writing to `{self.path}`") from error
            yield

    def clear_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()

    def save(self, **changes: Any) -> None:
        self.state |= changes
        self.write_json(STATE_FILE, self.state)

    def write_json(self, name: str, value: object, original: Path | None = None) -> None:
        self.write(name, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode(), original)

    def write(self, name: str, content: bytes, original: Path | None = None) -> None:
        """`original` is the file that it is made from, if that is not the weights."""
        (draft := self.scratch / "draft.json").write_bytes(content)
        _restrict(draft, [original] if original and original.exists() else self._sources)
        commit(draft, self.path / name)

    def copy(self, name: str, original: Path) -> None:
        shutil.copyfile(original, draft := self.scratch / "draft")
        _restrict(draft, [original])
        depth = name.count("/")
        # Each subfolder on the way is as closed as the original's.
        for level in reversed(range(depth)):
            mode = _common_mode([original.parents[level]]) | 0o700
            (self.path / name).parents[level].mkdir(mode, exist_ok=True)
        commit(draft, self.path / name)

    def draft(self, entries: Mapping[str, Entry]) -> TensorFile:
        return TensorFile(self.scratch / "draft.safetensors", entries)

    def add(self, file: TensorFile, name: str) -> None:
        """It counts once the state is saved."""
        _restrict(file.path, self._sources)
        file.commit(self.path / name)
        self.state["files"][name] = digest_of(self.path / name)

    def keep(self, name: str, tensors: Sequence[Kept], entries: Sequence[Entry]) -> None:
        """Keeps tensors for a later run. The file counts once the state is saved."""
        file = self.draft({str(index): entry for index, entry in enumerate(entries)})
        for index, tensor in enumerate(tensors):
            file.write(str(index), tensor())
        self.add(file, f"{WORK_FOLDER}/{name}.safetensors")

    def has(self, name: str) -> bool:
        return f"{WORK_FOLDER}/{name}.safetensors" in self.state.get("files", ())

    def kept(self, name: str, device: torch.device) -> list[Kept]:
        path = self.work / f"{name}.safetensors"
        with path.open("rb") as file:
            stored = {int(each.name): each for each in read_header(file, path.stat().st_size, path).tensors}

        def reader(index: int) -> Kept:
            def read(first_row: int = 0) -> Tensor:
                shape, dtype = stored[index].shape, stored[index].dtype
                whole = read_matrix(stored[index]) if all(shape) else torch.empty(shape, dtype=dtype)
                return whole[first_row:].to(device)

            return read

        return [reader(index) for index in range(len(stored))]

    def save_without(self, names: Sequence[str], **changes: Any) -> None:
        """Deletes these kept tensors, once no state names them."""
        paths = [f"{WORK_FOLDER}/{name}.safetensors" for name in names]
        self.save(
            files={key: value for key, value in self.state["files"].items() if key not in paths}, **changes
        )
        for path in paths:
            (self.path / path).unlink(missing_ok=True)

    def _read_state(self) -> dict[str, Any]:
        state = read_json(self.path / STATE_FILE, "output")
        if (found := state.get("format_version")) != FORMAT_VERSION:
            message = (
                f"`{STATE_FILE}` has the format version {found}, and this Shardline reads {FORMAT_VERSION}"
            )
            raise Problem("output", STATE_FILE, message, f"Upgrade Shardline. Or: {FRESH_HINT}")
        kinds = {"inputs": dict, "blocks_done": int, "files": dict, "layers": dict}
        if wrong := [key for key, kind in kinds.items() if not isinstance(state.get(key), kind)]:
            raise Problem(
                "output", STATE_FILE, f"`{STATE_FILE}` is damaged: it has no `{wrong[0]}`", FRESH_HINT
            )
        return state

    def _drop_if_damaged(self) -> None:
        """Each layer depends on all before it, and only the last one's activations are kept."""
        for name, digest in self.state["files"].items():
            if not (self.path / name).is_file() or digest_of(self.path / name) != digest:
                logger.warning(f"`{name}` is missing or damaged, so the work starts over")
                (self.path / "config.json").unlink(missing_ok=True)
                self.state = {key: self.state[key] for key in ("format_version", "inputs")}
                return self.save(blocks_done=0, files={}, layers={})
