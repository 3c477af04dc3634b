"""A model's files, wherever they are, and which of them hold its weights."""

import io
import json
import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Protocol, TypeGuard

from shardline import pinned
from shardline.problems import LFS_HINT, LFS_SIGNATURE, Problem, read_json, size_text, unreadable
from shardline.proto import control_pb2 as control
from shardline.weights.sources.gguf.variants import Variant, is_gguf_name, parts_of, select, variants_among

CONFIG_FILE = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_HINT = "Give the base model as `--model-id`, and the adapter in `--lora-adapters`"
SINGLE_FILE = "model.safetensors"
# In the config, it names the file or the index to load in place of the standard ones.
WEIGHTS_KEY = "transformers_weights"
# As in transformers, the first of these that exists wins. An index may be left over from an earlier save.
STANDARD_FILES = (
    SINGLE_FILE,
    f"{SINGLE_FILE}.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
INDEX_FILES = STANDARD_FILES[1::2]
# This is where quantizers describe their work, besides the config.
SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
PART_NUMBER = re.compile(r"(?<=model_part-)\d+")
# These are tried in turn where no file has a standard name.
OTHER_NAMES = (r".*model_part-\d+.*\.pt", r".*\.safetensors", r".*\.(bin|pt|pth)")
# This matches a trainer's state, adapters, and the `._` file that macOS leaves beside each one that it
# copies.
NOT_WEIGHTS = re.compile(r"\._|(training_args|optimizer|scheduler|scaler|rng_state|adapter_model|openvino_)")
GGUF_MAGIC = b"GGUF"
HEADERS_AT_ONCE = 8
OTHER_FORMATS = {
    ".onnx": ("ONNX", "Serve the model that it was exported from"),
    ".h5": ("TensorFlow's format", "Use a copy of the model in safetensors"),
    ".msgpack": ("Flax's format", "Use a copy of the model in safetensors"),
}


class Files(Protocol):
    """Small files are in `folder`. Weight files may still be elsewhere."""

    folder: Path
    # This is the hub id or the folder, as messages name it.
    id: str
    # This is what follows the colon in `REPO:QUANT`.
    quant: str
    # Once a GGUF variant has been chosen, these are its files.
    gguf_files: Sequence[str]

    def names(self) -> list[str]:
        """Gives the files' names. Those in subfolders may be left out."""

    def gguf_names(self) -> list[str]:
        """Gives the GGUF files' names. A split set often has a subfolder of its own."""

    def open(self, name: str) -> BinaryIO:
        """Gives a seekable file. A remote file is fetched only where it is read."""


class Folder:
    def __init__(self, folder: Path, quant: str = "", gguf_files: Sequence[str] = ()) -> None:
        self.folder = folder
        self.id = str(folder)
        self.quant = quant
        self.gguf_files = gguf_files

    @staticmethod
    def of_gguf(path: Path) -> "Folder":
        """`path` is the file, or any part of a split set."""
        return Folder(path.parent, gguf_files=parts_of(path.name))

    def names(self) -> list[str]:
        try:
            return [path.name for path in pinned.files_in(self.folder)]
        except OSError as error:
            message = f"the folder `{self.folder}` cannot be read: {error.strerror}"
            raise Problem("file", str(self.folder), message) from error

    def gguf_names(self) -> list[str]:
        own = [name for name in self.names() if is_gguf_name(name) and not (self.folder / name).is_dir()]
        return own + [str(path.relative_to(self.folder)) for path in sorted(self.folder.glob("[!.]*/*.gguf"))]

    def open(self, name: str) -> BinaryIO:
        try:
            return pinned.open_file(self.folder / name)
        except OSError as error:
            raise unreadable(self.folder / name, "file", error) from error


class Listed(Folder):
    """The files that DeepSpeed's checkpoint JSON lists. What else it says is often wrong, and is ignored."""

    def __init__(self, description: Path, paths: list[Path], folder: Path) -> None:
        super().__init__(folder)
        self.description, self.paths = description, paths

    @staticmethod
    def read(path: Path) -> "Listed":
        description = read_json(path, "file")
        listed = description.get("checkpoints")
        base = description.get("base_dir") or ""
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
        paths = max(choices, key=lambda paths: sum(each.exists() for each in paths))
        folders = (paths[0].parent, path.parent)
        folder = max(folders, key=lambda each: any(each.glob("*tokenizer*")) or any(each.glob("vocab.json")))
        return Listed(path, paths, folder)


def split_quant(model_id: str) -> tuple[str, str]:
    """Splits `REPO:QUANT` or `FOLDER:QUANT`. A path that exists may have colons of its own."""
    place, colon, quant = model_id.rpartition(":")
    if not (colon and place and quant) or os.path.lexists(Path(model_id).expanduser()):
        return model_id, ""
    return place, quant


def is_hub_id(model_id: str) -> bool:
    place, quant = split_quant(model_id)
    path = Path(place).expanduser()
    names_a_file = path.suffix == ".json" or (is_gguf_name(place) and not quant)
    return not (path.exists() or place.startswith(("/", ".", "~")) or names_a_file)


def open_local(path: Path, quant: str = "") -> Folder:
    if path.is_dir():
        return Folder(path.absolute(), quant)
    if quant:
        message = f"`{path}` is one file, so `:{quant}` has nothing to choose from"
        raise Problem("file", str(path), message, f"Leave `:{quant}` out, or name the folder")
    if path.suffix == ".json":
        return Listed.read(path.absolute())
    if is_gguf_name(path.name) or _starts_as_gguf(path):
        return Folder.of_gguf(path.absolute())
    _refuse_other_format(path.name)
    message = (
        f"`{path}` is a file, and a model is a folder, a hub id, a GGUF file or DeepSpeed's checkpoint JSON"
    )
    raise Problem("file", str(path), message, "Name the folder that holds it")


def _starts_as_gguf(path: Path) -> bool:
    """Ollama's files, for one, are named after their hashes."""
    if not path.is_file():
        return False
    with Folder(path.parent).open(path.name) as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def open_deployed(deployment: control.Deployment) -> Folder:
    """Gives the files that the probe chose."""
    path = Path(deployment.weights_path)
    if deployment.listed_files:
        return Listed(path, list(map(Path, deployment.listed_files)), Path(deployment.config_folder))
    return Folder.of_gguf(path) if deployment.is_gguf else Folder(path.absolute())


def offers_gguf(names: Sequence[str], quant: str) -> bool:
    """Where a checkpoint lies beside GGUF files, it is the model, unless `:QUANT` asks for one of those."""
    weights = (name for name in names if not NOT_WEIGHTS.match(name))
    has_checkpoint = any(name in STANDARD_FILES or PART_NUMBER.search(name) for name in names) or (
        CONFIG_FILE in names and any(re.fullmatch("|".join(OTHER_NAMES), name) for name in weights)
    )
    return bool(quant) or not has_checkpoint


def gguf_variants(files: Files) -> list[Variant]:
    """Gives the variants to choose among. There are none if the model is in another format."""
    if isinstance(files, Listed) or not offers_gguf(files.names(), files.quant):
        return []
    if not files.quant and _setting(files.folder / CONFIG_FILE, WEIGHTS_KEY):
        return []
    return variants_among(files.gguf_names())


@dataclass(frozen=True)
class WeightFiles:
    names: list[str]
    # If an index chose the files, these are its name and its file for each tensor.
    index: str = ""
    weight_map: dict[str, str] = field(default_factory=dict)
    is_gguf: bool = False


class NoWeights(Problem):
    """`check` can still plan from the config."""


class OnlyAnAdapter(Problem):
    """A server then runs it on the base model that it names."""

    base: control.ModelSource


def weight_files(files: Files, config_folder: Path | None = None) -> WeightFiles:
    """`config_folder` is needed only where the config is not among the files."""
    if isinstance(files, Listed):
        return WeightFiles(list(map(str, files.paths)))
    if files.gguf_files:
        return WeightFiles(list(files.gguf_files), is_gguf=True)
    # The probe has made any choice of a variant before files are pinned.
    if not pinned.are_in_use() and ((variants := gguf_variants(files)) or files.quant):
        return WeightFiles(list(select(variants, files.quant, files.id).files), is_gguf=True)
    names = [name for name in files.names() if "/" not in name]
    standard = (name for name in STANDARD_FILES if name in names)
    if chosen := configured_weights(config_folder or files.folder) or next(standard, None):
        return _read_index(files.folder, chosen) if chosen.endswith(".json") else WeightFiles([chosen])
    for pattern in OTHER_NAMES:
        if found := [name for name in names if re.fullmatch(pattern, name) and not NOT_WEIGHTS.match(name)]:
            return WeightFiles(found)
    if ADAPTER_CONFIG in names:
        raise _only_an_adapter(files.folder)
    for name in files.names():
        _refuse_other_format(name)
    message = f"`{SINGLE_FILE}` is missing from `{files.folder}`, which has no other weights either"
    raise NoWeights("file", SINGLE_FILE, message, "Copy or download the model again")


def configured_weights(folder: Path) -> str | None:
    """Gives the file that the config names, if it does. transformers admits the same values."""
    value = _setting(folder / CONFIG_FILE, WEIGHTS_KEY)
    if value is None:
        return None
    if not (is_inside(value) and value.endswith((".safetensors", ".safetensors.index.json"))):
        message = (
            f"`{WEIGHTS_KEY}` in `{CONFIG_FILE}` is {json.dumps(value)[:80]}, and must name a "
            "`.safetensors` file or a `.safetensors.index.json` inside the model's folder"
        )
        raise Problem("config", WEIGHTS_KEY, message, "Correct it, or remove it to load the standard files")
    return posixpath.normpath(value)


def is_inside(name: object) -> TypeGuard[str]:
    """Says whether this is the name of a file in the model's folder or below it."""
    if not isinstance(name, str) or "\0" in name:
        return False
    return posixpath.normpath(name).partition("/")[0] not in ("", ".", "..")


def _read_index(folder: Path, index: str) -> WeightFiles:
    """Its names start from the model's folder, wherever the index lies."""
    weight_map = read_json(folder / index, "file").get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        message = f"`{index}` has no `weight_map` from tensors to files in its folder"
        raise Problem("file", index, message, "Download it again")
    for name in weight_map.values():
        if not is_inside(name):
            message = (
                f"`weight_map` in `{index}` names {json.dumps(name)[:80]}, which is no file in its folder"
            )
            raise Problem("file", index, message, "Put the weights in the model's folder or in a subfolder")
    weight_map = {tensor: posixpath.normpath(name) for tensor, name in weight_map.items()}
    return WeightFiles(sorted(set(weight_map.values())), index, weight_map)


def _setting(path: Path, key: str) -> object:
    """A file that cannot be read is reported by whatever needs it."""
    try:
        return read_json(path, "config").get(key)
    except Problem:
        return None


def _only_an_adapter(folder: Path) -> Problem:
    base, revision = (
        _setting(folder / ADAPTER_CONFIG, key) for key in ("base_model_name_or_path", "revision")
    )
    if not (base and isinstance(base, str)):
        message = f"this is only an adapter, and its `{ADAPTER_CONFIG}` names no base model"
        return Problem("adapter", ADAPTER_CONFIG, message, ADAPTER_HINT)
    message = f"this is only an adapter for `{base}` (`{ADAPTER_CONFIG}`)"
    hint = "Merge it into its base model with PEFT's `merge_and_unload()`, and use the result"
    problem = OnlyAnAdapter("adapter", ADAPTER_CONFIG, message, hint)
    problem.base = control.ModelSource(
        model_id=base, revision=revision if isinstance(revision, str) else None
    )
    return problem


def check_start(file: BinaryIO, path: Path) -> bytes:
    """Refuses what stands in a weight file's place after a failed download. Gives the first bytes."""
    start, size = file.read(256), file.seek(0, io.SEEK_END)
    if size == 0:
        raise damaged(path, "is empty (0 bytes)")
    if start.startswith(LFS_SIGNATURE):
        stated = re.search(rb"^size (\d+)", start, re.MULTILINE)
        real = f"the {size_text(int(stated[1]))} of weights" if stated else "the weights"
        message = f"`{path.name}` is a git-lfs pointer of {size} bytes, not {real}"
        raise Problem("file", path.name, message, LFS_HINT)
    return start


def damaged(path: Path, how: str) -> Problem:
    hint = f"Delete `{path.resolve()}` and download or copy it afresh"
    return Problem("file", path.name, f"`{path.name}` {how}", hint)


def _refuse_other_format(name: str) -> None:
    if Path(name).suffix in OTHER_FORMATS:
        layout, hint = OTHER_FORMATS[Path(name).suffix]
        raise Problem("file", name, f"`{name}` is in {layout}, which cannot be served", hint)
