"""Reads calibration data, no further than it is needed, and cuts it into samples of one length."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any, TextIO

import torch
from loguru import logger
from tokenizers import Tokenizer
from torch import Tensor

from shardline.problems import Problem, unreadable
from shardline.proto import control_pb2 as control

HELD_OUT_SAMPLES = 4
MIN_TOKENS = 2
# Tokenizing takes some hundred bytes for each character.
CHARACTERS_AT_ONCE = 1 << 15
# A record is a line of JSON Lines, or a whole JSON file.
MAX_RECORD_CHARACTERS = 1 << 25
FORMS_HINT = 'Give a text file, or JSON Lines with {"text": ...} or {"messages": [...]} on each line'


@dataclass(frozen=True)
class Samples:
    """Token ids, `[samples, length]` each."""

    calibration: Tensor
    held_out: Tensor


class Vocabulary:
    def __init__(self, text: control.TextFiles, size: int) -> None:
        self._text, self.size = text, size
        try:
            self._tokenizer = Tokenizer.from_str(text.tokenizer_json)
        except Exception as error:
            # The library raises plain exceptions.
            name = Path(text.tokenizer_path).name
            raise Problem("tokenizer", name, f"`{name}` is not a tokenizer: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        probe = self._tokenizer.encode("a")
        # The model is used to seeing these tokens first.
        self.start: list[int] = probe.ids[: len(list(takewhile(bool, probe.special_tokens_mask)))]
        self.end = [token for token in text.end_ids if token < size][:1]

    def encode(self, text: str) -> Iterator[int]:
        for first in range(0, len(text), CHARACTERS_AT_ONCE):
            # JSON can spell half a surrogate pair, which is no text.
            some = text[first : first + CHARACTERS_AT_ONCE].encode(errors="replace").decode()
            yield from (
                each
                for each in self._tokenizer.encode(some, add_special_tokens=False).ids
                if each < self.size
            )

    def render(self, messages: list[Any], tools: Any) -> str:
        if not self._text.HasField("chat_template"):
            raise ValueError("the model has no chat template")
        # Importing this takes seconds, which other calibration data is spared.
        from transformers.utils.chat_template_utils import render_jinja_template

        names: dict[str, Any] = dict(self._text.special_tokens)
        rendered = render_jinja_template([messages], tools, chat_template=self._text.chat_template, **names)
        return str(rendered[0][0])


def read_samples(path: Path, vocabulary: Vocabulary, count: int, length: int) -> Samples:
    """Samples beyond `count` are held out. There may be fewer than asked for, and none to hold out."""
    fresh = max(1, length - len(vocabulary.start))
    tokens = list(islice(_tokens(path, vocabulary), (count + HELD_OUT_SAMPLES) * fresh))
    if len(tokens) < MIN_TOKENS:
        raise _problem(path, "holds no text")
    fresh = min(fresh, len(tokens))
    rows = torch.tensor(tokens[: len(tokens) // fresh * fresh]).view(-1, fresh)
    rows = torch.cat([torch.tensor(vocabulary.start, dtype=rows.dtype).expand(len(rows), -1), rows], dim=1)
    if count and (len(rows) < count or rows.shape[1] < length):
        logger.warning(
            f"`{path.name}` has only {len(tokens):,} tokens, which make {len(rows)} samples of "
            f"{rows.shape[1]}, and not {count} of {length}"
        )
    return Samples(rows[:count], rows[count:])


def _tokens(path: Path, vocabulary: Vocabulary) -> Iterator[int]:
    try:
        with path.open("rb") as raw:
            file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
            yield from _tokens_of(file, path, vocabulary)
    except OSError as error:
        raise unreadable(path, "calibration", error) from error
    except UnicodeError as error:
        raise _problem(
            path, f"is not text in UTF-8 or UTF-16: {error}", "Unpack it, or save it as UTF-8"
        ) from error


def _tokens_of(file: TextIO, path: Path, vocabulary: Vocabulary) -> Iterator[int]:
    start = file.read(CHARACTERS_AT_ONCE)
    opening = start.lstrip()[:1]
    is_named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if not is_named_json and not start.lstrip().replace(" ", "").startswith('{"'):
        for text in chain([start], iter(lambda: file.read(CHARACTERS_AT_ONCE), "")):
            yield from vocabulary.encode(text)
        return
    if opening == "[":
        whole = _parse(start + file.read(MAX_RECORD_CHARACTERS), path, "the file")
        records = ((f"entry {number}", record) for number, record in enumerate(whole, 1))
    else:
        first = (start + file.readline(MAX_RECORD_CHARACTERS)).removesuffix("\n").split("\n")
        lines = enumerate(chain(first, iter(lambda: file.readline(MAX_RECORD_CHARACTERS), "")), 1)
        records = ((f"line {at}", _parse(line, path, f"line {at}")) for at, line in lines if line.strip())
    for place, record in records:
        if text := _text_of(record, path, place, vocabulary):
            yield from vocabulary.encode(text)
            yield from vocabulary.end


def _parse(text: str, path: Path, place: str) -> Any:
    if len(text) >= MAX_RECORD_CHARACTERS:
        raise _problem(
            path, f"has more than {MAX_RECORD_CHARACTERS:,} characters in one piece of JSON ({place})"
        )
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _problem(path, f"is not valid JSON in {place}: {getattr(error, 'msg', error)}") from error


def _text_of(record: object, path: Path, place: str, vocabulary: Vocabulary) -> str:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": list(messages), **others}:
            try:
                return (
                    vocabulary.render([_plain(each) for each in messages], others.get("tools"))
                    if messages
                    else ""
                )
            except Exception as error:
                # A template may raise anything.
                raise _problem(path, f"has `messages` in {place} that cannot be rendered: {error}") from error
        case {"text": None}:
            return ""
    found = (
        f", only {', '.join(f'`{key}`' for key in islice(record, 8))}"
        if isinstance(record, dict) and record
        else ""
    )
    raise _problem(path, f"has neither `text` nor `messages` in {place}{found}")


def _plain(message: Any) -> dict[str, Any]:
    """OpenAI's clients write a message's text as a list of parts, or leave it out beside tool calls."""
    match message:
        case {"role": str(), "content": list(parts)}:
            return {**message, "content": "".join(part.get("text", "") for part in parts)}
        case {"role": str()}:
            return {**message, "content": message.get("content") or ""}
    raise ValueError("a message has no `role`")


def _problem(path: Path, what: str, hint: str = FORMS_HINT) -> Problem:
    return Problem("calibration", path.name, f"`{path.name}` {what}", hint)
