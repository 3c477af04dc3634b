"""`/v1/responses` and `/v1/messages`, through their makers' clients and against their makers' types."""

import json
import os
import signal
from typing import get_args

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from harness import Server, Stream, injecting
from scripted import ARGUMENTS, WEATHER, scripted

KEY = "sesame"
KEYED = {"Content-Type": "application/json", "x-api-key": KEY}
RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
QUESTION = [{"role": "user", "content": "The weather?"}]
FUNCTION = {"type": "function", "name": "weather", "description": "Tells it", "parameters": WEATHER}
TOOL = {"name": "weather", "description": "Tells it", "input_schema": WEATHER}
CHAT_TOOL = {"type": "function", "function": {key: FUNCTION[key] for key in list(FUNCTION)[1:]}}
# By name, since building a validator for the whole union takes seconds.
EVENTS = {
    get_args(event.model_fields["type"].annotation)[0]: event
    for union in (ResponseStreamEvent, RawMessageStreamEvent)
    for event in get_args(get_args(union)[0])
}
BODIES = {RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": QUESTION, "max_tokens": 400}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted("qwen_xml", tmp_path_factory.mktemp("agents"), "--api-key", KEY) as model:
        yield model


def openai_client(model, key=KEY):
    return openai.OpenAI(base_url=f"{model.server.url}/v1", api_key=key, max_retries=0)


def anthropic_client(model, key=KEY):
    return anthropic.Anthropic(base_url=model.server.url, api_key=key, max_retries=0)


def ok(model, route, body):
    reply = model.server.request(route, body, KEYED)
    assert reply.status == 200, reply.text
    return reply.json


def events_of(model, route, body):
    text = model.server.request(route, body | {"stream": True}, KEYED).text
    events = []
    for name, data in (lines.split("\n") for lines in text.strip().split("\n\n") if lines[0] != ":"):
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def kinds_of(events):
    kinds = [event["type"].removeprefix("response.") for event in events]
    return [kind for kind, earlier in zip(kinds, [None, *kinds], strict=False) if kind != earlier]


def assert_reads(model, route, body, messages, **fields):
    """The model gets the very prompt that this chat request makes."""
    prompt = ok(model, "/chat_tokenize", {"messages": messages} | fields)["templated_text"]
    model.says("Another prompt", {prompt: "The same prompt"})
    reply = ok(model, route, body)
    assert "The same prompt" in json.dumps(reply)
    assert reply["usage"]["input_tokens"] + reply["usage"].get("cache_read_input_tokens", 0) == len(
        model.ids(prompt)
    )


def script_a_tool_loop(model):
    # The second cue shows that thinking, call and result all came back, in one turn.
    called = "Look it up\n</think>\n\nOne moment.<tool_call>\n<function=weather>\n<parameter=days>\n2\n"
    model.says(
        model.thinking("Look it up") + f"One moment.\n\n{model.call}",
        {"21 °C": model.thinking("Lost") + "Lost.", called: model.thinking("Warm") + "It is 21 °C."},
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_openais_client_completes_a_tool_loop(model, streamed):
    def respond():
        asked = {"model": "any", "input": history, "instructions": "Be brief", "tools": [FUNCTION]}
        if not streamed:
            return client.responses.create(**asked)
        with client.responses.stream(**asked) as stream:
            said = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            assert said == stream.get_final_response().output_text
            return stream.get_final_response()

    client, history = openai_client(model), list(QUESTION)
    script_a_tool_loop(model)
    first = respond()
    reasoning, _, call = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (
        "Look it up",
        "One moment.",
        "completed",
    )
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)
    assert first.usage.output_tokens_details.reasoning_tokens == len("Look it up\n") + 1
    history += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": "21 °C"}]
    second = respond()
    assert second.output_text == "It is 21 °C."
    assert 0 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_anthropics_client_completes_a_tool_loop(model, streamed):
    def respond():
        if not streamed:
            return client.messages.create(**asked, max_tokens=400)
        with client.messages.stream(**asked, max_tokens=400) as stream:
            return stream.get_final_message()

    client, history = anthropic_client(model), list(QUESTION)
    asked = {"model": "any", "messages": history, "system": "Be brief", "tools": [TOOL]}
    asked["thinking"] = {"type": "enabled", "budget_tokens": 100}
    script_a_tool_loop(model)
    first = respond()
    thinking, text, call = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == ("Look it up", "One moment.", "tool_use")
    assert (call.name, call.input) == ("weather", ARGUMENTS) and thinking.signature
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "21 °C"}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = respond()
    assert (second.content[-1].text, second.stop_reason) == ("It is 21 °C.", "end_turn")
    usage = second.usage
    assert usage.cache_read_input_tokens > 0
    assert (
        client.messages.count_tokens(**asked).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )


