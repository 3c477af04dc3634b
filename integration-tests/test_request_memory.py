"""Requests keep to their share of the budget, and connections to their limits."""

import http.client
import json
import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import grpc
import pytest

import near_limits
import tiny_models
from harness import PATIENCE, SMOL, Server, completion, in_parallel, model_flags, run, wait_until
from watching import held_bytes

MB = 1_000_000
CONTEXT = 4096
# A refusal names a flag, or gives a limit that has none.
NAMES_LIMIT = re.compile(r"`--[a-z-]+`|\d+ (levels|maximum|functions)|1 to \d+ bytes|token ids below \d+")
IN_USE, WAITING = "shardline_request_memory_in_use_bytes", "shardline_requests_waiting_for_memory"


@pytest.fixture(scope="module")
def server(llama):
    """It has about the share that a budget of 100 MB above the idle server's memory leaves."""
    with Server(llama, "--max-request-memory", "56MB", "--grpc-port", 0) as server:
        yield server
        assert server.status()["restarts"] == 0


def own_bytes(server):
    """The PSS without mapped files, whose part depends on which other tests have torch loaded just then."""
    total = 0
    for pid in [server.process.pid, *server.descendants()]:
        with suppress(OSError):
            rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+)", rollup, re.MULTILINE)))
    return total


@contextmanager
def staying_below(limit, measure):
    """Samples for as long as the block runs."""
    sizes, ended = [measure()], threading.Event()

    def sample():
        while not ended.wait(0.03):
            sizes.append(measure())

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield
        finally:
            ended.set()
        sampling.result()
    print(f"the memory went from {sizes[0] // MB} to {max(sizes) // MB} MB, of {limit // MB}")
    assert max(sizes) <= limit


def send(server, request):
    """The status, and the text of a refusal or of an error in mid-stream."""
    if request.route.startswith("/"):
        reply = server.request(request.route, request.body)
        failure = re.search(r'^data: .*("error":[{"].*)', reply.text, re.MULTILINE)
        return (400, failure[1]) if failure else (reply.status, "" if reply.status == 200 else reply.text)
    unlimited = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(server.grpc_target, unlimited) as channel:
        try:
            list(channel.unary_stream(f"/shardline.v1.Inference/{request.route}")(request.body))
        except grpc.RpcError as error:
            statuses = {
                "RESOURCE_EXHAUSTED": 429,
                "OUT_OF_RANGE": 413,
                "INVALID_ARGUMENT": 422,
                "INTERNAL": 424,
            }
            return statuses.get(error.code().name, 500), error.details()
    return 200, ""


def test_any_128_requests_near_the_limits_keep_to_their_share(server):
    with staying_below(own_bytes(server) + 100 * MB, lambda: own_bytes(server)):
        assert_copes_with_128_requests(server, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3, 4])
def test_any_128_requests_near_the_limits_keep_to_a_tight_budget(llama, seed):
    with Server(llama) as idle:
        budget = held_bytes(idle.process.pid) + 100 * MB
    with (
        Server(llama, "--max-cpu-memory", budget, "--grpc-port", 0) as server,
        staying_below(budget, lambda: held_bytes(server.process.pid)),
    ):
        assert_copes_with_128_requests(server, seed)


def small_request(server):
    """One request for 128 answers rightly keeps all others out, for as long as it runs."""
    reply = server.request("/v1/completions", completion("Hi", 3))
    return None if "`--max-concurrent-requests`" in reply.text else reply


def assert_copes_with_128_requests(server, seed):
    requests = near_limits.requests(seed, 128, CONTEXT, tiny_models.VOCABULARY)
    before = server.metric("tgi_request_count")
    with ThreadPoolExecutor(1) as pool:
        outcomes = pool.submit(in_parallel, lambda request: send(server, request), requests)
        wait_until(lambda: server.metric("tgi_request_count") >= before + 64)
        small = wait_until(lambda: small_request(server))
        assert small.status == 200, small.text
        outcomes = outcomes.result()
    print({status: [each for each, _ in outcomes].count(status) for status, _ in outcomes})
    for request, (status, refusal) in zip(requests, outcomes, strict=True):
        is_refused_by_name = status in (400, 413, 422, 424, 429) and NAMES_LIMIT.search(refusal)
        assert status == 200 or is_refused_by_name, (request.kind, request.route, len(request.body), refusal)
    assert sum(status == 200 for status, _ in outcomes) > 20


