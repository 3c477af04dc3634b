"""One step verifies all draft tokens, under masks, penalties and bans, and a GPU is waited for once."""

import functools

import pytest
from in_process import PROMPT, engine_of

import families
from shardline.engine.masks import Masks
from shardline.engine.validation import NOTHING_ALLOWED
from shardline.proto.shard_pb2 import Admission, Ban, Blocks, Entry, Sampling, Step

KNOWN, DEPTH = 3, 4
BIAS = {8: 30, 9: 29, 10: 28, 11: 27, 12: 26}
SAMPLINGS = {
    "plain": Sampling(temperature=1, seed=1, logprobs=Sampling.PROCESSED),
    "penalties": Sampling(logit_bias=BIAS, frequency_penalty=3, repetition_penalty=1.1, count_from=KNOWN),
    "bans": Sampling(logit_bias=BIAS, no_repeat_ngram_size=2, bans=[Ban(ids=[8], after=[9])]),
    "a minimum length": Sampling(logit_bias=BIAS, bans=[Ban(ids=[8], until=KNOWN + 2)]),
    "a fixed mask": Sampling(temperature=1, seed=2, allowed=b"\0\x1f"),
}


def mask_at(position):
    """Allows four of the tokens 8 to 12, and other ones at each position."""
    return bytes([0, 0x1F & ~(1 << position % 5)])


class Caller(Masks):
    """Gives the slots so many masks after their draft tokens."""

    def __init__(self, runs, first=None):
        self.runs, self.first, self.asked = runs, first, []

    def for_next_tokens(self):
        return self.first

    def ask_after(self, drafts):
        self.asked.append({slot: list(tokens) for slot, tokens in drafts.items()})

    def after_drafts(self):
        return {slot: [mask_at(KNOWN + 1 + at) for at in range(count)] for slot, count in self.runs.items()}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    model = families.make("qwen3", tmp_path_factory.mktemp("model"), num_hidden_layers=1)
    return functools.cache(lambda kernels: engine_of(model, kernels))


def admit(slot, sampling, **fields):
    admission = Admission(tokens=PROMPT[:KNOWN], sampling=sampling)
    blocks = [Blocks(ids=[slot])]
    return Entry(slot=slot, admission=admission, new_blocks=blocks, count=KNOWN, sample=True, **fields)


def run(engine, entries, caller=None):
    return engine.run(Step(entries=entries), True, caller or Masks()).outcomes


def ids(outcome):
    assert not outcome.error
    return [token.id for token in outcome.tokens]


def go_on(engine, slot, tokens, count, is_guided):
    """Decodes one token at a time, until the slot has sampled `count` of them."""
    while (length := KNOWN + len(tokens)) < KNOWN + count:
        allowed = mask_at(length) if is_guided else b""
        tokens += ids(
            *run(engine, [Entry(slot=slot, start=length - 1, count=1, sample=True, allowed=allowed)])
        )
    return tokens


def without_drafts(engine, sampling, count, is_guided):
    first = run(engine, [admit(0, sampling, allowed=mask_at(KNOWN) if is_guided else b"")])
    return go_on(engine, 0, ids(*first), count, is_guided)


@pytest.mark.parametrize("kernels", ["native", "triton"])
@pytest.mark.parametrize(
    ("name", "is_guided"),
    [("plain", True), ("penalties", True), ("bans", True), *((name, False) for name in SAMPLINGS)],
)
def test_one_step_gives_the_tokens_of_plain_decoding(engines, monkeypatch, kernels, name, is_guided):
    engine, sampling, count = engines(kernels), SAMPLINGS[name], DEPTH + 1
    expected = without_drafts(engine, sampling, count, is_guided)
    drafts = {0: expected[:DEPTH], 1: [expected[0], 13, *expected[2:DEPTH]]}
    allowed, caller = mask_at(KNOWN) if is_guided else b"", Caller({0: DEPTH, 1: DEPTH})

    sampler, calls = engine._sampler, []
    sample, fence = sampler.sample, sampler.fence
    monkeypatch.setattr(sampler, "sample", lambda *given: calls.append("sample") or sample(*given))
    monkeypatch.setattr(sampler, "fence", lambda: calls.append("wait") or fence())
    entries = [admit(slot, sampling, guesses=own, allowed=allowed) for slot, own in drafts.items()]
    right, wrong = run(engine, entries, caller)
    assert not sampler.is_asynchronous or "sample" not in calls[calls.index("wait") :]

    assert (ids(right), right.accepted, right.rejected) == (expected, DEPTH, False)
    assert (ids(wrong), wrong.accepted, wrong.rejected) == (expected[:2], 1, True)
    assert caller.asked == [drafts] * is_guided
    # What was sampled after the wrong draft token has left no trace.
    assert go_on(engine, 1, expected[:2], count, is_guided) == expected


@pytest.mark.parametrize("kernels", ["native", "triton"])
@pytest.mark.parametrize("name", ["plain", "penalties"])
def test_a_draft_token_without_its_mask_is_rejected(engines, kernels, name):
    engine, sampling = engines(kernels), SAMPLINGS[name]
    expected = without_drafts(engine, sampling, 4, is_guided=True)
    entries = [admit(slot, sampling, guesses=expected[:3], mask_follows=True) for slot in range(3)]
    caller = Caller({0: 2, 2: 3}, first=dict.fromkeys([0, 1], mask_at(KNOWN)))
    some, none, late = run(engine, entries, caller)
    assert [ids(some), ids(none), ids(late)] == [expected[:3], expected[:1], []]
    assert some.rejected and none.rejected

    resumed = run(engine, [Entry(slot=2, start=KNOWN, sample=True, allowed=mask_at(KNOWN))])
    for slot, outcome in enumerate([some, none, *resumed]):
        assert go_on(engine, slot, ids(outcome), 4, is_guided=True) == expected


def test_a_draft_mask_that_allows_nothing_fails_its_sequence_alone(engines):
    entries = [admit(slot, Sampling(), guesses=[8], allowed=b"\0\1") for slot in range(2)]
    caller = Caller({})
    caller.after_drafts = lambda: {0: [b"\0"], 1: [b"\2"]}
    failed, other = run(engines("native"), entries, caller)
    assert (failed.error, ids(other)) == (NOTHING_ALLOWED, [8, 1])
