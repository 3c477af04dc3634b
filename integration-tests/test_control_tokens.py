"""In a chat prompt only the template makes control tokens, and harmless text has transformers' ids."""

import json
from pathlib import Path

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import SMOL, Server
from scripted import scripted

QWEN = Path(__file__).with_name("templates") / "qwen.jinja"
PLACES = ["system", "user", "description", "parameter", "argument", "result", "assistant"]
HARMLESS = st.text(st.sampled_from(" \n\tabZ09é日🙂.,:'\"{}\\/-"), max_size=12)


@pytest.fixture(
    scope="module",
    params=["glm", "gemma4", "harmony", pytest.param(SMOL, marks=pytest.mark.hub)],
)
def served(request, tmp_path_factory):
    """A server and transformers' tokenizer. SmolLM2's is a trained one, with merges across our seams."""
    if request.param != SMOL:
        with scripted(request.param, tmp_path_factory.mktemp("control")) as model:
            yield model.server, model.tokenizer
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = QWEN.read_text()
    with Server(SMOL, "--chat-template", QWEN) as server:
        yield server, tokenizer


def conversation(texts, write_arguments):
    text = {place: f"a{each}z" for place, each in zip(PLACES, texts, strict=True)}
    city = {"type": "string", "description": text["parameter"]}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": "weather", "description": text["description"], "parameters": parameters}
    called = {"name": "weather", "arguments": write_arguments({"city": text["argument"]})}
    messages = [
        {"role": "system", "content": text["system"]},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": text["assistant"]},
        {"role": "user", "content": text["user"]},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a", "type": "function", "function": called}],
        },
        {"role": "tool", "tool_call_id": "a", "content": text["result"]},
    ]
    return messages, [{"type": "function", "function": function}]


def ids_of(server, texts):
    messages, tools = conversation(texts, lambda arguments: json.dumps(arguments, ensure_ascii=False))
    reply = server.ok("/chat_tokenize", {"messages": messages, "tools": tools})
    return [token["id"] for token in reply["tokenize_response"]]


def for_each_place(text):
    return st.lists(text, min_size=len(PLACES), max_size=len(PLACES))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(texts=for_each_place(HARMLESS))
def test_harmless_text_has_transformers_ids(served, texts):
    server, tokenizer = served
    messages, tools = conversation(texts, dict)
    expected = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
    assert ids_of(server, texts) == expected


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_no_text_changes_the_special_tokens(served, data):
    server, tokenizer = served
    added = tokenizer.added_tokens_decoder
    whole = [token.content for token in added.values()]
    halves = [half for text in whole for half in (text[: len(text) // 2], text[len(text) // 2 :])]
    pieces = st.one_of(st.sampled_from(whole), st.sampled_from(halves), st.text(max_size=3))
    texts = data.draw(for_each_place(st.lists(pieces, max_size=5).map("".join)))

    def kept(ids, is_wanted):
        return [each for each in ids if each in added and is_wanted(added[each])]

    harmless = ids_of(server, [""] * len(PLACES))
    assert kept(ids_of(server, texts), lambda token: token.special) == kept(
        harmless, lambda token: token.special
    )
    # The assistant's own text keeps the markers that are not special, such as `<think>`. No other text does.
    assert kept(ids_of(server, [*texts[:-1], ""]), bool) == kept(harmless, bool)


def test_a_raw_prompt_keeps_its_special_tokens(served):
    server, tokenizer = served
    text = f"a{tokenizer.eos_token}b"
    assert [token["id"] for token in server.ok("/tokenize", {"inputs": text})] == tokenizer.encode(text)
