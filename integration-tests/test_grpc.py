"""`shardline.v1.Inference`, through our own clients and through grpcurl."""

import asyncio
import json
import math
import re
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import outside_tools
from harness import Server, injecting, wait_until
from shardline.client import AsyncClient, Client, FinishReason, ShardlineError
from tiny_models import END, Reference, tokenizer_of

SERVICE = "shardline.v1.Inference"
Code, Health = grpc.StatusCode, health_pb2.HealthCheckResponse


@pytest.fixture
def client(tiny_server):
    with Client(tiny_server.grpc_target) as client:
        yield client


def code_of(call, *arguments: object, **options: object) -> grpc.StatusCode:
    with pytest.raises(ShardlineError) as raised:
        call(*arguments, **options)
    return raised.value.code


def test_generate_is_greedy_and_matches_transformers(client, llama):
    tokenizer, reference = tokenizer_of(llama), Reference(llama)
    prompt = tokenizer.encode("Hello")
    reply, ids = client.generate("Hello", max_new_tokens=12, top_logprobs=2), reference.greedy(prompt, 12)
    assert [token.id for token in reply.tokens] == [token.top_ids[0] for token in reply.tokens] == ids
    assert [token.logprob for token in reply.tokens] == pytest.approx(
        reference.logprobs(prompt + ids)[-12:].tolist(), abs=1e-3
    )
    assert reply.text == tokenizer.decode(ids, skip_special_tokens=True)
    assert (reply.finish_reason, reply.prompt_tokens, reply.generated_tokens) == (
        FinishReason.FINISH_REASON_LENGTH,
        6,
        12,
    )
    assert not reply.HasField("seed")
    assert client.generate(prompt, max_new_tokens=12, top_logprobs=2) == reply


def test_a_stream_joins_to_the_whole_and_the_seed_repeats_it(client, tiny_server):
    messages = [{"role": "user", "content": "Hi"}]
    whole = client.generate(messages, max_new_tokens=30, top_p=0.5)
    pieces = list(client.stream(messages, max_new_tokens=30, top_p=0.5, seed=whole.seed))
    assert [token for piece in pieces for token in piece.tokens] == list(whole.tokens)
    assert [piece.finish_reason for piece in pieces] == [0] * (len(pieces) - 1) + [whole.finish_reason]
    over_http = tiny_server.ok(
        "/v1/chat/completions", {"messages": messages, "max_tokens": 30, "top_p": 0.5, "seed": whole.seed}
    )
    assert (
        "".join(piece.text for piece in pieces) == whole.text == over_http["choices"][0]["message"]["content"]
    )


def test_stops_grammars_tokenize_and_info(client, llama):
    stopped = client.generate("Hi", logit_bias={70: 100}, stop="ggg")
    assert (stopped.text, stopped.finish_reason) == ("", FinishReason.FINISH_REASON_STOP_STRING)
    assert client.generate("Hi", logit_bias={END: 100}).finish_reason == FinishReason.FINISH_REASON_END_TOKEN
    assert re.fullmatch(r"\d{4}", client.generate("Hi", regex="[0-9]{4}").text)
    assert json.loads(client.generate("Hi", json_schema={"const": {"a": 1}}).text) == {"a": 1}
    tokens = client.tokenize("aé", skip_special_tokens=True)
    assert list(tokens.ids) == tokenizer_of(llama).encode("aé", add_special_tokens=False)
    assert [(span.start, span.stop) for span in tokens.spans] == [(0, 1), (1, 3), (1, 3)]
    assert (client.info().model_id, client.info().max_total_tokens) == (str(llama), 2000)


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ("", {}, "prompt"),
        ([10**6], {}, "prompt_ids"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"json_schema": "{"}, "json_schema"),
        *[("a", {field: math.nan}, field) for field in ("temperature", "top_p", "frequency_penalty")],
        ("a", {"logit_bias": {1: math.inf}}, "logit_bias"),
    ],
)
def test_a_bad_field_is_named(client, prompt, options, field):
    for call in (client.generate, lambda *given, **named: list(client.stream(*given, **named))):
        with pytest.raises(ShardlineError, match=f"INVALID_ARGUMENT: .*`{field}`"):
            call(prompt, **options)


def test_a_deadline_or_a_closed_stream_frees_the_sequence(client, tiny_server):
    finished = tiny_server.metric("tgi_request_success")
    with tiny_server.held():
        assert code_of(client.generate, "Hi", timeout=0.1) == Code.DEADLINE_EXCEEDED
        assert code_of(list, client.stream("Hi", timeout=0.1)) == Code.DEADLINE_EXCEEDED
        wait_until(lambda: tiny_server.open_generations() == 0)
    assert tiny_server.metric("tgi_request_success") == finished
    stream = client.stream("Hi", ignore_eos=True)
    next(stream)
    with tiny_server.held():
        stream.close()
        wait_until(lambda: tiny_server.open_generations() == 0)
    wait_until(lambda: tiny_server.status()["kv_blocks"]["in_use"] == 0)
    assert code_of(client.generate, "x" * 100_001) == Code.OUT_OF_RANGE


