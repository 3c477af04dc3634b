"""The model's generation config. Each key that changes what transformers writes is applied or refused."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loguru import logger

from shardline.models.config import FILE as CONFIG_FILE
from shardline.models.config import Config
from shardline.problems import Problem, Problems, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.sources.gguf.metadata import Metadata

FILE = "generation_config.json"
HINT = "Pass `--generation-config none` to do without the model's settings, or the path of an edited copy"
# These are defaults for the fields that a chat request leaves out.
REQUEST_DEFAULTS: dict[str, Callable[[float], bool]] = {
    "temperature": lambda value: value == 0 or 1e-30 <= value <= 1e30,
    "top_k": lambda value: value % 1 == 0 and -1 <= value < 2**31,
    "top_p": lambda value: 0 < value <= 1,
    "min_p": lambda value: 0 <= value <= 1,
    "typical_p": lambda value: 0 < value <= 1,
    "repetition_penalty": lambda value: 1e-30 <= value <= 1e30,
    "frequency_penalty": lambda value: -2 <= value <= 2,
    "presence_penalty": lambda value: -2 <= value <= 2,
    "max_new_tokens": lambda value: value % 1 == 0 and 1 <= value < 2**31,
}
# We do not apply these keys. Each has a test of whether its value would have an effect in transformers.
UNSUPPORTED: dict[str, Callable[[Any, dict[str, Any]], object]] = {
    **dict.fromkeys(
        ["num_beams", "guidance_scale", "encoder_repetition_penalty"], lambda value, _: value != 1
    ),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "watermarking_config"], lambda *_: True),
    **dict.fromkeys(
        [
            "constraints",
            "dola_layers",
            "encoder_no_repeat_ngram_size",
            "exponential_decay_length_penalty",
            "force_words_ids",
            "sequence_bias",
            "token_healing",
        ],
        lambda value, _: value,
    ),
    **dict.fromkeys(
        ["epsilon_cutoff", "eta_cutoff"],
        lambda value, others: others.get("do_sample") and value not in (0, 1),
    ),
    "top_h": lambda _, others: others.get("do_sample"),
    "penalty_alpha": lambda value, others: value and not others.get("do_sample") and others.get("top_k") != 1,
}
# The request and the server's flags set these, where transformers' `generate` has its arguments.
LEFT_TO_REQUESTS = {"max_length": "`max_tokens`", "max_time": "timeout", "num_return_sequences": "`n`"}
# transformers 4 wrote its own defaults into many a `config.json`, where they say nothing of the model.
OLD_DEFAULTS = {"do_sample": False, "top_k": 50, "max_length": 20}
MAX_ID = 2**31 - 1
# This is what a GGUF file keeps of a generation config, under which keys.
GGUF_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "suppress_tokens": "tokenizer.ggml.suppress_tokens",
}


@dataclass
class Generation:
    end_ids: list[int]
    request_defaults: dict[str, float]
    rules: control.GenerationRules


def read_generation(
    settings: control.Settings, folder: Path, model_config: dict[str, Any], problems: Problems
) -> Generation:
    """`model_config` is the whole of `config.json`."""
    text_config = model_config.get("text_config")
    stated = {key: value for key, value in model_config.items() if value is not None}
    files = [Config((text_config if isinstance(text_config, dict) else {}) | stated, CONFIG_FILE, problems)]
    if (folder / FILE).exists() or (folder / FILE).is_symlink():
        files.append(_read(folder / FILE, problems))
    custom_code = folder / "custom_generate" / "generate.py"
    if settings.model_options.trust_remote_code and not settings.generation_config and custom_code.exists():
        message = "`custom_generate/generate.py` replaces the way that tokens are chosen, and cannot run here"
        problems.add(Problem("config", "custom_generate", message, HINT))
    return _combine(settings, files, problems)


def read_gguf_generation(
    settings: control.Settings, metadata: Metadata, end_ids: list[int], problems: Problems
) -> Generation:
    values = {name: metadata.get(key) for name, key in GGUF_KEYS.items()} | {"eos_token_id": end_ids}
    return _combine(settings, [Config({}), Config(values, metadata.path.name, problems)], problems)


def _combine(settings: control.Settings, files: list[Config], problems: Problems) -> Generation:
    """`files` are `config.json` and, if the model has one, its generation config."""
    if settings.generation_config not in ("", "none"):
        path = Path(settings.generation_config).expanduser()
        files.append(_read(path / FILE if path.is_dir() else path, problems))
    end_ids = [token for file in reversed(files) for token in _end_ids(file)]
    if settings.generation_config == "none":
        return Generation(end_ids, {}, control.GenerationRules())

    # As in transformers, `config.json` has a say only where there is no generation config.
    config = files[-1]
    if len(files) == 1:
        config = config.with_values(
            **{k: None for k, old in OLD_DEFAULTS.items() if config.values.get(k) == old}
        )
    _refuse_unsupported(config)
    return Generation(end_ids, _request_defaults(config), _rules(config, end_ids))


def _read(path: Path, problems: Problems) -> Config:
    values = {}
    with problems.collecting():
        values = read_json(path, "config")
    return Config(values, path.name, problems)


def _shown(value: object) -> str:
    return json.dumps(value)[:80]


def _end_ids(config: Config) -> list[int]:
    value = config.values.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(type(token) in (int, float) and token % 1 == 0 and token < 2**32 for token in ids):
        message = f"`eos_token_id` in `{config.file}` is {_shown(value)}, not a token id or a list of them"
        config.problems.add(Problem("config", "eos_token_id", message))
        return []
    # Some configs write -1 for "none".
    return [int(token) for token in ids if token >= 0]


def _refuse_unsupported(config: Config) -> None:
    values = dict(config.values)
    for key, has_effect in UNSUPPORTED.items():
        if values.get(key) is not None and has_effect(values[key], values):
            message = f"`{key}` in `{config.file}` is {_shown(values[key])}, which cannot be applied"
            config.problems.add(Problem("config", key, message, HINT))
    for key, field in LEFT_TO_REQUESTS.items():
        if values.get(key) not in (None, 1):
            logger.info(f"`{key}` in `{config.file}` gives way to each request's own {field}")


def _request_defaults(config: Config) -> dict[str, float]:
    """A bad value only warns: a request can do without it."""
    defaults = {}
    for key, is_valid in REQUEST_DEFAULTS.items():
        value = config.values.get(key)
        if isinstance(value, int | float) and not isinstance(value, bool) and is_valid(value):
            defaults[key] = float(value)
        elif value is not None:
            logger.warning(f"`{key}` in `{config.file}` cannot be {_shown(value)}, and is ignored")
    if config.values.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def _rules(config: Config, end_ids: list[int]) -> control.GenerationRules:
    def count(key: str) -> int:
        # transformers takes any number below 1 for "none".
        value = config.values.get(key)
        return 0 if value is None or (type(value) is int and value < 1) else config.count(key, minimum=0)

    def listed(key: str, wanted: str, is_valid: Callable[[Any], bool]) -> list[Any]:
        value = config.values.get(key) or []
        values = [value] if isinstance(value, str) else value
        if isinstance(values, list) and all(map(is_valid, values)):
            return values
        config.refuse(key, wanted)
        return []

    def token_ids(key: str) -> list[int]:
        return list(filter(_is_id, listed(key, "a list of token ids", lambda token: type(token) is int)))

    words = listed("bad_words_ids", "a list of lists of token ids", _is_word)
    stops = listed("stop_strings", "a list of texts", lambda stop: isinstance(stop, str) and _is_text(stop))
    return control.GenerationRules(
        suppress_tokens=token_ids("suppress_tokens"),
        begin_suppress_tokens=token_ids("begin_suppress_tokens"),
        # As in transformers, an end token by itself is never a bad word.
        bad_words_ids=[{"ids": word} for word in words if len(word) > 1 or word[0] not in end_ids],
        min_new_tokens=count("min_new_tokens"),
        min_length=count("min_length") if config.values.get("min_new_tokens") is None else 0,
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        stop_strings=stops,
    )


def _is_id(token: object) -> bool:
    return type(token) is int and 0 <= token <= MAX_ID


def _is_word(word: object) -> bool:
    return isinstance(word, list) and bool(word) and all(map(_is_id, word))


def _is_text(text: str) -> bool:
    """JSON can hold half of a surrogate pair, which UTF-8 cannot."""
    return bool(text) and not any("\ud800" <= character <= "\udfff" for character in text)
