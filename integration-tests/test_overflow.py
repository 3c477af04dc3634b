"""A request that does not fit the context is refused in the words that make a client shorten it."""

import re

import pytest

from harness import Stream
from outside_tools import SCRIPTS, frameworks_python, succeed

# The server takes prompts of 1,500 tokens, and 2,000 in all. Each character is a token.
OVER, NEARLY = ([{"role": "user", "content": "~" * length}] for length in (3000, 1200))


@pytest.mark.parametrize("messages", [OVER, NEARLY], ids=["over", "nearly"])
@pytest.mark.parametrize(
    "route", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/invocations"]
)
def test_openais_routes_give_its_status_code_and_words(tiny_server, route, messages):
    prompts = {"/v1/completions": {"prompt": messages[0]["content"]}, "/v1/responses": {"input": messages}}
    reply = tiny_server.request(route, prompts.get(route, {"messages": messages}) | {"max_tokens": 32000})
    assert (reply.status, reply.json["error"]["code"]) == (400, "context_length_exceeded")
    assert reply.json["error"]["message"].startswith("This model's maximum context length is")


def test_another_error_has_no_code(tiny_server):
    reply = tiny_server.request("/v1/responses", {"input": "Hi", "top_p": 7, "stream": True})
    assert (reply.status, reply.json["error"]["code"]) == (400, None)


@pytest.mark.parametrize("messages", [OVER, NEARLY], ids=["over", "nearly"])
def test_a_streamed_response_fails_with_the_code(tiny_server, messages):
    body = {"input": messages, "max_output_tokens": 32000, "stream": True}
    *_, last = Stream(tiny_server.send("/v1/responses", body)).all()
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_messages_has_anthropics_words(tiny_server):
    def refusal(messages):
        reply = tiny_server.request("/v1/messages", {"messages": messages, "max_tokens": 32000})
        assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")
        return reply.json["error"]["message"]

    assert re.fullmatch(r"prompt is too long: 30\d\d tokens > 1500 maximum", refusal(OVER))
    both = r"prompt is too long: (12\d\d) tokens > 976 maximum; "
    both += r"input length and `max_tokens` exceed context limit: \1 \+ 32000 > 2000"
    assert re.fullmatch(both, refusal(NEARLY))


def test_tgis_routes_keep_its_status(tiny_server):
    reply = tiny_server.request("/generate", {"inputs": "~" * 3000})
    assert (reply.status, reply.json["error_type"]) == (422, "validation")


@pytest.mark.slow
def test_litellm_and_langchain_raise_their_own_overflow_errors(tiny_server):
    succeed(frameworks_python(), SCRIPTS / "overflow.py", tiny_server.url)
