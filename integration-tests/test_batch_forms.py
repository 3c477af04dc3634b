"""The forms of input that `shardline generate` takes, and OpenAI's form of output."""

import json

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses

from harness import model_flags, run

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "any", "temperature": 0}


def generate(model, source, *flags):
    output = source.with_name("out.jsonl")
    ended = run("generate", *model_flags(model, "--input", source, "--output", output, *flags))
    assert ended.status == 0, ended.stderr
    return [json.loads(line) for line in output.read_text().splitlines()]


def write_batch(path, requests):
    lines = (
        {"custom_id": f"r{at}", "method": "POST", "url": url, "body": body}
        for at, (url, body) in enumerate(requests)
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_the_makers_own_types_parse_the_output_of_every_route(llama, tmp_path):
    routes = {
        "/v1/chat/completions": ({"messages": MESSAGES, "max_tokens": 4}, openai.types.chat.ChatCompletion),
        "/v1/completions": ({"prompt": "a", "max_tokens": 4}, openai.types.Completion),
        "/v1/responses": ({"input": "Hello", "max_output_tokens": 4}, openai.types.responses.Response),
        "/v1/messages": ({"messages": MESSAGES, "max_tokens": 4, "stream": True}, anthropic.types.Message),
    }
    requests = [(url, GREEDY | body) for url, (body, _) in routes.items()]
    requests += [
        ("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 4}}),
        ("/v1/moderations", {"input": "a"}),
    ]
    source = write_batch(tmp_path / "in.jsonl", requests)
    *records, tgi, refused = whole = generate(llama, source)
    assert [each["custom_id"] for each in whole] == [f"r{at}" for at in range(6)]
    for record, (_, kind) in zip(records, routes.values(), strict=True):
        assert record["id"].startswith("batch_req_") and record["error"] is None
        assert record["response"]["status_code"] == 200 and record["response"]["request_id"]
        kind.model_validate(record["response"]["body"])
    assert tgi["response"]["body"]["generated_text"] == records[1]["response"]["body"]["choices"][0]["text"]
    assert "`url` must be one of" in openai.types.BatchError.model_validate(refused["error"]).message
    assert refused["response"]["status_code"] == 400
    openai.types.ErrorObject.model_validate(refused["response"]["body"]["error"])

    output = tmp_path / "out.jsonl"
    output.write_bytes(output.read_bytes()[:-30])
    assert generate(llama, source)[:5] == whole[:5]


def test_embeddings_come_in_openais_form_too(llama, tmp_path):
    source = write_batch(tmp_path / "in.jsonl", [("/v1/embeddings", {"model": "any", "input": ["a", "b"]})])
    (record,) = generate(llama, source, "--pooling", "mean")
    assert len(openai.types.CreateEmbeddingResponse.model_validate(record["response"]["body"]).data) == 2


def test_plain_prompts_and_an_array_are_answered_as_their_requests_would_be(llama, tiny_server, tmp_path):
    (tmp_path / "in.txt").write_bytes('\ufeffSay "hi"\r\n\r\n{Grüße}\r\n'.encode())
    records = generate(llama, tmp_path / "in.txt", "--fields", '{"max_tokens": 5, "temperature": 0}')
    expected = [
        tiny_server.complete(prompt, 5, ignore_eos=False)["text"] for prompt in ('Say "hi"', "{Grüße}")
    ]
    assert [(each["line"], each["choices"][0]["text"]) for each in records] == list(
        zip((1, 3), expected, strict=True)
    )

    (tmp_path / "out.jsonl").unlink()
    (tmp_path / "in.json").write_text(json.dumps(["Hello"], indent=2))
    (record,) = generate(
        llama, tmp_path / "in.json", "--chat", "--fields", '{"max_tokens": 5, "temperature": 0}'
    )
    chat = tiny_server.ok("/v1/chat/completions", GREEDY | {"messages": MESSAGES, "max_tokens": 5})
    assert record["choices"] == chat["choices"]
