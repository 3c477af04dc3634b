"""Overload, clients that leave, and an idle server."""

import random
from pathlib import Path

import pytest

from harness import DEVICE, Server, Stream, completion, in_parallel, wait_until

LIMIT = 40


@pytest.fixture(scope="module")
def server(llama):
    limits = ["--max-concurrent-requests", LIMIT, "--max-batch-size", 12, "--max-batch-prefill-tokens", 64]
    with Server(llama, "--num-shard", 2, *limits, "--max-batch-total-tokens", 8192) as server:
        yield server


def test_a_whole_answer_counts_once_against_the_limit(server):
    with server.held():
        connections = [server.send("/v1/completions", completion("Hi", 2)) for _ in range(LIMIT)]
        wait_until(lambda: server.open_generations() == LIMIT)
    assert [connection.getresponse().status for connection in connections] == [200] * LIMIT


def test_a_full_queue_answers_429_and_probes_still_answer(server):
    with server.held():
        streams = [server.stream("Hello", 20) for _ in range(LIMIT)]
        for route, body in (("/v1/completions", completion("Hi", 1)), ("/generate_stream", {"inputs": "Hi"})):
            reply = server.request(route, body)
            assert (reply.status, reply.json["error_type"]) == (429, "overloaded")
        assert server.request("/live").status == 200
        assert server.metric("tgi_batch_current_size") <= 12
    assert [len(events) for events in in_parallel(Stream.all, streams)] == [20] * LIMIT
    assert server.complete("Hi", 1)["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_by_the_next_step(server, stream):
    steps = 'tgi_batch_inference_count{method="prefill"}', 'tgi_batch_inference_count{method="decode"}'
    before = sum(map(server.metric, steps))
    with server.held():
        connection = server.send("/v1/completions", completion([1] * 2000, 2000, stream=stream))
        wait_until(lambda: server.open_generations() == 1)
        connection.close()
        wait_until(lambda: server.open_generations() == 0)
    wait_until(lambda: server.status()["kv_blocks"]["in_use"] == 0)
    chunks_in_flight = 1 if DEVICE == "cpu" else 2
    assert sum(map(server.metric, steps)) - before == chunks_in_flight


def test_a_short_request_is_answered_within_the_steps_of_a_long_prompt(server):
    decode_steps = 'tgi_batch_inference_count{method="decode"}'
    expected, before = server.complete("Hi", 20), server.metric(decode_steps)
    with server.held():
        streams = [server.stream(random.Random(0).choices(range(250), k=2000), 1), server.stream("Hi", 20)]
    _, short = in_parallel(Stream.choices, streams)
    assert [token for (choice,) in short for token in choice["token_ids"]] == expected["token_ids"]
    assert server.metric(decode_steps) == before


def test_200_clients_that_leave_at_random_moments_free_every_block(server):
    def visit(seed):
        rng = random.Random(seed)
        streaming, events = rng.random() < 0.7, rng.choice([0, 0, 1, 2, 5, 30])
        body = completion([1] * rng.randint(1, 900), 3000, stream=streaming, logprobs=None)
        connection = server.send("/v1/completions", body)
        if streaming and events:
            response = connection.getresponse()
            for _ in range(2 * events):
                response.readline()
            response.close()
        else:
            # A few round trips' worth of waiting.
            for _ in range(events):
                server.status()
        connection.close()

    expected, finished = server.complete("Hello", 30), server.metric("tgi_request_success")
    in_parallel(lambda first: [visit(seed) for seed in range(first, 200, 25)], range(25))
    wait_until(lambda: server.status()["kv_blocks"]["in_use"] == 0 == server.open_generations())
    assert server.metric("tgi_request_success") == finished, "none ran to its end"
    assert server.complete("Hello", 30) == expected


@pytest.mark.parametrize("shards", [1, 3])
def test_every_thread_of_an_idle_server_goes_to_sleep(llama, shards):
    def all_asleep():
        threads = [stat for pid in pids for stat in Path(f"/proc/{pid}/task").glob("*/stat")]
        return all(stat.read_text().rpartition(")")[2].split()[0] == "S" for stat in threads)

    with Server(llama, "--num-shard", shards) as server:
        server.complete([1] * 200, 5)
        pids = [server.process.pid, *server.descendants()]
        assert wait_until(all_asleep)
