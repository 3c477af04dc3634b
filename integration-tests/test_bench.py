"""`shardline bench`, against our server and against a scripted one."""

import json
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import PATIENCE, run
from shardline.bench import load

LETTERS = json.dumps({"logit_bias": {"70": 100}})
SMALL = ("--input-tokens", 5, "--output-tokens", 6)


@contextmanager
def scripted(answer):
    """`answer` gets each request's number and body, and gives a status and a text."""
    bodies, lock = [], threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                bodies.append(body)
                number = len(bodies) - 1
            self.reply(*answer(number, body))

        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/", bodies
        finally:
            server.shutdown()


def events(*reasons):
    return "".join(
        f"data: {json.dumps({'choices': [{'text': 'a', 'finish_reason': r}]})}\n\n" for r in reasons
    )


def test_it_measures_our_server(tiny_server):
    flags = ("--url", tiny_server.url, *SMALL, "--extra", LETTERS)
    figures = json.loads(run("bench", *flags, "--concurrency", 5, "--json").stdout)
    assert (figures["completed"], figures["output_tokens"], figures["failures"]) == (20, 120, {})
    assert (
        0 < figures["first_token_ms"]["p50"] <= figures["request_ms"]["p50"] <= figures["request_ms"]["p99"]
    )
    table = run("bench", *flags, "--rate", 200, "--requests", 3).stdout
    assert re.search(r"^3 of 3 requests.* 18 out$", table, re.MULTILINE)
    assert re.search(r"^between tokens( +[\d.,]+){5}$", table, re.MULTILINE)
    refused = run("bench", "--url", tiny_server.url, "--input-tokens", 2000)
    assert refused.status == 1
    assert re.match(r"Error: BenchmarkFailed: .*answered 400.*may have at most 1500", refused.last_line)


@pytest.mark.parametrize("pace", [("--concurrency", 4), ("--rate", 1000)])
def test_requests_overlap_and_a_server_needs_no_usage(pace):
    together = threading.Barrier(4)

    def answer(number, body):
        if number:
            together.wait(PATIENCE)
        return 200, events(None, None, "stop") + 'data: {"usage": {"completion_tokens": null}}\n'

    with scripted(answer) as (url, bodies):
        ended = run(
            "bench", "--url", url, *pace, "--requests", 4, "--json", "--extra", '{"ignore_eos": null}'
        )
    assert (ended.status, json.loads(ended.stdout)["output_tokens"]) == (0, 12)
    assert all(body["model"] == "theirs" and "ignore_eos" not in body for body in bodies)
    assert len({body["prompt"] for body in bodies}) == 5


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ((429, "busy"), "answered 429"),
        ((200, events(None)), "not streamed to a `finish_reason`"),
        ((200, "data: [1]\n"), "does not answer as OpenAI's"),
    ],
)
def test_failures_are_counted_beside_the_figures(bad, cause):
    with scripted(lambda number, body: bad if number in (2, 3) else (200, events("length"))) as (url, _):
        ended = run("bench", "--url", url, "--requests", 5)
    assert (ended.status, ended.stdout[:15]) == (1, "3 of 5 requests")
    assert re.search(f"2 requests failed, most with: .*{cause}", ended.last_line)


@pytest.mark.parametrize("flags", ["--rate nan", "--concurrency 0", "--rate 1 --concurrency 1", "--extra []"])
def test_bad_flags_are_named(tiny_server, flags):
    ended = run("bench", "--url", tiny_server.url, *flags.split())
    assert (ended.status, flags.split()[0] in ended.last_line) == (2, True)


def test_percentiles_and_arrivals():
    found = load.percentiles([each / 1000 for each in range(200, 0, -1)])
    assert found == {"mean": 100.5, "p50": 100, "p90": 180, "p99": 198, "p100": 200}
    times = load.arrival_times(random.Random(0), 1000, rate=50)
    assert times == sorted(times)
    assert 19.5 < times[-1] < 20
