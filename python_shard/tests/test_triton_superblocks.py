"""The Triton kernels for ggml's types, against the `gguf` package's dequantizer."""

import pytest
import torch
from on_triton import TOLERANCES, assert_like_reference, assert_rows_close, rows_of, triton_backend

from ggml_blocks import TYPE_NAMES, matrix_of, meant, random_tensor
from in_memory import Formula, Weights
from shardline.graph.attributes import Experts, Routing
from shardline.graph.inputs import Capacity
from shardline.graph.trace import trace

# These are whole superblocks, and a shard's inputs whose cuts fall inside units.
CUTS = [range(512), range(171, 440)]


@pytest.mark.parametrize("name", TYPE_NAMES)
@pytest.mark.parametrize("inputs", CUTS, ids=str)
def test_every_type_is_decoded_to_the_same_weights(name, inputs):
    tensor, weights = random_tensor(name, 20, 512), Weights()
    weights.all.append(matrix := matrix_of(tensor, inputs))
    backend = triton_backend(weights, shipped_tiles=False)
    found = rows_of(backend, lambda ops: ops.embed(matrix, 0), [range(20)], [[20]])
    torch.testing.assert_close(found, meant(tensor)[:, inputs], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "inputs", "dtype"),
    [("Q4_K", CUTS[0], torch.bfloat16), ("Q6_K", CUTS[1], torch.float32), ("IQ3_S", CUTS[0], torch.float16)],
    ids=str,
)
def test_matmuls_of_few_rows_and_of_many(name, inputs, dtype):
    tensor, weights = random_tensor(name, 70, 512), Weights()
    table, matrix, bias = weights.matrix(303, len(inputs)), matrix_of(tensor, inputs), weights.vector(70)
    weights.all.append(matrix)
    expected = table.slices[0].read(dtype).float() @ meant(tensor)[:, inputs].T + bias.load()
    run = lambda ops: ops.linear(ops.embed(table, 0), matrix, bias), [range(303)], [[3], [300]]
    assert_rows_close(rows_of(triton_backend(weights, dtype), *run), expected, TOLERANCES[dtype])


def test_experts_of_mixed_types():
    weights = Weights()
    ups = [matrix_of(random_tensor(name, 192, 256)) for name in ("Q4_K", "IQ2_XS", "Q4_K")]
    downs = [matrix_of(random_tensor(name, 256, 96)) for name in ("Q8_0", "Q8_0", "Q5_1")]
    weights.all += ups + downs
    table = weights.matrix(5, 3 + 256, scale=0.1)

    def hidden(ops):
        logits, x = ops.columns(ops.embed(table, 0), [3, 256])
        return ops.experts(x, ops.route(logits, Routing(2, True), None), Experts(0, ups, downs, "silu"))

    assert_like_reference(weights, torch.float32, hidden, [range(5)], [[5]], shipped_tiles=False)


def test_a_start_keeps_our_kernels():
    weights = Weights()
    table, matrix = matrix_of(random_tensor("Q6_K", 20, 256)), matrix_of(random_tensor("IQ3_S", 70, 256))
    weights.all += [table, matrix]
    backend = triton_backend(weights, shipped_tiles=False)
    graph = trace(Formula(lambda ops: ops.linear(ops.embed(table, 0), matrix, None)))
    assert set(backend.choose_kernels(graph, Capacity(16, 16, 16)).values()) == {"triton"}
