"""A GPU's way of loading gives the bytes that the host's does, and names the same damage."""

import pytest
import torch
from in_process import loader_of
from safetensors.torch import load_file, save_file

import families
import quantized_models as formats
from harness import DEVICE
from shardline.problems import Problem, Problems
from shardline.weights import torch_matrix, upload
from shardline.weights.handles import Matrix
from shardline.weights.sharding import ShardPlan

device = torch.device("cuda", 0) if DEVICE == "cuda" else torch.device("cpu")
SIZES = {"hidden_size": 160, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
WRITERS = {
    "gptq": formats.gptq(4, 32),
    "gptq-act-order": formats.gptq(4, 16, scattered=True),
    "gptq-8": formats.gptq(8, 32),
    "gptq-3": formats.gptq(3, 32),
    "awq": formats.awq(16),
    "compressed-tensors": formats.packed(4, 32, symmetric=True),
    "fp8": formats.fp8("weight_scale_inv", (16, 32)),
    "mxfp4": formats.fp4("mxfp4"),
    "nvfp4": formats.fp4("nvfp4"),
}


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    """Each matrix then takes several buffers and slabs."""
    monkeypatch.setattr(upload, "BUFFER_BYTES", 4096)
    monkeypatch.setattr(upload, "REPACKED_WEIGHTS", 1)


def specs_of(path, plan, dtype=torch.float16):
    problems = Problems()
    _, checkpoint = loader_of(path, problems).build(plan, problems)
    problems.raise_first()
    matrices = [weight for weight in checkpoint.weights if isinstance(weight, Matrix)]
    return [spec for matrix in matrices for spec in torch_matrix.array_specs_of(matrix, dtype)]


def assert_same_bytes(path, plans):
    for plan in plans:
        specs, read = specs_of(path, plan), []
        arrays = upload.upload(specs, device, 3, read.append)
        assert len({array.untyped_storage().data_ptr() for array in arrays}) == 1
        assert len(read) == len(specs)
        for spec, array in zip(specs, arrays, strict=True):
            assert torch.equal(array.cpu(), torch_matrix.load(spec))


UNEVEN = [ShardPlan(0, 1), ShardPlan(1, 3), ShardPlan(2, 3)]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_on_uneven_shards(tmp_path, name):
    dense = families.make("mistral", tmp_path / "dense", **SIZES)
    assert_same_bytes(formats.quantize(dense, tmp_path / "packed", WRITERS[name]), UNEVEN)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "deepseek_v3"])
def test_transposed_stacked_and_by_head_matrices(tmp_path, family):
    assert_same_bytes(families.make(family, tmp_path), UNEVEN[:2])


@pytest.mark.parametrize("name", formats.THIRD_PARTY)
def test_checkpoints_that_the_real_tools_wrote(name):
    assert_same_bytes(formats.CHECKPOINTS[name], UNEVEN[1:2])


@pytest.mark.parametrize(
    ("writer", "value", "cause"),
    [
        (None, torch.nan, "NaN or infinite"),
        (None, 1e6, "too large for float16"),
        (WRITERS["fp8"], torch.nan, "NaN or infinite"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, writer, value, cause):
    path = families.make("mistral", tmp_path / "dense", **SIZES)
    path = formats.quantize(path, tmp_path / "packed", writer) if writer else path
    tensors, name = load_file(path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    tensors[name][50, 7] = value
    save_file(tensors, path / "model.safetensors")
    with pytest.raises(Problem, match=f"`{name}`.*{cause}"):
        upload.upload(specs_of(path, UNEVEN[0]), device, 2, lambda count: None)
