"""Every Triton kernel against the reference, in the tiles that a card gets, on seeded random shapes."""

import random

import pytest
import torch
from on_triton import (
    DEVICE,
    DTYPES,
    TOLERANCES,
    assert_like_reference,
    assert_rows_close,
    launches_of,
    rows_of,
    triton_backend,
)

from in_memory import Drawn, Weights, attention, latent_attention, loaded, recurrence
from shardline.backends.native.self_test import CODINGS
from shardline.backends.triton import latent_attention as latent_module
from shardline.backends.triton import matmuls
from shardline.backends.triton.candidates import PLAIN_TORCH, SAFE, TILED_OPS
from shardline.graph.attributes import Alibi, Experts, Rotary, Routing, Scores, Scoring
from shardline.graph.cache import RECURRENT, LayerCache
from shardline.layers.attention import cache_group
from shardline.weights.handles import Matrix
from shardline.weights.quantized import CodeType, Coding
from shardline.weights.sharding import ShardPlan

FP8 = Coding(8, 0, CodeType.FP8)


def each_dtype(cases, quick=None):
    """Each case gets one dtype in turn, in `make test` if it is among the `quick`. The rest are thorough."""

    def marks(index, at):
        if (index - at) % len(DTYPES):
            return pytest.mark.thorough
        return () if quick is None or index in quick else pytest.mark.slow

    marked = [
        pytest.param(case, dtype, marks=marks(index, at), id=f"{case}-{dtype}")
        for index, case in enumerate(cases)
        for at, dtype in enumerate(DTYPES)
    ]
    return pytest.mark.parametrize(("case", "dtype"), marked)


def product_of(weights, rows, matrix, bias=None):
    table = weights.matrix(rows, matrix.inputs)
    return lambda ops: ops.linear(ops.embed(table, 0), matrix, bias)


@each_dtype(range(6))
def test_dense_matmuls(case, dtype):
    draw, weights = random.Random(case), Weights(case)
    rows = [1, 2, 16, draw.randint(3, 15), 17, 70][case]
    matrix = weights.matrix(
        draw.randint(1, 100), draw.choice([draw.randint(1, 90), 512, draw.randint(500, 700)])
    )
    hidden = product_of(weights, rows, matrix, weights.vector(matrix.outputs) if case % 2 else None)
    assert_like_reference(weights, dtype, hidden, [range(rows)], [[rows]])


@each_dtype([3, 20])
def test_a_router_is_multiplied_in_float32(case, dtype):
    weights = Weights()
    weights.all[-1:] = [router := Matrix(weights.matrix(12, 130).slices, 12, 130, exact=True)]
    run = (product_of(weights, case, router), [range(case)], [[case]])
    assert_like_reference(weights, dtype, *run, tolerance=TOLERANCES[torch.float32])


# Inputs, group size and act-order: whole runs, then a cut inside a group, scattered groups and long ones.
GROUPINGS = [
    (512, 128, False),
    (128, 32, False),
    (147, 64, False),
    (203, 32, True),
    (128, 64, True),
    (333, 300, False),
]
ALL_CODINGS = list(dict.fromkeys([*CODINGS, Coding(4, 8), Coding(4, None), Coding(8, None), FP8]))


