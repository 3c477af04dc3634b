"""Every native op against the reference, on every instruction set that this CPU runs."""

import mmap
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from in_memory import Drawn, Formula, Weights, attention, loaded, recurrence, run_steps
from shardline.backends.native import self_test as isa_module
from shardline.backends.native.fusion import LinearWithEpilogue, fuse_epilogues
from shardline.backends.native.library import KernelError, Machine, supports
from shardline.graph.attributes import Alibi, Experts, Rotary, Routing, Scores
from shardline.graph.cache import RECURRENT, CacheGroup
from shardline.graph.inputs import Capacity
from shardline.graph.liveness import Liveness
from shardline.graph.trace import trace
from shardline.problems import Problem
from shardline.weights.quantized import CodeType, Coding
from shardline.weights.sharding import ShardPlan

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


# The model of AVX-512 has its tiles, layout and rounding, and runs anywhere.
@pytest.fixture(params=["avx512", "avx512-plain", "avx512-model", "avx2", "portable"], scope="module")
def isa(request):
    if not supports(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    return request.param


def attention_slack(isa, dtype, key_dim, latent=False):
    """Products of pairs round the queries and the weights to bf16."""
    paired = isa.startswith("avx512") and dtype == torch.bfloat16 and key_dim % 2 == 0 and not latent
    return 2e-2 if paired else 2e-5


def both(isa, dtype, weights, hidden, sequences, steps, window=0):
    backends = (loaded(weights, isa, dtype), loaded(weights, None, dtype))
    return [torch.cat(run_steps(backend, hidden, sequences, steps, window)) for backend in backends]


@DTYPES
@seeded
@given(st.integers(1, 20), st.integers(1, 200), st.integers(1, 130), st.booleans(), st.booleans())
@example(rows=110, outputs=70, inputs=4500, bias=True, transposed=False)
@example(rows=1, outputs=129, inputs=1, bias=False, transposed=True)
@example(rows=2, outputs=64, inputs=64, bias=False, transposed=True)
def test_linear(isa, dtype, rows, outputs, inputs, bias, transposed):
    weights = Weights()
    table, matrix = weights.matrix(rows, inputs), weights.matrix(outputs, inputs, transposed, inputs**-0.5)
    vector = weights.vector(outputs) if bias else None

    # The rows come out of a table of this dtype, so rounding them to it changes nothing.
    def hidden(ops):
        return ops.linear(ops.embed(table, 0), matrix, vector)

    torch.testing.assert_close(*both(isa, dtype, weights, hidden, [range(rows)], [[rows]]), atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    "coding", [*isa_module.CODINGS, Coding(4, 8), Coding(8, None), Coding(4, 0, CodeType.MXFP4)], ids=repr
)
@settings(seeded, max_examples=8)
@given(
    st.integers(1, 20),
    st.integers(1, 150),
    st.integers(1, 400),
    st.sampled_from([5, 32, 64, 300]),
    st.booleans(),
)
@example(rows=70, outputs=65, inputs=1030, size=128, scattered=False)
def test_quantized_matmuls(isa, coding, rows, outputs, inputs, size, scattered):
    weights, module = Weights(), Drawn(outputs, inputs, coding, size, scattered)
    table, matrix, bias = weights.matrix(rows, inputs), weights.quantized(module), weights.vector(outputs)
    x = table.slices[0].read(torch.float32)
    expected, scale = x @ module.meant().T + bias.load(), x.abs() @ module.meant().abs().T + 1

    def product(dtype, steps, threads=2):
        def hidden(ops):
            return ops.linear(ops.embed(table, 0), matrix, bias)

        return run_steps(loaded(weights, isa, dtype, threads), hidden, [range(rows)], steps)[0]

    # Below float32, activations may be rounded to 8 bits.
    for dtype, tolerance in ((torch.float32, 2e-6), (torch.bfloat16, 2e-2)):
        whole = product(dtype, [[rows]])
        assert ((whole - expected).abs() / scale).max() < tolerance
        assert torch.equal(whole, product(dtype, [[1]] * rows, threads=1))
    backend = loaded(weights, isa)
    (looked_up,) = run_steps(backend, lambda ops: ops.embed(matrix, 0), [range(outputs)], [[outputs]])
    assert torch.equal(looked_up, module.meant())


@pytest.mark.parametrize("bits", [4, 8])
def test_an_outlier_does_not_drown_its_neighbours(isa, bits):
    weights, module = Weights(), Drawn(70, 203, Coding(bits, None), 64, False)
    table, matrix = weights.matrix(11, 203), weights.quantized(module)
    # Value with and without outliers share tiles.
    table.slices[0].tensor.values[::3, 7::64] = 300
    x = table.slices[0].read(torch.bfloat16).float()

    def hidden(ops):
        return ops.linear(ops.embed(table, 0), matrix, None)

    whole, singly = (
        run_steps(loaded(weights, isa, torch.bfloat16), hidden, [range(11)], steps)[0]
        for steps in ([[11]], [[1]] * 11)
    )
    assert torch.equal(whole, singly)
    error = (whole - x @ module.meant().T).norm(dim=1)
    assert error[::3].max() < 2 * error[1::3].mean()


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
def test_routing_and_a_share_of_the_experts(isa, routing):
    weights = Weights()
    table, bias = weights.matrix(40, 12 + 37), weights.vector(12, scale=0.1) if routing.scores else None
    ups, downs = ([weights.matrix(*shape, scale=0.2) for _ in range(7)] for shape in ((2 * 11, 37), (37, 11)))
    experts = Experts(3, ups, downs, "silu")

    def hidden(ops):
        logits, x = ops.columns(ops.embed(table, 0), [12, 37])
        return ops.experts(x, ops.route(logits, routing, bias), experts)

    found, expected = both(isa, torch.float32, weights, hidden, [range(40)], [[1], [2], [37]])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert found.any()


@DTYPES
def test_embed_gives_zeros_for_another_shards_ids(isa, dtype):
    weights = Weights()
    table = weights.matrix(70, 33)
    found, expected = both(isa, dtype, weights, lambda ops: ops.embed(table, 5), [range(80)], [[80]])
    assert torch.equal(found, expected)
    assert found.any(dim=1).tolist() == [5 <= token < 75 for token in range(80)]


@pytest.mark.parametrize("width", [2, 14, 64, 586])
@pytest.mark.parametrize(
    "op", ["add", "rms_norm", "layer_norm", "rotate", "silu", "gelu", "gelu_tanh", "relu", "gated"]
)
def test_row_ops(isa, op, width):
    weights = Weights()
    table, weight, bias = (
        weights.matrix(19, 6 * width, scale=8),
        weights.vector(3 * width),
        weights.vector(3 * width),
    )
    rotary = Rotary(lambda _: torch.linspace(1, 1e-3, width // 2))

    def hidden(ops):
        x, y = ops.columns(ops.embed(table, 0), [3 * width] * 2)
        formulas = {
            "add": lambda: ops.add(x, y),
            "rms_norm": lambda: ops.rms_norm(y, weight, 1e-2),
            "layer_norm": lambda: ops.layer_norm(y, weight, bias, 1e-2),
            "rotate": lambda: ops.rotate(y, rotary, width),
            "gated": lambda: ops.activate(x, "silu", y),
        }
        return formulas.get(op, lambda: ops.activate(y, op))()

    found, expected = both(isa, torch.float32, weights, hidden, [range(19)], [[1], [18]])
    torch.testing.assert_close(found, expected, atol=4e-6, rtol=2e-6)


@DTYPES
@pytest.mark.parametrize(
    "options",
    [
        *({"window": window} for window in (1, 5, 16, 41)),
        {"cap": 0.8},
        {"latent": True},
        {"sinks": 7},
        {"kept_as": torch.float8_e4m3fn},
        {"alibi": Alibi(torch.linspace(0.01, 0.4, 7), 0.3)},
    ],
    ids=str,
)
def test_attentions_variants(isa, dtype, options):
    weights, steps = Weights(), [(1, 50), (33, 1), (1, 1), (0, 17), (45, 2)]
    options = options | {"sinks": weights.vector(7, scale=3)} if "sinks" in options else options
    hidden = attention(weights, ShardPlan(0, 1).heads(7, 1), 6, 22, **options)
    found, expected = both(isa, dtype, weights, hidden, [range(80), range(71)], steps, options.get("window"))
    slack = attention_slack(isa, dtype, key_dim=6, latent=options.get("latent"))
    torch.testing.assert_close(found, expected, atol=slack, rtol=0)


@DTYPES
@seeded
@given(
    group=st.integers(1, 7),
    kv_heads=st.integers(1, 3),
    rank=st.integers(0, 2),
    dims=st.tuples(st.integers(1, 80), st.integers(1, 80)),
    steps=st.lists(st.tuples(*[st.sampled_from([0, 1, 1, 2, 15, 16, 37])] * 3).filter(any), max_size=4),
)
def test_attention(isa, dtype, group, kv_heads, rank, dims, steps):
    ranks = min(3, group * kv_heads)
    weights, steps = Weights(), [(1, 3, 17), *steps]
    hidden = attention(weights, ShardPlan(rank % ranks, ranks).heads(group * kv_heads, kv_heads), *dims)
    sequences = [
        [(slot + 5 * at) % 97 for at in range(sum(step[slot] for step in steps))] for slot in range(3)
    ]
    found, expected = both(isa, dtype, weights, hidden, sequences, steps)
    torch.testing.assert_close(found, expected, atol=attention_slack(isa, dtype, dims[0]), rtol=0)


@pytest.mark.parametrize("kept_as", [torch.int8, torch.int4], ids=str)
@pytest.mark.parametrize(
    ("heads", "dims", "options"),
    [((7, 1), (6, 22), {"window": 41}), ((2, 2), (64, 64), {}), ((6, 2), (80, 128), {"cap": 0.8})],
)
def test_attention_over_an_integer_cache(isa, kept_as, heads, dims, options):
    steps, sequences = [(1, 50), (33, 1), (1, 1), (0, 17), (45, 2)], [range(80), range(71)]
    weights, window = Weights(), options.get("window")
    hidden = attention(weights, ShardPlan(0, 1).heads(*heads), *dims, kept_as=kept_as, **options)
    found, expected = both(isa, torch.float32, weights, hidden, sequences, steps, window)
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
    whole = run_steps(loaded(weights, isa, threads=1), hidden, sequences, [(80, 71)], window)
    assert torch.equal(found, torch.cat(whole))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float32, {"window": 5}),
        (torch.float32, {"window": 1100}),
        (torch.float32, {"window": 1500, "chunked": True}),
        (torch.float32, {"latent": True}),
        (torch.float32, {"sinks": 7}),
        (torch.float32, {"alibi": Alibi(torch.linspace(0.001, 1.0, 7), 0.3)}),
        (torch.float32, {"kept_as": torch.int8}),
        (torch.float32, {"kept_as": torch.int4, "window": 1100}),
    ],
    ids=str,
)
def test_partitions_of_a_long_context_give_the_same_bits_on_any_threads(isa, dtype, options):
    # A partition has 1,024 keys. The short steps are split among threads, and cross the partitions' ends.
    steps = [(1022, 3), (1, 1), (1, 0), (1, 1), (1021, 1), (4, 1), (93, 0), (1, 1)]
    generator, weights = torch.Generator().manual_seed(0), Weights()
    sequences = [torch.randint(97, (count,), generator=generator).tolist() for count in (2144, 8)]
    options = options | {"sinks": weights.vector(7, scale=3)} if "sinks" in options else options
    hidden, window = attention(weights, ShardPlan(0, 1).heads(7, 1), 6, 22, **options), options.get("window")
    found, expected = both(isa, dtype, weights, hidden, sequences, steps, window)
    torch.testing.assert_close(found, expected, atol=2.5 * attention_slack(isa, dtype, 6), rtol=0)
    for threads, cut in ((1, [(2144, 8)]), (40, steps)):
        again = run_steps(loaded(weights, isa, dtype, threads), hidden, sequences, cut, window)
        assert torch.equal(found, torch.cat(again))


