"""Five families' styles of chat template: their prompts against transformers, and their tool calls."""

import json
import shutil
from pathlib import Path

import jsonschema
import openai
import pytest
import tokenizers

from harness import Server
from tiny_models import END, tokenizer_of

STYLES = ["llama3", "qwen", "mistral", "mistral_args", "gemma", "deepseek"]
WITH_OWN_TOOLS = STYLES[:4]
# Special tokens. Qwen's markers are added tokens that are not special.
MARKERS = {
    "llama3": ["<|python_tag|>", "<|eot_id|>"],
    "mistral": ["[TOOL_CALLS]", "[INST]"],
    "mistral_args": ["[TOOL_CALLS]", "[ARGS]"],
    "gemma": ["<end_of_turn>"],
}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Zürich", "東京"], "description": 'A "city" <b>'},
        "metric": {"type": "boolean"},
    },
    "required": ["city", "metric"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}},
]
QUESTION = [{"role": "user", "content": " Grüße {{ 世界 }} 🙂\n"}]
CONVERSATIONS = [
    QUESTION,
    [
        {"role": "system", "content": "Be brief. "},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "<think>hm</think>\n\nHello"},
        *QUESTION,
    ],
    [*QUESTION, {"role": "assistant", "content": "One, two,"}],
]


@pytest.fixture(scope="module", params=STYLES)
def styled(request, llama, tmp_path_factory):
    style, model = request.param, shutil.copytree(llama, tmp_path_factory.mktemp("styled") / "model")
    shutil.copy(Path(__file__).with_name("templates") / f"{style}.jinja", model / "chat_template.jinja")
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS.get(style, []))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"] if style == "qwen" else [])
    tokenizer.save(str(model / "tokenizer.json"))
    with Server(model) as server:
        yield style, server, tokenizer_of(model)


def prompt_of(server: Server, messages: list[dict], **fields: object) -> tuple[str, list[int]]:
    reply = server.ok("/chat_tokenize", {"messages": messages, **fields})
    return reply["templated_text"], [token["id"] for token in reply["tokenize_response"]]


def expected(tokenizer, messages: list[dict], **options: object) -> tuple[str, list[int]]:
    continued = messages[-1]["role"] == "assistant"
    options |= {"add_generation_prompt": not continued, "continue_final_message": continued}
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return text, tokenizer.apply_chat_template(messages, **options)["input_ids"]


def chat(server: Server, streamed: bool, **fields: object):
    """The first choice, as OpenAI's client puts it together."""
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    fields = {"model": "any", "messages": QUESTION, "tools": TOOLS, "temperature": 0} | fields
    # A random model that may think would never stop.
    fields["extra_body"] = {"thinking_token_budget": 1}
    if not streamed:
        return client.chat.completions.create(**fields).choices[0]
    with client.chat.completions.stream(**fields) as stream:
        return stream.until_done().current_completion_snapshot.choices[0]


def calls_of(choice) -> list[tuple[str, dict]]:
    calls = choice.message.tool_calls or []
    assert len({call.id for call in calls}) == len(calls)
    read = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    for name, arguments in read:
        jsonschema.validate(arguments, {"weather": WEATHER, "now": {"const": {}}}[name])
    return read


def test_prompts_have_the_ids_that_transformers_gives(styled):
    _, server, tokenizer = styled
    for messages in CONVERSATIONS:
        text, ids = expected(tokenizer, messages)
        assert prompt_of(server, messages) == (text, ids)
        assert server.ok("/v1/chat/completions", {"messages": messages, "max_tokens": 1})["usage"][
            "prompt_tokens"
        ] == len(ids)
    variables = {"enable_thinking": False, "today": "Monday"}
    assert prompt_of(server, QUESTION, chat_template_kwargs=variables) == expected(
        tokenizer, QUESTION, **variables
    )


