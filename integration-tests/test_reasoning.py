"""Thinking and tool calls in the styles of Qwen 3.5, GLM-4.5, Gemma 4 and gpt-oss, on the chat route."""

import json

import jsonschema
import openai
import pytest

from harness import Stream, run
from scripted import ARGUMENTS, TOKENS, WEATHER, scripted
from shardline.client import Client

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Is <think> a tag? And the weather?"}]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": WEATHER}}
]
THOUGHT = "Hm {é}.\n\nA <tool_call> may help."
SAMPLING = {"temperature": 0.6, "top_k": 5, "top_p": 0.8, "repetition_penalty": 1.3}
YES_OR_NO = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": {"enum": ["yes", "no"]}}}


@pytest.fixture(scope="module", params=TOKENS)
def model(request, tmp_path_factory):
    with scripted(request.param, tmp_path_factory.mktemp(request.param), "--grpc-port", 0) as model:
        yield model


def chat(model, **fields):
    """The thinking, the answer, the calls and the reason, which must be the same whole and streamed."""
    client = openai.OpenAI(base_url=f"{model.server.url}/v1", api_key="unused", max_retries=0)
    asked = {"model": "any", "messages": QUESTION, "max_tokens": 400, "temperature": 0, "extra_body": fields}
    with client.chat.completions.stream(**asked) as stream:
        replies = [client.chat.completions.create(**asked), stream.until_done().current_completion_snapshot]
    outcomes = []
    for reply in replies:
        (choice,) = reply.choices
        message = choice.message.model_dump()
        assert message.get("reasoning") == message.get("reasoning_content")
        functions = [call.function for call in choice.message.tool_calls or []]
        calls = [(function.name, json.loads(function.arguments)) for function in functions]
        outcomes.append((message.get("reasoning"), message["content"] or "", calls, choice.finish_reason))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def prompt_of(model, messages=QUESTION, **fields):
    return model.server.ok("/chat_tokenize", {"messages": messages} | fields)["templated_text"]


def test_thinking_comes_apart_and_is_counted(model):
    said = model.thinking(THOUGHT) + model.final("Sunny.\n\nTake a hat.")
    model.says(said)
    assert chat(model) == (THOUGHT, "Sunny.\n\nTake a hat.", [], "stop")
    assert chat(model, stop="\n\n") == (THOUGHT, "Sunny.", [], "stop")

    counted = len(model.ids(model.thinking(THOUGHT).removesuffix("<|start|>assistant").rstrip()))
    asked = {"messages": QUESTION, "n": 2}
    stream = Stream(
        model.server.send(CHAT, asked | {"stream": True, "stream_options": {"include_usage": True}})
    )
    for usage in (model.server.ok(CHAT, asked)["usage"], stream.all()[-1]["usage"]):
        assert usage["completion_tokens_details"]["reasoning_tokens"] == 2 * counted
        assert usage["completion_tokens"] == 2 * (len(model.ids(said)) + 1)
    thought, *rest = chat(model, max_tokens=counted - 5)
    assert THOUGHT.startswith(thought) and rest == ["", [], "length"]
    with Client(model.server.grpc_target) as client:
        assert client.generate(QUESTION, max_new_tokens=400).text == "Sunny.\n\nTake a hat."


def test_the_effort_and_the_variables_reach_the_template(model):
    for effort, variables in (("high", {"enable_thinking": True}), ("none", {"enable_thinking": False})):
        variables["reasoning_effort"] = effort.replace("none", "low")
        expected = model.tokenizer.apply_chat_template(
            QUESTION, tokenize=False, add_generation_prompt=True, **variables
        )
        assert prompt_of(model, reasoning_effort=effort) == expected
        assert prompt_of(model, reasoning_effort="medium", chat_template_kwargs=variables) == expected
    assert prompt_of(model, reasoning_effort="none") != prompt_of(model, reasoning_effort="high")
    model.says(model.final('"no"'))
    assert chat(model, reasoning_effort="none", response_format=YES_OR_NO) == (None, '"no"', [], "stop")


