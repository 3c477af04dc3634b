"""Quantized checkpoints against the dense weights that they stand for."""

import json
import shutil

import numpy as np
import pytest
import torch
from in_process import PROMPT, assert_close, loader_of, logits_of, problems_of

import families
import tiny_models
from quantized_models import (
    THIRD_PARTY,
    awq,
    bitsandbytes,
    fp4,
    fp8,
    gptq,
    needs_shared,
    packed,
    quantize,
    third_party,
)
from shardline.graph.cache import LayerCache
from shardline.graph.trace import trace
from shardline.problems import Problem, Problems
from shardline.weights.formats.scale_search import quantize_superblocks
from shardline.weights.handles import Matrix
from shardline.weights.sharding import ShardPlan
from shardline.weights.storage import submatrices_of
from tiny_models import Reference, edit_json, edit_tensors

WEIGHTS, DOWN = "model.safetensors", "model.layers.1.mlp.down_proj"
# Multiples of 8, as AWQ needs, and of no group size.
SIZES = {
    "hidden_size": 72,
    "intermediate_size": 168,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 12,
}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
FP8 = {"quant_method": "fp8", "weight_block_size": [48, 20]}
LAYOUTS = {
    "gptq": lambda: ([gptq(4, 32)], GPTQ),
    "gptq-act-order": lambda: ([gptq(4, 32, scattered=True)], GPTQ | {"desc_act": True}),
    "gptq-act-order-denied": lambda: ([gptq(4, 32, scattered=True)], GPTQ | {"desc_act": False}),
    "gptq-v2-8-bits": lambda: ([gptq(8, 32, stored_less=0)], GPTQ | {"bits": 8, "format": "gptq_v2"}),
    "gptq-3-bits-one-group": lambda: ([gptq(3, 1000)], GPTQ | {"bits": 3, "group_size": -1}),
    "gptq-2-bits": lambda: ([gptq(2, 16, scattered=True)], GPTQ | {"bits": 2, "group_size": 16}),
    "gptq-2-bits-act-order": lambda: ([gptq(2, 32, scattered=True)], GPTQ | {"bits": 2, "desc_act": True}),
    "gptq-old-unlabelled": lambda: ([gptq(4, 64, indexed=False)], None),
    "awq": lambda: ([awq(32)], {"quant_method": "awq", "version": "GEMM"}),
    "awq-unlabelled": lambda: ([awq(64)], None),
    "compressed-4": lambda: ([packed(4, 32, scattered=True)], COMPRESSED),
    "compressed-8": lambda: ([packed(8, 1000, symmetric=True)], COMPRESSED),
    "fp8-blocks": lambda: ([fp8("weight_scale_inv", (48, 20))], FP8),
    "fp8-one-scale": lambda: ([fp8("weight_scale")], {"quant_method": "fp8"}),
    "nf4": lambda: ([bitsandbytes("nf4")], {"quant_method": "bitsandbytes"}),
    "nf4-double": lambda: ([bitsandbytes("nf4", compress_statistics=True)], {"load_in_4bit": True}),
    "fp4": lambda: ([bitsandbytes("fp4", blocksize=128, quant_storage=torch.bfloat16)], None),
    "bitsandbytes-int8": lambda: ([bitsandbytes("int8")], {"load_in_8bit": True}),
    "mxfp4": lambda: ([fp4("mxfp4")], COMPRESSED | {"format": "mxfp4-pack-quantized"}),
    "nvfp4": lambda: ([fp4("nvfp4")], COMPRESSED | {"format": "nvfp4-pack-quantized"}),
    "modelopt-nvfp4": lambda: ([fp4("modelopt")], {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt-fp8": lambda: ([fp8("weight_scale")], {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "all-at-once": lambda: (
        [gptq(4, 32), None, gptq(8, 16, scattered=True), awq(32), fp8("weight_scale")],
        None,
    ),
}


@pytest.fixture
def dense(tmp_path):
    return tiny_models.llama(tmp_path / "dense", attention_bias=True, **SIZES)


def assert_equals_dense(model, dense):
    expected = Reference(dense).distributions(PROMPT)
    assert not problems_of(model)
    for ranks, kernels in [(1, "native"), (5, "native"), (2, "reference")]:
        assert_close(logits_of(model, ranks=ranks, kernels=kernels), expected, 1e-3)


@pytest.mark.parametrize("name", THIRD_PARTY)
def test_what_the_real_tools_wrote(name):
    folder, prompt, expected, greedy = third_party(name)
    assert not problems_of(folder)
    for ranks, kernels in [(1, "native"), (2, "native"), (3, "native"), (3, "reference")]:
        logits = logits_of(folder, prompt + greedy, ranks, kernels, chunks=[24, *[1] * 16])
        torch.testing.assert_close(logits[:24], expected, atol=1e-4, rtol=0)
        assert logits[23:-1].argmax(1).tolist() == greedy
    rounded = logits_of(folder, prompt, 2, dtype=torch.float16)
    assert (rounded - expected).abs().median() < 0.03


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_where_cuts_fall_inside_groups(dense, tmp_path, name, warnings):
    writers, quantization = LAYOUTS[name]()
    assert_equals_dense(quantize(dense, tmp_path / "model", *writers, quantization=quantization), dense)
    assert not warnings


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v3", "fp8-blocks"),
        pytest.param("deepseek_v2-lite", "nf4", marks=pytest.mark.slow),
        ("deepseek_v2", "nvfp4"),
        ("qwen3_5_moe", "modelopt-nvfp4"),
        ("gemma4", "mxfp4"),
        ("mixtral", "gptq-act-order"),
        ("phi3-partial", "compressed-4"),
        ("falcon-multi-query", "gptq-2-bits"),
        ("starcoder2", "gptq-act-order"),
        ("olmoe", "compressed-8"),
    ],
)
def test_formats_and_families_combine(tmp_path, family, layout):
    dense, (writers, quantization) = families.make(family, tmp_path / "dense"), LAYOUTS[layout]()
    assert_equals_dense(quantize(dense, tmp_path / "model", *writers, quantization=quantization), dense)


