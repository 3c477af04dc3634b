"""What `LLM` returns and raises."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self


class LLMError(Exception):
    """A model cannot start, or inputs have failed. `results` keeps the others', with `None` for those."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


@dataclass(frozen=True)
class ToolCall:
    name: str
    # A JSON object, as text.
    arguments: str
    id: str


@dataclass(frozen=True)
class Completion:
    text: str
    # `stop`, `length` or `tool_calls`.
    finish_reason: str
    token_ids: list[int]
    prompt_tokens: int
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # The whole reply in OpenAI's form, which has any log-probabilities.
    reply: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, reply: dict[str, Any]) -> Self:
        (choice,) = reply["choices"]
        message = choice.get("message", {})
        calls = (
            (call["function"], call["id"]) for call in message.get("tool_calls", ()) if "function" in call
        )
        return cls(
            text=choice.get("text") or message.get("content") or "",
            finish_reason=choice["finish_reason"],
            token_ids=choice["token_ids"],
            prompt_tokens=reply["usage"]["prompt_tokens"],
            reasoning=message.get("reasoning", ""),
            tool_calls=[ToolCall(function["name"], function["arguments"], id) for function, id in calls],
            reply=reply,
        )


class Embedding(list[float]):
    """The vector itself, so that numpy and torch take a list of these. `text` is what was embedded."""

    def __init__(self, vector: Sequence[float] = (), text: str = "") -> None:
        super().__init__(vector)
        self.text = text

    @property
    def embedding(self) -> list[float]:
        """This is its name in vLLM's and OpenAI's results."""
        return self
