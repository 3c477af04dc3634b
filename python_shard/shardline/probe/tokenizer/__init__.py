"""The tokenizer that transformers' `AutoTokenizer` makes of a folder, as one `tokenizer.json`.

That is often not the file itself: the config beside it adds tokens, and some classes replace its steps.
Importing transformers takes seconds, so the usual cases are worked out on the JSON, and only the others are
left to it.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardline.probe.tokenizer import added_tokens, classes, converted, tiktoken_file
from shardline.probe.tokenizer.gguf_vocabulary import GgufVocabulary
from shardline.problems import Problem, read_json

FILE = "tokenizer.json"
HINT = "Point `--tokenizer` at the base model's folder or hub id"
# What a tokenizer without a `tokenizer.json` is read from.
OTHER_FILES = (*converted.FILES, tiktoken_file.FILE)


@dataclass
class Loaded:
    path: Path
    json: str
    # `bos_token`, `eos_token`, ..., as templates name them.
    special_tokens: dict[str, str]


def load(path: Path, config: dict[str, Any], family: str, trust_remote_code: bool) -> Loaded:
    """`path` is a folder or a file, and `config` is `tokenizer_config.json`."""
    if config.get("split_special_tokens"):
        message = "`split_special_tokens` in the tokenizer's config is true, which cannot be applied"
        hint = "Give a copy without it as `--tokenizer-config-path`"
        raise Problem("tokenizer", "split_special_tokens", message, hint)
    is_named = path.is_file()
    folder, file = (path.parent, path) if is_named else (path, path / FILE)
    if file.name not in OTHER_FILES and (file.exists() or file.is_symlink()):
        return _from_json(file, config, trust_remote_code, keep_steps=is_named)
    is_plain = tiktoken_file.is_kimis(config) or not converted.has_own_code(config)
    if is_plain and (ranks := tiktoken_file.find(folder)):
        return _from_tiktoken(ranks, config)
    found = converted.convert(folder, config, family, trust_remote_code)
    if found is None:
        message = f"`{FILE}` is missing from `{folder}`, which has no other tokenizer either"
        raise Problem("tokenizer", FILE, message, HINT)
    return _from_transformers(*found)


def from_gguf(path: Path, vocabulary: GgufVocabulary, config: dict[str, Any]) -> Loaded:
    """`config` is empty, unless `--tokenizer-config-path` gives one."""
    tokenizer, special_tokens = vocabulary.tokenizer()
    # With this key, no older file in the folder is looked for.
    special_tokens |= added_tokens.add(
        tokenizer, path.parent, {"added_tokens_decoder": {}} | config, classes.PLAIN
    )
    return Loaded(path, json.dumps(tokenizer), special_tokens)


def _from_json(file: Path, config: dict[str, Any], trust_remote_code: bool, keep_steps: bool) -> Loaded:
    """`keep_steps` is for a file that the user has named: tokens are added to it, but no class applies."""
    tokenizer, model_config = read_json(file, "tokenizer"), {}
    with suppress(Problem):
        model_config = read_json(file.with_name("config.json"), "config")
    if not added_tokens.is_well_formed(tokenizer):
        # The launcher says what is wrong with it.
        return Loaded(file, json.dumps(tokenizer), {})
    own_code = trust_remote_code and converted.has_own_code(config)
    kind = None if own_code else classes.choose(tokenizer, config, model_config)
    if keep_steps:
        kind = classes.PLAIN
    if kind is None and (theirs := converted.load_beside_json(file, config, own_code)) is not None:
        return _from_transformers(file, theirs)
    kind = kind or classes.PLAIN
    tokenizer |= kind.steps(tokenizer, config)
    special_tokens = added_tokens.add(tokenizer, file.parent, config, kind)
    return Loaded(file, json.dumps(tokenizer), special_tokens)


def _from_tiktoken(file: Path, config: dict[str, Any]) -> Loaded:
    tokenizer = tiktoken_file.read(file, config)
    special_tokens = added_tokens.add(tokenizer, file.parent, config, classes.PLAIN, fill_gaps=True)
    tokenizer["post_processor"] = tiktoken_file.post_processor(tokenizer, config, special_tokens)
    return Loaded(file, json.dumps(tokenizer), special_tokens)


def _from_transformers(path: Path, tokenizer: Any) -> Loaded:
    named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return Loaded(path, tokenizer.backend_tokenizer.to_str(), named)
