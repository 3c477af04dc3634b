"""The API keys, what callers learn of each other, other sites' pages, and
clients that are too big, too slow or no longer listening."""

import http.client
import json
import socket
from contextlib import closing
from pathlib import Path

import grpc
import pytest

from harness import PATIENCE, Server, completion, injecting, model_flags, run, wait_until
from shardline.client import Client
from shardline.proto import inference_pb2, inference_pb2_grpc

KEY, ORIGIN, SECRET = "-Open-Sesame", "https://app.example", "my private words"
SECOND_KEY = "another, with a comma"
JSON = {"Content-Type": "application/json"}
KEYED = JSON | {"Authorization": f"Bearer {KEY}"}
ANY_ROUTE = {
    "inputs": SECRET,
    "prompt": SECRET,
    "messages": [{"role": "user", "content": SECRET}],
    "max_tokens": 2,
    "parameters": {"max_new_tokens": 2},
}
POSTS = [
    "/",
    "/generate",
    "/generate_stream",
    "/invocations",
    "/tokenize",
    "/chat_tokenize",
    "/v1/completions",
    "/v1/chat/completions",
]


@pytest.fixture(scope="module")
def server(llama):
    flags = [
        "--cors-allow-origin",
        ORIGIN.upper() + "/",
        "--client-timeout",
        1.5,
        "--max-grammar-bytes",
        500,
        "--grpc-port",
        0,
    ]
    limits = [
        "--max-concurrent-requests",
        16,
        "--validation-workers",
        1,
        "--payload-limit",
        3_000_000,
        "--max-top-n-tokens",
        250,
    ]
    with Server(
        llama, *flags, *limits, env={"API_KEY": f"{KEY}\n{SECOND_KEY}\n", "LOG_LEVEL": "trace"}
    ) as server:
        yield server
        assert server.status()["restarts"] == 0


def connect(port: int, sent: bytes = b"") -> socket.socket:
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", port))
    connection.sendall(sent)
    return connection


def head(route: str, length: int) -> bytes:
    fields = "".join(f"{name}: {value}\r\n" for name, value in (KEYED | {"Content-Length": length}).items())
    return f"POST {route} HTTP/1.1\r\nHost: test\r\n{fields}\r\n".encode()


def until_closed(connection: socket.socket) -> bytes:
    with connection, connection.makefile("rb") as received:
        return received.read()


@pytest.mark.parametrize("route", POSTS)
def test_the_key_is_needed_exactly(server, route):
    for given in (None, KEY, f"Bearer {KEY.lower()}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}"):
        reply = server.request(route, ANY_ROUTE, JSON | ({"Authorization": given} if given else {}))
        assert (reply.status, reply.json["error_type"], reply.headers["www-authenticate"]) == (
            401,
            "authentication",
            "Bearer",
        )
    assert server.request(route, ANY_ROUTE, JSON | {"Authorization": f"bearer {KEY}"}).status == 200


def test_probes_and_pages_need_no_key(server):
    routes = [
        "/",
        "/health",
        "/live",
        "/info",
        "/status",
        "/metrics",
        "/ui",
        "/docs/",
    ]
    assert {server.request(route).status for route in routes} == {200}
    assert server.ok("/api-doc/openapi.json")["paths"]["/generate"]["post"]["security"] == [{"api_key": []}]


def test_paths_and_process_ids_need_the_key(server, llama):
    pid = server.request("/status", headers=KEYED).json["shards"][0]["pid"]
    assert pid in server.descendants()
    assert server.status()["shards"][0]["pid"] is None
    for route in ("/info", "/v1/models", "/v1/models/a/b"):
        assert str(llama) in server.request(route, headers=KEYED).text
        assert str(llama) not in server.request(route, headers={"x-api-key": "wrong"}).text
    assert server.request("/v1/models").json["error"]["code"] == "invalid_api_key"


def test_the_reason_for_being_unready_needs_a_key_and_the_flag_may_be_repeated(llama, tmp_path):
    (gate := tmp_path / "gate").touch()
    keys = ["--api-key", KEY, "--api-key", SECOND_KEY]
    with Server(llama, *keys, env=injecting(load_waits_while=gate), ready=False) as server:
        for route in ("/health", "/info"):
            reply = server.request(route)
            assert (reply.status, reply.json["error"]) == (503, "starting: the reason needs the API key")
            for key in (KEY, SECOND_KEY):
                assert "API key" not in server.request(route, headers={"x-api-key": key}).json["error"]


