"""Collects what the launcher needs to handle text: tokenizer, chat template and end tokens."""

import json
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.probe import old_tokenizers
from shardline.problems import Problem, Problems, read_file, read_json
from shardline.proto import control_pb2 as control

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_HINT = "Point `--tokenizer` at the base model's folder or hub id"


def read_text_files(
    settings: control.Settings,
    model_folder: Path,
    model_config: dict[str, Any],
    tokenizer: Path,
    problems: Problems,
) -> control.TextFiles:
    """`tokenizer` is a folder, or the file itself."""
    path = tokenizer if tokenizer.is_file() else tokenizer / TOKENIZER_FILE
    text = control.TextFiles(tokenizer_path=str(path))
    config_path = Path(settings.tokenizer_config or path.with_name("tokenizer_config.json"))
    config = _read_optional(config_path, "tokenizer", problems, required=bool(settings.tokenizer_config))
    with problems.collecting():
        if path.name not in old_tokenizers.FILES and (path.exists() or path.is_symlink()):
            text.tokenizer_json = json.dumps(read_json(path, "tokenizer"))
        else:
            family = str(model_config.get("model_type"))
            _convert(path.parent, config, family, settings.model.trust_remote_code, text)
    older = _read_optional(path.with_name("special_tokens_map.json"), "tokenizer", problems)
    for name, token in [*older.items(), *config.items()]:
        content = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(content, str):
            text.special_tokens[name] = content

    with problems.collecting():
        text.chat_template_path, template = _find_chat_template(settings, path.parent, config_path, config)
        if template is not None:
            text.chat_template = template
    generation = _read_optional(model_folder / "generation_config.json", "config", problems)
    for name, values in (("generation_config.json", generation), ("config.json", model_config)):
        with problems.collecting():
            text.end_ids.extend(_end_ids(name, values))
    return text


def _convert(
    folder: Path, config: dict[str, Any], family: str, trusted: bool, text: control.TextFiles
) -> None:
    converted = old_tokenizers.convert(folder, config, family, trusted)
    if converted is None:
        message = f"`{TOKENIZER_FILE}` is missing from `{folder}`, which has no other tokenizer either"
        raise Problem("tokenizer", TOKENIZER_FILE, message, TOKENIZER_HINT)
    path, tokenizer = converted
    text.tokenizer_path, text.tokenizer_json = str(path), tokenizer.backend_tokenizer.to_str()
    text.special_tokens.update(
        {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    )


def _read_optional(path: Path, kind: str, problems: Problems, required: bool = False) -> dict[str, Any]:
    with problems.collecting():
        if required or path.exists() or path.is_symlink():
            return read_json(path, kind)
    return {}


def _find_chat_template(
    settings: control.Settings, folder: Path, config_path: Path, config: dict[str, Any]
) -> tuple[str, str | None]:
    """A flag wins. Then, as in transformers, a file of its own wins over the tokenizer's config."""
    own_file = Path(settings.chat_template or folder / "chat_template.jinja")
    if settings.chat_template or (
        own_file.exists() and not (settings.tokenizer_config and "chat_template" in config)
    ):
        try:
            return str(own_file), read_file(own_file, "chat_template").decode("utf-8-sig")
        except UnicodeDecodeError as error:
            message = f"`{own_file.name}` is not UTF-8 text: {error}"
            raise Problem("chat_template", own_file.name, message, "Save it as UTF-8") from error
    if config.get("chat_template") is None and (folder / "chat_template.json").exists():
        config_path = folder / "chat_template.json"
        config = read_json(config_path, "chat_template")
    template = config.get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        if "default" not in named:
            logger.warning(f"`{config_path.name}` has chat templates, but none named `default`")
        template = named.get("default")
    if not isinstance(template, str | None):
        raise Problem(
            "chat_template", config_path.name, f"`chat_template` in `{config_path.name}` is not text"
        )
    return str(config_path), template


def _end_ids(name: str, config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) in (int, float) and token % 1 == 0 and token < 2**32 for token in ids):
        message = f"`eos_token_id` in `{name}` is {json.dumps(value)[:80]}, not a token id or a list of them"
        raise Problem("config", "eos_token_id", message)
    # Some configs write -1 for "none".
    return [int(token) for token in ids if token >= 0]
