"""AutoRound, FP8's many forms, KV scales and TGI's `--quantize` values, against others' dequantizers."""

import os
import shutil
import subprocess

import pytest
import torch
import transformers
from in_process import PROMPT, assert_close, logits_of, problems_of

import families
import outside_tools
import tiny_models
import write_with_auto_round
from quantized_models import V4_SIZES, as_deepseek_v4, bitsandbytes, dequantized, quantize
from tiny_models import Reference, edit_json, edit_tensors

SIZES = {"hidden_size": 192, "intermediate_size": 128, "head_dim": 32}
FP8 = torch.float8_e4m3fn


def assert_same_model(packed, dense, tolerance=2e-4, **options):
    assert not problems_of(packed, **options)
    expected = Reference(dense).distributions(PROMPT)
    for ranks in (1, 3):
        assert_close(logits_of(packed, ranks=ranks, **options), expected, tolerance)


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    out = tmp_path_factory.mktemp("auto-round")
    dense = tiny_models.llama(out / "dense", hidden_size=96, intermediate_size=160, head_dim=16)
    packages = outside_tools.python_packages("auto-round", "auto-round==0.16.1", "py-cpuinfo")
    command = [outside_tools.peer_python(), write_with_auto_round.__file__, dense, out]
    subprocess.run(command, check=True, cwd=out, env=os.environ | {"PYTHONPATH": str(packages)})
    return out


@pytest.mark.slow
@pytest.mark.parametrize("name", write_with_auto_round.SETTINGS)
def test_what_auto_round_wrote(rounded, name):
    # Its layers round each weight to float16. The rounding to codes costs a hundred times more.
    assert_same_model(rounded / name / "packed", rounded / name / "meant", 2e-2)


@pytest.mark.parametrize(
    ("role", "quantization"),
    [
        ("weight_scale_inv", {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
        ("weight_scale", {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
        ("weight_scale", {"quant_method": "compressed-tensors", "format": "mxfp8-quantized"}),
    ],
)
def test_mxfp8(tmp_path, role, quantization):
    def write(weight):
        codes = (8 * torch.randn(weight.shape)).to(FP8)
        scales = torch.randint(119, 123, (len(weight), weight.shape[1] // 32), dtype=torch.uint8)
        return {"weight": codes, role: scales}, dequantized(codes, scales)

    dense = tiny_models.llama(tmp_path / "dense", **SIZES)
    assert_same_model(quantize(dense, tmp_path / "packed", write, quantization=quantization), dense)


def test_fbgemm_fp8_has_a_scale_for_each_output(tmp_path):
    def write(weight):
        scales = weight.abs().amax(1, keepdim=True) / 448
        codes = (weight / scales).to(FP8)
        return {"weight": codes, "weight_scale": scales}, dequantized(codes, scales)

    dense = tiny_models.llama(tmp_path / "dense", **SIZES)
    quantization = transformers.FbgemmFp8Config().to_dict()
    assert_same_model(quantize(dense, tmp_path / "packed", write, None, quantization=quantization), dense)


def restack(dense, folder, write, quantization):
    """Gives a copy whose experts are stacked and quantized, and makes `dense` its equal."""
    model = Reference(dense).model
    shutil.copytree(dense, folder)
    stacks = {}
    for name, stack in model.named_parameters():
        if ".experts." in name:
            codes, scales = (torch.stack(each) for each in zip(*map(write, stack.data), strict=True))
            stacks |= {name: codes, f"{name}_scale_inv": scales}
            stack.data = torch.stack([dequantized(*each) for each in zip(codes, scales, strict=True)])
    model.save_pretrained(dense)

    def replace(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            del tensors[name]
        tensors |= stacks

    edit_tensors(folder / "model.safetensors", replace)
    edit_json(folder / "config.json", quantization_config=quantization)
    return folder


@pytest.mark.parametrize("tile", [(32, 32), (16, 64)])
def test_fp8_experts_stacked_in_one_tensor(tmp_path, tile):
    def write(weight):
        grid = (len(weight) // tile[0], weight.shape[1] // tile[1])
        return (8 * torch.randn(weight.shape)).to(FP8), (torch.rand(grid) + 0.5) / 50

    dense = families.make("qwen3_moe-normed", tmp_path / "dense", hidden_size=128, moe_intermediate_size=64)
    quantization = {"quant_method": "fp8", "weight_block_size": tile}
    assert_same_model(restack(dense, tmp_path / "packed", write, quantization), dense)


def test_deepseek_v4s_mix_of_fp4_and_fp8(tmp_path):
    dense = families.make("deepseek_v4", tmp_path / "dense", **V4_SIZES)
    packed = as_deepseek_v4(dense, tmp_path / "packed")
    assert_same_model(packed, dense, 1e-3)


@pytest.mark.parametrize("names", ["{}_scale", "{0}_proj.{0}_scale"])
def test_stored_kv_scales_bring_the_cache_into_fp8s_range(tmp_path, names):
    model = tiny_models.llama(tmp_path)
    expected = Reference(model).distributions(PROMPT)

    def error():
        return (logits_of(model, ranks=3, kv_cache_dtype="fp8_e4m3fn").log_softmax(1) - expected).abs().mean()

    def enlarge(tensors):
        """The model computes the same, with keys and values far beyond FP8's 448."""
        for name, tensor in tensors.items():
            tensor *= 4096 if "k_proj" in name or "v_proj" in name else 1
            tensor /= 4096 if "q_proj" in name or "o_proj" in name else 1

    usual = error()
    edit_tensors(model / "model.safetensors", enlarge)
    assert error() > 3 * usual
    scales = {f"model.layers.{layer}.self_attn.{names.format(role)}" for layer in (0, 1) for role in "kv"}
    edit_tensors(
        model / "model.safetensors", lambda all: all.update({name: torch.tensor(4096.0) for name in scales})
    )
    assert error() == usual
    assert_close(logits_of(model), expected)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_quantizing_on_load_gives_bitsandbytes_weights(tmp_path, kind):
    dense = tiny_models.llama(tmp_path / "dense", **SIZES)
    original = shutil.copytree(dense, tmp_path / "original")
    quantize(dense, tmp_path / "packed", bitsandbytes(kind, blocksize=64))
    assert_same_model(original, dense, 1e-3, quantize=f"bitsandbytes-{kind}")


@pytest.mark.parametrize("method", ["fp8", "eetq", "bitsandbytes"])
def test_quantizing_on_load_by_output(tmp_path, method):
    def write(weight):
        scales = weight.abs().amax(1, keepdim=True) / (448 if method == "fp8" else 127)
        codes = (weight / scales).to(FP8).float() if method == "fp8" else (weight / scales).round()
        return {"weight": codes}, codes * scales

    dense = tiny_models.llama(tmp_path / "dense", **SIZES)
    original = shutil.copytree(dense, tmp_path / "original")
    quantize(dense, tmp_path / "packed", write)
    assert_same_model(original, dense, 1e-3, quantize=method)
