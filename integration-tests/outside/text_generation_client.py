"""Drives a SmolLM2 server with PyPI's `text-generation`, in that package's own environment."""

import asyncio
import sys
from collections.abc import Callable

from text_generation import AsyncClient, Client, errors
from text_generation.types import FinishReason, Grammar, GrammarType, Message

PROMPT = "The capital of France is"


def assert_raises(error: type[Exception], client: Client, **options: object) -> None:
    calls: list[Callable] = [
        client.generate,
        lambda *given, **named: list(client.generate_stream(*given, **named)),
    ]
    for call in calls:
        try:
            call(PROMPT, **options)
        except error:
            continue
        raise AssertionError(f"no {error.__name__} for {options}")


def check_answers(client: Client) -> str:
    whole = client.generate(PROMPT, max_new_tokens=6, decoder_input_details=True, top_n_tokens=2)
    assert "Paris" in whole.generated_text
    assert "".join(token.text for token in whole.details.prefill) == PROMPT
    events = list(client.generate_stream(PROMPT, max_new_tokens=6, top_n_tokens=2))
    assert [event.token for event in events] == whole.details.tokens
    assert [event.top_tokens for event in events] == whole.details.top_tokens
    assert (events[-1].generated_text, events[-1].details.finish_reason) == (
        whole.generated_text,
        FinishReason.Length,
    )

    stopped = client.generate(PROMPT, stop_sequences=["Paris"], return_full_text=True, truncate=50)
    assert (stopped.generated_text, stopped.details.finish_reason) == (
        f"{PROMPT} Paris",
        FinishReason.StopSequence,
    )
    assert (
        len(client.generate(PROMPT, max_new_tokens=3, do_sample=True, best_of=2).details.best_of_sequences)
        == 1
    )
    guided = client.generate(PROMPT, grammar=Grammar(type=GrammarType.Regex, value=" (Rome|Oslo)"))
    assert guided.generated_text in (" Rome", " Oslo")
    assert guided.details.finish_reason == FinishReason.EndOfSequenceToken
    chat = client.chat(
        [Message(role="user", content="What is the capital of France?")], temperature=0, max_tokens=20
    )
    assert "Paris" in chat.choices[0].message.content
    return whole.generated_text


async def answers_of(client: AsyncClient) -> set[str]:
    streamed = [event.token.text async for event in client.generate_stream(PROMPT, max_new_tokens=6)]
    return {"".join(streamed), (await client.generate(PROMPT, max_new_tokens=6)).generated_text}


if __name__ == "__main__":
    url, key, load = sys.argv[1:]
    settings = {"headers": {"Authorization": f"Bearer {key}"}, "timeout": 180}
    if load == "full":
        assert_raises(errors.OverloadedError, Client(url, **settings))
    else:
        assert asyncio.run(answers_of(AsyncClient(url, **settings))) == {
            check_answers(Client(url, **settings))
        }
        assert_raises(errors.ValidationError, Client(url, **settings), stop_sequences=["a"] * 257)
        assert_raises(errors.ValidationError, Client(url, **settings), watermark=True)
        assert_raises(errors.UnknownError, Client(url))
