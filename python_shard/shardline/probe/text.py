"""Collects what the launcher needs to handle text: tokenizer, chat template, end tokens and sampling."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.probe import old_tokenizers
from shardline.problems import Problem, Problems, read_file, read_json
from shardline.proto import control_pb2 as control

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_HINT = "Point `--tokenizer` at the base model's folder or hub id"
# The values that a request could give, too.
SAMPLING_SETTINGS: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: value == 0 or 1e-30 <= value <= 1e30,
    "top_k": lambda value: value % 1 == 0 and -1 <= value < 2**31,
    "top_p": lambda value: 0 < value <= 1,
    "typical_p": lambda value: 0 < value <= 1,
    "repetition_penalty": lambda value: 1e-30 <= value <= 1e30,
    "frequency_penalty": lambda value: -2 <= value <= 2,
    "presence_penalty": lambda value: -2 <= value <= 2,
}
UNBUILT_SAMPLING_SETTINGS = ("min_p", "epsilon_cutoff", "eta_cutoff")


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
    text.special_tokens.update(_special_tokens(config, older))
    for key in ("response_template", "response_schema"):
        if config.get(key) is not None:
            setattr(text, key, json.dumps(config[key]))

    with problems.collecting():
        source, named = _find_chat_templates(settings, path.parent, config_path, config)
        text.chat_template_path = str(source)
        text.MergeFrom(
            control.TextFiles(chat_template=named.get("default"), tool_template=named.get("tool_use"))
        )
    generation = _read_optional(model_folder / "generation_config.json", "config", problems)
    for name, values in (("generation_config.json", generation), ("config.json", model_config)):
        with problems.collecting():
            text.end_ids.extend(_end_ids(name, values))
    text.sampling_defaults.update(_sampling_defaults(generation))
    return text


def _special_tokens(config: dict[str, Any], older: dict[str, Any]) -> dict[str, str]:
    """By name. As in transformers, `special_tokens_map.json` overrules only a config of its own age."""
    tokens = {}
    for file in (older, config) if "added_tokens_decoder" in config else (config, older):
        named = {name: token for name, token in file.items() if name.endswith("_token")}
        if isinstance(file.get("extra_special_tokens"), dict):
            named |= file["extra_special_tokens"]
        for name, token in named.items():
            content = token.get("content") if isinstance(token, dict) else token
            if isinstance(content, str):
                tokens[name] = content
    return tokens


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    """A bad value only warns: a request can do without it."""
    defaults = {}
    for name, is_valid in SAMPLING_SETTINGS.items():
        value = generation.get(name)
        if isinstance(value, int | float) and not isinstance(value, bool) and is_valid(value):
            defaults[name] = float(value)
        elif value is not None:
            shown = json.dumps(value)[:80]
            logger.warning(f"`{name}` in `generation_config.json` cannot be {shown}, and is ignored")
    for name in filter(generation.get, UNBUILT_SAMPLING_SETTINGS):
        logger.warning(f"`{name}` in `generation_config.json` is not supported, and is ignored")
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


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


def _find_chat_templates(
    settings: control.Settings, folder: Path, config_path: Path, config: dict[str, Any]
) -> tuple[Path, dict[str, str]]:
    """By name. A flag wins. Then, as in transformers, a file of its own wins over the tokenizer's config."""
    if settings.chat_template:
        return Path(settings.chat_template), {"default": _read_template(Path(settings.chat_template))}
    own_file = folder / "chat_template.jinja"
    if own_file.exists() and not (settings.tokenizer_config and "chat_template" in config):
        files = {"default": own_file, "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
        return own_file, {name: _read_template(file) for name, file in files.items() if file.exists()}
    for other in (folder / "chat_template.json", folder / "processor_config.json"):
        if config.get("chat_template") is None and other.exists():
            config_path, config = other, read_json(other, "chat_template")
    given = config.get("chat_template")
    named: dict[Any, Any] = {"default": given}
    if isinstance(given, list):
        named = {str(entry.get("name")): entry.get("template") for entry in given if isinstance(entry, dict)}
        if "default" not in named:
            logger.warning(f"`{config_path.name}` has chat templates, but none named `default`")
    if not all(isinstance(template, str | None) for template in named.values()):
        raise Problem(
            "chat_template", config_path.name, f"`chat_template` in `{config_path.name}` is not text"
        )
    return config_path, named


def _read_template(file: Path) -> str:
    content = read_file(file, "chat_template")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        message = f"`{file.name}` is not UTF-8 text: {error}"
        raise Problem("chat_template", file.name, message, "Save it as UTF-8") from error


def _end_ids(name: str, config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) in (int, float) and token % 1 == 0 and token < 2**32 for token in ids):
        message = f"`eos_token_id` in `{name}` is {json.dumps(value)[:80]}, not a token id or a list of them"
        raise Problem("config", "eos_token_id", message)
    # Some configs write -1 for "none".
    return [int(token) for token in ids if token >= 0]
