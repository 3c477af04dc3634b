"""Collects what the launcher needs to handle text: the tokenizer and the chat template."""

import json
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.probe import tokenizer
from shardline.probe.tokenizer.gguf_vocabulary import GgufVocabulary
from shardline.problems import Problem, Problems, read_file, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.sources.gguf.metadata import Metadata


def read_text_files(
    settings: control.Settings, family: str, tokenizer_path: Path, problems: Problems
) -> control.TextFiles:
    """`tokenizer_path` is a folder, or the file itself."""
    path = tokenizer_path if tokenizer_path.is_file() else tokenizer_path / tokenizer.FILE
    text = control.TextFiles(tokenizer_path=str(path))
    config_path = Path(settings.tokenizer_config or path.with_name("tokenizer_config.json"))
    config = {}
    with problems.collecting():
        if settings.tokenizer_config or config_path.exists() or config_path.is_symlink():
            config = read_json(config_path, "tokenizer")
    with problems.collecting():
        loaded = tokenizer.load(tokenizer_path, config, family, settings.model_options.trust_remote_code)
        text.tokenizer_path = str(loaded.path)
        text.tokenizer_json = loaded.json
        text.special_tokens.update(loaded.special_tokens)
    if config.get("response_template") is not None:
        text.response_template = json.dumps(config["response_template"])

    with problems.collecting():
        _set_templates(text, *_find_chat_templates(settings, path.parent, config_path, config))
    return text


def read_gguf_text(
    settings: control.Settings, metadata: Metadata, vocabulary: GgufVocabulary, problems: Problems
) -> control.TextFiles:
    """Flags replace what the file holds."""
    text = control.TextFiles(tokenizer_path=str(metadata.path))
    config = {}
    with problems.collecting():
        config = read_json(Path(settings.tokenizer_config), "tokenizer") if settings.tokenizer_config else {}
    with problems.collecting():
        loaded = tokenizer.from_gguf(metadata.path, vocabulary, config)
        text.tokenizer_json = loaded.json
        text.special_tokens.update(loaded.special_tokens)
    if config.get("response_template") is not None:
        text.response_template = json.dumps(config["response_template"])
    with problems.collecting():
        if settings.chat_template or config.get("chat_template") is not None:
            config_path = Path(settings.tokenizer_config)
            _set_templates(text, *_find_chat_templates(settings, config_path.parent, config_path, config))
        else:
            use_gguf_templates(text, metadata)
    return text


def use_gguf_templates(text: control.TextFiles, metadata: Metadata) -> None:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    _set_templates(
        text, metadata.path, {name: metadata.text(key) for name, key in keys.items() if metadata.has(key)}
    )


def read_templates(folder: Path) -> dict[str, str]:
    """Gives a folder's own chat templates, by name."""
    config_path = folder / "tokenizer_config.json"
    config = read_json(config_path, "tokenizer") if config_path.exists() else {}
    _, named = _find_chat_templates(control.Settings(), folder, config_path, config)
    return {name: template for name, template in named.items() if template}


def _set_templates(text: control.TextFiles, source: Path, named: dict[str, str]) -> None:
    text.chat_template_path = str(source)
    text.MergeFrom(control.TextFiles(chat_template=named.get("default"), tool_template=named.get("tool_use")))


def _find_chat_templates(
    settings: control.Settings, folder: Path, config_path: Path, config: dict[str, Any]
) -> tuple[Path, dict[str, str]]:
    """Gives the templates' file, and the templates by name.

    A flag wins. Then, as in transformers, a file of its own wins over the tokenizer's config.
    """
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
