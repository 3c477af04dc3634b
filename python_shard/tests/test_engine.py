"""A bad entry fails its own sequence, and the rest of the step runs."""

import tracemalloc

import pytest

from in_memory import Formula, Weights, loaded
from shardline.engine.engine import Engine
from shardline.engine.slot import Slot
from shardline.graph.cache import CacheGroup
from shardline.graph.inputs import Capacity
from shardline.graph.trace import trace
from shardline.proto.shard_pb2 import Admission, Ban, Blocks, Entry, Sampling, Step


def engine():
    weights = Weights()
    table = weights.matrix(50, 50)
    model = Formula(lambda ops: ops.embed(table, 0))
    return Engine(loaded(weights, "portable"), trace(model), Capacity(24, 3, 32), {CacheGroup(): 4})


def admit(slot=1, tokens=(1, 2), blocks=(1,), sampling=None, **fields):
    admission = Admission(tokens=tokens, sampling=sampling)
    fields = {"count": len(tokens), "sample": True} | fields
    return Entry(slot=slot, admission=admission, new_blocks=[Blocks(ids=blocks)], **fields)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (admit(slot=3), "slot 3 is not below 3"),
        (admit(slot=0), "in this step twice"),
        (admit(tokens=[50]), "token 50"),
        (admit(sampling=Sampling(logit_bias={77: 1})), "token 77"),
        (admit(tokens=[]), "from 1 to 32 tokens"),
        (admit(blocks=[4]), "past the 4"),
        (admit(blocks=[1, 2, 3]), "overfills"),
        (admit(tokens=[1] * 17), "1 blocks do not hold 17"),
        (admit(tokens=[1] * 23, blocks=[1, 2]), "more than 24 tokens"),
        (admit(count=3), "do not fit"),
        (admit(count=1), "do not fit"),
        (admit(allowed=bytes(7) + b"\xff"), "rules out every token"),
        (admit(guesses=[50]), "token 50"),
        (admit(guesses=[1] * 15), "samples and guesses more than 16"),
        (admit(tokens=[1] * 15, guesses=[1, 1]), "1 blocks do not hold 17"),
        (admit(guesses=[1], sample=False), "need `sample`"),
        (admit(further=1, allowed=b"\xff"), "cannot go with `allowed`"),
        (admit(propose=1), "needs a proposer"),
        (admit(mask_follows=True, sample=False), "`mask_follows` needs `sample`"),
        (admit(mask_follows=True, further=1), "`mask_follows` needs `sample`"),
        (admit(count=0), "do not fit"),
        (Entry(slot=2, count=1), "holds no sequence"),
    ],
)
def test_a_bad_entry_fails_alone(bad, complaint):
    good = admit(slot=0, blocks=[0])
    (expected,) = engine().run(Step(entries=[good]), may_admit=True).outcomes
    first, second = engine().run(Step(entries=[good, bad]), may_admit=True).outcomes
    assert first == expected
    assert len(first.tokens) == 1
    assert complaint in second.error


def test_decode_continues_from_the_token_just_sampled_and_admits_nobody():
    running = engine()
    (first,) = running.run(Step(entries=[admit()]), may_admit=True).outcomes
    step = Step(entries=[Entry(slot=1, start=2, count=1, sample=True), admit(slot=0)])
    second, refused = running.run(step, may_admit=False).outcomes
    (afresh,) = (
        engine().run(Step(entries=[admit(tokens=[1, 2, first.tokens[0].id])]), may_admit=True).outcomes
    )
    assert second == afresh
    assert "only Prefill" in refused.error