def test_the_async_client_agrees_and_cancels_with_its_task(client, tiny_server):
    async def main() -> None:
        async with AsyncClient(tiny_server.grpc_target) as other:
            whole = await other.generate("Hi", max_new_tokens=9)
            assert whole == client.generate("Hi", max_new_tokens=9)
            assert "".join([piece.text async for piece in other.stream("Hi", max_new_tokens=9)]) == whole.text
            assert (await other.info(), await other.tokenize("Hi")) == (client.info(), client.tokenize("Hi"))
            with pytest.raises(ShardlineError, match="`top_k`"):
                await anext(other.stream("Hi", top_k=0))
            with tiny_server.held():
                task = asyncio.create_task(other.generate("Hi"))
                await asyncio.to_thread(wait_until, lambda: tiny_server.open_generations() == 1)
                task.cancel()
                await asyncio.to_thread(wait_until, lambda: tiny_server.open_generations() == 0)

    asyncio.run(main())


def test_the_client_imports_no_torch():
    loaded = subprocess.check_output(
        [sys.executable, "-c", "import sys, shardline.client; print(*sys.modules)"], text=True
    )
    assert not {"torch", "transformers", "numpy"} & set(loaded.split())


def test_health_reflection_the_key_and_overload_through_a_servers_life(llama, tmp_path):
    (gate := tmp_path / "gate").touch()
    flags = ["--grpc-port", 0, "--api-key", "sesame", "--max-concurrent-requests", 1]
    with (
        Server(llama, *flags, env=injecting(load_waits_while=gate), ready=False) as server,
        grpc.insecure_channel(server.grpc_target) as channel,
        Client(server.grpc_target, "sesame") as client,
    ):
        health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service=SERVICE))
        assert (next(health).status, code_of(client.generate, "Hi")) == (Health.NOT_SERVING, Code.UNAVAILABLE)
        gate.unlink()
        assert next(health).status == Health.SERVING
        described = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(SERVICE)
        assert [call.name for call in described.service[0].method] == [
            "Generate",
            "GenerateStream",
            "Tokenize",
            "Info",
        ]
        for key in (None, "Sesame"):
            with Client(server.grpc_target, key) as stranger:
                assert code_of(stranger.info) == code_of(stranger.generate, "Hi") == Code.UNAUTHENTICATED
        with server.held():
            headers = {"Content-Type": "application/json", "Authorization": "Bearer sesame"}
            waiting = server.send("/generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}, headers)
            wait_until(server.open_generations)
            assert code_of(client.generate, "Hi") == Code.RESOURCE_EXHAUSTED
            server.process.terminate()
            assert next(health).status == Health.NOT_SERVING
        assert waiting.getresponse().status == 200


@pytest.mark.slow
def test_grpcurl(llama):
    def call(method: str, request: dict | None = None, *flags: str) -> subprocess.CompletedProcess:
        data = ["-d", json.dumps(request)] if request is not None else []
        command = [
            outside_tools.conda_program("grpcurl"),
            "-plaintext",
            *data,
            *flags,
            server.grpc_target,
            *method.split(),
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=180)

    key, request = ("-H", "authorization: Bearer sesame"), {"prompt": "Hello", "max_new_tokens": 12}
    with Server(llama, "--grpc-port", 0, "--api-key", "sesame") as server:
        assert {SERVICE, "grpc.health.v1.Health"} <= set(call("list").stdout.split())
        assert "One response for each token" in call(f"describe {SERVICE}").stdout
        assert json.loads(call("grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}
        assert json.loads(call(f"{SERVICE}/Info", {}, *key).stdout)["shards"] == 1
        prompt = json.loads(call(f"{SERVICE}/Tokenize", {"text": "Hello"}, *key).stdout)["ids"]
        whole = json.loads(call(f"{SERVICE}/Generate", request, *key).stdout)
        assert [token["id"] for token in whole["tokens"]] == Reference(llama).greedy(prompt, 12)
        streamed = json.loads(
            "[" + call(f"{SERVICE}/GenerateStream", request, *key).stdout.replace("}\n{", "},{") + "]"
        )
        assert "".join(piece.get("text", "") for piece in streamed) == whole["text"]
        for method in (f"{SERVICE}/Generate", f"{SERVICE}/GenerateStream"):
            assert "Code: Unauthenticated" in call(method, request).stderr
            assert "Code: InvalidArgument" in call(method, request | {"top_p": 2}, *key).stderr
            with server.held():
                assert "Code: DeadlineExceeded" in call(method, request, *key, "-max-time", "2").stderr
