"""Settings in a model's files that need both the launcher and the shards, against transformers."""

import json
import os
import random
import signal
from pathlib import Path

import pytest
import torch
import transformers

import families
import tiny_models
from harness import Server, in_parallel, model_flags, run
from tiny_models import END, Reference, echoed_logprobs, edit_json

TOKENS = random.Random(0).choices(range(256), k=4200)


def assert_as_if_computed_afresh(choice, reference, prompt, limit):
    """Each of the answer's tokens comes from one pass over all before it, so from that length's factors."""
    ids, logprobs = prompt + choice["token_ids"], echoed_logprobs(choice)
    expected = reference.distributions(ids[:-1]).clone()
    if len(prompt) <= limit:
        expected[:limit] = reference.distributions(ids[:-1][:limit])
    assert choice["token_ids"] == expected[len(prompt) - 1 :].argmax(1).tolist()
    assert (logprobs - expected[range(len(logprobs)), ids[1:]]).abs().max() < 1e-3


@pytest.mark.parametrize(
    "flags",
    [
        ["--speculate", 3, "--max-batch-prefill-tokens", 24, "--max-batch-total-tokens", 128],
        pytest.param(["--kernels", "reference", "--num-shard", 2], marks=pytest.mark.slow),
    ],
    ids=["native", "reference"],
)
def test_longrope_below_above_and_across_its_limit(tmp_path, flags):
    reference = Reference(model := families.make("phi3-long", tmp_path))
    prompts = [TOKENS[:length] for length in (5, 20, 31, 32, 33, 60)] + [TOKENS[:4] * 7]
    with Server(model, *flags) as server:
        choices = in_parallel(lambda prompt: server.complete(prompt, 20, echo=True), prompts)
        for prompt, choice in zip(prompts, choices, strict=True):
            assert_as_if_computed_afresh(choice, reference, prompt, 32)
            # This time from the prefix cache, which holds the same tokens under both sets of factors.
            assert server.complete(prompt, 20)["token_ids"] == choice["token_ids"]
        os.kill(server.shard_pid(0), signal.SIGKILL)
        assert server.complete(prompts[1], 20)["token_ids"] == choices[1]["token_ids"]


@pytest.mark.slow
def test_phi_3_5_as_published_with_default_flags(tmp_path):
    published = Path(__file__).parents[2] / "shared/public/configs/Phi-3.5-mini-instruct.json"
    if not published.exists():
        pytest.skip("needs the published config")
    sizes = {"hidden_size": 96, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2}
    values = json.loads(published.read_text()) | sizes | tiny_models.COMMON
    values |= {"intermediate_size": 64, "pad_token_id": 0}
    config = transformers.Phi3Config(**json.loads(json.dumps(values)))
    tiny_models.save(config, tmp_path, torch.float32, "1GB")
    (tmp_path / "config.json").write_text(json.dumps(values))
    reference = Reference(tmp_path)
    with Server(tmp_path, "--dtype", "float32") as server:
        for length in (41, 4092, 4200):
            choice = server.complete(TOKENS[:length], 10, echo=True)
            assert_as_if_computed_afresh(choice, reference, TOKENS[:length], 4096)


@pytest.mark.slow
def test_dynamic_scaling_beyond_the_trained_context(tmp_path):
    model = families.make("llama-dynamic", tmp_path)
    with Server(model, "--max-total-tokens", 128) as server:
        for prompt in (TOKENS[:25], TOKENS[:50], TOKENS[:70]):
            assert server.complete(prompt, 20)["token_ids"] == Reference(model).greedy(prompt, 20)
            scored = echoed_logprobs(server.complete(prompt, 0, echo=True))
            assert (scored - Reference(model).logprobs(prompt)).abs().max() < 1e-3


def test_the_generation_config_holds_on_every_route(own_llama):
    tokenizer, plain = tiny_models.tokenizer_of(own_llama), Reference(own_llama)
    prompt = tokenizer.encode("Hello")
    free, (a, b, c, q) = plain.greedy(prompt, 4), tokenizer.convert_tokens_to_ids(list("abcq"))
    rules = {"suppress_tokens": [a, 999], "begin_suppress_tokens": free[:1], "bad_words_ids": [[b, c], [END]]}
    rules |= {"min_new_tokens": 3, "no_repeat_ngram_size": 3}
    defaults = {"do_sample": True, "min_p": 1.0, "max_new_tokens": 7, "stop_strings": ["qq"]}
    edit_json(own_llama / "generation_config.json", **rules, **defaults)

    def theirs(count, **options):
        asked = {"max_new_tokens": count, "do_sample": False, "eos_token_id": END} | rules | options
        return plain.model.generate(torch.tensor([prompt]), **asked)[0, len(prompt) :].tolist()

    def chat(**fields):
        asked = {"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True} | fields
        return server.ok("/v1/chat/completions", asked)["choices"][0]["token_ids"]

    with Server(own_llama, "--speculate", 2) as server:
        assert server.complete(prompt, 30, ignore_eos=False)["token_ids"] == theirs(30)
        details = server.ok(
            "/generate", {"inputs": "Hello", "parameters": {"max_new_tokens": 9, "details": True}}
        )
        assert [token["id"] for token in details["details"]["tokens"]] == theirs(9)
        for bias in ({END: 90.0}, {a: 90.0, b: 80.0, c: 70.0}):
            expected = theirs(8, sequence_bias=[[[token], amount] for token, amount in bias.items()])
            assert server.complete(prompt, 8, ignore_eos=False, logit_bias=bias)["token_ids"] == expected
        assert server.complete(prompt, 8, ignore_eos=False, logit_bias={q: 90})["token_ids"] == [q, q]
        # Only the likeliest token passes this `min_p`.
        assert chat(seed=1) == chat(temperature=0, max_tokens=7) != chat(seed=1, min_p=0)
        # A grammar that needs a banned token, and an early end, gets both.
        grammar = {"max_new_tokens": 9, "grammar": {"type": "regex", "value": "a"}}
        assert server.ok("/generate", {"inputs": "Hello", "parameters": grammar})["generated_text"] == "a"


@pytest.mark.slow
def test_beam_search_is_refused_with_the_flag_that_goes_on(own_llama):
    edit_json(own_llama / "generation_config.json", num_beams=4)
    ended = run("check", *model_flags(own_llama))
    assert "`num_beams` in `generation_config.json` is 4" in ended.last_line
    assert "--generation-config none" in ended.stdout + ended.stderr
    assert run("check", *model_flags(own_llama, "--generation-config", "none")).status == 0
