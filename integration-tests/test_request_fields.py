"""A request's field is honoured, refused by name, or logged. A valid request is served."""

import json

import pytest

from harness import Stream, completion, model_flags, run
from tiny_models import END, START

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    COMPLETIONS: {"prompt": "Hello"},
    CHAT: {"messages": HELLO},
    RESPONSES: {"input": HELLO},
    MESSAGES: {"messages": HELLO},
    GENERATE: {"inputs": "Hello"},
}
# Some from each of OpenAI, Anthropic, TGI, vLLM, SGLang and llama.cpp.
CHANGE_THE_OUTPUT = {
    "moderation": {"model": "any"},
    "suffix": "end",
    "previous_response_id": "resp_1",
    "reasoning": {"mode": "pro"},
    "prompt_cache_options": {"prewarm": True},
    "compaction": {"type": "summarize"},
    "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
    "output_config": {"task_budget": {"total": 9}},
    "watermark": True,
    "use_beam_search": True,
    "logprob_token_ids": [100],
    "structured_outputs": {"structural_tag": "{}"},
    "lora_path": "mine",
    "stop_regex": "a",
    "mirostat": 2,
    "dry_multiplier": 0.8,
    "samplers": ["top_k"],
}
CHANGE_NOTHING = {
    "min_p": 0.0,
    "n": 1,
    "best_of": 1,
    "stop_token_ids": [],
    "allowed_token_ids": None,
    "skip_special_tokens": True,
    "repeat_penalty": 1,
    "repeat_last_n": 64,
    "mirostat": 0,
    "mirostat_tau": 5,
    "tools": [],
    "tool_choice": None,
    "model": "my-adapter",
    "user": "someone",
    "service_tier": "auto",
}


@pytest.fixture(scope="module")
def server(tiny_server):
    return tiny_server


def ask(server, route, **fields):
    """`max_tokens` and `top_k` make a short, greedy answer on every route."""
    fields = {"max_tokens": 12, "top_k": 1} | fields
    return server.request(route, BODIES[route] | ({"parameters": fields} if route == GENERATE else fields))


def said(server, route, **fields):
    reply = ask(server, route, **fields)
    assert reply.status == 200, reply.text
    match reply.json:
        case {"choices": [{"text": text} | {"message": {"content": text}}]} | {"generated_text": text}:
            return text
        case {"output": [{"content": parts}]} | {"content": parts} | {"output": parts}:
            return "".join(part["text"] for part in parts)


@pytest.mark.parametrize("route", BODIES)
def test_what_would_change_the_output_is_refused_by_name_on_every_route(server, route):
    for field, value in CHANGE_THE_OUTPUT.items():
        reply = ask(server, route, **{field: value})
        assert reply.status == (400 if route in (RESPONSES, MESSAGES) else 422), field
        assert f"`{field}" in reply.text
    assert said(server, route, **CHANGE_NOTHING) == said(server, route)


@pytest.mark.parametrize("route", BODIES)
def test_another_servers_name_for_a_setting_is_honoured(server, route):
    letters = {"logit_bias": dict.fromkeys(map(str, server_ids(server, "abc")), 100)}
    plain = said(server, route, **letters)
    for length in ("max_completion_tokens", "max_new_tokens", "max_output_tokens"):
        assert said(server, route, **letters, **{"max_tokens": None, length: 3}) == plain[:3]
    assert len(said(server, route, **letters, stop_sequences=[plain[:2]])) <= 2
    penalized = said(server, route, repetition_penalty=0.01)
    assert said(server, route, repeat_penalty=0.01) == penalized != said(server, route)
    assert "one setting" in ask(server, route, repeat_penalty=2, repetition_penalty=3).text


def server_ids(server, text):
    return [token["id"] for token in server.ok("/tokenize", {"inputs": text})][1:]


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_another_servers_way_to_ask_for_a_format_is_honoured(server, route):
    for fields in (
        {"regex": "42"},
        {"guided_regex": "42", "response_format": {"type": "text"}},
        {"json_schema": '{"const": 42}'},
        {"structured_outputs": {"json": {"const": 42}}},
        {"response_format": {"type": "json_object", "schema": {"const": 42}}},
    ):
        assert said(server, route, **fields).strip() == "42"
    assert "`guided_regex` cannot be enforced" in ask(server, route, guided_regex="(").text
    unwrapped = {"type": "json_schema", "json_schema": {"type": "object", "properties": {"a": {}}}}
    assert "`response_format.json_schema.properties`" in ask(server, route, response_format=unwrapped).text


def test_vllms_switches_on_completions(server):
    assert server.complete("Hi", 0, echo=True, add_special_tokens=False)["logprobs"]["tokens"] == ["H", "i"]
    only_a = {"logit_bias": {str(*server_ids(server, "a")): 100}, "stop": "aa"}
    assert server.complete("Hi", 9, **only_a, include_stop_str_in_output=True)["text"] == "aa"
    chunks = server.stream("Hi", 3, stream_options={"continuous_usage_stats": True}).all()
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3]