def test_tools_calls_and_results_reach_the_prompt(styled):
    def history(arguments: object, content: str | None) -> list[dict]:
        call = {
            "id": "abcdefghi",
            "type": "function",
            "function": {"name": "weather", "arguments": arguments},
        }
        called = {"role": "assistant", "content": content, "tool_calls": [call]}
        return [*QUESTION, called, {"role": "tool", "tool_call_id": "abcdefghi", "content": "21 °C"}]

    (style, server, tokenizer), arguments = styled, {"city": "Zürich", "metric": True}
    sent = history(json.dumps(arguments, ensure_ascii=False), None)
    text, ids = prompt_of(server, sent, tools=TOOLS)
    if style in WITH_OWN_TOOLS:
        assert (text, ids) == expected(tokenizer, history(arguments, ""), tools=TOOLS)
    else:
        assert all(part in text for part in ("Tells it", '{"city": "Zürich"', "21 °C"))
        assert "Use these." in prompt_of(server, QUESTION, tools=TOOLS, tool_prompt="Use these.")[0]
    if style == "deepseek":
        assert prompt_of(server, sent) == expected(tokenizer, sent)
    assert prompt_of(server, QUESTION, tools=TOOLS, tool_choice="none") == expected(tokenizer, QUESTION)


@pytest.mark.parametrize("streamed", [False, True])
def test_each_tool_choice_is_kept(styled, streamed):
    style, server, _ = styled
    named = chat(server, streamed, tool_choice={"type": "function", "function": {"name": "weather"}})
    assert ([name for name, _ in calls_of(named)], named.finish_reason) == (["weather"], "tool_calls")
    assert not named.message.content
    assert len(calls_of(chat(server, streamed, tool_choice="required", parallel_tool_calls=False))) == 1
    # That template opens the thinking itself.
    thinking = len("g</think>") if style == "deepseek" else 0
    free = chat(server, streamed, max_tokens=thinking + 9, logit_bias={"70": 100})
    assert (free.message.content, calls_of(free), free.finish_reason) == ("g" * 9, [], "length")


def test_several_calls_are_made_unasked_and_their_results_are_taken_back(styled):
    style, server, tokenizer = styled
    # The penalty wears the liking for another call down, until ending is liked better.
    another = {"llama3": "<|python_tag|>;", "qwen": "<tool_call>", "mistral": "[TOOL_CALLS],"}
    liked = (another | {"mistral_args": "[TOOL_CALLS]"}).get(style, "<")
    bias = dict.fromkeys(map(str, tokenizer.encode(liked, add_special_tokens=False)), 100) | {str(END): 88}
    bias |= {str(tokenizer.convert_tokens_to_ids("]")): 88}
    fields = {
        "logit_bias": bias,
        "frequency_penalty": 2,
        "parallel_tool_calls": openai.omit if style in WITH_OWN_TOOLS else True,
        "tool_choice": "auto" if style in WITH_OWN_TOOLS else "required",
    }
    whole, streamed = (chat(server, streamed, **fields) for streamed in (False, True))
    assert len(calls_of(whole)) > 1
    assert not whole.message.content and not streamed.message.content
    assert (calls_of(streamed), streamed.finish_reason) == (calls_of(whole), "tool_calls")

    calls = whole.message.tool_calls
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": f"result {at}"} for at, call in enumerate(calls)
    ]
    text, _ = prompt_of(server, [*QUESTION, whole.message.model_dump(), *results], tools=TOOLS)
    assert all(result["content"] in text for result in results)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "missing"}, "asks for `missing`"),
        ({"tool_choice": "required", "tools": []}, "asks for a call"),
        ({"tool_choice": 5}, "`tool_choice` must be"),
        ({"tools": TOOLS * 2}, "`tools[2].function.name` must be a name that no other tool has"),
        ({"response_format": {"type": "regex", "value": "a"}}, "must be JSON to go with `tools`"),
    ],
)
def test_tool_errors(tiny_server, fields, cause):
    reply = tiny_server.request("/v1/chat/completions", {"messages": QUESTION, "tools": TOOLS} | fields)
    assert (reply.status, reply.json["error_type"]) == (422, "tool_error")
    assert cause in reply.json["error"]["message"]
