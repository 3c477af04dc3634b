"""Seeded requests at and near each of the default limits, on every route."""

import json
import random
from dataclasses import dataclass
from functools import cache

from shardline.proto import inference_pb2

PAYLOAD, VALUES, GRAMMAR, DEPTH = 32 << 20, 1 << 20, 1 << 20, 127
CHOICES, TOP, STOPS, STOP_BYTES, TOOLS, PROMPTS = 128, 32, 256, 1024, 2048, 2048
CHAT, COMPLETIONS, RESPONSES, MESSAGES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
CONVERSATION_ROUTES = [CHAT, RESPONSES, MESSAGES, "/v1/messages/count_tokens", "/chat_tokenize"]
TGI_ROUTES = ["/", "/generate", "/generate_stream", "/invocations", "/tokenize"]
GRPC_CALLS = ["Generate", "GenerateStream"]
# Prose, a token for every byte, one endless word, and what a template or JSON has to escape.
FILLERS = ["the old keeper counted ships ", "a,", "a", "<", "日本語。", '\x01"']


@dataclass(frozen=True)
class Heavy:
    kind: str
    # A path, or the name of a gRPC call.
    route: str
    body: bytes


@cache
def text(filler, size):
    """It has about so many bytes as JSON."""
    return filler * max(1, size // len(json.dumps(filler, ensure_ascii=False)[1:-1].encode()))


def tool(index, schema):
    return {"name": f"tool_{index}", "description": "Does it", "parameters": schema}


def wide_schema(size):
    return {
        "type": "object",
        "properties": {f"p{index}": {"type": "integer"} for index in range(size // 30 + 1)},
    }


def conversation(route, messages, tools=(), **fields):
    if route == RESPONSES:
        tools = [each | {"type": "function"} for each in tools]
        return {"input": messages, "tools": tools, "max_output_tokens": 4} | fields
    if route.startswith(MESSAGES):
        tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in tools]
    else:
        tools = [{"type": "function", "function": each} for each in tools]
    return {"messages": messages, "tools": tools, "max_tokens": 4} | fields


def with_prompt(route, prompt):
    if route in GRPC_CALLS:
        return inference_pb2.GenerateRequest(prompt=prompt, max_new_tokens=4)
    if route in TGI_ROUTES:
        return {"inputs": prompt, "parameters": {"max_new_tokens": 4}}
    if route == COMPLETIONS:
        return {"prompt": prompt, "max_tokens": 4}
    return conversation(route, [{"role": "user", "content": prompt}])


class Builder:
    """Each public method builds one kind of request."""

    def __init__(self, seed, context, vocabulary):
        self._random, self._context, self._vocabulary = random.Random(seed), context, vocabulary

    def _near(self, limit):
        """At the limit, just over it, or smaller, since a tight budget sets a lower limit of its own."""
        smaller = int(limit / 2 ** self._random.uniform(0, 9))
        return max(1, self._random.choice([limit, limit + 1, smaller, smaller, smaller, smaller]))

    def _route(self, *routes):
        return self._random.choice(routes)

    def _ids(self, count):
        return self._random.choices(range(min(256, self._vocabulary)), k=count)

    def long_text(self):
        route = self._route(COMPLETIONS, *CONVERSATION_ROUTES, *TGI_ROUTES, *GRPC_CALLS)
        size = self._near(self._random.choice([PAYLOAD - 200, self._context]))
        return route, with_prompt(route, text(self._random.choice(FILLERS), size))

    def truncated_text(self):
        parameters = {"truncate": 50, "max_new_tokens": 4, "return_full_text": True}
        return "/generate", {"inputs": text(FILLERS[0], self._near(1 << 18)), "parameters": parameters}

    def token_ids(self):
        ids = [5] * self._near(self._random.choice([VALUES, self._context - 1]))
        if self._random.random() < 0.3:
            return "Generate", inference_pb2.GenerateRequest(prompt_ids=ids, max_new_tokens=1)
        return COMPLETIONS, {"prompt": ids, "max_tokens": 1}

    def many_values(self):
        value = self._random.choice([0, "", [], [0], {"a": 0}])
        return CHAT, with_prompt(CHAT, "Hi") | {
            "chat_template_kwargs": {"a": [value] * self._near(VALUES // 2)}
        }

    def many_messages(self):
        route, count = self._route(*CONVERSATION_ROUTES, "Generate"), self._near(VALUES // 8)
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}] * count
        if route in GRPC_CALLS:
            return route, inference_pb2.GenerateRequest(messages=messages[:-1], max_new_tokens=4)
        return route, conversation(route, messages[:-1])

    def arguments_as_text(self):
        function = {"name": "f", "arguments": json.dumps({"a": [[0]] * self._near(VALUES // 2)})}
        called = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
        result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
        return CHAT, conversation(CHAT, [{"role": "user", "content": "Hi"}, called, result])

    def many_tools(self):
        route = self._route(*CONVERSATION_ROUTES)
        tools = [tool(index, wide_schema(60)) for index in range(self._near(TOOLS))]
        return route, conversation(
            route, [{"role": "user", "content": "Hi"}], tools, stream=route == RESPONSES
        )

    def deep_schema(self):
        schema = {"type": "integer"}
        for _ in range(self._near(DEPTH - 4)):
            schema = {"type": "array", "items": schema}
        return COMPLETIONS, with_prompt(COMPLETIONS, "Hi") | {
            "response_format": {"type": "json", "value": schema}
        }

    def large_schema(self):
        schema = wide_schema(self._near(GRAMMAR))
        if self._random.random() < 0.3:
            return "Generate", inference_pb2.GenerateRequest(
                prompt="Hi", max_new_tokens=4, json_schema=json.dumps(schema)
            )
        return CHAT, with_prompt(CHAT, "Hi") | {"response_format": {"type": "json", "value": schema}}

    def large_regex(self):
        pattern = text(self._random.choice(["a?", "(a|b)", "[a-z]"]), self._near(GRAMMAR))
        return "/generate", {
            "inputs": "Hi",
            "parameters": {"max_new_tokens": 4, "grammar": {"type": "regex", "value": pattern}},
        }

    def many_answers(self):
        bias = dict.fromkeys(map(str, range(self._near(self._vocabulary))), 1)
        fields = {"n": self._near(CHOICES), "logit_bias": bias, "stream": self._random.random() < 0.5}
        return COMPLETIONS, {"prompt": self._ids(self._near(self._context - 5)), "max_tokens": 4} | fields

    def many_prompts(self):
        return COMPLETIONS, {"prompt": ["Hi"] * self._near(PROMPTS), "max_tokens": 4}

    def scored_prompt(self):
        fields = {
            "n": self._near(CHOICES),
            "logprobs": self._near(TOP),
            "stream": self._random.random() < 0.5,
        }
        return COMPLETIONS, {
            "prompt": self._ids(self._near(self._context - 5)),
            "echo": True,
            "max_tokens": 1,
        } | fields

    def long_listing(self):
        length, top = self._near(self._context - 100), self._near(TOP)
        if self._random.random() < 0.5:
            fields = {"logprobs": True, "top_logprobs": top, "max_tokens": length, "ignore_eos": True}
            return CHAT, with_prompt(CHAT, "Hi") | fields
        parameters = {
            "details": True,
            "top_n_tokens": top,
            "max_new_tokens": length,
            "best_of": 2,
            "do_sample": True,
        }
        return "/generate", {"inputs": "Hi", "parameters": parameters}

    def many_stops(self):
        stops = [f"{index:a>{self._near(STOP_BYTES)}}" for index in range(self._near(STOPS))]
        return COMPLETIONS, {"prompt": "Hi", "max_tokens": 8, "stop": stops, "n": self._near(CHOICES)}


KINDS = [name for name in vars(Builder) if not name.startswith("_")]


def requests(seed, count, context, vocabulary):
    builder, built = Builder(seed, context, vocabulary), []
    for index in range(count):
        kind = KINDS[index % len(KINDS)]
        route, body = getattr(builder, kind)()
        if route in GRPC_CALLS:
            built.append(Heavy(kind, route, body.SerializeToString()))
        else:
            built.append(
                Heavy(kind, route, json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode())
            )
    return built
