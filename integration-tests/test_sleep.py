"""Sleep is an intended death of the shards."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

from harness import Server, completion, injecting, process_table, wait_until

PROMPT, SEEDED = list(range(5, 60)), {"temperature": 1, "seed": 3}
PROBES = ("/health", "/live", "/status", "/metrics", "/info", "/v1/models", "/is_sleeping", "/ui")


def post(server, path, headers=None):
    return server.request(path, b"", headers or {})


def is_sleeping(server):
    return server.ok("/is_sleeping")["is_sleeping"]


def test_no_shard_is_left_probes_wake_nothing_and_a_request_gets_the_same_bits(llama):
    with Server(llama, "--num-shard", 2) as server:
        expected = server.complete(PROMPT, 30, **SEEDED)
        for wake in (lambda: None, lambda: post(server, "/wake_up")):
            pids = [shard["pid"] for shard in server.status()["shards"]]
            assert post(server, "/sleep?level=2").status == 200
            assert not set(pids) & set(process_table())
            assert [server.request(path).status for path in PROBES] == [200] * len(PROBES)
            assert server.request("/v1/completions", {"prompt": "a", "suffix": "b"}).status == 422
            assert is_sleeping(server) and server.metric("shardline_sleeping") == 1
            assert (server.status()["state"], server.status()["shards"]) == ("sleeping", [])
            if wake():
                assert not is_sleeping(server)
            assert server.complete(PROMPT, 30, **SEEDED) == expected
        assert (server.status()["restarts"], server.status()["sleeps"]) == (0, 2)

        assert post(server, "/sleep?level=0").status == 422
        assert post(server, "/sleep", {"Origin": "https://example.com"}).status == 415
        assert not is_sleeping(server)


def test_an_open_answer_is_finished_first_and_a_later_request_wakes_the_model_again(llama):
    with Server(llama) as server, ThreadPoolExecutor(1) as pool:
        expected = server.complete(PROMPT, 30)["token_ids"]
        with server.held():
            stream = server.stream(PROMPT, 30)
            sleeping = pool.submit(post, server, "/sleep")
        assert [id for (choice,) in stream.choices() for id in choice["token_ids"]] == expected
        assert sleeping.result().status == 200 and is_sleeping(server)
        assert server.complete(PROMPT, 30)["token_ids"] == expected


def test_an_idle_model_sleeps_however_often_it_is_probed_and_a_shard_may_die_as_it_wakes(llama, tmp_path):
    gate = tmp_path / "gate"
    flags = ["--sleep-after", 0.3, "--api-key", "sesame"]
    with Server(llama, *flags, env=injecting(load_waits_while=gate)) as server, ThreadPoolExecutor(1) as pool:
        assert post(server, "/sleep").status == post(server, "/wake_up").status == 401
        wait_until(lambda: server.request("/health").status == 200 and is_sleeping(server))
        gate.touch()
        headers = {"Content-Type": "application/json", "x-api-key": "sesame"}
        asking = pool.submit(server.request, "/v1/completions", completion(PROMPT, 5), headers)
        server.wait_for_phase("loading")
        assert server.status()["state"] == "waking" and server.request("/health").status == 200
        os.kill(server.shard_pid(0), signal.SIGKILL)
        gate.unlink()
        assert asking.result().status == 200
        assert "SIGKILL" in server.status()["last_failure"]
        assert "SIGKILL" not in server.request("/status").text


def test_a_model_that_cannot_wake_says_why_and_the_server_stays(llama, tmp_path):
    gate = tmp_path / "gate"
    with Server(llama, "--max-restarts", 1, env=injecting(load_dies_while=gate)) as server:
        post(server, "/sleep")
        gate.touch()
        refusal = server.request("/v1/completions", completion(PROMPT, 5))
        assert refusal.status == 503 and "while loading" in refusal.text
        assert is_sleeping(server) and server.process.poll() is None
