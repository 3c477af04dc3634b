"""Recorded steps, sampling on the device, and two steps in flight."""

import gc
import random
import threading
import weakref
from collections import defaultdict
from itertools import pairwise
from queue import SimpleQueue
from unittest import mock

import numpy as np
import pytest
import torch
from on_triton import (
    DEVICE,
    TritonBackend,
    assert_rows_close,
    device,
    launches_of,
    needs_gpu,
    rows_of,
    triton_backend,
)

from in_memory import Drawn, Formula, Weights, host_sampler, loaded, sample
from shardline.backends.triton import queue as queue_module
from shardline.backends.triton import sampler as sampler_module
from shardline.backends.triton.arena import Arena
from shardline.backends.triton.attention_plans import NO_LIMIT, Plans, PlanSettings
from shardline.backends.triton.candidates import PLAIN_TORCH
from shardline.backends.triton.card import AttentionTile, Card
from shardline.backends.triton.inputs import DeviceInputs
from shardline.backends.triton.sampler import DeviceSampler
from shardline.backends.triton.step_sizes import buckets
from shardline.distributed.collectives import Alone, Distributed
from shardline.engine.engine import NOT_FINITE, Engine
from shardline.graph.attributes import Experts, Rotary, Routing, Scoring
from shardline.graph.cache import CacheGroup, LayerCache
from shardline.graph.inputs import Capacity, StepInputs
from shardline.graph.trace import trace
from shardline.probe.devices import graph_batches
from shardline.proto.shard_pb2 import Admission, Blocks, Entry, InfoResponse, Sampling, Step
from shardline.shard.arrival import Arrival
from shardline.shard.checks import Checks
from shardline.shard.service import ShardService
from shardline.weights import upload
from shardline.weights.quantized import Coding
from shardline.weights.sharding import ShardPlan

VOCABULARY = 48


def small_model(weights, with_experts=False):
    """A layer of attention, whose output stands for logits."""
    table, norm = weights.matrix(VOCABULARY, VOCABULARY), weights.vector(VOCABULARY)
    rotary, cache = Rotary(lambda _: torch.linspace(1, 0.1, 8)), LayerCache(1, 16, 16)
    mixer = weights.quantized(Drawn(VOCABULARY, 16, Coding(4, None), 8, True))
    shapes = ((16, VOCABULARY), (VOCABULARY, 8))
    experts = Experts(0, *([weights.matrix(*shape) for _ in range(2)] for shape in shapes), "silu")

    def hidden(ops):
        x = ops.embed(table, 0)
        q, k, v = ops.columns(x, [16] * 3)
        q, k = ops.rotate(q, rotary, 16), ops.rotate(k, rotary, 16)
        mixed = ops.attend(q, k, v, cache, ShardPlan(0, 1).heads(1, 1), Scoring(0.25))
        x = ops.rms_norm(ops.add(x, ops.all_reduce(ops.linear(mixed, mixer, None))), norm, 1e-5)
        return (
            ops.experts(x, ops.route(ops.columns(x, [2, 46])[0], Routing(1, True), None), experts)
            if with_experts
            else x
        )

    return hidden


@pytest.mark.parametrize("max_graph_tokens", [1024, 8], ids=["graphs", "launch-lists"])
def test_every_step_is_replayed_from_the_next_size_up(max_graph_tokens):
    weights, draw = Weights(), random.Random(0)
    hidden, sequences = (
        small_model(weights, with_experts=True),
        [draw.choices(range(VOCABULARY), k=24) for _ in range(5)],
    )
    # Steps that fit, that are padded and that are too large for a decode step's graph, over stale rows, and
    # into a new block.
    steps = [
        (15, 2, 1, 1, 1),
        (1, 1, 1, 1, 0),
        (1, 0, 1, 1, 0),
        (0, 1, 0, 0, 0),
        (1, 1, 1, 1, 1),
        (0, 0, 2, 0, 0),
        (1, 0, 0, 0, 1),
    ]
    backend = triton_backend(weights, shipped_tiles=False, batches=[2, 4], max_graph_tokens=max_graph_tokens)
    seen, compile_graph = launches_of(backend), backend.compile
    backend.compile = lambda *given: (compile_graph(*given), seen.clear())[0]
    found = rows_of(backend, hidden, sequences, steps)
    # This model's `logits` has no matmul, and so is not worth recording.
    assert set(seen) == {"take_rows"}
    assert_rows_close(found, rows_of(loaded(weights), hidden, sequences, steps), 2e-5)