@pytest.mark.parametrize("empty", ["", " \n"])
def test_an_empty_key_refuses_the_start(llama, empty):
    refused = run(*model_flags(llama), env={"API_KEY": empty})
    assert refused.status != 0 and "`API_KEY`" in refused.last_line


def cached_tokens(server: Server, prompt: str, headers=JSON, source="127.0.0.1", **fields) -> int:
    connection = http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE, source_address=(source, 0))
    with closing(connection):
        connection.request("POST", "/v1/completions", json.dumps(completion(prompt, 1, **fields)), headers)
        return json.load(connection.getresponse())["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_prefix_cache_is_kept_apart_by_key_and_by_salt(server):
    prompt, second = "My PIN is 4711, and my name is", JSON | {"x-api-key": SECOND_KEY}
    with Client(server.grpc_target, KEY) as client:
        client.generate(prompt, max_new_tokens=1)
        client.generate(prompt, max_new_tokens=1, cache_salt="gRPC's")
    assert cached_tokens(server, prompt, KEYED, cache_salt="gRPC's") == 16
    assert cached_tokens(server, prompt, second) == 0
    assert cached_tokens(server, prompt, JSON | {"x-api-key": KEY}, source="127.0.0.2") == 16
    assert [cached_tokens(server, prompt, KEYED, cache_salt=salt) for salt in "aab"] == [0, 16, 0]
    assert cached_tokens(server, prompt, second, cache_salt="a") == 0
    body = {"inputs": prompt, "parameters": {"max_new_tokens": 1, "cache_salt": "c"}}
    assert server.request("/generate", body, KEYED).status == 200
    assert cached_tokens(server, prompt, KEYED, cache_salt="c") == 16


def test_without_keys_the_prefix_cache_is_kept_apart_by_address(tiny_server):
    prompt, placeholder = "My PIN is 4711, and my name is", JSON | {"Authorization": "Bearer unused"}
    with Client(tiny_server.grpc_target) as client:
        client.generate(prompt, max_new_tokens=1)
    assert [cached_tokens(tiny_server, prompt, headers) for headers in (JSON, placeholder)] == [16, 0]
    for headers in (JSON, placeholder, JSON | {"X-Forwarded-For": "127.0.0.1"}):
        assert cached_tokens(tiny_server, prompt, headers, source="127.0.0.2") == 0


def test_a_keyless_loopback_server_refuses_another_sites_page(server, tiny_server):
    def page_of(asked: Server) -> dict[str, str]:
        return {"Host": f"other.example:{asked.port}", "Origin": f"http://other.example:{asked.port}"}

    body, page = {"inputs": "a"}, page_of(tiny_server)
    assert tiny_server.request("/tokenize", body, JSON | page).status == 403
    assert tiny_server.request("/status", headers={"Host": page["Host"]}).status == 403
    for proxied in ({"Host": "shardline"}, {"Host": "llm.example", "Origin": "https://llm.example"}):
        assert tiny_server.request("/tokenize", body, JSON | proxied).status == 200
    assert server.request("/tokenize", body, KEYED | page_of(server)).status == 200


def test_a_huge_body_is_refused_before_it_is_all_parsed_or_tokenized(server):
    ids = b'{"prompt": [' + b"1," * 1_100_000 + b"1]}"
    reply = server.request("/v1/completions", ids, KEYED)
    assert (reply.status, "--payload-limit" in reply.text) == (413, True)
    error = server.request("/v1/completions", {"prompt": "a," * 1_100_000}, KEYED).json["error"]
    assert (error["code"], "has about 2" in error["message"]) == ("context_length_exceeded", True)


def test_neither_the_key_nor_a_prompt_reaches_a_log_or_a_child(server):
    server.request("/generate", ANY_ROUTE | {"parameters": {"top_k": SECRET}}, KEYED)
    assert server.request("/v1/completions", completion(SECRET, 17), KEYED).status == 200
    server.wait_for_log("Generated 17 tokens")
    seen = [
        Path(f"/proc/{pid}/{part}").read_bytes()
        for pid in server.descendants()
        for part in ("cmdline", "environ")
    ]
    assert not any(KEY.encode() in each for each in seen)
    assert KEY not in server.log and SECRET not in server.log


def test_cors_is_off_unless_an_origin_is_named(server, tiny_server):
    def allowed(asked: Server, origin: str) -> str | None:
        return asked.request("/generate", {}, JSON | {"Origin": origin}).headers[
            "access-control-allow-origin"
        ]

    assert [
        allowed(server, ORIGIN),
        allowed(server, "https://other.example"),
        allowed(tiny_server, ORIGIN),
    ] == [ORIGIN, None, None]
    asking = f"Origin: {ORIGIN}\r\nAccess-Control-Request-Method: POST\r\n"
    asking += "Access-Control-Request-Headers: authorization"
    preflight = until_closed(connect(server.port, f"OPTIONS /generate HTTP/1.0\r\n{asking}\r\n\r\n".encode()))
    assert b" 200 OK" in preflight and b"access-control-allow-headers: authorization" in preflight


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"response_format": {"type": "json", "value": {"title": "x" * 500}}}, "--max-grammar-bytes"),
        ({"response_format": {"type": "regex", "value": "x" * 501}}, "--max-grammar-bytes"),
        ({"n": 129}, "--max-choices"),
        ({"n": 9, "prompt": ["a", "b"]}, "--max-concurrent-requests"),
    ],
)
def test_a_limit_names_its_flag(server, fields, flag):
    reply = server.request("/v1/completions", {"prompt": "Hi"} | fields, KEYED)
    assert (reply.status, flag in reply.json["error"]["message"]) == (422, True)


