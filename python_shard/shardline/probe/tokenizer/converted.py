"""Tokenizers that transformers has to load: those without a `tokenizer.json`, and those of rare classes."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from loguru import logger

from shardline.problems import Problem, read_file, read_json

FILES = SENTENCEPIECE, VOCABULARY, MERGES = "tokenizer.model", "vocab.json", "merges.txt"
SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
# Where nothing names the class. OPT's own settings are part of the model, and its parts come without them.
CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "gemma3_text": "GemmaTokenizer",
}
OPT_SETTINGS = {
    "add_bos_token": True,
    "bos_token": "</s>",
    "eos_token": "</s>",
    "unk_token": "</s>",
    "pad_token": "<pad>",
}
SAMPLE = "It's  12345 o'clock,\n\n\tnaïve CamelCase 日本語 🙂 "


def has_own_code(settings: dict[str, Any]) -> bool:
    classes = settings.get("auto_map")
    return isinstance(classes, list) or (isinstance(classes, dict) and "AutoTokenizer" in classes)


def load_beside_json(file: Path, settings: dict[str, Any], own_code: bool) -> Any | None:
    """transformers' tokenizer, or `None` where it can do no better than the `tokenizer.json` itself."""
    import tokenizers
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        with _with_settings(file.parent, settings) as folder:
            theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=own_code)
        if hasattr(theirs, "backend_tokenizer"):
            return theirs
        plain = tokenizers.Tokenizer.from_file(str(file)).encode(SAMPLE, add_special_tokens=False)
        agrees = theirs.encode(SAMPLE, add_special_tokens=False) == plain.ids
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        # The libraries raise plain exceptions, and a panic in `tokenizers` is not even one of those.
        if own_code:
            raise _own_code_refusal(file, f"fails: {_cause(error)}") from error
        logger.info(f"`{file.name}` is used as it is, since transformers cannot load it: {_cause(error)}")
        return None
    if own_code and not agrees:
        raise _own_code_refusal(file, f"runs only in Python, and gives other ids than `{file.name}`")
    return None


@contextmanager
def _with_settings(folder: Path, settings: dict[str, Any]) -> Iterator[Path]:
    """The folder or, under `--tokenizer-config-path`, one that links to its other files."""
    own = folder / SETTINGS[0]
    if settings == (read_json(own, "tokenizer") if own.exists() else {}):
        yield folder
        return
    with TemporaryDirectory() as copy:
        for path in set(folder.iterdir()) - {own}:
            (Path(copy) / path.name).symlink_to(path.absolute())
        (Path(copy) / own.name).write_text(json.dumps(settings))
        yield Path(copy)


def _own_code_refusal(file: Path, what: str) -> Problem:
    message = f"the code that `auto_map` in `{SETTINGS[0]}` names {what}"
    return Problem("tokenizer", "auto_map", message, f"Pass `--tokenizer {file}` to use that file alone")


def _cause(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def convert(
    folder: Path, settings: dict[str, Any], family: str, trust_remote_code: bool
) -> tuple[Path, Any] | None:
    """The file that it came from and transformers' tokenizer, if the folder holds one."""
    own_code = has_own_code(settings)
    main = next((folder / name for name in FILES if (folder / name).exists()), None)
    if own_code and not trust_remote_code:
        message = "the tokenizer needs the repository's own code, and `--trust-remote-code` is not set"
        raise Problem(
            "tokenizer", SETTINGS[0], message, "If you have read and trust that code, pass the flag"
        )
    if not (main or own_code):
        return None
    # Importing this takes seconds, which most models are spared.
    import transformers

    transformers.logging.set_verbosity_error()
    main = main or folder / SETTINGS[0]
    try:
        with TemporaryDirectory() as copy:
            if not own_code:
                folder = _tidy_copy(folder, Path(copy), settings, family)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trust_remote_code
            )
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise TypeError(f"{type(tokenizer).__name__} runs only in Python")
            if main.name == SENTENCEPIECE and not own_code:
                _restore_unigram(tokenizer.backend_tokenizer, main)
    except Problem:
        raise
    except Exception as error:
        # The libraries raise plain exceptions.
        message = f"`{main.name}` cannot be made into a tokenizer: {_cause(error)}"
        raise Problem("tokenizer", main.name, message, "Point `--tokenizer` at a `tokenizer.json`") from error
    return main, tokenizer


def _restore_unigram(tokenizer: Any, path: Path) -> None:
    """Llama's and Gemma's classes take every SentencePiece file for BPE, and would give other ids."""
    from sentencepiece import sentencepiece_model_pb2 as stored
    from tokenizers import models, normalizers

    model = stored.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    training = model.trainer_spec
    if training.model_type == training.UNIGRAM and isinstance(tokenizer.model, models.BPE):
        pieces = [(piece.piece, piece.score) for piece in model.pieces]
        tokenizer.model = models.Unigram(pieces, training.unk_id, training.byte_fallback)
        if rules := model.normalizer_spec.precompiled_charsmap:
            later = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Precompiled(rules), *later])


def _tidy_copy(folder: Path, copy: Path, settings: dict[str, Any], family: str) -> Path:
    """transformers takes only plain UTF-8, and needs to be told the class."""
    if (folder / SENTENCEPIECE).exists():
        read_file(folder / SENTENCEPIECE, "tokenizer")
        shutil.copyfile(folder / SENTENCEPIECE, copy / SENTENCEPIECE)
        defaults: dict[str, Any] = {
            "tokenizer_class": CLASSES.get(family, "LlamaTokenizer"),
            "add_bos_token": True,
        }
    else:
        vocabulary = read_json(folder / VOCABULARY, "tokenizer")
        (copy / VOCABULARY).write_text(json.dumps(vocabulary))
        merges = read_file(folder / MERGES, "tokenizer").decode("utf-8-sig").splitlines()
        (copy / MERGES).write_text("".join(f"{line}\n" for line in merges if line), encoding="utf-8")
        defaults = {"tokenizer_class": CLASSES.get(family, "GPT2Tokenizer")}
        defaults |= OPT_SETTINGS if family == "opt" and "</s>" in vocabulary else {}
    for name in SETTINGS[1:]:
        if (folder / name).exists():
            (copy / name).write_text(json.dumps(read_json(folder / name, "tokenizer")))
    stated = {key: value for key, value in settings.items() if value is not None}
    (copy / SETTINGS[0]).write_text(json.dumps(defaults | stated))
    return copy
