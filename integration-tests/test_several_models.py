"""`--models`: several models take turns under one budget."""

import json
import os
import random
import signal
from contextlib import suppress

import pytest

import tiny_models
from harness import DEVICE, Server, completion, in_parallel, run, wait_until
from outside_tools import SCRIPTS, frameworks_python, succeed
from watching import held_bytes, repeating

NAMES = ["one", "llama-3.2", "org/three"]
COMMON = ["--port", 0, "--device", DEVICE]
# With 150 MB of weights each, the models stand out from what the processes hold anyway.
SIZES = {
    "hidden_size": 768,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "max_position_embeddings": 512,
}


def ask(server, name, count=8):
    return server.complete([5, 6, 7], count, model=name)


def states(server):
    return {each["model"]: each["state"] for each in server.status()["models"]}


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """The flags for three models of which the budget holds two, and that budget."""
    root = tmp_path_factory.mktemp("three")
    folders = [tiny_models.llama(root / str(index), **SIZES, rms_norm_eps=0.1**index) for index in range(3)]
    tables = ["[one]", "[llama-3.2]", '["org/three"]']
    text = "".join(
        f"{table}\r\nmodel-id = '{folder}'\r\n" for table, folder in zip(tables, folders, strict=True)
    )
    (root / "models.toml").write_text("\ufeff" + text + "num_shard = 2\r\n")
    flags = ["--models", root / "models.toml", *COMMON, "--max-batch-size", 8]
    report = json.loads(run("check", *flags, "--max-cpu-memory", "1GB", "--json").stdout)
    sizes = sorted(report["models"][name]["plan"]["own_ram_bytes"] for name in NAMES)
    budget = 10**9 - report["room"]["ram_bytes"] + sum(sizes[1:]) + sizes[0] // 2
    return [*flags, "--max-cpu-memory", budget], budget


def test_each_is_loaded_when_asked_for_and_the_longest_idle_makes_room(three):
    with Server(None, "serve", *three[0]) as server:
        assert [each["id"] for each in server.ok("/v1/models")["data"]] == NAMES
        assert (
            server.ok("/info?model=org/three")["num_shard"] == 2 and server.request("/health").status == 200
        )
        assert server.request("/v1/completions", completion("a", 1, model="four")).status == 404
        assert set(states(server).values()) == {"sleeping"} and not server.status()["shards"]

        answers = [ask(server, name) for name in NAMES[:2]]
        assert answers[0] != answers[1] and ask(server, "") == answers[0]
        assert server.ok("/v1/completions", completion("a", 1, model=NAMES[2]))["model"] == NAMES[2]
        assert list(states(server).values()) == ["ready", "sleeping", "ready"]
        assert ask(server, NAMES[1]) == answers[1]
        assert list(states(server).values()) == ["sleeping", "ready", "ready"]
        assert server.metric('shardline_generated_tokens_total{model="llama-3.2"}') == 16
        assert server.metric('shardline_sleeping{model="one"}') == 1
        assert 'model{name="org/three"}: Serving `' in server.log

        assert server.request("/sleep?model=org%2Fthree", b"").status == 200
        assert not server.ok("/is_sleeping")["is_sleeping"]
        assert server.request("/sleep", b"").status == 200 and server.ok("/is_sleeping")["is_sleeping"]
        # Only the fork parent is left.
        assert len(server.descendants()) == 1 and server.status()["restarts"] == 0


