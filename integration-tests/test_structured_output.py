"""Answers under a JSON Schema or a regular expression, judged by `jsonschema` and `re`."""

import json
import os
import re
import signal

import jsonschema
import pytest

from harness import SMOL, Server, Stream, completion, in_parallel
from tiny_models import END, tokenizer_of

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Describe a made-up town, briefly, as JSON."}]
TEXT, COUNT = {"type": "string"}, {"type": "integer"}


def closed(**properties: object) -> dict:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "boolean"},
    {"enum": ["red", 'say "hi"', "é日🙂", 3.5, None]},
    {"type": "integer", "minimum": -17, "maximum": 230},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 0.5},
    {"type": "string", "minLength": 3, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    closed(name=TEXT, founded=COUNT),
    closed(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    closed(**{"a \\ b\n": {"const": {"deep": [1, None]}}, "ключ": {"type": ["string", "null"]}}),
    closed(place=closed(north={"type": "boolean"}, region=closed(code={"enum": [1, 2]}))),
    {"type": "object", "properties": {"a": COUNT, "b": TEXT, "c": {"type": "null"}}, "required": ["b"]},
    {"type": "object", "additionalProperties": {"type": "boolean"}, "minProperties": 1, "maxProperties": 2},
    {
        "type": "array",
        "items": {"type": "integer", "minimum": 0, "maximum": 99},
        "minItems": 2,
        "maxItems": 4,
    },
    {
        "type": "array",
        "prefixItems": [{"type": "boolean"}, {"enum": ["x", "y"]}],
        "items": False,
        "minItems": 2,
    },
    {"anyOf": [closed(width=COUNT), {"type": "array", "items": TEXT, "maxItems": 1}]},
    {
        "oneOf": [
            closed(kind={"const": "cat"}, lives=COUNT),
            closed(kind={"const": "dog"}, good={"const": True}),
        ]
    },
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 60, "multipleOf": 7}]},
    {
        "$ref": "#/$defs/node",
        "$defs": {"node": closed(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})},
    },
]


def in_format(schema: object) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def count_valid(server: Server, **fields: object) -> int:
    """Samples 10 answers for each schema. Each is valid, or ended with `length`."""
    valid = 0
    for seed, schema in enumerate(SCHEMAS):
        body = {"messages": QUESTION, "n": 10, "seed": seed, "temperature": 1} | in_format(schema) | fields
        for choice in server.ok(CHAT, body)["choices"]:
            if choice["finish_reason"] != "length":
                answer = json.loads(choice["message"]["content"])
                jsonschema.validate(answer, schema, format_checker=jsonschema.FormatChecker())
                valid += 1
    print(f"{valid} of {10 * len(SCHEMAS)} answers are valid, and the others ended with `length`")
    return valid


def test_200_random_answers_are_valid(tiny_server, llama):
    closers = dict.fromkeys(map(str, [*tokenizer_of(llama).encode('"]}', add_special_tokens=False), END]), 3)
    assert count_valid(tiny_server, max_tokens=300, logit_bias=closers) > 180


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"enum": ["a", "b", "é"]}, "uniqueItems": True, "minItems": 3},
        {"oneOf": [{"type": "integer", "minimum": 0, "maximum": 9}, {"enum": [1, 2, 3, 20]}]},
        {"type": "string", "pattern": r"^(?!\.)(?!.*\.\.)[a.]{2,6}\b$", "format": "file-path"},
        {"type": "integer", "minimum": 2**63 - 9, "maximum": 2**63 - 1, "not": {"const": 2**63 - 5}},
        {"type": "object", "properties": {f"p{at}": {"const": at} for at in range(700)}, "maxProperties": 1},
    ],
    ids=["uniqueItems", "oneOf", "look-ahead", "int64", "wide"],
)
def test_keywords_that_generated_schemas_have_are_enforced(tiny_server, schema):
    body = {"messages": QUESTION, "n": 8, "seed": 1, "temperature": 1, "max_tokens": 200} | in_format(schema)
    for choice in tiny_server.ok(CHAT, body)["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


@pytest.mark.slow
@pytest.mark.hub
def test_200_answers_of_a_real_model_are_valid():
    with Server(SMOL) as server:
        assert count_valid(server, max_tokens=80) > 150


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": SCHEMAS[11]},
        {"type": "json_object", "value": json.dumps(SCHEMAS[11])},
        {"type": "json_schema", "value": {"name": "place", "schema": SCHEMAS[11]}},
    ],
)
def test_tgis_forms_work_on_every_route(tiny_server, grammar):
    generated = tiny_server.ok("/generate", {"inputs": "Hi", "parameters": {"grammar": grammar}})[
        "generated_text"
    ]
    assert tiny_server.complete("Hi", 200, ignore_eos=False, response_format=grammar)["text"] == generated
    (choice,) = tiny_server.ok(CHAT, {"messages": QUESTION, "response_format": grammar})["choices"]
    for answer in (generated, choice["message"]["content"]):
        jsonschema.validate(json.loads(answer), SCHEMAS[11])


