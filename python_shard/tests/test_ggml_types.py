"""Each of ggml's types, packed and multiplied, against the `gguf` package's dequantizer."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ggml_blocks import TYPE_NAMES, InMemory, matrix_of, meant, random_tensor
from in_memory import Weights, loaded, run_steps
from shardline.backends.native.library import supports
from shardline.problems import Problem
from shardline.weights.formats import ggml
from shardline.weights.handles import Dequantized
from shardline.weights.sources.stored import read_matrix
from shardline.weights.storage import submatrices_of

ISAS = [isa for isa in ("amx", "avx512", "avx512-plain", "avx512-model", "avx2", "portable") if supports(isa)]
EVERY_TYPE = pytest.mark.parametrize("name", TYPE_NAMES)
# These are all of a matrix's inputs, and a shard's whose cuts fall inside units.
CUTS = [range(768), range(171, 555)]


def looked_up(matrix, isa):
    weights = Weights()
    weights.all.append(matrix)
    rows = matrix.outputs
    return run_steps(loaded(weights, isa), lambda ops: ops.embed(matrix, 0), [range(rows)], [[rows]])[0]


@EVERY_TYPE
@pytest.mark.parametrize("inputs", [*CUTS, range(250, 257)], ids=str)
def test_packing_changes_no_weight(name, inputs):
    tensor = random_tensor(name, 90, 768)
    matrix = matrix_of(tensor, inputs, [range(3, 24), range(30, 90)])
    expected = meant(tensor)[[*range(3, 24), *range(30, 90)]][:, inputs]
    for isa in (None, *ISAS):
        assert torch.equal(looked_up(matrix, isa), expected), isa
    assert torch.equal(read_matrix(tensor, range(30, 90), inputs), expected[21:])
    ((_, _, piece),) = Dequantized(ggml.open_module(tensor), inputs, range(30, 90), True).pieces(
        torch.float32
    )
    assert torch.equal(piece.T, expected[21:])


@EVERY_TYPE
def test_a_matrix_takes_about_what_the_file_does_and_what_was_planned(name):
    tensor = random_tensor(name, 64, 8192)
    for shards in (1, 3):
        cuts = [range(8192 * rank // shards, 8192 * (rank + 1) // shards) for rank in range(shards)]
        matrices = [matrix_of(tensor, inputs) for inputs in cuts]
        layouts = [each.layout for matrix in matrices for each in submatrices_of(matrix, by_head=False)]
        packed = sum(4 * np.prod(layout.shape(64)) for layout in layouts)
        planned = sum(matrix.bytes(torch.bfloat16) for matrix in matrices)
        # IQ2_XXS's eighth signs are stored, which leaves no room for units that two shards both hold.
        limit = 1.11 if (name, shards) == ("IQ2_XXS", 3) else 1.1
        assert packed <= planned <= limit * tensor.blocks.values.numel()


@EVERY_TYPE
@pytest.mark.parametrize("inputs", [pytest.param(CUTS[0], marks=pytest.mark.slow), CUTS[1]], ids=str)
def test_matmuls_are_right_and_give_the_same_bits_in_any_batch(name, inputs):
    tensor, weights, rows = random_tensor(name, 70, 768), Weights(), 45
    table, matrix, bias = weights.matrix(rows, len(inputs)), matrix_of(tensor, inputs), weights.vector(70)
    weights.all.append(matrix)
    # Rows with and without outliers share tiles.
    table.slices[0].tensor.values[::3, 7::64] = 300
    table.slices[0].tensor.values.copy_(table.slices[0].read(torch.bfloat16))
    x, dense = table.slices[0].read(torch.float32).double(), meant(tensor)[:, inputs].double()
    expected = x @ dense.T + bias.load()

    def hidden(ops):
        return ops.linear(ops.embed(table, 0), matrix, bias)

    for isa in ISAS:
        for dtype, tolerance in ((torch.float32, 3e-6), (torch.bfloat16, 1.5e-2)):
            backend = loaded(weights, isa, dtype)
            (whole,) = run_steps(backend, hidden, [range(rows)], [[rows]])
            (chunked,) = run_steps(
                backend, hidden, [range(rows)], [[n] for n in (1, 1, 2, 3, 4, 5, 6, 7, 16)]
            )
            errors = (whole - expected).norm(dim=1)
            assert (errors / expected.norm(dim=1)).max() < tolerance, (isa, dtype)
            assert torch.equal(whole, chunked), (isa, dtype)
        # An outlier does not drown its neighbours.
        assert errors[::3].max() < 2 * errors[1::3].mean(), isa


@pytest.mark.parametrize(("name", "moved"), [("Q4_K", 64), ("IQ2_XS", 24), ("Q8_0", 1), ("MXFP4", 32)])
def test_reordered_columns_stay_packed(name, moved):
    order = np.random.default_rng(0).permutation(np.arange(768, dtype=np.int32).reshape(-1, moved)).flatten()
    tensor = random_tensor(name, 20, 768, column_order=order)
    for inputs in CUTS:
        expected = meant(tensor)[:, order][:, inputs]
        assert torch.equal(read_matrix(tensor, None, inputs), expected)
        for isa in (None, ISAS[0]):
            assert torch.equal(looked_up(matrix_of(tensor, inputs), isa), expected)


def test_nvfp4s_factor_multiplies_every_weight():
    tensor = random_tensor("NVFP4", 20, 128, factor=InMemory(torch.tensor([[0.013]])))
    for found in (looked_up(matrix_of(tensor), ISAS[0]), read_matrix(tensor)):
        torch.testing.assert_close(found, meant(tensor) * 0.013, rtol=1e-6, atol=0)
    with pytest.raises(Problem, match="NaN or infinite"):
        looked_up(matrix_of(replace(tensor, factor=InMemory(torch.tensor([[torch.nan]])))), None)


@EVERY_TYPE
def test_a_block_whose_scale_is_not_finite_is_refused(name):
    tensor = random_tensor(name, 3, 256)
    tensor.blocks.values[1] = 0xFF
    with pytest.raises(Problem, match="`stored` in `memory` holds NaN or infinite values"):
        looked_up(matrix_of(tensor), None)
