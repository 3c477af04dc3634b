"""torch's and fla's kernels as candidates. On a CPU, plain torch stands in for those that only a card has."""

import pytest
import torch
from on_triton import DEVICE, TOLERANCES, assert_rows_close, rows_of, triton_backend
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from in_memory import Drawn, Formula, Weights, attention, loaded, recurrence
from shardline.backends.triton.candidates import Candidate
from shardline.backends.triton.outside import fla, torch_attention
from shardline.backends.triton.outside.fla import FlaDeltaRule
from shardline.backends.triton.outside.torch_attention import PagedAttention, VariableLengthAttention
from shardline.backends.triton.outside.torch_matmuls import GroupedMatmuls, ScaledMatmuls
from shardline.backends.triton.self_test.ops import OpTest
from shardline.graph.attributes import Experts, Routing
from shardline.graph.cache import RECURRENT
from shardline.graph.inputs import Capacity
from shardline.graph.trace import trace
from shardline.weights.quantized import CodeType, Coding
from shardline.weights.sharding import ShardPlan

DTYPE = torch.bfloat16
# Steps of more than 8 tokens are large here. Prompts come with and without a prefix, beside a decode token.
RUN = ([range(70), range(30, 54)], [(39, 1), (1, 19), (28, 0), (2, 4)])


def causal_attention(q, k, v, q_bounds, k_bounds, scale, window):
    assert (q_bounds.tolist(), k_bounds.tolist()) == ([0, len(q)], [0, len(k)])
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    heads_first = (each.transpose(0, 1).float() for each in (q, k, v))
    visible = (age >= 0) & (age < (window or len(k)))
    with sdpa_kernel(SDPBackend.MATH):
        attended = functional.scaled_dot_product_attention(
            *heads_first, visible, scale=scale, enable_gqa=True
        )
    return attended.transpose(0, 1)