@pytest.mark.parametrize(("kept_as", "error"), [(torch.int8, 0.015), (torch.int4, 0.15)], ids=str)
def test_an_integer_cache_is_as_exact_as_its_bits_allow(kept_as, error):
    def attended(kept_as):
        weights = Weights()
        hidden = attention(weights, ShardPlan(0, 1).heads(4, 2), 64, 64, kept_as=kept_as)
        return torch.cat(run_steps(loaded(weights), hidden, [range(90)], [[90]]))

    exact = attended(None)
    assert error / 3 < (attended(kept_as) - exact).norm() / exact.norm() < error


@pytest.mark.parametrize(("key_dim", "value_dim", "taps"), [(5, 3, 2), (128, 128, 4), (16, 70, 5)])
def test_the_recurrent_ops(isa, key_dim, value_dim, taps):
    weights, sequences = Weights(), [range(40), range(50, 71)]
    hidden = recurrence(weights, ShardPlan(1, 2).heads(9, 3), key_dim, value_dim, taps)
    steps = [(1, 17), (2, 1), (1, 1), (0, 2), (36, 0)]
    found, expected = both(isa, torch.float32, weights, hidden, sequences, steps, RECURRENT)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    whole = run_steps(loaded(weights, isa, threads=1), hidden, sequences, [(40, 21)], RECURRENT)
    assert torch.equal(found, torch.cat(whole))


