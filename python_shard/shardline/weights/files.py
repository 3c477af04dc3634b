"""A model's files, wherever they are, and which of them hold its weights."""

import re
from pathlib import Path
from typing import BinaryIO, Protocol

from shardline.problems import Problem, read_json, unreadable

SINGLE_FILE = "model.safetensors"
# As in transformers, the first of these that exists wins. An index may be left over from an earlier save.
STANDARD_FILES = (
    SINGLE_FILE,
    f"{SINGLE_FILE}.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
INDEX_FILES = STANDARD_FILES[1::2]
# Where quantizers describe their work, besides the config.
SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
PART_NUMBER = re.compile(r"(?<=model_part-)\d+")
# Tried in turn where no file has a standard name.
OTHER_NAMES = (r".*model_part-\d+.*\.pt", r".*\.safetensors", r".*\.(bin|pt|pth)")
# A trainer's state, adapters, and the `._` file that macOS leaves beside each one that it copies.
NOT_WEIGHTS = re.compile(r"\._|(training_args|optimizer|scheduler|scaler|rng_state|adapter_model|openvino_)")
GGUF_HINT = "Serve the model that it was made from; `--quantize int4` makes that about as small"
OTHER_FORMATS = {
    ".gguf": ("GGUF", GGUF_HINT),
    ".onnx": ("ONNX", "Serve the model that it was exported from"),
    ".h5": ("TensorFlow's format", "Use a copy of the model in safetensors"),
    ".msgpack": ("Flax's format", "Use a copy of the model in safetensors"),
}


class Files(Protocol):
    """Small files are in `folder`. Weight files may still be elsewhere."""

    folder: Path

    def names(self) -> list[str]: ...

    def open(self, name: str) -> BinaryIO:
        """Seekable. A remote file is fetched only where it is read."""


class Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def names(self) -> list[str]:
        try:
            return sorted(path.name for path in self.folder.iterdir())
        except OSError as error:
            message = f"the folder `{self.folder}` cannot be read: {error.strerror}"
            raise Problem("file", str(self.folder), message) from error

    def open(self, name: str) -> BinaryIO:
        try:
            return (self.folder / name).open("rb")
        except OSError as error:
            raise unreadable(self.folder / name, "file", error) from error


class Listed(Folder):
    """The files that DeepSpeed's checkpoint JSON lists. What else it says is often wrong, and is ignored."""

    def __init__(self, path: Path) -> None:
        self.description, description = path, read_json(path, "file")
        listed, base = description.get("checkpoints"), description.get("base_dir") or ""
        if isinstance(listed, dict):
            message = f"`{path.name}` describes DeepSpeed's own pre-split export, which cannot be served"
            raise Problem("file", path.name, message, "Serve the checkpoint that it was made from")
        if not isinstance(listed, list) or not listed or not all(isinstance(x, str) for x in [base, *listed]):
            message = f"`{path.name}` has no list of files under `checkpoints`"
            raise Problem("file", path.name, message, "To serve a model's folder, name the folder itself")
        # DeepSpeed takes relative paths from the working directory, but files tend to move together.
        choices = [
            [root / Path(base, name).expanduser() for name in listed] for root in (path.parent, Path.cwd())
        ]
        self.paths = max(choices, key=lambda paths: sum(each.exists() for each in paths))
        folders = (self.paths[0].parent, path.parent)
        super().__init__(
            max(folders, key=lambda folder: any(folder.glob("*tokenizer*")) or any(folder.glob("vocab.json")))
        )


def is_hub_id(model_id: str) -> bool:
    path = Path(model_id).expanduser()
    return not (path.exists() or model_id.startswith(("/", ".", "~")) or path.suffix == ".json")


def open_local(path: Path) -> Folder:
    if path.is_dir():
        return Folder(path.absolute())
    if path.suffix == ".json":
        return Listed(path.absolute())
    _refuse_other_format(path.name)
    message = f"`{path}` is a file, and a model is a folder, a hub id or DeepSpeed's checkpoint JSON"
    raise Problem("file", str(path), message, "Name the folder that holds it")


def weight_files(files: Files) -> tuple[list[str], str, dict[str, str]]:
    """The names of the weight files. If an index chose them: its name, and its file for each tensor."""
    if isinstance(files, Listed):
        return list(map(str, files.paths)), "", {}
    names = files.names()
    for name in filter(names.__contains__, STANDARD_FILES):
        if name not in INDEX_FILES:
            return [name], "", {}
        places = read_json(files.folder / name, "file").get("weight_map")
        if not isinstance(places, dict) or not places or not all(map(_is_inside, _distinct(places))):
            message = f"`{name}` has no `weight_map` from tensors to files in its folder"
            raise Problem("file", name, message, "Download it again")
        return sorted(set(places.values())), name, places
    for pattern in OTHER_NAMES:
        if found := [name for name in names if re.fullmatch(pattern, name) and not NOT_WEIGHTS.match(name)]:
            return found, "", {}
    for name in names:
        _refuse_other_format(name)
    message = f"`{SINGLE_FILE}` is missing from `{files.folder}`, which has no other weights either"
    if "adapter_config.json" in names:
        raise Problem("file", SINGLE_FILE, message, "This is an adapter: merge it into its base model first")
    raise Problem("file", SINGLE_FILE, message, "Copy or download the model again")


def damaged(path: Path, how: str) -> Problem:
    hint = f"Delete `{path.resolve()}` and download or copy it afresh"
    return Problem("file", path.name, f"`{path.name}` {how}", hint)


def _refuse_other_format(name: str) -> None:
    if Path(name).suffix in OTHER_FORMATS:
        layout, hint = OTHER_FORMATS[Path(name).suffix]
        raise Problem("file", name, f"`{name}` is in {layout}, which cannot be served", hint)


def _distinct(places: dict[str, object]) -> set[str | None]:
    return {name if isinstance(name, str) else None for name in places.values()}


def _is_inside(name: str | None) -> bool:
    return name is not None and not Path(name).is_absolute() and ".." not in Path(name).parts