def test_a_grammar_starts_where_the_thinking_ends(model):
    model.says(model.thinking(THOUGHT) + model.final('"yes"'))
    assert chat(model, response_format=YES_OR_NO) == (THOUGHT, '"yes"', [], "stop")
    assert chat(model, response_format=YES_OR_NO, tools=TOOLS) == (THOUGHT, '"yes"', [], "stop")
    model.says(model.thinking(THOUGHT) + model.final("I would rather not."))
    assert chat(model, response_format={"type": "regex", "value": "fin[e]"}) == (THOUGHT, "fine", [], "stop")


def test_a_budget_ends_the_thinking(model):
    model.says(model.thinking("é" * 200))
    asked = {"messages": QUESTION, "thinking_token_budget": 30, "max_tokens": 200, "temperature": 0}
    for fields in ({}, {"response_format": YES_OR_NO}):
        reply = model.server.ok(CHAT, asked | fields)
        # The closer waits for the end of a character.
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] in (30, 31)
        assert set(reply["choices"][0]["message"]["reasoning"]) == {"é"}
    assert reply["choices"][0]["message"]["content"] in ('"yes"', '"no"')


def test_a_budget_ends_the_thinking_among_draft_tokens(tmp_path):
    with scripted("qwen_xml", tmp_path, "--speculate", 5) as model:
        model.says(model.thinking("abc" * 100))
        for budget in range(30, 37):
            asked = {"messages": QUESTION, "thinking_token_budget": budget, "response_format": YES_OR_NO}
            reply = model.server.ok(CHAT, asked | {"max_tokens": 200, "temperature": 0})
            assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == budget
            assert reply["choices"][0]["message"]["content"] in ('"yes"', '"no"')
        assert model.server.metric("shardline_accepted_guesses_total") > 0


def test_calls_are_read_and_typed_by_their_schema(model):
    model.says(model.thinking(THOUGHT) + model.call)
    for choice in ("auto", "required"):
        called = chat(model, tools=TOOLS, tool_choice=choice)
        assert called == (THOUGHT, "", [("weather", ARGUMENTS)], "tool_calls")


def test_info_and_the_log_say_what_was_learnt(model):
    learnt = model.server.ok("/info")["chat_format"]
    example = learnt["tool_calls"]["example"]
    assert all(placeholder in example for placeholder in ("NAME", "KEY", "VALUE"))
    assert learnt["arguments"] == {"gemma4": "fenced", "harmony": "json"}.get(model.style, "tagged")
    assert learnt["tool_calls"]["source"] == ("markers" if model.style == "harmony" else "chat_template")
    assert learnt["thinking"]["example"].split("...")[1] in model.thinking("")
    assert "A tool call reads `" + example.replace("\n", "\\n") in model.server.log


def test_arguments_stream_as_they_come_and_a_cut_call_is_no_call(model):
    said = model.thinking("Hm") + model.call
    model.says(said)
    asked = {"messages": QUESTION, "tools": TOOLS, "temperature": 0, "stop": "Zü"}

    def streamed(**fields):
        choices = [chunk["choices"][0] for chunk in Stream(model.server.send(CHAT, asked | fields)).all()]
        deltas = [delta for choice in choices for delta in choice["delta"].get("tool_calls", [])]
        return deltas, choices[-1]["finish_reason"]

    (first, *later), reason = streamed(stream=True)
    assert (first["function"]["name"], first["type"], reason) == ("weather", "function", "tool_calls")
    assert len(later) > 10 and all(set(delta) == {"index", "function"} for delta in later)
    assert json.loads("".join(delta["function"]["arguments"] for delta in [first, *later])) == ARGUMENTS

    limit = len(model.ids(said[: said.index("ich")]))
    deltas, reason = streamed(stream=True, max_tokens=limit)
    assert ("".join(delta["function"]["arguments"] for delta in deltas)[-4:], reason) == ('"Zür', "length")
    (whole,) = model.server.ok(CHAT, asked | {"max_tokens": limit})["choices"]
    assert whole["message"]["content"].endswith("Zür") and "tool_calls" not in whole["message"]
    assert whole["finish_reason"] == "length"


