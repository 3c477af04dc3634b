"""`shardline.LLM`: generate, chat and embed from Python. Importing it imports no torch.

The model runs in a launcher and shards of its own, so it has the server's batching, memory plan and recovery.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from os import PathLike, fspath
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from shardline.llm.launcher import Launcher, command_line
from shardline.llm.results import Completion, Embedding, LLMError, ToolCall

__all__ = ["LLM", "Completion", "Embedding", "LLMError", "ToolCall"]

Result = TypeVar("Result")
# A text, or its token ids.
Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]

TEXTS_IN_A_REQUEST = 32


class LLM:
    """Loads `model`. `flags` are those of `shardline serve`, as in `num_shard=2` or `max_model_len=4096`.

    Its processes end with the `with` block, at `close`, when it is collected, or with this program. They also
    end at an interrupt, after which the next call loads the model again.
    """

    def __init__(self, model: str | PathLike[str], *, progress: bool = True, **flags: object) -> None:
        self._arguments = command_line(fspath(model), flags)
        self._shows_progress = progress
        self._is_closed = False
        self._launcher = Launcher(self._arguments, progress)

    def generate(
        self, prompts: Prompt | Iterable[Prompt], max_new_tokens: int | None = None, **fields: Any
    ) -> list[Completion]:
        """Continues each prompt, greedily by default. `fields` are those of `/v1/completions`."""
        each: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if each and isinstance(each[0], int):
            each = [each]
        common = _generation_fields(max_new_tokens, fields)
        return self._complete("/v1/completions", [common | {"prompt": prompt} for prompt in each])

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        max_new_tokens: int | None = None,
        **fields: Any,
    ) -> list[Completion]:
        """Answers a conversation, or each of several. `fields` are those of `/v1/chat/completions`."""
        if isinstance(messages, str):
            raise TypeError('a conversation is a list, as in [{"role": "user", "content": "Hello"}]')
        given = list(messages)
        conversations = [given] if given and isinstance(given[0], Mapping) else given
        common = _generation_fields(max_new_tokens, fields)
        return self._complete("/v1/chat/completions", [common | {"messages": each} for each in conversations])

    def embed(self, texts: str | Iterable[str], **fields: Any) -> list[Embedding]:
        """`fields` are those of `/v1/embeddings`."""
        each = [texts] if isinstance(texts, str) else list(texts)

        def embed(launcher: Launcher, some: Sequence[str]) -> list[Embedding]:
            reply = launcher.call("/v1/embeddings", fields | {"input": some, "encoding_format": "float"})
            return [
                Embedding(item["embedding"], text) for item, text in zip(reply["data"], some, strict=True)
            ]

        return self._answer_all("Embedding", each, TEXTS_IN_A_REQUEST, embed)

    def close(self) -> None:
        self._is_closed = True
        self._launcher.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(self, path: str, bodies: Sequence[dict[str, Any]]) -> list[Completion]:
        return self._answer_all(
            "Generating", bodies, 1, lambda launcher, one: [Completion.of(launcher.call(path, one[0]))]
        )

    def _answer_all(
        self,
        label: str,
        inputs: Sequence[Any],
        at_once: int,
        answer: Callable[[Launcher, Sequence[Any]], list[Result]],
    ) -> list[Result]:
        """Each request has `at_once` of the inputs. One that fails stops no other."""
        if self._is_closed:
            raise LLMError("this `LLM` has been closed")
        if not self._launcher.is_running():
            self._launcher = Launcher(self._arguments, self._shows_progress)
        launcher, results = self._launcher, dict[int, Result]()
        failures: dict[int, LLMError] = {}
        pool = ThreadPoolExecutor(launcher.info["max_concurrent_requests"])
        try:
            starts = range(0, len(inputs), at_once)
            requests = {pool.submit(answer, launcher, inputs[at : at + at_once]): at for at in starts}
            with tqdm(desc=label, total=len(inputs), disable=not self._shows_progress) as bar:
                for request in as_completed(requests):
                    start = requests[request]
                    try:
                        results.update(enumerate(request.result(), start))
                    except LLMError as failure:
                        failures[start] = failure
                    bar.update(min(at_once, len(inputs) - start))
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            launcher.stop()
            raise
        pool.shutdown()
        if failures:
            first = min(failures)
            place = f"input {first}" if at_once == 1 else f"the inputs from {first} on"
            message = (
                f"{len(inputs) - len(results)} of {len(inputs)} inputs failed. For {place}: {failures[first]}"
            )
            raise LLMError(message, [results.get(index) for index in range(len(inputs))])
        return [results[index] for index in range(len(inputs))]


def _generation_fields(max_new_tokens: int | None, fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("stream") or fields.get("n", 1) != 1:
        raise TypeError("`LLM` gives one whole answer for each prompt. For several, repeat the prompt")
    if max_new_tokens is not None and not isinstance(max_new_tokens, int):
        raise TypeError("sampling settings are keywords here, as in `max_new_tokens=20, temperature=0.7`")
    samples = any(name in fields for name in ("top_k", "top_p", "min_p", "typical_p"))
    defaults = {"temperature": 1 if samples else 0, "max_new_tokens": max_new_tokens}
    return defaults | fields | {"return_token_ids": True}