def test_an_op_in_plain_torch_costs_the_others_no_replay():
    weights = Weights()
    run = (small_model(weights, with_experts=True), [range(5), range(3)], [(3, 1), (1, 1), (0, 1), (1, 0)])
    backend = triton_backend(weights, shipped_tiles=False, batches=[2])
    backend.choice.by_op["attend"] = PLAIN_TORCH
    seen = launches_of(backend)
    assert_rows_close(rows_of(backend, *run), rows_of(loaded(weights), *run), 2e-5)
    # It is launched for the recording and for the mixed step, and not for the three decode steps.
    assert seen.count("route") == 2


def test_the_arena_reuses_only_what_nothing_holds():
    arena = Arena(device)
    first, second, third = (arena.empty((size, 1024), torch.float32) for size in (100, 300, 50))
    arena.keep_only([first[7:, 3:], third.view(torch.int32)])
    smaller, larger = arena.empty((200, 1024), torch.float32), arena.empty((101, 1024), torch.float32)
    assert smaller.data_ptr() == second.data_ptr()
    for number, tensor in enumerate([first, third, smaller, larger]):
        tensor.fill_(number)
    assert [each.unique().tolist() for each in (first, third, smaller, larger)] == [[0], [1], [2], [3]]


def test_padding_adds_at_most_an_eighth_to_a_step_that_it_slows():
    sizes = buckets(8192, first=4)
    assert (sizes[:4], sizes[-1], buckets(3, first=4)) == ([4, 8, 16, 32], 8192, [3])
    assert all(above / below <= 1.125 for below, above in pairwise(sizes) if below >= 256)
    assert len(sizes) < 80


