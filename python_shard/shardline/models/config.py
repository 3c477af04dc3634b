"""Typed access to `config.json`."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from shardline.ops.interface import Activation
from shardline.problems import Problem, Problems

T = TypeVar("T")

FILE = "config.json"
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
MOST_LAYERS = 4096


class Config:
    """A bad value is noted and replaced by a harmless one, so that one pass finds them all.

    A family reads every key first, and then calls `finish` before it asks for tensors.
    """

    def __init__(self, values: Mapping[str, Any], problems: Problems | None = None, path: str = "") -> None:
        self.values, self._path = values, path
        self.problems = Problems() if problems is None else problems

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self._get(key, default)
        if type(value) in (int, float) and 1 <= value <= most and value == int(value):
            return int(value)
        self.refuse(key, f"a whole number from 1 to {most}")
        return 1

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if type(value) in (int, float) and 0 < value < math.inf:
            return float(value)
        self.refuse(key, "a number above 0")
        return 1.0

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, default: str | None, options: Mapping[str, T]) -> T:
        value = self._get(key, default)
        if isinstance(value, str) and value in options:
            return options[value]
        self.refuse(key, f"one of those supported: {', '.join(options)}")
        return next(iter(options.values()))

    def section(self, key: str) -> "Config":
        values = self._get(key, {})
        if not isinstance(values, dict):
            self.refuse(key, "an object")
            values = {}
        return Config(values, self.problems, f"{self._path}{key}.")

    def refuse(self, key: str, wanted: str) -> None:
        name, value = self._path + key, self.values.get(key)
        found = "missing" if value is None else json.dumps(value, ensure_ascii=False)[:80]
        self.problems.add(Problem("config", name, f"`{name}` in `{FILE}` is {found}, but must be {wanted}"))

    def finish(self) -> None:
        self.problems.raise_first()

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        return default if value is None else value
