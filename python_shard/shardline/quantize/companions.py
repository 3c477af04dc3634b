"""The files that go into the output as they are: tokenizer, templates, processors, code and licence.

A model's folder often holds training data, scripts, logs and keys as well, and the output is often published.
So a file is copied only if transformers reads it, or if it states the licence.
"""

import ast
import json
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from shardline.weights.sources.files import CONFIG_FILE, is_inside

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# A tokenizer is converted from these where there is no `tokenizer.json`.
VOCABULARIES = (
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
)
TOKENIZER_SETTINGS = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
TOKENIZER = (
    TOKENIZER_FILE,
    "tokenizer.[0-9]*.json",
    *VOCABULARIES,
    *TOKENIZER_SETTINGS,
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenization_*.py",
)
PROCESSOR_CONFIGS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# These are transformers' names for a model's modules. Those with other names are found through `auto_map`.
CODE = (
    "configuration_*.py",
    "modeling_*.py",
    "processing_*.py",
    "image_processing_*.py",
    "video_processing_*.py",
    "feature_extraction_*.py",
    "custom_generate/generate.py",
    "custom_generate/requirements.txt",
)
MODEL = ("generation_config.json", *PROCESSOR_CONFIGS, *CODE)
# These are matched in lower case, as in `LICENSE`, `LICENSE-MODEL`, `MODEL_LICENSE.md` and `Notice.txt`.
LICENCES = ("licen[sc]e", "licen[sc]e[-_.]*", "*[-_ ]licen[sc]e", "notice", "copying", "*use_policy")
LICENCE_SUFFIXES = (".md", ".txt", ".rst", ".pdf", ".html")
MODEL_CARD = "README.md"


@dataclass(frozen=True)
class ModelFiles:
    """A folder's files, or those of a repository, which are downloaded as they are asked for."""

    # Of the files in subfolders, this lists at least those that the patterns above name.
    names: list[str]
    has: Callable[[str], bool]
    fetch: Callable[[str], Path]

    @staticmethod
    def of_folder(folder: Path) -> "ModelFiles":
        patterns = ("*", "additional_chat_templates/*", "custom_generate/*")
        paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
        names = sorted(str(path.relative_to(folder)) for path in paths)
        return ModelFiles(names, lambda name: (folder / name).is_file(), folder.joinpath)

    def matching(self, patterns: Iterable[str]) -> set[str]:
        return {name for pattern in patterns for name in self.names if _matches(name, pattern)}


def companions_of(model: ModelFiles, other_tokenizer: Path | None) -> dict[str, Path]:
    """Gives the files by their names in the output.

    Another tokenizer replaces the model's, and may lie among any files.
    """
    names = _with_code(model, model.matching(MODEL), [CONFIG_FILE, *PROCESSOR_CONFIGS]) | _licences(model)
    found = {name: model.fetch(name) for name in sorted(names)}
    files = ModelFiles.of_folder(other_tokenizer.parent) if other_tokenizer else model
    names = _with_code(files, files.matching(TOKENIZER), [TOKENIZER_CONFIG])
    found |= {name: files.fetch(name) for name in sorted(names)}
    if other_tokenizer:
        if other_tokenizer.name in files.matching(VOCABULARIES + TOKENIZER_SETTINGS):
            found.pop(TOKENIZER_FILE, None)
        else:
            found[TOKENIZER_FILE] = other_tokenizer
    return found


def _matches(name: str, pattern: str) -> bool:
    """A star matches neither a slash nor a hidden file."""
    is_hidden = posixpath.basename(name).startswith(".")
    return not is_hidden and name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _licences(files: ModelFiles) -> set[str]:
    found = set()
    for name in files.names:
        stem, suffix = posixpath.splitext(name.lower())
        # In `LICENSE.MIT` and `LICENSE-2.0`, what follows the dot is no file type.
        is_document = suffix in ("", *LICENCE_SUFFIXES) or name.isupper()
        if is_document and any(_matches(stem, pattern) for pattern in LICENCES):
            found.add(name)
    # Most models on the hub state their licence only in the model card's front matter.
    if MODEL_CARD in files.names and files.fetch(MODEL_CARD).read_bytes().lstrip().startswith(b"---"):
        found.add(MODEL_CARD)
    return found


def _with_code(files: ModelFiles, names: set[str], configs: Iterable[str]) -> set[str]:
    """Adds the modules that the configs name, and all that any of the modules needs. No code is run."""
    found, pending = set(), [*names]
    for config in filter(files.has, configs):
        pending += _modules_named(files.fetch(config))
    while pending:
        name = posixpath.normpath(pending.pop())
        if name in found or not is_inside(name) or not files.has(name):
            continue
        found.add(name)
        if name.endswith(".py"):
            pending += _needs(name, files.fetch(name))
    return found


def _modules_named(config: Path) -> list[str]:
    """Classes are written as `module.Class` or `repository--module.Class`, at any depth of the config."""
    modules: list[str] = []

    def collect(section: dict[str, object]) -> dict[str, object]:
        auto_map = section.get("auto_map")
        entries = [*auto_map.values()] if isinstance(auto_map, dict) else [auto_map]
        # `impl` is a custom pipeline's class. A tokenizer has a list of two classes.
        for entry in [*entries, section.get("impl")]:
            for reference in entry if isinstance(entry, list) else [entry]:
                if isinstance(reference, str):
                    modules.append(reference.rpartition("--")[2].rpartition(".")[0].replace(".", "/") + ".py")
        return section

    try:
        json.loads(config.read_bytes(), object_hook=collect)
    except (ValueError, RecursionError):
        return []
    return modules


def _needs(name: str, module: Path) -> Iterator[str]:
    """Gives the files that a module may import, and the vocabulary files that it declares.

    Some may not exist.
    """
    try:
        tree = ast.parse(module.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return
    package = posixpath.dirname(name)
    if package:
        yield f"{package}/__init__.py"
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = posixpath.join(package, *[".."] * (node.level - 1), *(node.module or "").split("."))
            for target in (base, *(posixpath.join(base, alias.name) for alias in node.names)):
                yield from (f"{target}.py", posixpath.join(target, "__init__.py"))
        elif isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            variable = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(variable, ast.Name) and variable.id.lower() == "vocab_files_names":
                yield from (str(each.value) for each in node.value.values if isinstance(each, ast.Constant))
