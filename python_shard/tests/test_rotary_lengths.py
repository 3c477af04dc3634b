"""Rotary scalings that depend on a sequence's length, with sequences of several lengths in each step."""

from itertools import product

import pytest
import torch
from in_process import PROMPT, engine_of
from transformers import GenerationConfig

import families
from shardline.proto.shard_pb2 import Admission, Blocks, Entry, Sampling, Step
from tiny_models import Reference

LIMIT = 32
BACK_ENDS = ["native", "reference", "triton"]


def admit(slot, tokens, count=None, **fields):
    admission = Admission(tokens=tokens, sampling=Sampling(logprobs=Sampling.RAW), **fields)
    blocks, count = [Blocks(ids=range(4 * slot, 4 * slot + 4))], count or len(tokens)
    return Entry(slot=slot, admission=admission, new_blocks=blocks, count=count, sample=count == len(tokens))


def run(engine, *entries):
    outcomes = engine.run(Step(entries=entries), may_admit=True).outcomes
    assert [outcome.error for outcome in outcomes] == [""] * len(entries)
    return outcomes


def assert_close(tokens, expected):
    torch.testing.assert_close(torch.tensor([each.logprob for each in tokens]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *product(["phi3-long", "llama-dynamic"], BACK_ENDS),
        ("phimoe-long", "native"),
        ("olmo2-dynamic", "native"),
    ],
)
def test_each_prompt_has_the_frequencies_of_its_own_length_in_any_chunks(tmp_path, name, kernels):
    engine = engine_of(families.make(name, tmp_path), kernels)
    prompts = [PROMPT[:length] for length in (9, LIMIT, LIMIT + 1, 50)]
    scoring = {"score_from": 1, "score_until": 64}
    firsts = run(engine, *(admit(slot, each, 5, **scoring) for slot, each in enumerate(prompts)))
    rests = run(
        engine, *(Entry(slot=slot, start=5, count=len(each) - 5) for slot, each in enumerate(prompts))
    )
    for prompt, first, rest in zip(prompts, firsts, rests, strict=True):
        assert_close([*first.scored, *rest.scored], Reference(tmp_path).logprobs(prompt))


@pytest.mark.parametrize("kernels", ["native", "reference", pytest.param("triton", marks=pytest.mark.slow)])
def test_dynamic_scaling_follows_an_answer_as_generate_does(tmp_path, kernels):
    engine, prompts = engine_of(families.make("llama-dynamic", tmp_path), kernels), [PROMPT[:30], PROMPT[:40]]
    entries = [admit(slot, prompt) for slot, prompt in enumerate(prompts)]
    for entry in entries:
        entry.further = 4
    for prompt, outcome in zip(prompts, run(engine, *entries), strict=True):
        settings = GenerationConfig(max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        theirs = Reference(tmp_path).model.generate(torch.tensor([prompt]), settings)
        expected = torch.cat(theirs.logits).log_softmax(1).amax(1)
        assert_close(outcome.tokens, expected)
        # As after a preemption.
        (again,) = run(engine, admit(2, theirs.sequences[0, :-1].tolist(), rotary_length=len(prompt)))
        assert_close(again.tokens, expected[-1:])


def test_a_sequence_cannot_carry_the_short_factors_past_their_limit(tmp_path):
    engine = engine_of(families.make("phi3-long", tmp_path), "native")
    run(engine, admit(0, PROMPT[:LIMIT]))
    step = Step(entries=[Entry(start=LIMIT, count=1, sample=True)])
    assert "outgrows 32 tokens must be admitted again" in engine.run(step, may_admit=False).outcomes[0].error


def test_bits_do_not_depend_on_the_neighbours_lengths(tmp_path):
    engine = engine_of(families.make("phi3-long", tmp_path), "native")
    (alone,) = run(engine, admit(0, PROMPT[:20], score_from=1, score_until=20))
    _, together = run(engine, admit(1, PROMPT[:45]), admit(0, PROMPT[:20], score_from=1, score_until=20))
    assert together == alone