def test_a_forced_call_follows_the_thinking_and_fits_its_schema(model):
    properties = {"unit": {"enum": ["km", "mi"]}, "code": {"type": "string", "pattern": "^[a-c]{2}$"}}
    properties["stops"] = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    tools = [
        *TOOLS,
        {"type": "function", "function": {"name": "route", "parameters": schema, "strict": True}},
    ]
    model.says(model.thinking(THOUGHT) + "No call.")
    thought, said, [(name, arguments)], reason = chat(
        model, tools=tools, tool_choice="route", max_tokens=2000
    )
    assert (thought, said, name, reason) == (THOUGHT, "", "route", "tool_calls")
    jsonschema.validate(arguments, schema)


def test_earlier_thinking_calls_and_results_reach_the_prompt_as_in_transformers(model):
    def history(arguments, **said):
        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]} | said
        return [*QUESTION, called, {"role": "tool", "tool_call_id": "a", "content": "21 °C"}]

    thoughts = dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "Look it up")
    expected = model.tokenizer.apply_chat_template(
        history(ARGUMENTS, **thoughts), tools=TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert "Look it up" in expected
    for key, thought in thoughts.items():
        assert prompt_of(model, history(json.dumps(ARGUMENTS), **{key: thought}), tools=TOOLS) == expected
    both = prompt_of(model, history("{}", reasoning="Look it up", content="One moment"), tools=TOOLS)
    assert "Look it up" in both and "One moment" in both


@pytest.fixture(scope="module")
def overruled(tmp_path_factory):
    flags = ["--reasoning-parser", "none", "--tool-call-parser", "hermes"]
    with scripted("glm", tmp_path_factory.mktemp("overruled"), *flags, **SAMPLING, typical_p=7) as model:
        yield model


def test_flags_overrule_the_template(overruled):
    overruled.says(
        '<think>Hm</think><tool_call>{"name": "weather", "arguments": {"city": "Bern"}}</tool_call>'
    )
    thought, said, calls, _ = chat(overruled, tools=TOOLS)
    assert (thought, said, calls) == (None, "<think>Hm</think>", [("weather", {"city": "Bern"})])
    learnt = overruled.server.ok("/info")["chat_format"]
    assert (learnt["thinking"], learnt["tool_calls"]["source"]) == (None, "flag")


@pytest.mark.slow
def test_flags_that_contradict_each_other_stop_the_start(llama):
    flags = ["--tool-call-parser", "harmony", "--reasoning-parser", "none"]
    ended = run("check", "--model-id", llama, "--device", "cpu", *flags)
    assert ended.status == 1
    assert "needs `--reasoning-parser harmony`" in ended.last_line


def test_the_chat_routes_take_what_a_request_leaves_out_from_the_generation_config(overruled):
    def said(route=CHAT, **fields):
        asked = {"messages": QUESTION, "prompt": "Hi", "max_tokens": 30, "seed": 1, "return_token_ids": True}
        return [choice["token_ids"] for choice in server.ok(route, asked | {"n": 6} | fields)["choices"]]

    overruled.improvises()
    server, neutral = overruled.server, {"temperature": 1, "top_k": -1, "top_p": 1, "repetition_penalty": 1}
    assert said() == said(**SAMPLING)
    for name, value in neutral.items():
        assert said() != said(**{name: value}) == said(**SAMPLING | {name: value})
    assert said("/v1/completions") == said("/v1/completions", **neutral)
    asked = {"messages": QUESTION, "max_tokens": 30, "seed": 1}
    (block,), (choice,) = (
        server.ok("/v1/messages", asked)["content"],
        server.ok(CHAT, asked | SAMPLING)["choices"],
    )
    assert block["text"] == choice["message"]["content"]
    assert "`typical_p` in `generation_config.json` cannot be 7" in server.log