def test_falcons_awq_divides_the_activation(tmp_path):
    dense = families.make("falcon-new", tmp_path / "dense", hidden_size=80)
    model, divisors = quantize(dense, tmp_path / "model", awq(32)), torch.linspace(0.5, 3, 320)
    edit_tensors(model / WEIGHTS, lambda all: all.update({"transformer.h.1.mlp.act.scales": divisors}))
    edit_tensors(dense / WEIGHTS, lambda all: all["transformer.h.1.mlp.dense_4h_to_h.weight"].div_(divisors))
    assert_equals_dense(model, dense)


def test_tgis_own_export_and_an_old_file_name(dense, tmp_path, warnings):
    model = quantize(dense, tmp_path / "model", gptq(4, 32, scattered=True))
    extras = {
        "gptq_bits": torch.tensor([4]),
        "gptq_groupsize": torch.tensor([32]),
        f"{DOWN}.bias": torch.zeros(72),
    }
    edit_tensors(model / WEIGHTS, lambda all: all.update(extras))
    (model / WEIGHTS).rename(model / "gptq_model-4bit-32g.safetensors")
    assert_equals_dense(model, dense)
    assert all(f"`{DOWN}.bias`" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("writer", "quantization", "file", "warning"),
    [
        (gptq(4, 32, 0, symmetric=True), GPTQ, None, "`checkpoint_format` as gptq, but"),
        (
            gptq(4, 32, 1, symmetric=True),
            GPTQ | {"checkpoint_format": "gptq_v2"},
            None,
            "holds v1's zero points",
        ),
        (gptq(8, 32), GPTQ, "quantize_config.json", "`bits` as 4, but"),
        (
            awq(64),
            {"w_bit": 4, "q_group_size": 16, "zero_point": True},
            "quant_config.json",
            "`group_size` as 16",
        ),
    ],
)
def test_the_tensors_overrule_a_wrong_quantization_config(
    dense, tmp_path, warnings, writer, quantization, file, warning
):
    model = quantize(dense, tmp_path / "model", writer, quantization=quantization, side_file=file)
    assert_close(logits_of(model), Reference(dense).distributions(PROMPT), 1e-3)
    assert [warning in each for each in warnings] == [True]


def test_configs_that_disagree_about_zero_points_are_refused(dense, tmp_path):
    model = quantize(
        dense, tmp_path / "model", gptq(4, 32), quantization=GPTQ | {"checkpoint_format": "gptq"}
    )
    (model / "quantize_config.json").write_text(json.dumps({"format": "gptq_v2"}), encoding="utf-8-sig")
    assert "in `quantize_config.json` is gptq_v2" in problems_of(model)["format"].message


