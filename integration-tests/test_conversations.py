"""Conversations as clients really send them to the chat route: every part reaches the model."""

import json

import openai
import pytest

from harness import Server
from scripted import ARGUMENTS, WEATHER, scripted
from tiny_models import edit_json, tokenizer_of

CHAT = "/v1/chat/completions"
QUESTION = {"role": "user", "content": "The weather?"}
TOOL = {"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": WEATHER}}
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Applies it"}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with scripted("qwen_xml", tmp_path_factory.mktemp("conversations")) as model:
        yield model


def prompt_of(server, *messages, **fields):
    return server.ok("/chat_tokenize", {"messages": messages} | fields)["templated_text"]


def say(role, content, **fields):
    return {"role": role, "content": content} | fields


def xml_call(name, key, value):
    argument = f"<parameter={key}>\n{value}\n</parameter>"
    return f"<tool_call>\n<function={name}>\n{argument}\n</function>\n</tool_call>"


def test_a_template_that_takes_one_system_message_gets_them_all(model):
    split = [say("system", "First"), say("developer", "Second"), QUESTION, say("system", "Later")]
    merged = [say("system", "First\n\nSecond"), say("user", "The weather?\n\nLater")]
    assert prompt_of(model.server, *split) == prompt_of(model.server, *merged)


def test_a_refusal_and_broken_arguments_stay_in_the_history(model):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Ber'}}
    history = [QUESTION, say("assistant", None, refusal="I cannot"), QUESTION]
    history += [say("assistant", None, tool_calls=[call]), say("tool", "Bad JSON", tool_call_id="a")]
    prompt = prompt_of(model.server, *history, tools=[TOOL])
    assert all(text in prompt for text in ("I cannot", '{"city": "Ber', "Bad JSON"))


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(("adds", "continues"), [(True, False), (False, True), (False, False)])
def test_the_prompt_ends_as_in_transformers(model, role, adds, continues):
    messages = [QUESTION, say("assistant", "Where?"), say("user", "Here")][: 3 if role == "user" else 2]
    options = {"add_generation_prompt": adds, "continue_final_message": continues}
    expected = model.tokenizer.apply_chat_template(messages, tokenize=False, **options)
    assert prompt_of(model.server, *messages, **options) == expected


def test_a_format_cannot_go_on_from_json_that_a_message_has_begun(model):
    body = {"messages": [QUESTION, say("assistant", '{"a":')], "response_format": {"type": "json_object"}}
    refused = model.server.request(CHAT, body)
    assert (refused.status, "`response_format` holds the reply to a whole" in refused.text) == (422, True)


def test_documents_reach_a_template_that_reads_them_and_are_refused_by_another(model, own_llama):
    documents = [{"title": "Almanac", "text": "Rain in May"}]
    refused = model.server.request(CHAT, {"messages": [QUESTION], "documents": documents})
    assert (refused.status, "`documents` is not read" in refused.text) == (422, True)
    template = "{% for each in documents or [] %}{{ each.text }}\n{% endfor %}{{ messages[-1].content }}"
    edit_json(own_llama / "tokenizer_config.json", chat_template=template)
    expected = tokenizer_of(own_llama).apply_chat_template([QUESTION], documents=documents, tokenize=False)
    with Server(own_llama) as server:
        assert prompt_of(server, QUESTION, documents=documents) == expected
        refused = server.request(CHAT, {"messages": [QUESTION, say("assistant", "Where?"), QUESTION]})
    assert (refused.status, "would drop the others" in refused.text) == (422, True)


def test_a_custom_tool_takes_free_text(model):
    client = openai.OpenAI(base_url=f"{model.server.url}/v1", api_key="unused", max_retries=0)
    asked, text = {"model": "any", "messages": [QUESTION], "tools": [TOOL, PATCH]}, '+ a\n- "b"'
    model.says("</think>" + xml_call("patch", "input", text))
    message = client.chat.completions.create(**asked).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", text)
    chunks = [chunk.choices[0].delta for chunk in client.chat.completions.create(**asked, stream=True)]
    assert "".join(delta.custom["input"] for chunk in chunks for delta in chunk.tool_calls or []) == text
    history = [QUESTION, message.model_dump(), say("tool", "Done", tool_call_id=call.id)]
    assert xml_call("patch", "input", text) in prompt_of(model.server, *history, tools=[TOOL, PATCH])


def test_allowed_tools_limit_the_calls_and_leave_the_prompt_alone(model):
    tools = [{"function": {"name": "now"}}, TOOL]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    model.says("</think>" + model.call)
    body = {"messages": [QUESTION], "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    (call,) = model.server.ok(CHAT, body)["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "now", "arguments": "{}"}
    unlimited = prompt_of(model.server, QUESTION, tools=tools)
    assert prompt_of(model.server, QUESTION, tools=tools, tool_choice=choice) == unlimited


@pytest.mark.parametrize(("tags", "is_valid"), [('["a", "b"]', True), ('["a", "a"]', False)])
def test_what_the_grammar_cannot_enforce_is_checked_at_the_end(model, tags, is_valid):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    parameters = {"type": "object", "properties": {"tags": schema}, "required": ["tags"]}
    tools = [{"function": {"name": "tag", "parameters": parameters, "strict": True}}]
    cases = [
        (tags, {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, "stop"),
        (xml_call("tag", "tags", tags), {"tools": tools}, "tool_calls"),
    ]
    for said, fields, reason in cases:
        model.says(f"</think>{said}")
        (choice,) = model.server.ok(CHAT, {"messages": [QUESTION]} | fields)["choices"]
        assert choice["finish_reason"] == (reason if is_valid else "length")


def test_a_format_that_the_tokenizers_config_declares_is_used(tmp_path):
    fields = {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {"open": "<do>", "close": "</do>", "repeats": True, "content": "json"},
    }
    with scripted("glm", tmp_path, tokenizer_config={"response_template": {"fields": fields}}) as model:
        model.says(f"<muse>Hm</muse><do>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</do>")
        message = model.server.ok(CHAT, {"messages": [QUESTION], "tools": [TOOL]})["choices"][0]["message"]
        assert model.server.ok("/info")["chat_format"]["tool_calls"]["source"] == "tokenizer_config"
    (call,) = message["tool_calls"]
    assert (message["reasoning"], json.loads(call["function"]["arguments"])) == ("Hm", ARGUMENTS)
