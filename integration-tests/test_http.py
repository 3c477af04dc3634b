"""The routes, on a tiny model."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import Stream, completion
from tiny_models import END, START, VOCABULARY, Reference, tokenizer_of

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
HELLO = [{"role": "user", "content": "Hello"}]
NOTHING_CACHED = {"prompt_tokens_details": {"cached_tokens": 0}}
VALID = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    COMPLETIONS: {"prompt": "Hello", "max_tokens": 2},
    GENERATE: {"inputs": "Hello", "parameters": {"max_new_tokens": 2}},
}


@pytest.fixture(scope="module")
def server(tiny_server):
    return tiny_server


@pytest.fixture(scope="module")
def tokenizer(llama):
    return tokenizer_of(llama)


def generate(server, inputs="Hello", **parameters):
    return server.ok(
        GENERATE, {"inputs": inputs, "parameters": {"details": True, "max_new_tokens": 12} | parameters}
    )


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        *[(GENERATE, "inputs", value) for value in ("", None, 5, "x" * 1500)],
        *[(GENERATE, "max_new_tokens", value) for value in (0, -1, 1.5, "many", 2**64)],
        *[(GENERATE, "temperature", value) for value in (0, -1, 1e-300, 1e300, "hot")],
        *[
            (GENERATE, field, 0)
            for field in ("top_k", "top_p", "typical_p", "repetition_penalty", "truncate")
        ],
        (GENERATE, "parameters", [1]),
        (GENERATE, "top_n_tokens", 33),
        (GENERATE, "frequency_penalty", 2.5),
        *[(GENERATE, "best_of", value) for value in (0, 2, 3)],
        (GENERATE, "watermark", True),
        (GENERATE, "grammar", {"type": "regex", "value": "a("}),
        *[
            (COMPLETIONS, "prompt", value)
            for value in ("", [], [[]], None, [VOCABULARY], [-1], [1.5], ["a", ""])
        ],
        *[(COMPLETIONS, "max_tokens", value) for value in (0, -5)],
        *[(COMPLETIONS, "logprobs", value) for value in (-1, 33, "all")],
        *[(COMPLETIONS, "logit_bias", value) for value in ({str(VOCABULARY): 1}, {"a": 1}, {"1": 101}, [1])],
        *[(COMPLETIONS, "stop", value) for value in ([""], [1], "x" * 2000)],
        *[(COMPLETIONS, "seed", value) for value in (1.5, 2**64, "7")],
        (COMPLETIONS, "top_p", 1.1),
        (COMPLETIONS, "presence_penalty", -3),
        (COMPLETIONS, "stream", "yes"),
        *[(COMPLETIONS, "n", value) for value in (0, -1, 129)],
        (COMPLETIONS, "best_of", 2),
        (CHAT, "guided_choice", "a"),
        (CHAT, "functions", [{"name": "f"}]),
        *[
            (CHAT, "messages", value)
            for value in ([], None, "Hello", ["Hello"], [{"content": "a"}], [{"role": "user"}])
        ],
        (
            CHAT,
            "messages",
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}],
        ),
        (CHAT, "max_completion_tokens", 0),
        (CHAT, "top_logprobs", 2),
        (CHAT, "messages", [{"role": "assistant", "tool_calls": ["f"]}]),
        *[
            (CHAT, "tools", [tool])
            for tool in ("f", {"function": {}}, {"type": "web", "function": {"name": "f"}})
        ],
        *[(CHAT, "response_format", value) for value in ("json", {"type": "xml"}, {"type": "json_schema"})],
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named(server, route, field, value):
    body = VALID[route] | {field: value}
    if route == GENERATE and field not in VALID[route]:
        body = VALID[route] | {"parameters": {field: value}}
    reply = server.request(route, body)
    assert (reply.status, reply.json["error_type"]) == (422, "validation")
    assert f"`{field}" in (reply.json["error"] if route == GENERATE else reply.json["error"]["message"])


def test_an_adapter_id_must_be_text(server):
    reply = server.request(GENERATE, VALID[GENERATE] | {"parameters": {"adapter_id": 7}})
    assert (reply.status, "`parameters.adapter_id` must be a string" in reply.json["error"]) == (422, True)


def test_bad_requests_harm_no_other(server):
    expected = server.stream("Hello", 300).choices()
    with server.held():
        stream = server.stream("Hello", 300)
        assert server.request(COMPLETIONS, completion([5, 10**6], 3)).status == 422
        extreme = server.stream(
            "Hello", 50, temperature=1e-30, repetition_penalty=1e30, top_p=1e-300, seed=-1
        )
    assert stream.choices() == expected
    assert len(extreme.choices()) == 50


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"{", None, 400, "not valid JSON"),
        (b"[" * 5000, None, 400, "nested more than 127 levels"),
        (b"[]", None, 400, "a JSON object"),
        (b'{"inputs": "caf\xe9"}', None, 400, "not UTF-8"),
        (b" " * 100_001, None, 413, "--payload-limit"),
        (b"{}", {}, 415, "Content-Type"),
        (None, None, 405, "GET /generate"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_body_is_explained(server, body, headers, status, cause):
    reply = server.request(GENERATE, body, headers)
    assert reply.status == status
    assert cause in reply.json["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_saved_on_windows(server, encoding):
    text = json.dumps(completion("café", 5), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    assert server.ok(COMPLETIONS, text.encode(encoding))["choices"] == [server.complete("café", 5)]


def test_nulls_neutral_values_and_metadata_are_accepted(server):
    extras = {
        "n": 1,
        "tools": [],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "user": "someone",
        "store": True,
        "metadata": {"run": "7"},
    }
    extras |= {"stop": None, "seed": None, "stream_options": None, "top_p": 1, "top_k": -1, "logit_bias": {}}
    assert server.ok(CHAT, VALID[CHAT] | extras)["usage"]["completion_tokens"] in (1, 2)


def test_a_length_far_beyond_the_context_is_clamped_as_in_tgi(server):
    assert len(server.complete([1] * 900, 10**6, logprobs=None)["token_ids"]) == 1100
    refused = server.request(COMPLETIONS, completion([1] * 1500, 501))
    assert "`max_tokens` is 501" in refused.json["error"]["message"]


def test_generate_details_match_transformers(server, llama, tokenizer):
    prompt, reference = tokenizer.encode("Hello"), Reference(llama)
    reply = generate(server, decoder_input_details=True, top_n_tokens=3, return_full_text=True)
    details, ids = reply["details"], reference.greedy(prompt, 12)
    assert reply["generated_text"] == "Hello" + tokenizer.decode(ids, skip_special_tokens=True)
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 12, None)
    tokens = details["prefill"] + details["tokens"]
    assert [token["id"] for token in tokens] == prompt + ids
    logprobs = torch.tensor([token["logprob"] for token in tokens[1:]])
    torch.testing.assert_close(logprobs, reference.logprobs(prompt + ids), atol=1e-3, rtol=0)
    likeliest = reference.distributions(prompt + ids[:-1])[-12:].topk(3).indices.tolist()
    assert [[token["id"] for token in top] for top in details["top_tokens"]] == likeliest


def test_generate_samples_when_tgi_would_and_reports_the_seed(server):
    sampled = generate(server, top_k=40)
    assert generate(server, top_k=40, seed=sampled["details"]["seed"]) == sampled
    assert generate(server, top_k=1)["details"]["tokens"][0]["logprob"] == 0
    assert generate(server, "Oh, Hello", truncate=5) == generate(server, "Ah. Hello", truncate=5)


def test_generate_stream_joins_to_the_whole(server):
    body = {
        "inputs": "Hello",
        "parameters": {"max_new_tokens": 60, "do_sample": True, "seed": 3, "details": True},
    }
    whole, stream = server.ok(GENERATE, body), Stream(server.send("/generate_stream", body))
    *others, last = events = stream.all()
    assert not stream.done
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    assert {(event["generated_text"], event["details"]) for event in others} == {(None, None)}
    joined = "".join(event["token"]["text"] for event in events if not event["token"]["special"])
    assert joined == last["generated_text"] == whole["generated_text"]
    assert (last["details"]["seed"], last["details"]["input_length"]) == (3, 6)


@pytest.mark.parametrize("seed", range(5))
def test_streamed_random_bytes_read_as_the_tokenizer_decodes_them(server, tokenizer, seed):
    fields = {"temperature": 5, "seed": seed}
    whole, stream = server.complete("Hello", 300, **fields), server.stream("Hello", 300, **fields)
    assert whole["text"] == tokenizer.decode(whole["token_ids"], skip_special_tokens=True)
    assert "".join(choice["text"] for (choice,) in stream.choices()) == whole["text"]
    assert stream.done


def test_stop_strings(server, tokenizer):
    letters = {str(token): 100 for token in tokenizer.encode("abc", add_special_tokens=False)}
    fields = {"temperature": 5, "seed": 1, "logit_bias": letters}
    text = server.complete("Hello", 40, **fields)["text"]
    stop = text[20:24]
    stopped = server.complete("Hello", 40, stop=["abcx", stop], **fields)
    assert (stopped["text"], stopped["finish_reason"]) == (text[: text.index(stop)], "stop")
    assert len(stopped["token_ids"]) == text.index(stop) + 4
    held_back = server.stream("Hello", 40, stop=text[-3:] + "x", **fields).choices()
    assert "".join(choice["text"] for (choice,) in held_back) == text
    kept = generate(server, max_new_tokens=40, stop=[stop], **fields)
    assert (kept["generated_text"], kept["details"]["finish_reason"]) == (
        stopped["text"] + stop,
        "stop_sequence",
    )


def test_line_separators_are_escaped_in_events(server):
    reply = server.request(COMPLETIONS, completion("a\u2028b\u2029c\x85", 0, echo=True, stream=True))
    assert (
        json.loads(reply.text.splitlines()[0].removeprefix("data: "))["choices"][0]["text"]
        == "a\u2028b\u2029c\x85"
    )


def test_the_end_token_ends_an_answer_unless_ignored(server):
    forced = {"logit_bias": {str(END): 100}}
    ended = server.complete("Hello", 5, ignore_eos=False, **forced)
    assert (ended["token_ids"], ended["text"], ended["finish_reason"]) == ([END], "", "stop")
    assert ended["logprobs"]["token_logprobs"][0] < -1, "it is the model's own, before the bias"
    assert server.complete("Hello", 5, **forced)["token_ids"] == [END] * 5
    assert generate(server, **forced)["details"]["finish_reason"] == "eos_token"


def test_echo_and_several_prompts(server, tokenizer):
    prompts = ["Hé!", tokenizer.encode("Hello")]
    reply = server.ok(COMPLETIONS, completion(prompts, 3, echo=True, logprobs=2))
    assert (
        reply["usage"] == {"prompt_tokens": 11, "completion_tokens": 6, "total_tokens": 17} | NOTHING_CACHED
    )
    alone = [
        server.complete(prompt, 3, echo=True, logprobs=2) | {"index": at} for at, prompt in enumerate(prompts)
    ]
    assert reply["choices"] == alone
    scored = server.complete("Hé!", 0, echo=True)
    assert (scored["text"], scored["token_ids"], scored["finish_reason"]) == ("Hé!", [], "length")
    assert scored["logprobs"]["tokens"] == ["<s>", "H", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert scored["logprobs"]["text_offset"] == [0, 0, 1, 1, 2]
    assert scored["logprobs"]["top_logprobs"][0] is None
    events = server.stream(prompts, 3, stream_options={"include_usage": True}).all()
    assert (events[-1]["choices"], events[-1]["usage"]) == ([], reply["usage"])
    assert sorted(event["choices"][0]["index"] for event in events[:-1]) == [0, 0, 0, 1, 1, 1]


def test_n_makes_independent_answers_that_a_seed_repeats(server):
    body = completion(["Hello", "Bye"], 12, n=3, temperature=1, seed=5)
    whole = server.ok(COMPLETIONS, body)
    ids = [choice["token_ids"] for choice in whole["choices"]]
    assert [choice["index"] for choice in whole["choices"]] == list(range(6))
    assert len(set(map(tuple, ids))) == 6
    assert [ids[0], ids[3]] == [
        server.complete(text, 12, temperature=1, seed=5)["token_ids"] for text in body["prompt"]
    ]
    assert (
        whole["usage"] == {"prompt_tokens": 10, "completion_tokens": 72, "total_tokens": 82} | NOTHING_CACHED
    )
    streamed, events = [[] for _ in ids], Stream(server.send(COMPLETIONS, body | {"stream": True})).all()
    for event in events:
        (choice,) = event["choices"]
        streamed[choice["index"]] += choice["token_ids"]
    assert streamed == ids
    assert (events[0]["usage"], events[-1]["usage"]) == (None, whole["usage"])


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    seed=st.integers(0, 999),
    length=st.integers(1, 40),
    start=st.integers(0, 20),
    width=st.integers(1, 4),
    tail=st.sampled_from(["", "", "é", "\ufffd"]),
)
def test_any_stop_string_and_any_cut_stream_as_the_whole(server, tokenizer, seed, length, start, width, tail):
    """Each token is one byte of these characters, so an answer is full of broken ones and may end in one."""
    bytes_of = {str(token): 100 for token in tokenizer.encode("aé日", add_special_tokens=False)}
    fields = {"temperature": 20, "seed": seed, "logit_bias": bytes_of, "logprobs": None}
    text = tokenizer.decode(server.complete("Hi", length, **fields)["token_ids"])
    stop = text[start : start + width] + tail or "aa"
    whole = server.complete("Hi", length, stop=stop, **fields)
    chunks = [choice for (choice,) in server.stream("Hi", length, stop=stop, **fields).choices()]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"] == text.partition(stop)[0]
    assert chunks[-1]["finish_reason"] == whole["finish_reason"] == ("stop" if stop in text else "length")


def test_the_start_token_is_added_once(server):
    assert server.complete("<s>Hello", 3, logprobs=None) == server.complete("Hello", 3, logprobs=None)
    assert server.complete("<s>Hi", 0, echo=True)["logprobs"]["tokens"] == ["<s>", "H", "i"]
    assert server.complete([START, START], 0, echo=True)["logprobs"]["tokens"] == ["<s>", "<s>"]


def test_info_and_metrics(server, llama):
    info = server.ok("/info")
    assert (info["model_id"], info["max_input_tokens"], info["max_total_tokens"]) == (str(llama), 1500, 2000)
    assert [server.request(path).status for path in ("/live", "/health", "/nothing")] == [200, 200, 404]
    names = ("tgi_request_count", "tgi_request_success", "tgi_request_generated_tokens_sum")
    before = [server.metric(name) for name in names]
    server.complete("Hello", 7)
    assert [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [1, 1, 7]
    assert server.metric("shardline_kv_blocks") == server.status()["kv_blocks"]["total"]
    for method in ("prefill", "decode"):
        assert server.metric(f'tgi_batch_inference_count{{method="{method}"}}') > 0