@pytest.mark.parametrize("stream", [False, True])
def test_each_client_raises_its_own_errors(model, stream):
    asked = {"model": "any", "input": "Hi", "stream": stream}
    with pytest.raises(openai.BadRequestError, match="stores nothing") as raised:
        openai_client(model).responses.create(**asked, previous_response_id="resp_1")
    assert raised.value.param == "previous_response_id"
    with pytest.raises(openai.AuthenticationError):
        openai_client(model, "wrong").responses.create(**asked)
    with pytest.raises(openai.NotFoundError):
        openai_client(model).responses.retrieve("resp_1")

    asked = {"model": "any", "messages": QUESTION, "stream": stream}
    with pytest.raises(anthropic.BadRequestError, match="`max_tokens` must be at least") as raised:
        anthropic_client(model).messages.create(**asked, max_tokens=-1)
    assert raised.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic_client(model, "wrong").messages.create(**asked, max_tokens=1)


@pytest.mark.slow
def test_replies_and_events_have_their_makers_types(model):
    patch = "<tool_call>\n<function=patch>\n<parameter=input>\na\n</parameter>\n</function>\n</tool_call>"
    model.says(model.thinking("Hm") + f"Both.\n\n{model.call}\n{patch}")
    custom = {"type": "custom", "name": "patch"}
    bodies = [
        (RESPONSES, Response, {"input": "Hi", "tools": [FUNCTION, custom]}),
        (RESPONSES, Response, {"input": "Hi", "max_output_tokens": 1}),
        (MESSAGES, Message, BODIES[MESSAGES] | {"tools": [TOOL], "max_tokens": 200}),
    ]
    for route, whole, body in bodies:
        whole.model_validate(ok(model, route, body))
        for event in events_of(model, route, body):
            EVENTS[event["type"]].model_validate(event)


