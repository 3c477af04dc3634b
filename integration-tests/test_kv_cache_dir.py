"""The prefix cache on disk gives the same bits, or else costs only time."""

import os
import random
import signal
import stat

import pytest
import torch

import families
import tiny_models
from harness import Server, completion, injecting, model_flags, run, wait_until

SAVED = "shardline_kv_blocks_saved_total"


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


PROMPT = tokens(0, 200)


def answer(server, prompt=PROMPT, key=None, **fields):
    """The answer's bits, and how many of the prompt's tokens were cached."""
    headers = {"Content-Type": "application/json"} | ({"x-api-key": key} if key else {})
    reply = server.request(
        "/v1/completions", completion(prompt, 20, temperature=1, seed=7, **fields), headers
    )
    assert reply.status == 200, reply.text
    (choice,), usage = reply.json["choices"], reply.json["usage"]
    bits = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    return bits, usage["prompt_tokens_details"]["cached_tokens"]


def sleep(server):
    assert server.request("/sleep", b"").status == 200


def files(folder):
    return sorted(folder.glob("prefix-cache-1/*.block"))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_5", ["--num-shard", 2]),
        ("gemma3", ["--kv-cache-dtype", "int8"]),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("deepseek_v3", ["--num-shard", 3]),
                ("deepseek_v4", []),
                ("qwen3_5", ["--kernels", "reference", "--speculate", 2, "--max-batch-size", 1]),
            ]
        ),
    ],
)
def test_blocks_come_back_after_sleep_a_crash_and_a_new_start(tmp_path, name, flags):
    model = families.make(name, tmp_path / "model", torch.bfloat16)
    flags = [*flags, "--kv-cache-dir", tmp_path / "cache"]
    with Server(model, *flags) as server:
        first, cached = answer(server)
        # Only the native kernels promise the same bits with and without a cached prefix.
        expected, turn = answer(server), [*PROMPT, *first[0], 9, 9]
        assert (cached, expected[1]) == (0, 192) and (expected[0] == first or "reference" in flags)
        sleep(server)
        assert answer(server) == expected
        next_turn = answer(server, turn)
        assert next_turn[1] >= 192
        os.kill(server.shard_pid(0), signal.SIGKILL)
        server.wait_for_restarts(1)
        assert answer(server) == expected
    with Server(model, *flags) as server:
        assert answer(server) == expected
        assert answer(server, turn)[0][0] == next_turn[0][0]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in files(tmp_path / "cache")}
    assert modes == {0o600} and stat.S_IMODE((tmp_path / "cache/prefix-cache-1").stat().st_mode) == 0o700


def test_a_recurrent_model_starts_behind_a_long_text_whatever_the_question(tmp_path):
    model = families.make("qwen3_5", tmp_path / "model", max_position_embeddings=2048)
    text = tokens(1, 1200)
    with Server(model, "--kv-cache-dir", tmp_path / "cache") as server:
        answer(server, text + tokens(2, 50))
        sleep(server)
        bits, cached = answer(server, text + tokens(3, 50))
        assert cached > 1100 and answer(server, text + tokens(3, 50), cache_salt="apart") == (bits, 0)


def test_damaged_foreign_and_unwritable_files_cost_only_time(llama, tmp_path):
    folder, full = tmp_path / "cache", tmp_path / "full"

    def flip_a_byte(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    damages = [
        flip_a_byte,
        # This is what a kill in mid-write leaves.
        lambda path: os.truncate(path, 100),
        lambda path: path.write_bytes(other),
    ]
    with Server(llama, "--kv-cache-dir", folder, env=injecting(disk_is_full_while=full)) as server:
        answer(server, tokens(5, 20))
        sleep(server)
        other = files(folder)[0].read_bytes()
        expected, _ = answer(server)
        for damage in damages:
            sleep(server)
            list(map(damage, files(folder)))
            assert answer(server) == (expected, 0)
            sleep(server)
            assert answer(server) == (expected, 192)

        full.touch()
        unsaved, count = answer(server, tokens(6, 200)), len(files(folder))
        server.wait_for_log("No space left on device")
        sleep(server)
        assert answer(server, tokens(6, 200)) == unsaved and answer(server) == (expected, 192)
        assert len(files(folder)) <= count and server.status()["restarts"] == 0


def test_callers_weights_and_settings_are_kept_apart(own_llama, tmp_path):
    flags = ["--kv-cache-dir", tmp_path / "cache"]
    with Server(own_llama, *flags, "--api-key", "one", "--api-key", "two") as server:
        expected, _ = answer(server, key="one")
    with Server(own_llama, *flags, "--api-key", "two", "--api-key", "one") as server:
        assert [answer(server, key=key) for key in ("two", "one")] == [(expected, 0), (expected, 192)]
    with Server(own_llama, *flags, "--api-key", "one", "--rope-factor", 2) as server:
        assert answer(server, key="one")[1] == 0

    before = (weights := own_llama / "model.safetensors").stat()
    tiny_models.edit_tensors(weights, lambda all: all["model.embed_tokens.weight"][PROMPT[0]].add_(1))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with Server(own_llama, *flags, "--api-key", "one") as server:
        assert answer(server, key="one")[1] == 0


def test_the_folder_stays_within_its_size_keeps_the_latest_and_spares_other_files(llama, tmp_path):
    (mine := tmp_path / "notes.block").write_text("mine")
    with Server(llama, "--kv-cache-dir", tmp_path, "--kv-cache-dir-size", "1MB", "--num-shard", 2) as server:
        for seed in range(14):
            saved, (bits, _) = server.metric(SAVED), answer(server, tokens(seed, 200))
            wait_until(lambda: server.metric(SAVED) >= saved + 13)  # noqa: B023
            assert sum(path.stat().st_blocks * 512 for path in files(tmp_path)) <= 1_000_000
        sleep(server)
        again, cached = answer(server, tokens(13, 200))
        assert again == bits and cached > 0
    assert len(files(tmp_path)) < 14 * 2 * 13 and mine.read_text() == "mine"


def test_a_folder_that_cannot_be_private_refuses_the_start(llama, tmp_path):
    (tmp_path / "prefix-cache-1").symlink_to(tmp_path)
    for command in ("check", "serve"):
        ended = run(command, *model_flags(llama, "--kv-cache-dir", tmp_path))
        assert ended.status == 1 and "`--kv-cache-dir" in ended.last_line
