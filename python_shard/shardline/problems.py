"""Reasons why a model cannot be served, in words meant for the user."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline import pinned
from shardline.proto import control_pb2 as control


@dataclass(unsafe_hash=True)
class Problem(Exception):
    """`message` names the subject and stands by itself, since it may be the only line that is seen."""

    kind: str
    subject: str
    message: str
    hint: str = ""

    def __str__(self) -> str:
        return self.message


class Problems:
    """Collects problems, so that the user learns of all of them at once."""

    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}

    def add(self, problem: Problem) -> None:
        self._found[problem] = None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Ends the block at its first problem, and carries on after it."""
        try:
            yield
        except Problem as problem:
            self.add(problem)

    def raise_first(self) -> None:
        for problem in self._found:
            raise problem

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)


def problem_message(problem: Problem) -> control.Problem:
    names = control.Problem.DESCRIPTOR.fields_by_name
    return control.Problem(**{name: sendable(getattr(problem, name)) for name in names})


def sendable(text: str) -> str:
    """Protobuf refuses the surrogates that stand for a file name's stray bytes."""
    return text.encode(errors="backslashreplace").decode()


def size_text(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{2 if count < 10 * scale else 1 if count < 100 * scale else 0}f} {unit}"
    return "1 byte" if count == 1 else f"{count:.0f} bytes"


LFS_SIGNATURE = b"version https://git-lfs"
LFS_HINT = "Run `git lfs install && git lfs pull` in the model's folder, or pass the hub id as `--model-id`"


def read_file(path: Path, kind: str) -> bytes:
    try:
        with pinned.open_file(path) as file:
            content = file.read()
    except OSError as error:
        raise unreadable(path, kind, error) from error
    if content.startswith(LFS_SIGNATURE):
        raise Problem(kind, path.name, f"`{path.name}` is a git-lfs pointer, not the file itself", LFS_HINT)
    return content


def unreadable(path: Path, kind: str, error: OSError) -> Problem:
    if not isinstance(error, FileNotFoundError):
        return Problem(kind, path.name, f"`{path}` cannot be read: {error.strerror}")
    if path.is_symlink():
        message = f"`{path.name}` is a link to `{path.readlink()}`, which does not exist"
        return Problem(kind, path.name, message, "Copy or mount the link's target too, or copy with `cp -rL`")
    message = f"`{path.name}` is missing from `{path.parent}`"
    return Problem(kind, path.name, message, "Copy or download it again")


def read_json(path: Path, kind: str) -> dict[str, Any]:
    value = _parsed(path, kind)
    if not isinstance(value, dict):
        raise Problem(kind, path.name, f"`{path.name}` holds a {type(value).__name__}, not a JSON object")
    return value


def read_json_list(path: Path, kind: str) -> list[Any]:
    value = _parsed(path, kind)
    if not isinstance(value, list):
        raise Problem(kind, path.name, f"`{path.name}` holds a {type(value).__name__}, not a JSON list")
    return value


def _parsed(path: Path, kind: str) -> object:
    try:
        return json.loads(read_file(path, kind))
    except (ValueError, RecursionError) as error:
        message = f"`{path.name}` is not valid JSON: {error}"
        raise Problem(kind, path.name, message, f"Repair `{path}`, or download it again") from error
