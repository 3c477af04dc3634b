"""Recurrent, windowed, FP8 and integer caches, through the real binary."""

import json
import os
import random
import signal

import pytest
import torch

import families
from harness import Server, completion, in_parallel, model_flags, run
from tiny_models import Reference, assert_matches, echoed_logprobs

SEEDED = {"temperature": 1, "seed": 7}


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


def answer(server, prompt, count=60):
    reply = server.ok("/v1/completions", completion(prompt, count, **SEEDED))
    (choice,) = reply["choices"]
    return (choice["token_ids"], choice["logprobs"]["token_logprobs"]), reply["usage"][
        "prompt_tokens_details"
    ]["cached_tokens"]


@pytest.mark.parametrize(
    "name", ["qwen3_5", *(pytest.param(name, marks=pytest.mark.slow) for name in families.NEW_STATES)]
)
def test_nothing_changes_the_bits_of_a_model_with_a_state_of_its_own(tmp_path, name):
    model, prompt = families.make(name, tmp_path, torch.bfloat16), tokens(0, 70)
    with Server(model, "--num-shard", 2, env={"PREFIX_CACHING": 0}) as server:
        alone, _ = answer(server, prompt)
        assert in_parallel(lambda own: answer(server, own), [prompt, tokens(1, 9), tokens(2, 90)])[0] == (
            alone,
            0,
        )
        turn = [*prompt, *alone[0], 5]
        next_turn, _ = answer(server, turn)
    # The two streams below do not fit in 320 tokens. Qwen4's states are so large that it would then have only
    # three, and an answer's snapshots would evict its prompt's.
    cache_tokens = 512 if name == "qwen4_exp" else 320
    flags = ["--max-batch-prefill-tokens", 19, "--max-batch-total-tokens", cache_tokens, "--speculate", 3]
    with Server(model, "--num-shard", 2, *flags) as server:
        assert answer(server, prompt) == (alone, 0)
        assert answer(server, prompt) == (alone, 64)
        assert answer(server, turn) == (next_turn, 128)
        with server.held():
            streams = [server.stream(prompt, 60, **SEEDED), server.stream(tokens(3, 30), 220)]
        streams[0].read(5)
        with server.held():
            os.kill(server.shard_pid(1), signal.SIGKILL)
        choices = [choice for (choice,) in streams[0].choices()]
        assert [each["token_ids"][0] for each in choices] == alone[0]
        assert [each["logprobs"]["token_logprobs"][0] for each in choices] == alone[1]
        streams[1].all()
        server.wait_for_restarts(1)


@pytest.mark.slow
def test_a_model_with_only_recurrent_layers_is_served(tmp_path):
    model = families.make("nemotron_h-latent", tmp_path)
    with Server(model) as server:
        found = echoed_logprobs(server.complete(tokens(0, 70), 0, echo=True))
        first, _ = answer(server, tokens(1, 70))
        assert answer(server, tokens(1, 70)) == (first, 64)
    torch.testing.assert_close(found, Reference(model).logprobs(tokens(0, 70)), atol=1e-3, rtol=0)


def test_a_cache_that_transformers_keeps_is_each_sequences_own_and_is_rebuilt(tmp_path):
    model, prompts = families.make("bamba", tmp_path), [tokens(0, 90), tokens(1, 9)]
    reference = Reference(model)
    with Server(model, "--num-shard", 2, "--max-batch-prefill-tokens", 70, "--speculate", 3) as server:
        assert "served through transformers, which is slower" in server.log
        assert_matches(server, reference, prompts[0], 5)
        with server.held():
            streams = [server.stream(prompt, 40) for prompt in prompts]
        streams[0].read(5)
        with server.held():
            os.kill(server.shard_pid(1), signal.SIGKILL)
        for prompt, stream in zip(prompts, streams, strict=True):
            assert [choice["token_ids"][0] for (choice,) in stream.choices()] == reference.greedy(prompt, 40)
        server.wait_for_restarts(1)


def test_a_windowed_layer_holds_its_window_and_one_step(tmp_path):
    window, step = 32, 16
    model = families.make("mistral", tmp_path, sliding_window=window, max_position_embeddings=4096)
    reference, prompt = Reference(model), tokens(0, 10 * window)
    with Server(model, "--max-batch-prefill-tokens", step, "--max-batch-size", 1) as server:
        # The whole pool, prefix cache included, is less than half of the prompt.
        assert server.status()["kv_blocks"]["total"] == 9
        assert_matches(server, reference, prompt, 20)
        stream = server.stream(prompt, 3000).read(20)
        with server.held():
            assert 0 < server.status()["kv_blocks"]["in_use"] <= (window + step) // 16 + 1
        stream.close()
        assert answer(server, prompt, 1)[0] == answer(server, prompt, 1)[0]
        assert answer(server, prompt, 1)[1] == 10 * window - 16


@pytest.mark.parametrize(
    ("dtype", "share", "error"),
    [("int8", 132 / 256, 0.03), pytest.param("int4", 84 / 256, 0.3, marks=pytest.mark.slow)],
)
def test_an_integer_cache_is_small_and_keeps_its_bits_through_the_prefix_cache(tmp_path, dtype, share, error):
    model, prompt = (
        families.make("mistral", tmp_path, torch.bfloat16, sliding_window=None, head_dim=64),
        tokens(0, 100),
    )
    flag = ["--kv-cache-dtype", dtype]
    usual, small = (
        json.loads(run("check", "--json", *model_flags(model, *flags)).stdout)["plan"]["ranks"][0][
            "cache_bytes"
        ]
        for flags in ([], flag)
    )
    assert small == usual * share
    with Server(model, *flag, "--num-shard", 2) as server:
        first, cached = answer(server, prompt, 20)
        assert (cached, answer(server, prompt, 20)) == (0, (first, 96))
        found = echoed_logprobs(server.complete(prompt, 0, echo=True))
    assert (found - Reference(model).logprobs(prompt)).abs().mean() < error


@pytest.mark.slow
def test_an_integer_cache_is_refused_for_a_latent_one(tmp_path):
    flags = model_flags(families.make("deepseek_v3", tmp_path), "--kv-cache-dtype", "int8")
    assert "whose cache is latent (MLA)" in run("check", *flags).last_line


def test_the_fp8_cache_takes_half_and_answers_nearly_alike(tmp_path):
    model, prompt = families.make("mistral", tmp_path, torch.bfloat16, sliding_window=None), tokens(0, 100)
    flag = ["--kv-cache-dtype", "fp8_e4m3fn"]
    usual, small = (
        json.loads(run("check", "--json", *model_flags(model, *flags)).stdout)["plan"]["ranks"][0][
            "cache_bytes"
        ]
        for flags in ([], flag)
    )
    assert usual == 2 * small
    with Server(model, *flag) as server:
        found = echoed_logprobs(server.complete(prompt, 0, echo=True))
    assert 0.005 < (found - Reference(model).logprobs(prompt)).abs().mean() < 0.1
    assert "fp8_e4m3fn" in run(*model_flags(model, "--kv-cache-dtype", "fp8_e5m2")).stderr
