"""A model's files, wherever they are."""

import os
from pathlib import Path
from typing import Protocol

from shardline.problems import Problem, read_json, unreadable

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
OTHER_FORMATS = {".bin": "PyTorch pickles", ".pt": "PyTorch pickles", ".gguf": "GGUF", ".onnx": "ONNX"}


class Files(Protocol):
    """Small files are in `folder`. Weight files may still be elsewhere."""

    folder: Path

    def names(self) -> list[str]: ...

    def read_start(self, name: str, count: int) -> tuple[bytes, int]:
        """Up to `count` of a file's first bytes, and its whole size."""


class Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        try:
            return sorted(path.name for path in self.folder.iterdir())
        except OSError as error:
            message = f"the folder `{self.folder}` cannot be read: {error.strerror}"
            raise Problem("file", str(self.folder), message) from error

    def read_start(self, name: str, count: int) -> tuple[bytes, int]:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                return file.read(count), os.fstat(file.fileno()).st_size
        except OSError as error:
            raise unreadable(path, "file", error) from error


def weight_files(files: Files) -> tuple[list[str], dict[str, str]]:
    """The names of the weight files and, if an index chose them, the file it gives for each tensor."""
    names = files.names()
    # As in transformers, a single file wins over an index that an earlier save left behind.
    if SINGLE_FILE in names:
        return [SINGLE_FILE], {}
    if INDEX_FILE in names:
        places = read_json(files.folder / INDEX_FILE, "file").get("weight_map")
        if not isinstance(places, dict) or not places or not all(map(_is_inside, places.values())):
            message = f"`{INDEX_FILE}` has no `weight_map` from tensors to files in its folder"
            raise Problem("file", INDEX_FILE, message, "Download it again")
        return sorted(set(places.values())), places
    # macOS leaves a `._` file beside each one that it copies.
    found = [name for name in names if name.endswith(".safetensors") and not name.startswith("._")]
    if found:
        return found, {}
    for name in names:
        if (layout := OTHER_FORMATS.get(Path(name).suffix)) and name != "training_args.bin":
            message = f"there is no `{SINGLE_FILE}`, and `{name}` cannot be served: {layout} are not read"
            raise Problem("file", SINGLE_FILE, message, "Use a copy of the model in safetensors")
    message = f"`{SINGLE_FILE}` is missing from `{files.folder}`, which has no other weights either"
    raise Problem("file", SINGLE_FILE, message, "Copy or download the model again")


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
