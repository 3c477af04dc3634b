"""Sampling against transformers' logits processors, on both back ends."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from in_memory import host_sampler, sample
from shardline.backends.native.self_test import candidates
from shardline.proto.shard_pb2 import Sampling

VOCABULARY = 1009
HISTORY = [3, 5, 5, 700, 5, 3]


@pytest.fixture(params=[None, *candidates()], ids=lambda isa: isa or "reference", scope="module")
def sampler(request):
    return host_sampler(request.param)


def random_logits(seed, size=VOCABULARY):
    return 3 * torch.randn(size, generator=torch.Generator().manual_seed(seed))


def draw(sampler, logits, history=HISTORY, **fields):
    (token,) = sample(sampler, logits[None].clone(), [(Sampling(**fields), np.array(history, np.int32))])
    return token


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 7, 300, 5000]),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 1e-6]),
    typical_p=st.sampled_from([1.0, 0.9, 0.2]),
    repetition=st.sampled_from([1.0, 0.5, 1.7]),
)
def test_the_distribution_is_transformers(sampler, seed, temperature, top_k, top_p, typical_p, repetition):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(repetition),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or VOCABULARY),
        transformers.TopPLogitsWarper(top_p),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ]
    logits = random_logits(seed)
    processed = transformers.LogitsProcessorList(processors)(torch.tensor([HISTORY]), logits[None].clone())
    expected = processed[0].log_softmax(0)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "typical_p": typical_p}
    reported = {"logprobs": Sampling.PROCESSED, "top_n": VOCABULARY}
    token = draw(sampler, logits, seed=seed, repetition_penalty=repetition, **filters, **reported)
    found = torch.full([VOCABULARY], -torch.inf)
    found[list(token.top_ids)] = torch.tensor(token.top_logprobs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-5)
    assert token.logprob == found[token.id] > -torch.inf


def test_frequency_presence_and_bias(sampler):
    logits = random_logits(0)
    expected = logits.clone()
    # From position 2 on, 5 is seen twice, and 700 and 3 once.
    expected[[5, 700, 3]] -= torch.tensor([2 * 0.5 + 0.25, 0.5 + 0.25, 0.5 + 0.25])
    expected[[5, 9]] += torch.tensor([1.0, 50.0])
    penalties = {
        "frequency_penalty": 0.5,
        "presence_penalty": 0.25,
        "count_from": 2,
        "logit_bias": {5: 1, 9: 50},
    }
    token = draw(sampler, logits, logprobs=Sampling.PROCESSED, top_n=VOCABULARY, **penalties)
    assert token.id == 9
    torch.testing.assert_close(torch.tensor(token.top_logprobs), expected.log_softmax(0)[list(token.top_ids)])
    raw = draw(sampler, logits, logprobs=Sampling.RAW, temperature=0.1, top_k=1, **penalties)
    assert raw.logprob == logits.log_softmax(0)[9]


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_sampling_is_fair(sampler, varied):
    logits, draws = random_logits(1, 80) / 4, 4000
    rows = [
        (Sampling(temperature=1, seed=index), np.zeros(1, np.int32))
        if varied == "seed"
        else (Sampling(temperature=1), np.zeros(index, np.int32))
        for index in range(draws)
    ]
    tokens = [token.id for token in sample(sampler, logits.repeat(draws, 1), rows)]
    expected = draws * logits.softmax(0).numpy()
    chi_square = ((np.bincount(tokens, minlength=80) - expected) ** 2 / expected).sum()
    # With 79 degrees of freedom, a fair sampler falls outside these once in 5,000 times.
    assert 40 < chi_square < 135


def test_every_back_end_samples_the_same_token(sampler):
    reference = host_sampler()
    for seed in range(100):
        fields = {"temperature": 1.5, "top_p": 0.99, "seed": 2**64 - 1 - seed}
        assert draw(sampler, random_logits(seed), **fields) == draw(reference, random_logits(seed), **fields)


def test_greedy_takes_the_first_of_equals(sampler):
    logits = torch.zeros(VOCABULARY)
    logits[[900, 77, 500]] = 1
    assert draw(sampler, logits).id == 77


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_extreme_settings_still_give_a_token(sampler, factor):
    fields = {"temperature": factor, "repetition_penalty": factor, "top_p": 0.9, "typical_p": 0.9}
    token = draw(sampler, 1e9 * random_logits(0), logprobs=Sampling.PROCESSED, **fields)
    assert 0 <= token.id < VOCABULARY
    assert np.isfinite(token.logprob)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_fails_alone(sampler, bad, temperature):
    logits = torch.stack([random_logits(0), random_logits(1)])
    logits[0, 500] = bad
    row = (Sampling(temperature=temperature, top_p=0.9), np.array(HISTORY, np.int32))
    good = draw(sampler, logits[1], temperature=temperature, top_p=0.9)
    assert sample(sampler, logits, [row, row]) == [None, good]