def test_events_come_in_their_makers_order(model):
    model.says(model.thinking("Hm") + f"Both.\n\n{model.call}\n{model.call}")
    body = {"input": "Hi", "tools": [FUNCTION]}
    events = events_of(model, RESPONSES, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == events[-1]["response"][
        "output"
    ]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(stem):
        return item("content_part.added", f"{stem}.delta", f"{stem}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    middle = [*part("reasoning_text"), *part("output_text"), *call, *call]
    assert kinds_of(events) == ["created", "in_progress", *middle, "completed"]

    body = {"messages": QUESTION, "max_tokens": 900, "tools": [TOOL]}
    blocks = ["content_block_start", "content_block_delta", "content_block_stop"] * 4
    assert kinds_of(events_of(model, MESSAGES, body)) == [
        "message_start",
        *blocks,
        "message_delta",
        "message_stop",
    ]


def test_why_an_answer_ended(model):
    model.says(model.thinking("One, two") + "One, two")
    cut = events_of(model, RESPONSES, {"input": "Hi", "max_output_tokens": 3})[-1]
    assert (cut["type"], cut["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert ok(model, MESSAGES, BODIES[MESSAGES] | {"max_tokens": 3})["stop_reason"] == "max_tokens"
    stopped = ok(model, MESSAGES, BODIES[MESSAGES] | {"stop_sequences": ["!", ", "]})
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", ", ")
    assert [block[block["type"]] for block in stopped["content"]] == ["One, two", "One"]
    budgeted = ok(model, MESSAGES, BODIES[MESSAGES] | {"thinking": {"type": "enabled", "budget_tokens": 4}})
    assert budgeted["content"][0]["thinking"] == "One"


def test_formats_and_forced_calls(model):
    schema = {"type": "object", "properties": {"sure": {"const": True}}, "required": ["sure"]}
    json_schema = {"type": "json_schema", "name": "verdict", "schema": schema}
    model.says(model.thinking("Hm") + "No.")
    (*_, message) = ok(model, RESPONSES, {"input": "Hi", "text": {"format": json_schema}})["output"]
    (*_, block) = ok(model, MESSAGES, BODIES[MESSAGES] | {"output_config": {"format": json_schema}})[
        "content"
    ]
    assert json.loads(message["content"][0]["text"]) == json.loads(block["text"]) == {"sure": True}

    function, tool = {"type": "function", "name": "vote"}, {"name": "vote", "input_schema": schema}
    for choice in (function, {"type": "allowed_tools", "mode": "required", "tools": [function]}):
        body = {"input": "Hi", "tools": [FUNCTION, function | {"parameters": schema}], "tool_choice": choice}
        (_, call) = ok(model, RESPONSES, body | {"parallel_tool_calls": False})["output"]
        assert (call["name"], json.loads(call["arguments"])) == ("vote", {"sure": True})
    for choice in ({"type": "tool", "name": "vote"}, {"type": "any", "disable_parallel_tool_use": True}):
        (_, call) = ok(model, MESSAGES, BODIES[MESSAGES] | {"tools": [tool], "tool_choice": choice})[
            "content"
        ]
        assert (call["name"], call["input"]) == ("vote", {"sure": True})


def chat_history(*results):
    function = {"name": "weather", "arguments": "{}"}
    calls = [{"id": name, "type": "function", "function": function} for name in "ab"]
    return [
        {"role": "system", "content": "First\n\nSecond"},
        {"role": "user", "content": "Context\n\nQuestion"},
        {"role": "assistant", "content": "Wait", "reasoning": "Hm", "tool_calls": calls},
        *({"role": "tool", "content": result} for result in results),
    ]


def test_a_request_as_codex_sends_it(model):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}
    items = [
        message("developer", "Second"),
        message("user", "Context"),
        message("user", "Question"),
        thought | {"encrypted_content": None},
        message("assistant", "Wait"),
        *({"type": "function_call", "call_id": name, "name": "weather", "arguments": "{}"} for name in "ab"),
        *({"type": "function_call_output", "call_id": name, "output": name.upper()} for name in "ba"),
        message("developer", "Later"),
    ]
    body = {
        "instructions": "First",
        "input": items,
        "tools": [FUNCTION | {"strict": False}, {"type": "web_search", "external_web_access": False}],
        "reasoning": {"effort": "none", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "a",
        "client_metadata": {"turn": "1"},
    }
    assert_reads(
        model, RESPONSES, body, chat_history("A", "B\n\nLater"), tools=[CHAT_TOOL], reasoning_effort="none"
    )


def test_a_request_as_claude_code_sends_it(model):
    def texts(*each):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in each]

    calls = [{"type": "tool_use", "id": name, "name": "weather", "input": {}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": texts("B"), "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": "A"},
    ]
    thought = {"type": "thinking", "thinking": "Hm", "signature": "any"}
    body = {
        "system": texts("x-anthropic-billing-header: cch=1f2e;", "First", "Second"),
        "messages": [
            {"role": "user", "content": texts("Context", "Question")},
            {"role": "assistant", "content": [thought, *texts("Wait"), *calls]},
            {"role": "user", "content": results},
            {"role": "system", "content": "Later"},
        ],
        "tools": [TOOL],
        "max_tokens": 32000,
        "thinking": {"type": "disabled"},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": "a"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    expected = chat_history("A", "Error: B\n\nLater")
    assert_reads(model, f"{MESSAGES}?beta=true", body, expected, tools=[CHAT_TOOL], reasoning_effort="none")


def test_custom_tools_and_namespaces(model):
    argument = '<parameter=input>\n+ a\n- "b"\n</parameter>'
    patch = f"<tool_call>\n<function=patch>\n{argument}\n</function>\n</tool_call>"
    model.says(model.thinking("Hm") + patch + model.call.replace("=weather", "=sky__weather"))
    tools = [
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]},
    ]
    events = events_of(model, RESPONSES, {"input": "Hi", "tools": tools})
    _, custom, call = output = events[-1]["response"]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", '+ a\n- "b"')
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 1 and "".join(deltas) == custom["input"]
    assert (call["namespace"], call["name"]) == ("sky", "weather")
    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done"}
        for item in output[1:]
    ]
    model.says("Lost", {f"{patch}<tool_call>\n<function=sky__weather>": "</think>Good"})
    (message,) = ok(model, RESPONSES, {"input": [*QUESTION, *output, *results], "tools": tools})["output"]
    assert message["content"][0]["text"] == "Good"


def test_a_search_for_tools_that_the_client_runs(model):
    search = {"type": "tool_search", "execution": "client", "description": "Finds tools"}
    search["parameters"] = {"type": "object", "properties": {"query": {"type": "string"}}}
    argument = "<parameter=query>\nsky\n</parameter>"
    model.says(
        f"</think><tool_call>\n<function=tool_search>\n{argument}\n</function>\n</tool_call>",
        {"Tools found: [weather]": f"</think>{model.call}"},
    )
    (call,) = ok(model, RESPONSES, {"input": QUESTION, "tools": [search]})["output"]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "sky"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [FUNCTION]}
    (call,) = ok(model, RESPONSES, {"input": [*QUESTION, call, found], "tools": [search]})["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("weather", ARGUMENTS)


def test_documents_and_blocks_about_tools_reach_the_prompt(model):
    document = {"type": "document", "title": "Almanac", "source": {"type": "text", "data": "Rain in May"}}
    reference = {"type": "tool_reference", "tool_name": "weather"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL}}
    body = {"messages": [*user(document), CALLED, *user(result, added)], "max_tokens": 400}
    call = {"id": "a", "function": {"name": "weather", "arguments": "{}"}}
    expected = [
        {"role": "user", "content": "Almanac\n\nRain in May"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "The tool weather is available."},
        {"role": "user", "content": "The tool weather is available."},
    ]
    assert_reads(model, MESSAGES, body, expected, tools=[CHAT_TOOL])


def test_a_result_whose_call_was_cut_from_the_history_reaches_the_prompt(model):
    body = {"input": [{"type": "function_call_output", "call_id": "a", "output": "21 °C"}]}
    assert_reads(model, RESPONSES, body, [{"role": "user", "content": "A function returned: 21 °C"}])


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


CALLED = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {}}]}
PICTURE = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        (
            RESPONSES,
            {"input": user({"type": "input_image"})},
            "`input[0].content[0].image_url` must be a string",
        ),
        (RESPONSES, {"input": user({"type": "input_file"})}, "has the type `input_file`"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "stores nothing"),
        (RESPONSES, {"input": None}, "`input` must be"),
        (RESPONSES, {"input": "a" * 5000}, "`input` has 5"),
        (RESPONSES, {"conversation": "a"}, "`conversation` is not supported"),
        (RESPONSES, {"background": True}, "`background` is not supported"),
        (RESPONSES, {"top_logprobs": 2}, "`top_logprobs` is not supported"),
        (RESPONSES, {"max_output_tokens": 0}, "`max_output_tokens` must be"),
        (RESPONSES, {"reasoning": {"effort": "vast"}}, "`reasoning.effort` is wrong"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}},
            "`text.format` cannot",
        ),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "`tools[0]` has the type `web_search`"),
        (RESPONSES, {"tools": [FUNCTION, {"type": "mcp"}]}, "`tools[1]` has the type `mcp`"),
        (RESPONSES, {"tools": [FUNCTION, FUNCTION]}, "`tools[1].name` must be"),
        (MESSAGES, {"messages": user({"type": "image"})}, "`messages[0].content[0]` must hold its image"),
        (
            MESSAGES,
            {"messages": [CALLED, *user(PICTURE)]},
            "`messages[1].content[0].content[0]` must hold its image",
        ),
        (COUNT, {"messages": user({"type": "document"})}, "has the type `document`"),
        (MESSAGES, {"messages": [{"role": "tool", "content": ""}]}, "`messages[0].role` must be"),
        (MESSAGES, {"messages": user({"type": "text", "text": "a" * 5000})}, "prompt is too long: 5"),
        (MESSAGES, {"max_tokens": None}, "`max_tokens` is required"),
        (MESSAGES, {"stop_sequences": [""]}, "`stop_sequences` must be"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 0}}, "`thinking.budget_tokens` must be"),
        (MESSAGES, {"tools": [{"name": "a"}]}, "`tools[0].input_schema` is required"),
        (MESSAGES, {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "a"}}, "asks for `a`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_clients_own_field(model, route, fields, cause):
    reply = model.server.request(route, BODIES.get(route, {}) | fields, KEYED)
    assert reply.status == 400
    assert cause in reply.json["error"]["message"]