def test_an_unknown_field_is_logged_once_as_text(server):
    odd = {"odd\nname\x1b": "its value", "stream_options": {"odder": 1}}
    for route in (CHAT, COMPLETIONS, CHAT):
        assert ask(server, route, **odd).status == 200
    assert ask(server, GENERATE, oddest=1).status == 200
    server.wait_for_log("`oddest`")
    assert [server.log.count(name) for name in (r"`odd\nname\u{1b}`", "`stream_options.odder`")] == [1, 1]
    assert "its value" not in server.log


@pytest.mark.parametrize("route", BODIES)
def test_the_seed_minus_one_is_a_new_seed(server, route):
    def distinct(seed):
        return len({said(server, route, top_k=200, temperature=9, seed=seed, max_tokens=30) for _ in "abc"})

    assert (distinct(-2), distinct(-1) > 1) == (1, True)


def test_a_stop_string_that_spells_a_special_token_matches(server):
    for token, spelling in ((START, "<s>"), (END, "</s>")):
        forced = {"logit_bias": {str(token): 100}}
        stopped = server.complete("Hi", 5, **forced, stop=spelling * 2)
        assert (stopped["token_ids"], stopped["text"], stopped["finish_reason"]) == ([token] * 2, "", "stop")
        assert server.complete("Hi", 5, **forced, stop=["s", "<"])["finish_reason"] == "length"
    fields = {"logit_bias": {str(START): 100}, "stop": ["<s>"]}
    assert ask(server, MESSAGES, **fields).json["stop_sequence"] == "<s>"
    details = ask(server, GENERATE, **fields, details=True).json["details"]
    assert (details["generated_tokens"], details["finish_reason"]) == (1, "stop_sequence")


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_a_reply_names_the_model_that_answered(server, llama, route):
    assert ask(server, route, model="my-adapter").json["model"] == str(llama)
    assert "my-adapter" not in ask(server, route, model="my-adapter", stream=True).text


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_a_top_p_of_zero_leaves_the_likeliest_token(server, route):
    assert said(server, route, top_k=None, top_p=0, temperature=9) == said(server, route)


def test_the_default_limits_allow_what_the_makers_do(server):
    (choice,) = ask(server, CHAT, logprobs=True, top_logprobs=20).json["choices"]
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 20
    assert ask(server, MESSAGES, stop_sequences=[f"stop {count}" for count in range(100)]).status == 200
    assert len(ask(server, CHAT, n=128, max_tokens=1).json["choices"]) == 128
    assert len(server.ok(COMPLETIONS, completion(["Hi"] * 100, 1))["choices"]) == 100


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"n": 129}, "--max-choices"),
        ({"stop": ["a"] * 257}, "--max-stop-sequences"),
        ({"logprobs": 33}, "--max-top-n-tokens"),
        ({"prompt": ["a"] * 2049}, "--max-client-batch-size"),
        ({"prompt": "a" * 1600}, "--max-input-tokens"),
        ({"prompt": "a" * 1400, "max_tokens": 700}, "--max-total-tokens"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_limit_names_its_flag(server, fields, flag):
    assert flag in ask(server, COMPLETIONS, **fields).json["error"]["message"]


def test_anthropics_max_tokens_of_zero_only_warms_the_cache(server):
    fields = {"system": "Warm the cache with these words. " * 3}
    warmed = ask(server, MESSAGES, **fields, max_tokens=0).json
    assert (warmed["content"], warmed["stop_reason"], warmed["usage"]["output_tokens"]) == (
        [],
        "max_tokens",
        0,
    )
    assert ask(server, MESSAGES, **fields).json["usage"]["cache_read_input_tokens"] >= 96
    events = Stream(server.send(MESSAGES, BODIES[MESSAGES] | {"max_tokens": 0, "stream": True})).all()
    assert [event["type"] for event in events] == ["message_start", "message_delta", "message_stop"]


def test_a_batch_line_is_held_to_the_same_rules(llama, tmp_path):
    body = {"prompt": "Hi", "ignore_eos": True, "max_completion_tokens": 2}
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": body},
        body | {"mirostat": 2},
        {"body": body | {"mirostat": 2}},
        {"url": "/v1/images", "body": body},
        {"temperature": 0, "body": body},
        body | {"prompt": "a" * 300},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    files = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    run("generate", *model_flags(llama, "--max-total-tokens", 200), *files, env={"API_KEY": ""})
    served, *refused = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert served["response"]["body"]["usage"]["completion_tokens"] == 2
    fields = ["mirostat", "mirostat", "url", "temperature", "prompt"]
    assert [record["error"]["param"] for record in refused] == fields
    assert refused[-1]["error"]["code"] == "context_length_exceeded"