@pytest.mark.parametrize("requests", [32, pytest.param(200, marks=pytest.mark.slow)])
def test_eight_clients_get_every_answer_within_the_budget_while_shards_are_killed(three, requests):
    flags, budget = three
    with Server(None, "serve", *flags) as server:
        expected, sizes, kills = {name: ask(server, name) for name in NAMES}, [], []

        def client(seed):
            chooser = random.Random(seed)
            for turn in range(requests // 8):
                if seed == 0 and turn % 3 == 1 and (shards := server.status()["shards"]):
                    with suppress(ProcessLookupError):
                        os.kill(chooser.choice(shards)["pid"], signal.SIGKILL)
                        kills.append(turn)
                name = chooser.choice(NAMES)
                assert ask(server, name) == expected[name]

        with repeating(lambda: sizes.append(held_bytes(server.process.pid))):
            in_parallel(client, range(8))
        status = server.status()
        print(f"{len(kills)} kills, {status['sleeps']} swaps, at most {max(sizes)} of {budget} bytes")
        assert kills and status["sleeps"] > 1 and max(sizes) <= budget


def test_a_model_that_fails_harms_no_other(llama, own_llama, tmp_path):
    listed = tmp_path / "models.toml"
    listed.write_text(
        f"[good]\nmodel-id = '{llama}'\n[missing]\nmodel-id = '{tmp_path}/nothing'\n"
        f"[frail]\nmodel-id = '{own_llama}'\nmax-restarts = 0\n"
    )
    with Server(None, "serve", "--models", listed, *COMMON) as server:
        expected = ask(server, "good")
        pid = server.shard_pid(0)
        refusal = server.request("/v1/completions", completion("a", 1, model="missing"))
        assert refusal.status == 503 and "nothing" in refusal.text
        ask(server, "frail")
        os.kill(server.ok("/status?model=frail")["shards"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: states(server) == {"good": "ready", "missing": "failed", "frail": "failed"})
        assert [server.request(f"/health{query}").status for query in ("", "?model=frail")] == [200, 503]
        assert ask(server, "good") == expected and server.shard_pid(0) == pid


def test_the_models_outlive_the_fork_parent_that_they_share_and_their_prefixes_a_swap(llama, tmp_path):
    (listed := tmp_path / "models.toml").write_text(f"[a]\nmodel-id = '{llama}'\n[b]\nmodel = '{llama}'\n")
    with Server(None, "serve", "--models", listed, *COMMON, "--kv-cache-dir", tmp_path) as server:
        expected, body = ask(server, "a"), completion(list(range(5, 45)), 1, model="b")
        server.ok("/v1/completions", body)
        server.request("/sleep?model=b", b"")
        assert server.ok("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
        os.kill(server.descendants()[0], signal.SIGKILL)
        assert in_parallel(lambda name: ask(server, name), "abab") == [expected] * 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists 0 models"),
        ("[a]\nmodel-id = x", "not valid TOML in line 2"),
        ("dtype = 'float32'\n[a]", "has `dtype` outside any model's table"),
        ("[a]\nport = 1", "in `[a]` of `--models`, `port` is the whole server's"),
        ("[a]\ndtyp = 'float32'", "in `[a]` of `--models`, unexpected argument '--dtyp"),
        ("[a]\nnum-shard = 0", "`--num-shard` is 0"),
        ("[a]\n[b]\nserved-model-name = 'a'", "has the name `a` twice"),
        ("[a]\nmodel-id = '/nowhere'", "`a`: "),
    ],
)
def test_a_file_that_cannot_work_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "models.toml").write_text(text)
    ended = run("serve", "--models", tmp_path / "models.toml", *COMMON)
    assert ended.status != 0 and cause in ended.last_line


@pytest.mark.slow
@pytest.mark.hub
def test_langchain_retrieves_and_answers_through_one_url(tmp_path):
    (tmp_path / "models.toml").write_text(
        '[chat]\nmodel-id = "HuggingFaceTB/SmolLM2-1.7B-Instruct"\nmax-total-tokens = 2048\n'
        '[embedder]\nmodel-id = "sentence-transformers/all-MiniLM-L6-v2"\n'
    )
    with Server(None, "serve", "--models", tmp_path / "models.toml", *COMMON) as server:
        assert "Tuesday" in succeed(frameworks_python(), SCRIPTS / "retrieve_with_langchain.py", server.url)
        assert states(server) == {"chat": "ready", "embedder": "ready"}