@pytest.mark.slow
def test_the_least_share_serves_a_full_context_and_many_long_answers(llama):
    report = json.loads(run("check", "--json", *model_flags(llama)).stdout)
    least = report["plan"]["request_bytes"]
    with Server(llama, "--max-request-memory", least) as server:
        assert server.metric("shardline_request_memory_bytes") < least
        assert server.ok("/v1/completions", completion([5] * (CONTEXT - 1), 1))
        chat = {"messages": [{"role": "user", "content": "a," * 2000}]}
        assert server.ok("/v1/chat/completions", chat)["usage"]["prompt_tokens"] > 4000
        # Together these answers outgrow what they start with, and the share holds only some of them at once.
        answers = in_parallel(lambda _: server.complete("Hi", 1300, logprobs=None), range(80))
        assert len({tuple(answer["token_ids"]) for answer in answers}) == 1
        wait_until(lambda: server.metric(IN_USE) == 0)


@pytest.mark.parametrize("filler", near_limits.FILLERS)
def test_a_text_that_is_far_too_long_is_an_overflow_even_where_memory_is_short(server, filler):
    for route in (near_limits.COMPLETIONS, near_limits.CHAT):
        reply = server.request(route, near_limits.with_prompt(route, near_limits.text(filler, MB)))
        assert reply.json["error"]["code"] == "context_length_exceeded", reply.text


def test_a_reply_that_cannot_fit_is_refused_before_it_is_computed(server):
    steps = server.metric("shardline_generated_tokens_total")
    reply = server.request("/v1/completions", completion([5] * 2000, 1, n=64, echo=True, logprobs=20))
    assert (reply.status, "`--max-request-memory`" in reply.text) == (413, True)
    assert server.metric("shardline_generated_tokens_total") == steps


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    connection.sendall(sent)
    return connection


def test_bodies_wait_for_their_share_while_a_small_request_passes(server):
    head = b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n"
    head += b"Content-Length: 2000000\r\n\r\n{"
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(connect(server, head))
        wait_until(lambda: server.metric(WAITING) > 20)
        assert len(server.complete("Hi", 3)["token_ids"]) == 3
    wait_until(lambda: server.metric(WAITING) == 0)


def test_idle_connections_give_way_and_leave_a_restart_its_descriptors(llama):
    with Server(llama, prefix=["prlimit", "--nofile=256:256"]) as server, ExitStack() as stack:
        pid, expected = server.shard_pid(0), server.complete("Hi", 300)["token_ids"]
        with server.held():
            stream = server.stream("Hi", 300)
            idle = [stack.enter_context(connect(server)) for _ in range(300)]
            assert server.request("/live").status == 200
            assert idle[0].recv(1) == b""
            assert len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 256 - 64
        os.kill(pid, signal.SIGKILL)
        assert [id for (choice,) in stream.choices() for id in choice["token_ids"]] == expected


def test_a_connection_rests_beyond_the_client_timeout_but_its_headers_may_not_stall(llama):
    with Server(llama, "--client-timeout", 1) as server:
        resting = http.client.HTTPConnection("127.0.0.1", server.port, PATIENCE)

        def ask():
            resting.request("GET", "/live")
            assert resting.getresponse().read() == b""
            return resting.sock

        with closing(resting):
            first = ask()
            with connect(server) as silent:
                assert silent.recv(1) == b""
            assert ask() is first
            first.sendall(b"GET /li")
            assert first.recv(1) == b""


@pytest.mark.hub
@pytest.mark.slow
def test_long_texts_get_the_tokens_that_the_tokenizer_gives_them_whole():
    import transformers

    root, tokenizer = Path(__file__).parents[1], transformers.AutoTokenizer.from_pretrained(SMOL)
    sources = [*root.glob("docs/*.md"), *root.glob("launcher/src/text/*.rs"), root / "Cargo.lock"]
    text = (
        "".join(path.read_text() for path in sorted(sources))
        + "1234567890" * 900
        + " " * 9000
        + "é日🙂" * 3000
    )
    with Server(SMOL) as server:
        tokens = server.ok("/tokenize", {"inputs": text})
    assert [token["id"] for token in tokens] == tokenizer(text).input_ids