@pytest.mark.parametrize(
    ("layout", "roles"),
    [
        ("gptq-act-order", ["qweight", "qzeros", "scales", "g_idx"]),
        ("awq", ["qweight", "qzeros", "scales"]),
        ("compressed-4", ["weight_packed", "weight_scale"]),
        ("fp8-blocks", ["weight", "weight_scale_inv"]),
        ("nf4-double", ["weight", "weight.absmax", "weight.nested_absmax", "weight.quant_map"]),
        ("bitsandbytes-int8", ["weight", "SCB"]),
    ],
)
def test_a_missing_or_misshapen_tensor_is_the_only_one_named(dense, tmp_path, layout, roles):
    writers, quantization = LAYOUTS[layout]()
    model = quantize(dense, tmp_path / "model", *writers, quantization=quantization)
    whole = (model / WEIGHTS).read_bytes()
    for name in (f"{DOWN}.{role}" for role in roles):
        for damage in (
            lambda all, name=name: all.pop(name),
            lambda all, name=name: all.update({name: all[name][None]}),
        ):
            (model / WEIGHTS).write_bytes(whole)
            edit_tensors(model / WEIGHTS, damage)
            assert list(problems_of(model)) == [name]


@pytest.mark.parametrize(
    ("layout", "role", "value", "complaint"),
    [
        ("gptq", "scales", torch.inf, "holds NaN or infinite"),
        ("gptq", "g_idx", 6, "names the group 6, and the module has 6 groups"),
        ("fp8-blocks", "weight", torch.nan, "holds NaN or infinite"),
        ("nf4", "weight.absmax", torch.nan, "holds NaN or infinite"),
    ],
)
def test_bad_values_are_refused_while_loading(dense, tmp_path, layout, role, value, complaint):
    writers, quantization = LAYOUTS[layout]()
    model = quantize(dense, tmp_path / "model", *writers, quantization=quantization)
    edit_tensors(model / WEIGHTS, lambda all: all[f"{DOWN}.{role}"].view(-1)[-1].fill_(value))
    with pytest.raises(Problem, match=f"`{DOWN}.{role}`.* {complaint}"):
        logits_of(model, ranks=2)


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "hqq"}, "hqq"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"bits": 5}, "`bits` in `config.json` is 5"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        ({"quant_method": "awq", "version": "gemv_fast"}, "gemv_fast"),
        (COMPRESSED | {"format": "marlin-24"}, "marlin-24"),
        (COMPRESSED | {"config_groups": {"a": {"format": "marlin-24"}}}, "marlin-24"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "w4a16_awq"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (FP8 | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
    ],
)
def test_other_layouts_are_refused_by_name(dense, quantization, named):
    edit_json(dense / "config.json", quantization_config=quantization)
    (problem,) = problems_of(dense).values()
    assert named in problem.message
    assert "--quantize int8" in problem.hint


def test_a_foreign_layout_without_a_config_is_named(dense):
    edit_tensors(
        dense / WEIGHTS, lambda all: all.update({f"{DOWN}.q_weight": all.pop(f"{DOWN}.weight").int()})
    )
    assert "EXL2" in problems_of(dense)[f"{DOWN}.q_weight"].message


@pytest.mark.parametrize("flag", ["awq", "int4"])
def test_a_flag_that_contradicts_the_checkpoint_is_refused(dense, tmp_path, flag):
    model = quantize(dense, tmp_path / "model", gptq(4, 32))
    assert "already quantized with gptq" in problems_of(model, quantize=flag)["--quantize"].message
    assert not problems_of(model, quantize="gptq")


@pytest.mark.parametrize("family", ["qwen2", "opt-projected", "deepseek_v2", "olmo2", "gpt2"])
def test_quantizing_at_load_gives_the_same_weights_on_any_shard_count(tmp_path, family):
    model = (
        tiny_models.gpt2(tmp_path)
        if family == "gpt2"
        else families.make(family, tmp_path, intermediate_size=201)
    )
    exact, errors = logits_of(model), {}
    for method in ("int8", "int4"):
        alone = logits_of(model, quantize=method)
        assert_close(logits_of(model, ranks=3, quantize=method), alone)
        assert_close(logits_of(model, ranks=2, kernels="reference", quantize=method), alone)
        errors[method] = ((alone - exact).norm() / exact.norm()).item()
    assert 0 < 3 * errors["int8"] < errors["int4"] < 0.5


