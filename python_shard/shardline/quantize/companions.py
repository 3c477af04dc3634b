"""The files that go into the output as they are: tokenizer, templates, code and licence."""

from fnmatch import fnmatchcase
from pathlib import Path

from shardline.probe import old_tokenizers
from shardline.probe.text import TOKENIZER_FILE
from shardline.quantize.folder import STATE_FILE
from shardline.weights.files import INDEX_FILES, OTHER_FORMATS, SIDE_FILES

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".ot", ".tflite", *OTHER_FORMATS)
# Anything larger is no tokenizer, code or licence.
LARGEST = 100_000_000
TEMPLATES = "additional_chat_templates/*.jinja"
IN_SUBFOLDERS = (TEMPLATES, "*/*.py")
OLD_TOKENIZER = (*old_tokenizers.FILES, *old_tokenizers.SETTINGS)
TOKENIZER = (TOKENIZER_FILE, *OLD_TOKENIZER, "tokenization_*.py", "*.tiktoken", "chat_template.*", TEMPLATES)


def is_companion(name: str) -> bool:
    rewritten = ("config.json", STATE_FILE, *INDEX_FILES, *SIDE_FILES)
    if name.startswith(".") or name.endswith((*WEIGHT_SUFFIXES, ".index.json")) or name in rewritten:
        return False
    return "/" not in name or _matches(name, IN_SUBFOLDERS)


def companions_of(model: Path, other_tokenizer: Path | None, out: Path) -> dict[str, Path]:
    """By their names in the output. Another tokenizer replaces the model's, and may lie among any files."""
    found = {name: path for name, path in _files(model).items() if not path.is_relative_to(out)}
    if other_tokenizer:
        found = {name: path for name, path in found.items() if not _matches(name, TOKENIZER)}
        found |= {
            name: path for name, path in _files(other_tokenizer.parent).items() if _matches(name, TOKENIZER)
        }
        if other_tokenizer.name in OLD_TOKENIZER:
            found.pop(TOKENIZER_FILE, None)
        else:
            found[TOKENIZER_FILE] = other_tokenizer
    return found


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _files(folder: Path) -> dict[str, Path]:
    paths = (path for pattern in ("*", *IN_SUBFOLDERS) for path in folder.glob(pattern))
    named = {str(path.relative_to(folder)): path for path in paths if path.is_file()}
    return {
        name: path for name, path in named.items() if is_companion(name) and path.stat().st_size <= LARGEST
    }
