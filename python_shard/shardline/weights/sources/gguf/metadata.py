"""Typed access to a GGUF file's metadata. A bad value is refused under its key's own name."""

import math
from collections.abc import Callable
from typing import Any

from shardline.problems import Problem
from shardline.weights.sources.files import Files
from shardline.weights.sources.gguf.container import Deferred, read_deferred

MAX_COUNT = 2**31 - 1
HINT = "The file is damaged, or its converter wrote it so: download or convert it again"


class Metadata:
    """A key that starts with a dot is the architecture's own: `.block_count` is `llama.block_count`."""

    def __init__(self, values: dict[str, Any], files: Files, name: str) -> None:
        self._values, self._files, self._name = values, files, name
        self.path = files.folder / name
        self._asked: set[str] = set()

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    def has(self, key: str) -> bool:
        return self._full(key) in self._values

    def keys(self) -> list[str]:
        return list(self._values)

    def unread(self) -> dict[str, Any]:
        """Gives the architecture's own keys that nothing has asked for, each from its first dot on."""
        prefix = self.architecture
        return {
            key.removeprefix(prefix): value
            for key, value in self._values.items()
            if key.startswith(f"{prefix}.") and key not in self._asked
        }

    def get(self, key: str, default: object = None) -> Any:
        key = self._full(key)
        self._asked.add(key)
        value = self._values.get(key, default)
        if isinstance(value, Deferred):
            with self._files.open(self._name) as file:
                return read_deferred(file, self.path, key, value)
        return value

    def count(self, key: str, default: int | None = None, maximum: int = MAX_COUNT, minimum: int = 1) -> int:
        """Some converters repeat one value for each layer."""
        value = self.get(key, default)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]
        if type(value) is not int or not minimum <= value <= maximum:
            raise self.refusal(key, f"a whole number from {minimum} to {maximum}")
        return value

    def counts(self, key: str, layers: int) -> list[int]:
        """Gives a count for each layer."""
        if not isinstance(self.get(key), list):
            return [self.count(key)] * layers
        return self.per_layer(
            key, layers, "whole numbers above 0", lambda each: type(each) is int and each > 0
        )

    def flags(self, key: str, layers: int) -> list[bool]:
        return self.per_layer(key, layers, "true or false", lambda each: each in (True, False))

    def per_layer(self, key: str, layers: int, wanted: str, is_valid: Callable[[Any], bool]) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) < layers or not all(map(is_valid, values)):
            raise self.refusal(key, f"a list of {layers}, which are {wanted}")
        return values[:layers]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(key, "a number above 0")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        """As in llama.cpp, 0 means "none"."""
        return self.number(key) if self.get(key) else None

    def flag(self, key: str, default: bool) -> bool:
        if (value := self.get(key, default)) not in (True, False):
            raise self.refusal(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.refusal(key, "text")
        return value

    def array(self, key: str, kinds: tuple[type, ...], length: int | None = None) -> list[Any]:
        """A GGUF array's values all have one type, which must be among `kinds`."""
        values = self.get(key)
        is_valid = isinstance(values, list) and (not values or type(values[0]) in kinds)
        if not is_valid or length not in (None, len(values)):
            what = "texts" if str in kinds else "numbers"
            raise self.refusal(key, f"a list of {what}" if length is None else f"a list of {length} {what}")
        return list(values)

    def refusal(self, key: str, wanted: str, hint: str = HINT) -> Problem:
        key = self._full(key)
        value = self._values.get(key)
        found = "missing" if value is None else repr(value)[:80]
        if isinstance(value, Deferred):
            found = f"{value.length} long"
        kind = "tokenizer" if key.startswith("tokenizer.") else "config"
        return Problem(kind, key, f"`{key}` in `{self.path.name}` is {found}, but must be {wanted}", hint)

    def _full(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key
