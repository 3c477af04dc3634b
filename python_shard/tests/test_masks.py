"""A mask that follows its step, in time or late, gives the tokens of one that comes with it."""

from types import SimpleNamespace

import pytest
from in_process import PROMPT, engine_of

import families
from shardline.engine.validation import NOTHING_ALLOWED
from shardline.proto.shard_pb2 import Admission, Blocks, Entry, Sampling, Step

SAMPLINGS = [
    Sampling(temperature=1, seed=1, frequency_penalty=0.5, logprobs=Sampling.RAW, top_n=2),
    Sampling(temperature=1, seed=2, top_p=0.9, logprobs=Sampling.PROCESSED),
    Sampling(logprobs=Sampling.RAW),
]
# An empty mask allows every token.
MASKS = [b"\xf0\x0f", b"\0\0\xff", b""]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return families.make("qwen3", tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def admit(slot, **fields):
    admission = Admission(tokens=PROMPT[slot : slot + 3], sampling=SAMPLINGS[slot])
    return Entry(
        slot=slot, admission=admission, new_blocks=[Blocks(ids=[slot])], count=3, sample=True, **fields
    )


def run(engine, entries, masks=None):
    following = SimpleNamespace(for_next_tokens=lambda: masks)
    outcomes = engine.run(Step(entries=entries), may_admit=True, masks=following).outcomes
    return [outcome.error or list(outcome.tokens) for outcome in outcomes]


@pytest.mark.parametrize("kernels", ["native", "reference", "triton"])
def test_a_mask_may_follow_its_step_or_miss_it(model, kernels):
    def decode(slot, **fields):
        return Entry(slot=slot, start=3, count=1, sample=True, **fields)

    engine, slots = engine_of(model, kernels), range(3)
    first = run(engine, [admit(slot, allowed=MASKS[slot]) for slot in slots])
    second = run(engine, [decode(slot, allowed=MASKS[slot]) for slot in slots])

    in_time = {1: MASKS[1], 2: MASKS[2]}
    assert run(engine, [admit(slot, mask_follows=True) for slot in slots], in_time) == [[], *first[1:]]
    resumed = Entry(slot=0, start=3, sample=True, allowed=MASKS[0])
    kept, *others = run(engine, [resumed, decode(1, mask_follows=True), decode(2)], in_time)
    assert kept == first[0]
    after_kept, again = run(engine, [decode(0, allowed=MASKS[0]), Entry(slot=1, start=4, sample=True)])
    assert "do not fit" in again
    # Only on the native kernels are the last bits the same in another batch.
    for (found,), (expected,) in zip([after_kept, *others], second, strict=True):
        assert found.id == expected.id
        assert found.logprob == pytest.approx(expected.logprob, abs=0 if kernels == "native" else 1e-4)


def test_a_bad_mask_or_resumption_fails_its_sequence_alone(model):
    engine = engine_of(model, "native")
    (expected,) = run(engine, [admit(2)])
    entries = [admit(0, mask_follows=True), admit(1, mask_follows=True), admit(2)]
    assert run(engine, entries, {0: b"\0"}) == [NOTHING_ALLOWED, [], expected]
    assert "from `start` 3" in run(engine, [Entry(slot=1, start=2, sample=True)])[0]
