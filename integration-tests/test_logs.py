"""A log that nobody reads stops nothing, and a request that goes wrong leaves one line."""

import json
import os
import pty
import re
import socket
import subprocess
import termios
from contextlib import closing, contextmanager, suppress

import grpc
import pytest

from harness import (
    BINARY,
    PATIENCE,
    Client,
    Server,
    completion,
    environment,
    free_port,
    injecting,
    model_flags,
    wait_until,
)
from shardline.proto import inference_pb2, inference_pb2_grpc

PRIVATE = "private\nERROR forged\u2028"
FAILING_TOKEN = 200


@contextmanager
def serving_with_stderr(model, stderr, *flags):
    port = free_port()
    command = [BINARY, *map(str, model_flags(model, "--port", port, *flags))]

    def is_ready():
        with suppress(ConnectionError):
            return Client(port).request("/health").status == 200

    with subprocess.Popen(command, env=environment(), stderr=stderr, text=True) as process:
        try:
            wait_until(is_ready)
            yield process, Client(port)
        finally:
            process.kill()


def dropped_lines(client):
    return int(
        re.search(r"^shardline_dropped_log_lines_total (\d+)", client.request("/metrics").text, re.M)[1]
    )


def test_an_unread_log_stops_nothing_and_says_what_it_dropped(llama):
    with serving_with_stderr(llama, subprocess.PIPE, "--json-output") as (process, client):
        refusals = 0
        while not dropped_lines(client):
            for _ in range(200):
                assert client.request("/" + "a" * 200, headers={"x-request-id": "b" * 128}).status == 404
            refusals += 200
        assert client.request("/live").status == 200
        assert len(client.complete("Hello", 5)["token_ids"]) == 5
        dropped = dropped_lines(client)
        process.terminate()
        records = [json.loads(line) for line in process.stderr]
        assert process.wait(PATIENCE) == 0
    assert records[-1]["message"] == "Stopped"
    reported = sum(record.get("dropped_lines", 0) for record in records)
    assert reported >= dropped
    assert reported + sum(record.get("status") == 404 for record in records) == refusals


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stopped terminal", "closed terminal", "closed pipe", "full disk"])
def test_the_server_serves_and_ends_whatever_stderr_is(llama, kind):
    if kind.endswith("terminal"):
        reader, writer = pty.openpty()
    elif kind == "closed pipe":
        reader, writer = os.pipe()
    else:
        reader, writer = os.open(os.devnull, os.O_RDONLY), os.open("/dev/full", os.O_WRONLY)
    if kind == "stopped terminal":
        # As Ctrl-S does. Loading then has a progress bar to draw.
        termios.tcflow(writer, termios.TCOOFF)
    with os.fdopen(reader, "rb") as reading, os.fdopen(writer, "wb") as stderr:
        if kind.startswith("closed"):
            reading.close()
        with serving_with_stderr(llama, stderr) as (process, client):
            assert len(client.complete("Hello", 5)["token_ids"]) == 5
            process.terminate()
            assert process.wait(PATIENCE) == 0


@pytest.fixture(scope="module")
def troubled(llama, tmp_path_factory):
    """A server with plain logs, whose steps fail on one token and whose collector is dead."""
    template = tmp_path_factory.mktemp("template") / "quoting.jinja"
    template.write_text(
        "{% for message in messages %}{% if 'private' in message.content %}"
        "{{ raise_exception(message.content) }}{% endif %}{{ message.content }}{% endfor %}"
    )
    flags = [
        "--grpc-port",
        0,
        "--chat-template",
        template,
        "--max-total-tokens",
        200,
        "--payload-limit",
        9000,
    ]
    env = injecting(raise_on_token=FAILING_TOKEN) | {"OTEL_BSP_SCHEDULE_DELAY": 50}
    with Server(llama, *flags, "--otlp-endpoint", f"127.0.0.1:{free_port()}", env=env) as server:
        yield server


def only_line(server, request_id):
    server.wait_for_log(f'request_id="{request_id}"')
    # Whatever else the request logs comes before the line of the next.
    server.request("/nowhere", headers={"x-request-id": f"after-{request_id}"})
    server.wait_for_log(f'request_id="after-{request_id}"')
    assert "private" not in server.log and "forged" not in server.log
    (line,) = (line for line in server.lines if f'request_id="{request_id}"' in line)
    return line


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 3} | fields


SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"$ref": PRIVATE}}}
FAILED_HTTP_REQUESTS = {
    "range": ("/v1/completions", completion(PRIVATE, 1, top_p=7), 422, "`top_p` must be"),
    "type": ("/generate", {"inputs": "a", "parameters": {"top_k": PRIVATE}}, 422, "top_k` is wrong"),
    "syntax": ("/v1/completions", PRIVATE.encode(), 400, "not valid JSON"),
    "size": ("/tokenize", {"inputs": PRIVATE * 400}, 413, "`--payload-limit`"),
    "template": ("/v1/chat/completions", chat(PRIVATE), 422, "The chat template refused"),
    "schema": ("/v1/chat/completions", chat("a", response_format=SCHEMA), 422, "cannot be enforced"),
    "part": ("/v1/messages", chat([{"type": PRIVATE}]), 400, "`messages[0].content[0]` has the type"),
    "overflow": ("/v1/responses", {"input": "a" * 300, "stream": True}, 400, "`--max-total-tokens`"),
    "route": ("/v2?private", None, 404, "no such route"),
    "stream": ("/v1/completions", completion([FAILING_TOKEN], 3, n=3, stream=True), 424, "crashed twice"),
}


@pytest.mark.parametrize("name", FAILED_HTTP_REQUESTS)
def test_a_refused_or_failed_request_leaves_one_line_without_its_text(troubled, name):
    path, body, status, reason = FAILED_HTTP_REQUESTS[name]
    troubled.request(path, body, {"Content-Type": "application/json", "x-request-id": name})
    line = only_line(troubled, name)
    assert f"status={status}" in line and reason in line


def test_a_head_that_is_no_http_leaves_a_line_too(troubled):
    with socket.create_connection((troubled.address, troubled.port), PATIENCE) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nprivate words\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 400"
    troubled.wait_for_log("Refused a request that is no valid HTTP")
    assert "private" not in troubled.log


FAILED_CALLS = {
    "grpc-range": ({"prompt": PRIVATE, "top_p": 7}, "InvalidArgument", "`top_p` must be"),
    "grpc-size": ({"prompt": PRIVATE * 500}, "OutOfRange", "`--payload-limit`"),
    "grpc-stream": ({"prompt_ids": [FAILING_TOKEN]}, "Internal", "crashed twice"),
}


@pytest.mark.parametrize("name", FAILED_CALLS)
def test_so_does_a_grpc_call(troubled, name):
    fields, status, reason = FAILED_CALLS[name]
    troubled.complete("Progress, so that restarts are not in a row", 1)
    with closing(grpc.insecure_channel(troubled.grpc_target)) as channel, pytest.raises(grpc.RpcError):
        stub, request = inference_pb2_grpc.InferenceStub(channel), inference_pb2.GenerateRequest(**fields)
        list(stub.GenerateStream(request, metadata=[("x-request-id", name)]))
    line = only_line(troubled, name)
    assert f'grpc_status="{status}"' in line and reason in line


def test_a_dead_collector_is_reported(troubled):
    troubled.complete("Hello", 2)
    troubled.wait_for_log("Traces do not reach the collector")
    assert troubled.metric("shardline_dropped_spans_total") > 0