@pytest.mark.parametrize("kind", ["input_audio", "file"])
def test_the_chat_route_refuses_what_is_neither_text_nor_an_image(tiny_server, kind):
    reply = tiny_server.request("/v1/chat/completions", {"messages": user({"type": kind, kind: {}})})
    assert (reply.status, f"has the type `{kind}`" in reply.json["error"]["message"]) == (422, True)


def test_the_schema_describes_the_routes(tiny_server):
    assert {RESPONSES, MESSAGES, COUNT} <= set(tiny_server.ok("/api-doc/openapi.json")["paths"])


@pytest.mark.slow
def test_a_stream_that_waits_has_events_and_one_that_fails_says_why(llama):
    with Server(llama, "--max-restarts", 0, "--step-timeout", 600, env=injecting(hang_on_token=70)) as server:
        bodies = {
            RESPONSES: {"input": "g"},
            MESSAGES: {"messages": user({"type": "text", "text": "g"}), "max_tokens": 9},
        }
        responses, messages = (
            Stream(server.send(route, body | {"stream": True})) for route, body in bodies.items()
        )
        assert responses.read(3).seen[-1]["type"] == "response.in_progress"
        assert messages.read(2).seen[-1] == {"type": "ping"}
        os.kill(server.shard_pid(0), signal.SIGKILL)
        failed, error = responses.all()[-1], messages.all()[-1]
    assert EVENTS["response.failed"].model_validate(failed).response.status == "failed"
    assert error["type"] == "error" and error["error"]["message"] == failed["response"]["error"]["message"]