@pytest.mark.parametrize("family", ["qwen2", "phi3-partial", "falcon-new", "qwen3_5"])
def test_int4_keeps_attentions_values_at_6_bits_however_they_are_stored(tmp_path, family):
    model = families.make(family, tmp_path)
    dense = loader_of(model, Problems()).build(ShardPlan(0, 1), Problems())[0]
    rounded = loader_of(model, Problems(), quantize="int4").build(ShardPlan(0, 1), Problems())[1]
    values = [each.heads * each.value_dim for each in trace(dense, 1).caches if isinstance(each, LayerCache)]
    kept = [
        sum(len(part.outputs) for part in matrix.slices if part.module.bits == 6)
        for matrix in rounded.weights
        if isinstance(matrix, Matrix) and len(submatrices_of(matrix, by_head=False)) > 1
    ]
    assert kept == values != []


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_the_search_beats_a_units_own_range_and_survives_odd_units(bits):
    weights = torch.randn(64, 2, 256, generator=torch.Generator().manual_seed(0)) * 0.02
    weights[0], weights[1], weights[2, :, ::32], weights[3] = 0, 0.5, 30, weights[3].abs()
    factors, scales, offsets, codes = quantize_superblocks(weights.clone(), bits)
    halves = factors.view(np.float16).reshape(64, 2, 2).astype(np.float32).repeat(8, axis=1)
    found = torch.from_numpy(codes * (scales * halves[..., :1]) - offsets * halves[..., 1:])
    units = weights.view(64, 16, 32)
    low = units.amin(2, keepdim=True).clamp(max=0)
    step = (units.amax(2, keepdim=True) - low) / (2**bits - 1) + 1e-9
    plain = ((units - low) / step).round() * step + low
    assert ((found - units).abs() <= 1.5 * step).all()
    # At 6 bits, rounding the scales costs a little more than the search gains.
    assert (found - units)[4:].norm() < (1.02 if bits == 6 else 1) * (plain - units)[4:].norm()
    # A unit's codes do not depend on what is quantized with it.
    assert np.array_equal(quantize_superblocks(weights[5:8, 1:].clone(), bits).codes, codes[5:8, 8:])


@pytest.mark.parametrize("layout", ["gptq", "gptq-act-order", "gptq-2-bits", "compressed-8", "nf4"])
def test_the_plan_bounds_the_packed_size_and_only_matching_modules_are_fused(dense, tmp_path, layout):
    writers, quantization = LAYOUTS[layout]()
    loader = loader_of(quantize(dense, tmp_path / "model", *writers, quantization=quantization), Problems())
    weights = loader.build(ShardPlan(1, 3), Problems())[1].weights
    for matrix in (weight for weight in weights if isinstance(weight, Matrix)):
        segments = submatrices_of(matrix, by_head=False)
        assert len(segments) == (len(matrix.slices) if layout in ("gptq-act-order", "gptq-2-bits") else 1)
        if segments[0].layout:
            packed_bytes = sum(4 * each.outputs * each.layout.shape(1)[1] for each in segments)
            assert packed_bytes <= matrix.bytes(torch.float16) <= 2 * packed_bytes


@pytest.mark.parametrize(("bits", "group", "scattered"), [(2, 64, False), (3, 128, True), (3, 512, False)])
def test_narrow_codes_take_what_their_files_do(tmp_path, bits, group, scattered):
    sizes = SIZES | {"hidden_size": 96, "intermediate_size": 512, "num_hidden_layers": 1}
    dense, quantization = tiny_models.llama(tmp_path / "dense", **sizes), {"bits": bits, "group_size": group}
    writer = gptq(bits, group, scattered=scattered)
    model = quantize(dense, tmp_path / "model", writer, quantization=GPTQ | quantization)
    assert_close(logits_of(model, ranks=2), Reference(dense).distributions(PROMPT), 1e-3)
    loader = loader_of(model, Problems())
    weights = loader.build(ShardPlan(0, 1), Problems())[1].weights
    (down,) = (each for each in weights if isinstance(each, Matrix) and each.inputs == 512)
    (submatrix,) = submatrices_of(down, by_head=False)
    words = submatrix.layout.shape(96)[1]
    assert words == 512 * bits // 32 + 512 // min(group, 256)
    assert 4 * 96 * words <= down.bytes(torch.float16) <= 4 * (96 * words + 512)


@needs_shared
def test_a_real_tools_file_needs_no_quantization_config(tmp_path):
    for name in ("awq-llama-gemv-g64", "gptq-llama-dynamic", "ct-llama-fp8-block", "ct-llama-w4a16-asym"):
        folder, prompt, expected, _ = third_party(name)
        model = shutil.copytree(
            folder, tmp_path / name, copy_function=shutil.copyfile, ignore=shutil.ignore_patterns("quant*")
        )
        edit_json(model / "config.json", quantization_config=None)
        assert_close(logits_of(model, prompt), expected)