def test_stalled_connections_are_closed_and_an_announced_flood_is_refused(server):
    stalled = [
        connect(server.port, sent) for sent in (b"", b"POST /generate HT", head("/generate", 90) + b"{")
    ]
    silent = connect(int(server.grpc_target.partition(":")[2]))
    assert b" 413 " in until_closed(connect(server.port, head("/generate", 10**12)))
    assert server.request("/generate", ANY_ROUTE, KEYED).status == 200
    idle, in_headers, in_body = map(until_closed, stalled)
    assert (idle, in_headers) == (b"", b"")
    assert b" 408 " in in_body and b"--client-timeout" in in_body
    until_closed(silent)


def test_clients_that_stop_reading_stall_nobody_and_lose_their_place(server):
    before = server.metric(dropped := 'tgi_request_failure{err="dropped"}')
    body = json.dumps(completion("Hi", 1500, stream=True, logprobs=250)).encode()
    # Left to itself, gRPC widens its window and reads on for the caller.
    narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with (
        connect(server.port, head("/v1/completions", len(body)) + body),
        grpc.insecure_channel(server.grpc_target, narrow) as channel,
    ):
        request = inference_pb2.GenerateRequest(
            prompt="Hi", ignore_eos=True, top_logprobs=250, max_new_tokens=1500
        )
        unread = inference_pb2_grpc.InferenceStub(channel).GenerateStream(
            request, metadata=[("authorization", f"Bearer {KEY}")]
        )
        assert server.request("/generate", ANY_ROUTE, KEYED).status == 200
        wait_until(lambda: server.metric(dropped) == before + 2)
        with pytest.raises(grpc.RpcError, match="--client-timeout"):
            list(unread)
    wait_until(lambda: server.status()["kv_blocks"]["in_use"] == 0)


def test_huge_prompts_do_not_block_the_tokenizing_of_a_small_one(server):
    count, refusals = server.metric("tgi_request_count"), 'tgi_request_failure{err="validation"}'
    refused = server.metric(refusals)
    huge = [server.send("/generate", {"inputs": "word " * 100_000}, KEYED) for _ in range(4)]
    wait_until(lambda: server.metric(refusals) > refused)
    assert server.metric("tgi_request_count") == count + 4
    assert server.request("/tokenize", {"inputs": "Hi"}, KEYED).status == 200
    assert server.metric(refusals) < refused + 4, "it was answered while huge ones still waited"
    assert all(b"may have at most" in connection.getresponse().read() for connection in huge)