@pytest.mark.parametrize("token", [0, 11, 49])
@pytest.mark.parametrize("temperature", [0, 2])
def test_a_mask_restricts_the_choice_but_not_the_models_own_logprob(token, temperature):
    sampling = Sampling(temperature=temperature, logprobs=Sampling.RAW, top_n=50)
    masked = admit(sampling=sampling, allowed=(1 << token).to_bytes(token // 8 + 1, "little"))
    step = Step(entries=[admit(slot=0, blocks=[0], sampling=sampling), masked])
    (free,), (forced,) = (outcome.tokens for outcome in engine().run(step, may_admit=True).outcomes)
    assert forced.id == token
    assert forced.logprob == free.top_logprobs[list(free.top_ids).index(token)]


def test_a_freed_slot_holds_no_sequence():
    running = engine()
    running.run(Step(entries=[admit()]), may_admit=True)
    step = Step(entries=[Entry(slot=1, start=2, count=1, sample=True)], freed_slots=[1])
    assert "holds no sequence" in running.run(step, may_admit=False).outcomes[0].error


def test_slots_share_the_models_bans_and_a_bias_takes_eight_bytes_a_token():
    bans = [Ban(ids=[word], after=[word, 1]) for word in range(2000)]
    settings = Sampling(bans=bans, logit_bias=dict.fromkeys(range(20_000), 1))
    admission = Admission(tokens=[1], sampling=settings)
    slots = [Slot(0, admission, 1, 1)]
    tracemalloc.start()
    try:
        slots += [Slot(0, admission, 1, 1) for _ in range(4)]
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The interpreter keeps some of the tuples that it has freed.
    assert held < 4 * 8 * 20_000 + 400_000
    assert peak < held + 500_000


@pytest.mark.parametrize("right", range(4))
def test_each_accepted_draft_token_gives_one_more_token_and_changes_none(right):
    sampling = Sampling(temperature=1, seed=3, frequency_penalty=0.5, logprobs=Sampling.PROCESSED, top_n=2)
    plain, guessing = engine(), engine()
    decodes = [Entry(slot=1, start=start, count=1, sample=True) for start in range(2, 6)]
    steps = [Step(entries=[entry]) for entry in (admit(sampling=sampling), *decodes)]
    expected = [plain.run(step, may_admit=True).outcomes[0].tokens[0] for step in steps]
    guesses = [(token.id + (place == right)) % 50 for place, token in enumerate(expected[:3])]
    entries = [admit(slot=0, blocks=[0], guesses=[7]), admit(sampling=sampling, guesses=guesses)]
    assert guessing.run(Step(entries=entries), may_admit=True).outcomes[1].tokens == expected[: right + 1]
    assert guessing.run(steps[right + 1], may_admit=False).outcomes[0].tokens == [expected[right + 1]]


def decode(slot, start, **fields):
    return Entry(slot=slot, start=start, count=1, sample=True, **fields)


def test_plain_decodes_stop_at_their_blocks_end_and_go_on_with_a_new_block():
    running = engine()
    running.run(Step(entries=[admit(tokens=[1] * 14)]), may_admit=True)
    entries = [decode(1, 14), decode(1, 15), decode(1, 16), decode(1, 16, new_blocks=[Blocks(ids=[2])])]
    errors = [running.run(Step(entries=[entry]), may_admit=False).outcomes[0].error for entry in entries]
    assert errors == ["", "", "1 blocks do not hold 17 tokens", ""]


def test_plain_decodes_keep_their_places_among_other_entries():
    sampling = Sampling(temperature=1, seed=3)
    admissions = [admit(slot, [slot + 1, 7], [slot], sampling) for slot in range(3)]
    entries = [decode(0, 2, allowed=b"\x20"), decode(1, 2), decode(2, 2, guesses=[9]), decode(1, 2)]
    together, apart = engine(), engine()
    for each in (together, apart):
        each.run(Step(entries=admissions), may_admit=True)
    *found, twice = together.run(Step(entries=entries), may_admit=False).outcomes
    assert found == [apart.run(Step(entries=[entry]), may_admit=False).outcomes[0] for entry in entries[:3]]
    assert "in this step twice" in twice.error
    # The mask held for its own step alone.
    later = [together.run(Step(entries=[decode(0, at)]), may_admit=False).outcomes[0] for at in range(3, 9)]
    assert {outcome.tokens[0].id for outcome in later} != {5}