@each_dtype(range(2 * len(ALL_CODINGS)), quick=[1, 2, 5])
def test_packed_matmuls_and_look_ups(case, dtype, monkeypatch):
    # The dense copy is then made in more than one slab.
    monkeypatch.setattr(matmuls, "MAX_DEQUANTIZED_WEIGHTS", 64 * 128)
    draw, weights = random.Random(case), Weights(case)
    inputs, size, scattered = draw.choice(GROUPINGS[2:] if case % 2 else GROUPINGS[:2])
    module = Drawn(outputs := draw.randint(65, 100), inputs, ALL_CODINGS[case // 2], size, scattered)
    matrix, bias = weights.quantized(module), weights.vector(outputs) if case % 3 else None
    steps = [
        [draw.choice([1, 5, 16])],
        [draw.choice([17, 32, 33, 64]) if dtype != torch.float32 else 18],
        [257],
    ]
    rows = sum(count for (count,) in steps)
    run = (product_of(weights, rows, matrix, bias), [range(rows)], steps)
    # Codes are ordered by the card. Only one without FP8 never rounds activations to that.
    capability = 80 if case % 4 < 2 or module.coding() == FP8 else 90
    card = {"capability": capability} if DEVICE == "cpu" or capability == 80 else {}
    assert_like_reference(weights, dtype, *run, **card)
    run = (lambda ops: ops.embed(matrix, 3), [[0, 3, outputs + 2, outputs + 3, 40]], [[5]])
    expected = torch.nn.functional.pad(module.meant(), (0, 0, 3, 1))[run[1][0]]
    assert torch.equal(rows_of(triton_backend(weights, dtype), *run), expected.to(dtype).float())


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("inputs", [256, 150])
def test_fp8_matmuls_quantize_each_run_of_activations_as_torch_does(dtype, inputs):
    weights, module = Weights(), Drawn(70, inputs, FP8, 128, False)
    hidden = product_of(weights, 131, weights.quantized(module))
    backend = triton_backend(weights, dtype)
    if not backend.queue.card.has_fp8:
        pytest.skip("this card has no FP8")
    x = weights.all[-1].slices[0].read(dtype).float()
    scales = torch.cat([run.abs().amax(1, keepdim=True).expand_as(run) for run in x.split(128, 1)], 1) / 448
    rounded = (x * (1 / scales)).to(torch.float8_e4m3fn).float() * scales
    found = rows_of(backend, hidden, [range(131)], [[131]])
    assert_rows_close(found, rounded @ module.meant().T, 1.5e-2)
    assert 0.01 < (found - x @ module.meant().T).norm() / found.norm() < 0.04


def test_the_reference_reads_codes_that_were_put_in_the_kernels_order():
    weights = Weights()
    hidden = product_of(weights, 3, weights.quantized(Drawn(20, 256, Coding(4, None), 64, False)))
    backend = triton_backend(weights)
    backend.choice.by_op["linear"] = PLAIN_TORCH
    found, expected = (rows_of(each, hidden, [range(3)], [[3]]) for each in (backend, loaded(weights)))
    assert_rows_close(found, expected, 1e-5)


@each_dtype([(3, 22, 10, 6, 2), (2, 70, 130, 0, 19), (2, 16, 16, 70, 70)])
def test_matmuls_by_head(case, dtype):
    heads, outputs, inputs, kept, rows = case
    weights = Weights()
    slices = tuple(weights.matrix(outputs, inputs).slices[0] for _ in range(heads))
    weights.all[:] = [matrix := Matrix(slices, heads * outputs, inputs, heads=heads)]
    table = weights.matrix(rows, heads * (inputs + kept))
    run = (lambda ops: ops.linear_by_head(ops.embed(table, 0), matrix), [range(rows)], [[rows]])
    assert_like_reference(weights, dtype, *run)


@pytest.mark.parametrize(
    "routing",
    [
        Routing(3, True),
        Routing(4, False, factor=2.5),
        Routing(3, True, Scores.SIGMOID, 4, 2, 2),
        Routing(2, False, Scores.SOFTMAX, 3, 1),
    ],
    ids=repr,
)
def test_routing(routing):
    weights = Weights()
    table, bias = weights.matrix(9, 60), weights.vector(60) if routing.scores else None
    run = (lambda ops: ops.route(ops.embed(table, 0), routing, bias), [range(9)], [[9]])
    found, expected = (rows_of(each, *run) for each in (triton_backend(weights), loaded(weights)))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)


def test_a_row_of_nan_is_routed_to_distinct_experts_that_exist():
    weights = Weights()
    table = weights.matrix(1, 15)

    def hidden(ops):
        return ops.route(
            ops.scale(ops.embed(table, 0), torch.nan), Routing(4, True, Scores.SOFTMAX, 3, 2), None
        )

    chosen = set(rows_of(triton_backend(weights), hidden, [[0]], [[1]])[0, :4].tolist())
    assert len(chosen) == 4
    assert chosen <= set(range(15))


def stored_as(weights, how, outputs, inputs, expert):
    def packed(outputs, coding, size, scattered=False):
        module = Drawn(outputs, inputs, coding, size, scattered)
        module.codes = module.codes[:, ::-1].copy() if expert % 2 else module.codes
        module.scales /= 1 + expert % 2
        return weights.quantized(module)

    if how == "dense" or (how == "mixed" and expert == 1):
        return weights.matrix(outputs, inputs, scale=inputs**-0.5)
    if how == "mixed":
        # Halves that cannot be one product, and that differ between experts.
        halves = [packed(outputs // 2, Coding(bits, None), 16 + 9 * expert, True) for bits in (4, 8)]
        weights.all[-2:] = [Matrix(halves[0].slices + halves[1].slices, outputs, inputs)]
        return weights.all[-1]
    return packed(outputs, FP8 if how == "fp8" else Coding(4, None), 32, how == "act-order")


@each_dtype(["dense", "packed", "act-order", "mixed", "fp8"], quick=[2])
def test_a_share_of_the_experts(case, dtype):
    weights, (width, inner) = Weights(), (64, 32) if case == "packed" else (38, 11)
    ups, downs = (
        [stored_as(weights, case, *shape, expert) for expert in range(3)]
        for shape in ((2 * inner, width), (width, inner))
    )
    table = weights.matrix(90, 6 + width)

    def hidden(ops):
        logits, x = ops.columns(ops.embed(table, 0), [6, width])
        return ops.experts(x, ops.route(logits, Routing(2, True), None), Experts(2, ups, downs, "silu"))

    # One step has a single pair for each expert, and the last more than one tile of them.
    steps = [[1], [50 if dtype == torch.float32 else 89]] if case != "mixed" else [[7]]
    tolerance = 0.15 if case == "fp8" and dtype != torch.float32 else 2 * TOLERANCES[dtype]
    assert assert_like_reference(weights, dtype, hidden, [range(90)], steps, tolerance=tolerance).any()


ROW_OPS = [
    "add",
    "scale",
    "rms_norm",
    "head_norm",
    "layer_norm",
    "add_and_norm",
    "add_and_layer_norm",
    "gated",
]


@each_dtype(
    [*ROW_OPS, "silu", "gelu", "gelu_tanh", "relu", "tanh", "rotate", "rotate_tail", "rotate_adjacent"]
)
def test_row_ops(case, dtype):
    weights, width = Weights(), 2 * random.Random(f"{case}{dtype}").choice([7, 32, 293])
    table = weights.matrix(7, 6 * width, scale=4)
    weight, bias, short = (weights.vector(size) for size in (3 * width, 3 * width, width))

    def rotary(pairs, **options):
        return Rotary(lambda _: torch.linspace(1, 1e-3, pairs), **options)

    whole, part, adjacent = rotary(width // 2), rotary(3, magnitude=1.2), rotary(5, adjacent=True)

    def hidden(ops):
        x, y = ops.columns(ops.embed(table, 0), [3 * width] * 2)

        def with_residual(norm):
            total = ops.add(x, y)
            return ops.add(norm(total), total)

        formulas = {
            "add": lambda: ops.add(x, y),
            "scale": lambda: ops.scale(ops.scale(y, 0.3), 1.0, weight),
            "rms_norm": lambda: ops.rms_norm(y, weight, 1e-2),
            "head_norm": lambda: ops.rms_norm(y, short, 1e-2),
            "layer_norm": lambda: ops.layer_norm(y, weight, bias, 1e-2),
            "add_and_norm": lambda: with_residual(lambda total: ops.rms_norm(total, weight, 1e-2)),
            "add_and_layer_norm": lambda: with_residual(
                lambda total: ops.layer_norm(total, weight, bias, 1e-2)
            ),
            "gated": lambda: ops.activate(x, "silu", y),
            "rotate": lambda: ops.rotate(y, whole, width),
            "rotate_tail": lambda: ops.rotate(y, part, width, first=5),
            "rotate_adjacent": lambda: ops.rotate(y, adjacent, width, first=3),
        }
        return formulas.get(case, lambda: ops.activate(y, case))()

    assert_like_reference(weights, dtype, hidden, [range(7)], [[1], [6]])


@each_dtype([(5, 3, 2), (16, 40, 4)])
def test_the_recurrent_ops_in_padded_batches_too(case, dtype):
    weights, steps = Weights(), [(18, 1), (1, 1), (0, 1), (2, 0)]
    hidden = recurrence(weights, ShardPlan(1, 2).heads(6, 3), *case)
    assert_like_reference(weights, dtype, hidden, [range(21), range(30, 33)], steps, RECURRENT, batches=[2])


@each_dtype(["window-1", "window-21", "cap", "alibi", "latent", "sinks", "fp8"], quick=[1, 4, 5, 6])
def test_attentions_variants(case, dtype):
    weights, steps = Weights(), [(1, 50), (20, 1), (1, 1), (0, 19)]
    options = {
        "window-1": {"window": 1},
        "window-21": {"window": 21},
        "cap": {"cap": 0.8},
        "alibi": {"alibi": Alibi(torch.linspace(0.01, 0.4, 3), 0.3)},
        "latent": {"latent": True},
        "sinks": {"sinks": weights.vector(3, scale=3)},
        "fp8": {"kept_as": torch.float8_e4m3fn},
    }[case]
    hidden = attention(weights, ShardPlan(0, 1).heads(3, 1), 6, 22, **options)
    assert_like_reference(weights, dtype, hidden, [range(22), range(71)], steps, options.get("window"))


@each_dtype([(torch.int8, 80, 64), (torch.int4, 80, 64), (torch.int4, 6, 22)], quick=[0, 1])
def test_attention_over_an_integer_cache(case, dtype):
    (kept_as, *dims), weights, steps = case, Weights(), [(1, 30), (20, 1), (1, 1)]
    hidden = attention(weights, ShardPlan(0, 1).heads(4, 2), *dims, kept_as=kept_as)
    assert_like_reference(weights, dtype, hidden, [range(22), range(32)], steps)


@each_dtype(range(6), quick=[1, 2])
def test_attention_over_ragged_batches(case, dtype):
    draw, weights = random.Random(case), Weights(case)
    group, kv_heads = [(1, 2), (4, 2), (3, 3), (19, 1), (2, 1), (7, 2)][case]
    heads = ShardPlan(case % 2, 2).heads(group * kv_heads, kv_heads)
    key_dim = draw.choice([64, 80, 96, 128, 256, draw.randint(1, 50)])
    hidden = attention(weights, heads, key_dim, draw.choice([key_dim, draw.randint(1, 80)]))
    steps = [
        (1, 3, 17),
        *([draw.choice([0, 1, 1, 2, 15, 16, 23]) for _ in range(3)] for _ in range(2)),
        (1, 1, 1),
    ]
    sequences = [
        [(slot + 5 * at) % 97 for at in range(sum(step[slot] for step in steps))] for slot in range(3)
    ]
    assert_like_reference(weights, dtype, hidden, sequences, [step for step in steps if any(step)])


@each_dtype([0, 100], quick=[1])
def test_a_long_context_is_split(case, dtype):
    weights, length = Weights(), 4000 if DEVICE == "cuda" else 150
    hidden = attention(weights, ShardPlan(0, 1).heads(1, 1), 24, 24, window=case)
    run = (hidden, [[at * at % 97 for at in range(length + 2)]], [[length], [1], [1]], case)
    assert_like_reference(weights, dtype, *run)


@each_dtype(["sinks", "plain"], quick=[0])
def test_a_short_turn_on_a_long_prefix_is_split_beside_short_sequences(case, dtype):
    weights, length = Weights(), 4000 if DEVICE == "cuda" else 140 if dtype == torch.float32 else 270
    sinks = weights.vector(2, scale=3) if case == "sinks" else None
    hidden = attention(weights, ShardPlan(0, 1).heads(2, 1), 16, 16, sinks=sinks)
    sequences = [[at * at % 97 for at in range(length + 16)], range(4)]
    assert_like_reference(weights, dtype, hidden, sequences, [(length, 2), (12, 1), (4, 1)])


@each_dtype([2, 3], quick=[0])
def test_mla_expands_a_prompts_own_keys_and_keeps_the_earlier_ones_absorbed(case, dtype, monkeypatch):
    monkeypatch.setattr(latent_module, "MIN_EXPANDED_TOKENS", 10)
    weights, steps = Weights(), [(70, 1, 0), (1, 20, 2), (23, 1, 1), (1, 3, 1)]
    run = (latent_attention(weights, case, 32, 16, 6, 20), [range(95), range(25), range(4)], steps)
    backend = triton_backend(weights, dtype)
    launches = launches_of(backend)
    assert_rows_close(
        rows_of(backend, *run), rows_of(loaded(weights, None, dtype), *run), 2 * TOLERANCES[dtype]
    )
    # The last step is too small to be expanded.
    assert launches.count("attend") == 3 * 3 + 2


@each_dtype(["random", "repeated"], quick=[1])
def test_deltanets_chunked_prefill_carries_its_state_on(case, dtype):
    """Where tokens repeat, all keys of a chunk are the same, which is hardest on its triangular system."""
    weights = Weights()
    hidden = recurrence(weights, ShardPlan(0, 1).heads(2, 1), 16, 24)
    # Hardly anything fades.
    weights.all[1].slices[0].tensor.values.mul_(0.01)
    tokens = [at * at % 97 if case == "random" else 5 for at in range(110)]
    steps = [(70, 3), (1, 33), (39, 1)]
    assert_like_reference(
        weights, dtype, hidden, [tokens, tokens], steps, RECURRENT, tolerance=4 * TOLERANCES[dtype]
    )


@each_dtype(["packed", "attention", "recurrence"], quick=[0])
def test_the_safe_tiles(case, dtype):
    weights, group = Weights(), RECURRENT if case == "recurrence" else 0
    if case == "packed":
        hidden = product_of(weights, 97, weights.quantized(Drawn(70, 256, Coding(4, 8), 128, False)))
    else:
        hidden = {"attention": attention, "recurrence": recurrence}[case](
            weights, ShardPlan(0, 1).heads(2, 1), 16, 16
        )
    backend, run = triton_backend(weights, dtype), (hidden, [range(37), range(3)], [(36, 1), (1, 2)], group)
    backend.choice.by_op = dict.fromkeys(TILED_OPS, SAFE)
    assert_rows_close(rows_of(backend, *run), rows_of(loaded(weights, None, dtype), *run), TOLERANCES[dtype])


@each_dtype([(8, False), (3, False), (4, True)])
def test_rotary_with_the_cache_write(case, dtype):
    weights, (pairs, adjacent) = Weights(), case
    rotary, heads = (
        Rotary(lambda _: torch.linspace(1, 1e-2, pairs), adjacent=adjacent),
        ShardPlan(0, 1).heads(4, 2),
    )
    table, cache = weights.matrix(30, 8 * 16), LayerCache(2, 16, 16, cache_group(None))

    def hidden(ops):
        q, k, v = ops.columns(ops.embed(table, 0), [64, 32, 32])
        return ops.attend(
            ops.rotate(q, rotary, 16), ops.rotate(k, rotary, 16), v, cache, heads, Scoring(0.25)
        )

    assert_like_reference(weights, dtype, hidden, [range(20), range(9, 12)], [(18, 1), (1, 2), (1, 0)])