@pytest.mark.parametrize("function", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("coding", [None, Coding(4, None)], ids=repr)
def test_a_fused_gate_and_residual_change_no_bit(isa, function, coding, monkeypatch):
    weights = Weights()
    table, biases = weights.matrix(110, 70), (weights.vector(256), weights.vector(70))
    up, down = (
        weights.quantized(Drawn(*shape, coding, 32, False)) if coding else weights.matrix(*shape)
        for shape in ((256, 70), (70, 128))
    )

    def hidden(ops):
        x = ops.embed(table, 0)
        gate, factor = ops.columns(ops.linear(x, up, biases[0]), [128, 128])
        return ops.add(x, ops.linear(ops.activate(gate, function, factor), down, biases[1]))

    backend = loaded(weights, isa, torch.bfloat16)
    graph = fuse_epilogues(trace(Formula(hidden)), lambda matrix: len(backend.storage.matrices[matrix]) == 1)
    assert sum(isinstance(node, LinearWithEpilogue) for node in graph.nodes) == 2
    (fused,) = run_steps(backend, hidden, [range(110)], [[1], [2], [107]])
    monkeypatch.setattr("shardline.backends.native.backend.fuse_epilogues", lambda graph, _: graph)
    assert torch.equal(fused, *run_steps(backend, hidden, [range(110)], [[110]]))


@DTYPES
@pytest.mark.parametrize("latent", [False, True])
def test_what_a_block_held_before_changes_nothing(isa, dtype, latent):
    x, table = torch.randn(1, 32, generator=torch.Generator().manual_seed(0)), ints([0])
    for stale in (0, torch.nan):
        cache, out = torch.full((1, 512), stale, dtype=dtype), torch.zeros(1, 16)
        arrays = [cache, out, x[:, : 16 + 16 * latent], x[:, :16], x[:, 16:], ints([0, 0, 1]), table]
        Machine(isa, 1).run_once("attend", arrays, [*HEADS[:-2], latent, 0], rows=1)
        assert torch.equal(out, x[:, 16:].to(dtype).float())


@DTYPES
def test_bits_depend_on_neither_neighbours_nor_chunks_nor_threads(isa, dtype):
    weights = Weights()
    attend = attention(weights, ShardPlan(1, 2).heads(9, 3), 24, 24)
    up, down, norm = weights.matrix(2200, 120, scale=0.1), weights.matrix(70, 2200), weights.vector(2200)

    def hidden(ops):
        inner = ops.activate(ops.linear(attend(ops), up, None), "silu")
        return ops.linear(ops.rms_norm(inner, norm, 1e-5), down, None)

    ours, other = list(range(90)), list(range(96, 6, -1))
    (whole,) = run_steps(loaded(weights, isa, dtype, threads=1), hidden, [ours], [[90]])
    (one_by_one,) = run_steps(loaded(weights, isa, dtype, threads=2), hidden, [ours], [[1]] * 90)
    steps = [(1, 1), (0, 2), (2, 1), (3, 1), (0, 5), (60, 47), (24, 33)]
    _, in_company = run_steps(loaded(weights, isa, dtype, threads=5), hidden, [other, ours], steps)
    assert torch.equal(whole, one_by_one)
    assert torch.equal(whole, in_company)


def test_a_step_is_one_native_call_and_buffers_are_reused():
    weights = Weights()
    table = weights.matrix(4, 4)

    def hidden(ops):
        x = ops.embed(table, 0)
        for _ in range(50):
            x = ops.add(x, ops.linear(x, table, None))
        return x

    runner = loaded(weights, "portable").compile(trace(Formula(hidden)), Capacity(4, 1, 4), {})
    assert len(runner.stages) == 1
    assert len(Liveness(trace(Formula(hidden))).buffers) == 4


def test_a_stray_torch_call_raises_while_tracing():
    table = Weights().matrix(4, 4)
    with pytest.raises(TypeError):
        trace(Formula(lambda ops: torch.relu(ops.embed(table, 0))), 1)


def ints(*rows):
    return torch.tensor(rows, dtype=torch.int32)


X, OUT = torch.zeros(2, 16), torch.zeros(2, 16)
PANELS = torch.zeros(4, 48, dtype=torch.int32)
CACHE, HEADS = torch.zeros(2, 512), [1, 1, 1, 0, 1.0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("op", "arrays", "numbers", "complaint"),
    [
        ("add", [OUT, X, torch.zeros(2, 15)], [], "15 wide, not 16"),
        ("add", [OUT, X, X[:1]], [], "room for 1 rows, not 2"),
        ("add", [OUT, X, OUT], [], "overlaps"),
        ("add", [OUT, X, X.bfloat16()], [], "has type 1"),
        ("add", [OUT, X], [], "array is missing"),
        ("add", [OUT, X, X], [1], "too many"),
        ("add", [OUT, X, torch.zeros(16, 2).T], [], "adjacent"),
        ("linear", [torch.zeros(1, 64 * 14), OUT, X], [], "does not hold 16 outputs of 16 inputs"),
        ("pack", [torch.zeros(1, 64 * 16), X], [63, 0], "outside the matrix"),
        ("pick", [OUT, X, ints([0], [2])], [], "row 2 is not below 2"),
        ("rotate", [OUT, X, ints([0], [-1]), torch.zeros(9, 8)], [8, 0, 0, 0, 0], "position -1"),
        ("attend", [CACHE, OUT, X, X, X, ints([0, 0, 2]), ints([2])], HEADS, "block 2 is not below 2"),
        ("attend", [CACHE, OUT, X, X, X, ints([1, 0, 2]), ints([0])], HEADS, "slot 1"),
        ("attend", [CACHE, OUT, X, X, X, ints([0, 15, 2]), ints([0])], HEADS, "more than a table holds"),
        ("attend", [CACHE, OUT, X, X, X, ints([0, 15, 2]), ints([0, 0])], HEADS, "written twice"),
        ("attend", [CACHE, OUT, X, X, X, ints([0, 0, 1]), ints([0])], HEADS, "fewer than 2 rows"),
        ("linear_quantized", [PANELS, ints([8]), OUT, X], [4, 0, 8, 0], "do not hold these runs"),
        ("linear_quantized", [PANELS, ints([15]), OUT, X], [4, 0, 8, 0], "16 outputs of 16 inputs"),
        ("linear_quantized", [PANELS, ints([16]), ints([16] * 16), OUT, X], [4, 0, 8, 0], "input 16"),
        ("linear_quantized", [PANELS, ints([16]), OUT, X], [5, 0, 8, 0], "no code 0 of 5 bits"),
        ("all_reduce", [OUT, X], [], "not joined"),
    ],
)
def test_sizes_are_checked_at_the_boundary(op, arrays, numbers, complaint):
    with pytest.raises(KernelError, match=complaint):
        Machine("portable", 1).run_once(op, arrays, numbers, rows=2)


@DTYPES
def test_the_start_up_check_accepts_sound_kernels(isa, dtype, monkeypatch):
    monkeypatch.setattr(isa_module, "candidates", lambda: [isa, "portable"])
    assert isa_module.start_machine(2, dtype).isa == isa


def test_the_start_up_check_steps_down_from_wrong_kernels(monkeypatch):
    class Faulty(Machine):
        def run_once(self, op, arrays, numbers=(), *, rows):
            super().run_once(op, arrays, numbers, rows=rows)
            if self.isa != "portable" and op == "linear" and rows == 5:
                arrays[1][4, 69] += 0.1

    monkeypatch.setattr(isa_module, "Machine", Faulty)
    monkeypatch.setattr(isa_module, "candidates", lambda: ["avx512-model", "portable"])
    assert isa_module.start_machine(1, torch.bfloat16).isa == "portable"


def test_a_variable_forces_the_instruction_set(monkeypatch):
    monkeypatch.setenv("SHARDLINE_CPU", "portable")
    assert isa_module.start_machine(1, torch.float32).isa == "portable"
    monkeypatch.setenv("SHARDLINE_CPU", "sse9")
    with pytest.raises(Problem, match="`SHARDLINE_CPU` is `sse9`"):
        isa_module.candidates()


def test_the_cache_takes_pages_only_as_they_are_used():
    weights = Weights()
    hidden = attention(weights, ShardPlan(0, 1).heads(1, 1), 64, 64)
    backend = loaded(weights, "portable")
    before = resident_bytes()
    runner = backend.compile(
        trace(Formula(hidden)), Capacity(1, 1, 16), {CacheGroup(): (1 << 30) // (16 * 128 * 4)}
    )
    runner.inputs.spans[0, 2] = 1
    runner.step(1, 1)
    assert resident_bytes() - before < 100 << 20


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