def paged_attention(q, k, v, q_bounds, _, max_q, max_k, *, seqused_k, block_table, scale, **options):
    (length,) = seqused_k.tolist()
    assert (len(q) <= max_q, length <= max_k, options["window_size"]) == (True, True, (-1, 0))
    k, v = (each[block_table[0, : -(-length // 16)]].flatten(0, 1)[:length] for each in (k, v))
    return causal_attention(q, k, v, q_bounds, torch.tensor([0, length]), scale, 0)


def scaled_matmul(a, b, a_scales, b_scales, out_dtype):
    return (a.float() * a_scales.repeat_interleave(128, 1)) @ (b.float() * b_scales.repeat_interleave(128, 0))


def delta_rule(q, k, v, decays, strengths, state):
    """This is what transformers runs in fla's place, with the same arguments."""
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return torch_chunk_gated_delta_rule(q, k, v, decays, strengths, **options)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(torch_attention, "flash_attention", causal_attention)
        monkeypatch.setattr(torch_attention.varlen, "varlen_attn", paged_attention)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_matmul)
        monkeypatch.setattr(fla, "delta_rule", delta_rule)


def mixture(weights):
    """This rank has three of six experts."""
    ups, downs = ([weights.matrix(*shape, scale=0.2) for _ in range(3)] for shape in ((32, 24), (24, 16)))
    table, experts = weights.matrix(97, 6 + 24), Experts(2, ups, downs, "silu", elsewhere=3)

    def hidden(ops):
        logits, x = ops.columns(ops.embed(table, 0), [6, 24])
        return ops.experts(x, ops.route(logits, Routing(2, True), None), experts)

    return hidden


def fp8_matmul(weights):
    table, matrix = (
        weights.matrix(97, 256),
        weights.quantized(Drawn(48, 256, Coding(8, 0, CodeType.FP8), 128, False)),
    )
    bias = weights.vector(48)
    return lambda ops: ops.linear(ops.embed(table, 0), matrix, bias)


HEADS = ShardPlan(0, 1).heads(4, 2)
CASES = {
    "paged": (PagedAttention, lambda weights: attention(weights, HEADS, 64, 64), 0),
    "flash": (VariableLengthAttention, lambda weights: attention(weights, HEADS, 64, 64), 0),
    "flash-window": (
        VariableLengthAttention,
        lambda weights: attention(weights, HEADS, 64, 64, window=21),
        21,
    ),
    "grouped": (GroupedMatmuls, mixture, 0),
    "scaled": (ScaledMatmuls, fp8_matmul, 0),
    "fla": (
        FlaDeltaRule,
        lambda weights: recurrence(weights, ShardPlan(1, 2).heads(6, 3), 64, 64),
        RECURRENT,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_replayed_large_step_gives_the_references_result(name, monkeypatch):
    kernels, make, group = CASES[name]
    weights = Weights()
    hidden = make(weights)
    backend = triton_backend(weights, DTYPE, shipped_tiles=DEVICE == "cuda", batches=[2], max_graph_tokens=8)
    if DEVICE == "cuda" and not kernels.is_available(backend.queue.card):
        pytest.skip("this card or its libraries lack it")
    assert any(kernels.serves(node, backend.storage) for node in trace(Formula(hidden)).nodes)
    backend.choice.by_op[kernels.op] = Candidate(kernels.name, kernels=kernels)
    found, expected = (rows_of(each, hidden, *RUN, group) for each in (backend, loaded(weights, None, DTYPE)))
    assert_rows_close(found, expected, 0.08 if name == "scaled" else 2 * TOLERANCES[DTYPE])


@pytest.mark.parametrize(
    ("fault", "their_seconds", "chosen"),
    [(0, 1, "torch-grouped"), (0, 3, "triton"), (1, 1, "triton")],
    ids=["faster", "slower", "wrong"],
)
def test_the_fastest_that_is_right_is_chosen_and_timed_only_once(
    tmp_path, monkeypatch, fault, their_seconds, chosen
):
    timed, grouped_mm, real_seconds = [], functional.grouped_mm, OpTest.seconds_in_large_step

    def seconds(test, cases):
        assert real_seconds(test, cases) > 0
        timed.append(test.runner.choice.of("experts").name)
        return 2 if timed[-1] == "triton" else their_seconds

    monkeypatch.setattr(GroupedMatmuls, "is_available", lambda card: True)
    monkeypatch.setattr(functional, "grouped_mm", lambda *given, **named: grouped_mm(*given, **named) + fault)
    monkeypatch.setattr(OpTest, "seconds_in_large_step", seconds)
    monkeypatch.setattr("shardline.backends.triton.self_test.ops.TIMED_RUNS", 1)
    weights = Weights()
    graph = trace(Formula(mixture(weights)))
    for _ in range(2):
        backend = triton_backend(weights, DTYPE, shipped_tiles=False, max_graph_tokens=8)
        backend._verdict_folder = tmp_path
        assert backend.choose_kernels(graph, Capacity(16, 2, 16))["experts"] == chosen
        assert backend.warnings == []
    assert timed == ([] if fault else ["torch-grouped", "triton"])


def test_a_kernel_whose_bits_change_between_runs_steps_down():
    weights = Weights()
    graph = trace(Formula(mixture(weights)))
    backend = triton_backend(weights, DTYPE, shipped_tiles=False)
    backend._trial_setup = type(backend._trial_setup)(repeats=3)
    launch, runs = backend.queue.launch, []

    def launch_with_race(kernel, grid, out, *arguments, **settings):
        launch(kernel, grid, out, *arguments, **settings)
        if kernel.fn.__name__ == "route":
            runs.append(None)
            out[0, -1] += 1e-6 * (len(runs) == 3)

    backend.queue.launch = launch_with_race
    assert backend.choose_kernels(graph, Capacity(16, 2, 16))["route"] == "reference"
    assert "its result changes from run to run" in backend.warnings[0]