@pytest.mark.parametrize("seed", range(4))
def test_attentions_plan_covers_each_key_once_in_items_of_like_size(seed):
    draw, queue = random.Random(seed), triton_backend(Weights()).queue
    spans = [(slot, draw.choice([0, 5, 200, 900]), draw.choice([1, 1, 3, 40, 300])) for slot in range(31)]
    spans.append((31, 64000, draw.choice([1, 50])))
    inputs = StepInputs(Capacity(8192, 32, 70000), [], 16)
    inputs.spans[:] = torch.tensor(spans)
    step = DeviceInputs(queue, inputs)
    step.send(sum(count for *_, count in spans), 0)
    tile, group, spare = AttentionTile(128, 8, 2, 64), 4, 33
    counts = range(5, NO_LIMIT) if spans[-1][2] > 1 else range(1, 5)
    plan = Plans(queue, step).of(PlanSettings(tile, group, NO_LIMIT, counts, 0, spare, 64))
    item_count, join_count = plan.totals.tolist()
    items = plan.items.view(-1, 10)[:item_count].tolist()
    keys_of_tiles, partials = defaultdict(list), []
    for slot, _, _, _, number, first_key, end_key, split, splits, partial in items:
        keys_of_tiles[slot, number] += range(first_key, end_key)
        partials += [partial + split] if splits > 1 else []
    assert keys_of_tiles == {
        (slot, first // 32): list(range(start + min(count, first + 32)))
        for slot, start, count in spans
        if count in counts
        for first in range(0, count, 32)
    }
    assert sorted(partials) == list(range(len(partials)))
    assert len(partials) <= 2 * spare
    assert plan.joins[:join_count].tolist() == [
        at for at, item in enumerate(items) if item[8] > 1 and not item[7]
    ]
    assert max(end_key - first_key for *_, first_key, end_key, _, _, _ in items) < 64000 / 8


def test_neighbouring_ops_are_fused():
    weights = Weights()
    hidden = small_model(weights)
    backend = triton_backend(weights, shipped_tiles=False)
    seen = launches_of(backend)
    rows_of(backend, hidden, [[1, 2]], [[2]])
    attention = ["plan_attention", "attend"] * 2
    assert seen == ["take_rows", "write_cache", *attention, "arrange", "matmul", "norm", "take_rows"]


def test_the_batch_sizes_to_capture():
    usual = graph_batches([], 300)
    assert (usual[:5], usual[-3:]) == ([1, 2, 4, 8, 16], [256, 288, 300])
    assert graph_batches([8, 1, 64], 20) == [1, 8, 20]
    assert graph_batches([0], 20) == []


SAMPLINGS = [
    Sampling(logprobs=Sampling.RAW, top_n=3),
    Sampling(temperature=1.5, top_k=20, top_p=0.9, seed=7, logprobs=Sampling.PROCESSED, top_n=VOCABULARY),
    Sampling(
        temperature=1, repetition_penalty=3, frequency_penalty=1, count_from=4, logit_bias={3: 2, 9: -50}
    ),
]


def admit(slot, tokens, sampling=None, blocks=None, scored=0):
    admission = Admission(tokens=tokens, sampling=sampling, score_until=scored)
    new = [Blocks(ids=blocks or [2 * slot, 2 * slot + 1])]
    return Entry(slot=slot, admission=admission, new_blocks=new, count=len(tokens), sample=True)


def traffic():
    """Three sequences decode, one of them under a mask, and then a slot gets another with other blocks."""
    steps = [Step(entries=[admit(slot, [slot, 5, 5], SAMPLINGS[slot], scored=3) for slot in range(3)])]
    for start in range(3, 7):
        steps.append(Step(entries=[Entry(slot=slot, start=start, count=1, sample=True) for slot in range(3)]))
    steps[2].entries[1].allowed = b"\x0f\xf0"
    steps[-1].entries[0].CopyFrom(admit(0, list(range(20)), SAMPLINGS[2], [7, 6]))
    return [*steps, Step(entries=[Entry(slot=0, start=20, count=1, sample=True)])]


def engine_of(backend, hidden):
    return Engine(backend, trace(Formula(hidden)), Capacity(24, 3, 32), {CacheGroup(): 8})


def assert_same_tokens(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.id, ours.top_ids, ours.HasField("logprob")) == (
            theirs.id,
            theirs.top_ids,
            theirs.HasField("logprob"),
        )
        assert [ours.logprob, *ours.top_logprobs] == pytest.approx(
            [theirs.logprob, *theirs.top_logprobs], abs=tolerance
        )


def test_a_step_begins_before_the_last_ones_tokens_are_read():
    weights = Weights()
    hidden = small_model(weights)
    engine = engine_of(triton_backend(weights, shipped_tiles=False, batches=[3]), hidden)
    results, unfinished = [], []
    for step in traffic():
        unfinished.append(engine.begin(step, may_admit=True))
        if len(unfinished) == engine.max_unfinished:
            results.append(unfinished.pop(0)())
    waiting = engine_of(loaded(weights), hidden)
    for found, step in zip([*results, unfinished[0]()], traffic(), strict=True):
        for ours, theirs in zip(found.outcomes, waiting.run(step, may_admit=True).outcomes, strict=True):
            assert len(ours.tokens) == 1
            assert_same_tokens([*ours.scored, *ours.tokens], [*theirs.scored, *theirs.tokens])


def test_a_failed_sample_fails_the_step_that_was_begun_from_it():
    weights = Weights()
    table = weights.matrix(VOCABULARY, VOCABULARY)
    backend = triton_backend(weights, shipped_tiles=False)
    backend.storage.submatrices[table][0].weights[5, 9] = torch.nan
    engine = engine_of(backend, lambda ops: ops.embed(table, 0))
    first = engine.begin(Step(entries=[admit(0, [5]), admit(1, [6])]), may_admit=True)
    second = engine.begin(Step(entries=[Entry(slot=0, start=1, count=1, sample=True)]), may_admit=False)
    assert [outcome.error for finish in (first, second) for outcome in finish().outcomes] == [
        NOT_FINITE,
        "",
        NOT_FINITE,
    ]


class Unreadable(queue_module.Queue):
    """Its tensors have shapes and no values, so reading one on the host raises."""

    def __init__(self):
        super().__init__(Card(90, 132, 227 << 10), torch.device("meta"))

    def launch(self, *arguments, **settings):
        pass

    def fetch(self, values):
        return None


@pytest.mark.parametrize("batches", [[], [3]], ids=["eager", "captured"])
def test_no_step_reads_a_device_value_on_the_host(batches):
    def begin_all(replaced):
        weights = Weights()
        hidden, backend = (
            small_model(weights, with_experts=True),
            TritonBackend(Unreadable(), torch.bfloat16, Alone()),
        )
        with mock.patch.object(upload, "_check_finite"):
            backend.load(weights.all, lambda count: None)
        backend.graph_batches = batches
        for op in replaced:
            backend.choice.by_op[op] = PLAIN_TORCH
        engine = engine_of(backend, hidden)
        return [engine.begin(step, may_admit=True) for step in traffic()]

    assert len(begin_all(set())) == len(traffic())
    # The reference asks which experts were chosen, which shows that a read would be noticed.
    with pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta"):
        begin_all({"experts"})


@needs_gpu
def test_no_step_waits_for_the_gpu():
    weights = Weights()
    hidden = small_model(weights, with_experts=True)
    engine = engine_of(triton_backend(weights, torch.bfloat16, batches=[3]), hidden)
    for mode in ("default", "error"):
        for step in traffic():
            torch.cuda.set_sync_debug_mode(mode)
            try:
                finish = engine.begin(step, may_admit=True)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert all(outcome.tokens for outcome in finish().outcomes)


def test_a_cuda_graph_holds_the_collective(tmp_path):
    """A group of one rank, since NCCL refuses two on one card. The model is traced as if for two."""
    weights = Weights()
    hidden, run = small_model(weights), ([range(5)], [[3], [1], [1]])
    backend = triton_backend(weights, shipped_tiles=False, batches=[1])
    transport = "nccl" if DEVICE == "cuda" else "gloo"
    backend.collective = Distributed(ShardPlan(0, 1), transport, str(tmp_path / "store"), device)
    backend.collective.plan, sums = ShardPlan(0, 2), []
    add_up = backend.collective.all_reduce_in_place
    backend.collective._from_every_rank = lambda part: [part.clone()]
    backend.collective.all_reduce_in_place = lambda part: (sums.append(len(part)), add_up(part))
    try:
        found = rows_of(backend, hidden, *run)
    finally:
        gc.collect()
        torch.distributed.destroy_process_group()
    # A CUDA graph's all-reduce is called only as it is captured.
    assert sums == ([3, 1, 1] if DEVICE == "cpu" else [3, 1, 3, 1])
    assert_rows_close(found, rows_of(loaded(weights), hidden, *run), 2e-5)


def test_staged_words_arrive_whole_while_the_buffers_go_round(monkeypatch):
    monkeypatch.setattr(queue_module, "STAGING_WORDS", 50)
    queue, sizes = queue_module.queue_for(device), [7, 50, 44, 7, 333, 1]
    words = np.zeros(max(sizes), np.int32)
    sent = []
    for size in sizes:
        words[:] = np.arange(len(words)) + size
        sent.append(queue.send(words[:size]))
    assert [each.tolist() for each in sent] == [list(range(size, 2 * size)) for size in sizes]


def test_the_service_begins_a_step_while_the_last_is_unfinished_and_ends_on_a_late_fault():
    begun, second_has_begun = [], threading.Event()

    class Late:
        max_unfinished = 2

        def begin(self, step, may_admit, masks):
            begun.append(step.number)
            if step.number == 2:
                second_has_begun.set()

            def finish():
                assert second_has_begun.wait(60)
                if step.number == 3:
                    raise RuntimeError("the card has failed")
                return len(begun)

            return finish

    service, replies = ShardService(InfoResponse(), lambda _: Late(), Checks()), SimpleQueue()
    service._blocks = [1]
    for number in (1, 2, 3):
        service._arrived[number] = Arrival(Step(number=number), True, replies, service._wait_for_masks)
    with pytest.raises(RuntimeError, match="the card has failed"):
        service.run()
    assert replies.get() == 2


def on_both(logits, samplings, history=(3, 5, 5, 700, 5, 3)):
    """What the kernels draw, and what the host's sampler does."""
    queue, requests = triton_backend(Weights()).queue, [(each, history) for each in samplings]
    on_device = DeviceSampler(queue, logits.shape[1], queue.empty(len(logits), dtype=torch.int32))
    return sample(on_device, logits.to(device, copy=True), requests), sample(
        host_sampler(), logits.clone(), requests
    )


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_the_sampled_token_is_the_references(seed):
    draw, size = random.Random(seed), [1009, 5003][seed % 2]
    samplings = [
        Sampling(
            temperature=draw.choice([0, 0.3, 1, 1, 2.5]),
            top_k=draw.choice([0, 0, 1, 7, 300, 9000]),
            top_p=draw.choice([1, 1, 0.95, 0.5, 1e-6]),
            typical_p=draw.choice([1, 1, 0.9, 0.2]),
            repetition_penalty=draw.choice([1, 0.5, 1.7]),
            frequency_penalty=draw.choice([0, 0.5]),
            presence_penalty=draw.choice([0, -0.25]),
            count_from=2,
            seed=draw.getrandbits(64),
            logprobs=Sampling.PROCESSED,
            top_n=3,
        )
        for _ in range(10)
    ]
    logits = 3 * torch.randn(len(samplings), size, generator=torch.Generator().manual_seed(seed))
    # One token more or less at the edge of a filter would move every log-probability.
    assert_same_tokens(*on_both(logits, samplings))


def test_ties_extremes_and_rows_that_are_not_finite():
    logits = torch.randn(7, 5003, generator=torch.Generator().manual_seed(0))
    logits[:2, [4900, 77, 4096 + 77]] = 9
    logits[2, 500], logits[3, 4500], logits[4] = torch.nan, torch.inf, -torch.inf
    logits[5:] *= 1e9
    extremes = [
        Sampling(temperature=each, repetition_penalty=each, top_p=0.9, typical_p=0.9)
        for each in (1e-30, 1e30)
    ]
    tied = Sampling(temperature=1, top_k=2, logprobs=Sampling.PROCESSED)
    found, expected = on_both(logits, [Sampling(), tied, Sampling(), tied, tied, *extremes])
    assert (found[0].id, found[1].logprob) == (77, pytest.approx(-np.log(3)))
    assert found[2:5] == [None] * 3
    assert_same_tokens([*found[:2], found[5]], [*expected[:2], expected[5]])
    assert 0 <= found[6].id < 5003


def test_min_p_filters_a_few_rows_at_a_time_as_the_host_does(monkeypatch):
    monkeypatch.setattr(sampler_module, "MAX_MIN_P_ROWS", 2)
    samplings = [
        Sampling(temperature=1, top_p=0.9, min_p=0.05, seed=seed, logprobs=Sampling.PROCESSED, top_n=3)
        for seed in range(5)
    ]
    logits = 3 * torch.randn(len(samplings), 1009, generator=torch.Generator().manual_seed(0))
    assert_same_tokens(*on_both(logits, samplings))


def test_a_runner_frees_its_memory_without_a_collection():
    weights = Weights()
    graph = trace(Formula(small_model(weights)))
    backend = triton_backend(weights, shipped_tiles=False)
    gc.disable()
    try:
        runner = weakref.ref(backend.compile(graph, Capacity(24, 3, 32), {CacheGroup(): 8}))
        assert runner() is None
    finally:
        gc.enable()
