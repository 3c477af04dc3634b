"""Prefix caching and speculation save work, and change no bit."""

import os
import random
import signal

import pytest

from harness import Server, completion, in_parallel

CACHED, GUESSED = "shardline_cached_prompt_tokens_total", "shardline_guessed_tokens_total"
ACCEPTED, DECODES = "shardline_accepted_guesses_total", 'tgi_batch_inference_count{method="decode"}'
# A strong bias makes even a random model repeat itself, though not always.
FEW = {"logit_bias": {"70": 30, "71": 27}}
SETTINGS = [
    FEW,
    FEW | {"temperature": 2, "seed": 5},
    FEW | {"frequency_penalty": 0.3},
    {"temperature": 1, "seed": 1},
]


@pytest.fixture(scope="module")
def plain(llama):
    with Server(llama, "--num-shard", 2, env={"PREFIX_CACHING": 0}) as server:
        yield server
        assert server.metric(CACHED) == server.metric(GUESSED) == 0


@pytest.fixture(scope="module")
def quick(llama):
    with Server(llama, "--num-shard", 2, "--speculate", 4, "--max-batch-total-tokens", 1024) as server:
        yield server


def tokens(seed, count):
    return random.Random(seed).choices(range(3, 200), k=count)


def answer(server, prompt, count=20, **fields):
    reply = server.ok("/v1/completions", completion(prompt, count, **fields))
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_prompts_and_answers_are_found_again(plain, quick):
    prompt = tokens(0, 100)
    first = answer(plain, prompt, 40)[0]
    assert answer(quick, prompt, 40) == (first, 0)
    assert answer(plain, prompt, 40) == (first, 0)
    turn = [*prompt, *first[0]["token_ids"], 7, 8, 9]
    for later, cached in ((prompt, 96), (prompt[:96], 80), (turn, 128), (prompt[16:], 0)):
        assert answer(quick, later) == (answer(plain, later)[0], cached)
    assert answer(quick, prompt, echo=True) == answer(plain, prompt, echo=True)


def test_choices_share_their_prompt(plain, quick):
    before, fields = quick.metric(CACHED), {"n": 4, "temperature": 1, "seed": 2}
    assert answer(quick, tokens(1, 200), **fields) == answer(plain, tokens(1, 200), **fields)
    assert quick.metric(CACHED) - before == 3 * 192


def test_a_cache_that_overflows_stays_right(plain, quick):
    def ask(server):
        prompts = [tokens(seed % 5 + 10, 150) + tokens(seed, 30) for seed in range(20)]
        return in_parallel(lambda at: answer(server, prompts[at], 40, **SETTINGS[at % 4])[0], range(20))

    assert ask(quick) == ask(plain)


@pytest.mark.parametrize("fields", [*SETTINGS, FEW | {"stop": "ddddddd"}])
def test_guesses_change_no_answer(plain, quick, fields):
    assert answer(quick, [5, 70, 70], 150, **fields)[0] == answer(plain, [5, 70, 70], 150, **fields)[0]


def test_guesses_save_steps_and_stop_when_they_fail(quick):
    def work(**fields):
        before = [quick.metric(name) for name in (DECODES, GUESSED, ACCEPTED)]
        quick.complete([5], 400, **fields)
        return [
            quick.metric(name) - was for name, was in zip((DECODES, GUESSED, ACCEPTED), before, strict=True)
        ]

    steps, guessed, accepted = work(logit_bias={"70": 100})
    # The first step has nothing to guess from, and makes four tokens in one round trip.
    assert (steps + 3 + accepted, guessed) == (399, accepted)
    assert steps < 90
    # Six tokens at random: nearly every pair has occurred before, and tells nothing.
    assert work(logit_bias=dict.fromkeys(map(str, range(70, 76)), 100), temperature=2, seed=0)[1] < 150


def test_a_restart_empties_the_cache_and_changes_nothing(plain, quick):
    prompt, fields = tokens(2, 100), SETTINGS[1]
    expected = plain.stream(prompt, 800, **fields).choices()
    stream = quick.stream(prompt, 800, **fields).read(3)
    os.kill(quick.shard_pid(1), signal.SIGKILL)
    assert stream.choices() == expected
    quick.wait_for_restarts(1)
    assert answer(quick, tokens(0, 100)) == answer(plain, tokens(0, 100))
