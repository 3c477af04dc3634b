"""Typed access to `config.json`."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from shardline.graph.attributes import Activation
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
    "relu2": "relu2",
}
MAX_LAYERS = 4096
MAX_EXPERTS = 4096


class Config:
    """A bad value is noted and replaced by a harmless one, so that one pass finds them all.

    A family reads every key first, and then calls `finish` before it asks for tensors.
    """

    def __init__(
        self, values: Mapping[str, Any], file: str = FILE, problems: Problems | None = None, path: str = ""
    ) -> None:
        self.values, self.file, self._path = values, file, path
        self.problems = Problems() if problems is None else problems

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills in keys that are absent. A `null` stays, since it can mean "none"."""
        return Config({**defaults, **self.values}, self.file, self.problems, self._path)

    def with_synonyms(self, **others: str) -> "Config":
        return self.with_defaults(
            **{key: self.values[other] for key, other in others.items() if other in self.values}
        )

    def with_aliases(self, **aliases: str) -> "Config":
        """As in transformers' `attribute_map`, an alias overrules the key that it stands for."""
        given = {key: self.values[alias] for key, alias in aliases.items() if self.values.get(alias)}
        return self.with_values(**given)

    def with_values(self, **values: object) -> "Config":
        """Sets keys that a family does not let its config choose."""
        return Config({**self.values, **values}, self.file, self.problems, self._path)

    def count(self, key: str, default: int | None = None, maximum: int = 2**31 - 1, minimum: int = 1) -> int:
        value = self._get(key, default)
        if type(value) in (int, float) and minimum <= value <= maximum and value == int(value):
            return int(value)
        self.refuse(key, f"a whole number from {minimum} to {maximum}")
        return 1

    def optional_count(self, key: str) -> int | None:
        return self.count(key) if self.values.get(key) else None

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.values.get(key) else None

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.values.get(key)
        if isinstance(values, list) and len(values) == length and all(map(_is_positive, values)):
            return values
        self.refuse(key, f"a list of {length} numbers above 0")
        return [1.0] * length

    def indexes(self, key: str, default: Sequence[int] = ()) -> list[int]:
        values = self._get(key, list(default))
        if isinstance(values, list) and all(type(value) is int for value in values):
            return values
        self.refuse(key, "a list of whole numbers")
        return []

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if _is_positive(value):
            return float(value)
        self.refuse(key, "a number above 0")
        return 1.0

    def switches(self, key: str, default: Sequence[bool]) -> list[bool]:
        """Gives as many as the default has: whether each number of a list is other than 0."""
        values = self.values.get(key) or list(default)
        if (
            isinstance(values, list)
            and len(values) >= len(default)
            and all(isinstance(x, int | float) for x in values)
        ):
            return [bool(value) for value in values[: len(default)]]
        self.refuse(key, f"a list of {len(default)} numbers")
        return list(default)

    def limits(self, key: str) -> tuple[float, float]:
        """Gives a least and a most. transformers writes infinity as `{"__float__": "Infinity"}`."""
        values = self._get(key, [0.0, math.inf])
        if isinstance(values, list) and len(values) == 2:
            least, most = (math.inf if each in (None, {"__float__": "Infinity"}) else each for each in values)
            if {type(least), type(most)} <= {int, float} and 0 <= least <= most:
                return float(least), float(most)
        self.refuse(key, "a list of the least and the most, from 0 on")
        return 0.0, math.inf

    def require_divisor(self, key: str, divisor: int, of_key: str, number: int) -> None:
        if not self.problems and number % divisor:
            self.refuse(key, f"a divisor of `{of_key}` ({number})")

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

    def choices(self, key: str, default: Sequence[str], options: Mapping[str, T]) -> list[T]:
        """Gives as many as the default has. Cutting layers off a model often leaves more."""
        values = self._get(key, default)
        known = isinstance(values, list) and all(
            isinstance(value, str) and value in options for value in values
        )
        if not known or len(values) < len(default):
            self.refuse(key, f"a list of {len(default)}, each one of {', '.join(options)}")
            values = default
        return [options[value] for value in values[: len(default)]]

    def section(self, key: str) -> "Config":
        values = self._get(key, {})
        if not isinstance(values, dict):
            self.refuse(key, "an object")
            values = {}
        return Config(values, self.file, self.problems, f"{self._path}{key}.")

    def refuse(self, key: str, wanted: str) -> None:
        name, value = self._path + key, self.values.get(key)
        found = "missing" if value is None else json.dumps(value, ensure_ascii=False)[:80]
        self.problems.add(
            Problem("config", name, f"`{name}` in `{self.file}` is {found}, but must be {wanted}")
        )

    def finish(self) -> None:
        self.problems.raise_first()

    def _get(self, key: str, default: object) -> Any:
        value = self.values.get(key)
        return default if value is None else value


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and bool(0 < value < math.inf)
