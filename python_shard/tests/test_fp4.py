"""FP4 checkpoints against their tools' own dequantizers. `test_formats.py` has the awkward shapes."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from in_process import PROMPT, assert_close, loader_of, logits_of, problems_of

import families
import outside_tools
import tiny_models
from quantized_models import fp4, gpt_oss_mxfp4, quantize
from shardline.problems import Problem, Problems
from shardline.weights.handles import Matrix, QuantizedSlice
from shardline.weights.sharding import ShardPlan
from shardline.weights.storage import submatrices_of
from tiny_models import Reference, edit_tensors

SIZES = {"hidden_size": 160, "intermediate_size": 224, "head_dim": 16, "num_attention_heads": 10}
WEIGHTS, DOWN = "model.safetensors", "model.layers.1.mlp.down_proj"
TOOLS = [
    "compressed-tensors",
    "nvidia-modelopt",
    "omegaconf",
    "antlr4-python3-runtime==4.9.*",
    "psutil",
    "pulp<4",
    "nvidia-ml-py",
    "requests",
    "urllib3",
    "charset-normalizer",
    "scipy",
]


def assert_equals_dense(model, dense):
    expected = Reference(dense).distributions(PROMPT)
    assert not problems_of(model)
    for ranks in (1, 3):
        assert_close(logits_of(model, ranks=ranks), expected, 1e-3)
    theirs = (Reference(dense, torch.bfloat16).distributions(PROMPT) - expected).abs().mean()
    assert (
        logits_of(model, ranks=3, dtype=torch.bfloat16).log_softmax(1) - expected
    ).abs().mean() < 2 * theirs


@pytest.mark.parametrize("experts", [3, 25], ids=["cut", "whole"])
def test_gpt_oss_as_it_is_released(tmp_path, experts):
    dense = families.make("gpt_oss", tmp_path / "dense", **SIZES, num_local_experts=experts)
    assert_equals_dense(model := gpt_oss_mxfp4(dense, tmp_path / "model"), dense)
    edit_tensors(model / WEIGHTS, lambda all: all.pop("model.layers.1.mlp.experts.down_proj_scales"))
    assert list(problems_of(model)) == ["model.layers.1.mlp.experts.down_proj_scales"]


@pytest.mark.slow
def test_what_compressed_tensors_and_modelopt_write(tmp_path, monkeypatch):
    source, packages = (
        tiny_models.llama(tmp_path / "source", **SIZES),
        outside_tools.python_packages("fp4", *TOOLS),
    )
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    script = outside_tools.SCRIPTS / "fp4_tools.py"
    outside_tools.succeed(sys.executable, script, source / WEIGHTS, tmp_path / "written.pt")
    for name, modules in torch.load(tmp_path / "written.pt").items():
        dense = Path(shutil.copytree(source, tmp_path / f"dense-{name}"))
        assert_equals_dense(quantize(dense, tmp_path / name, lambda _, left=modules: left.pop(0)), dense)


@pytest.mark.parametrize(("kind", "share"), [("mxfp4", 0.29), ("nvfp4", 0.30), ("modelopt", 0.30)])
def test_it_stays_packed_and_the_plan_knows_its_size(tmp_path, kind, share):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1152,
        "head_dim": 64,
        "num_attention_heads": 8,
        "num_hidden_layers": 1,
    }
    path = quantize(tiny_models.llama(tmp_path / "dense", **sizes), tmp_path / "model", fp4(kind))
    _, checkpoint = loader_of(path, Problems()).build(ShardPlan(0, 1), Problems())
    packed = [
        each
        for each in checkpoint.weights
        if isinstance(each, Matrix) and isinstance(each.slices[0], QuantizedSlice)
    ]
    held = sum(
        4 * torch.Size(part.layout.shape(part.outputs)).numel()
        for each in packed
        for part in submatrices_of(each, False)
    )
    assert held == sum(each.bytes(torch.bfloat16) for each in packed)
    assert held < share * 2 * sum(each.outputs * each.inputs for each in packed)


def test_modelopts_side_file_and_missing_or_damaged_scales(tmp_path):
    dense, quantization = (
        tiny_models.llama(tmp_path / "dense", **SIZES),
        {"quantization": {"quant_algo": "NVFP4"}},
    )
    model = quantize(
        dense,
        tmp_path / "model",
        fp4("modelopt"),
        quantization=quantization,
        side_file="hf_quant_config.json",
    )
    assert loader_of(model, Problems()).quantization.method == "modelopt"
    edit_tensors(model / WEIGHTS, lambda all: all[f"{DOWN}.weight_scale"].view(torch.uint8).fill_(0x7F))
    with pytest.raises(Problem, match=f"`{DOWN}.weight_scale`.* NaN"):
        logits_of(model)
    edit_tensors(model / WEIGHTS, lambda all: all.pop(f"{DOWN}.weight_scale_2"))
    assert list(problems_of(model)) == [f"{DOWN}.weight_scale_2"]