def test_a_regular_expression_holds_and_spares_its_neighbours(tiny_server):
    pattern, alone = r" (é|日本){2,3}-\d{2}", tiny_server.stream("Hello", 60).choices()
    fields = {"ignore_eos": False, "temperature": 2, "response_format": {"type": "regex", "value": pattern}}
    with tiny_server.held():
        guided, free = (
            [tiny_server.stream("Hi", 60, seed=seed, **fields) for seed in range(6)],
            tiny_server.stream("Hello", 60),
        )
    assert free.choices() == alone
    for stream in guided:
        assert re.fullmatch(pattern, "".join(choice["text"] for (choice,) in stream.choices()))


def test_a_model_that_loves_white_space_still_ends(tiny_server, llama):
    spaces = dict.fromkeys(map(str, tokenizer_of(llama).encode(" \n\t\r", add_special_tokens=False)), 100)
    spaces[str(tokenizer_of(llama).convert_tokens_to_ids("}"))] = 50
    body = {
        "messages": QUESTION,
        "logit_bias": spaces,
        "response_format": {"type": "json_object"},
        "temperature": 0,
    }
    (choice,) = tiny_server.ok(CHAT, body)["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == ({}, "stop")


def chain(length: int) -> dict:
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): False}}


@pytest.mark.parametrize(
    "fields",
    [
        *map(
            in_format, [{"type": "town"}, [1], False, {"$ref": "other.json"}, {"pattern": "("}, chain(2500)]
        ),
        in_format({"type": "integer", "minimum": 2, "maximum": 1}),
        *({"response_format": {"type": "regex", "value": value}} for value in ("(", r"(a)\1", "(" * 9000, 5)),
        {"response_format": {"type": "json_object"}, "ignore_eos": True},
    ],
    ids=lambda fields: json.dumps(fields)[-40:],
)
def test_a_grammar_that_cannot_be_kept_is_refused_before_admission(tiny_server, fields):
    reply = tiny_server.request(CHAT, {"messages": QUESTION, "stream": True} | fields)
    assert (reply.status, "`response_format`" in reply.json["error"]["message"]) == (422, True)
    assert len(reply.text) < 1000


def test_a_shard_killed_in_the_middle_of_json_or_of_two_choices_changes_nothing(llama):
    def begin() -> list[Stream]:
        with server.held():
            return [Stream(server.send("/v1/completions", body | {"stream": True})) for body in bodies]

    def answers(stream: Stream) -> list[list[dict]]:
        choices = [choice for (choice,) in stream.choices()]
        return [[choice for choice in choices if choice["index"] == index] for index in (0, 1)]

    schema = {"type": "array", "items": SCHEMAS[11], "minItems": 6, "maxItems": 6}
    sampled = completion("Hi", 3000, temperature=1, seed=3, n=2)
    bodies = [sampled | in_format(schema) | {"ignore_eos": False}, sampled | {"max_tokens": 600}]
    with Server(llama) as server:
        undisturbed, victim = in_parallel(answers, begin()), server.shard_pid(0)
        streams = begin()
        streams[0].read(20)
        os.kill(victim, signal.SIGKILL)
        assert in_parallel(answers, streams) == undisturbed
        assert server.status()["restarts"] == 1
        lost = (f'tgi_batch_inference_failure{{method="{method}"}}' for method in ("prefill", "decode"))
        assert sum(map(server.metric, lost)) > 0
    for chunks in undisturbed[0]:
        jsonschema.validate(json.loads("".join(chunk["text"] for chunk in chunks)), schema)
