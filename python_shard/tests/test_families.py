"""Each family against transformers."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from in_process import PROMPT, assert_close, loader_of, logits_of, problems_of

import families
from shardline.problems import Problems
from tiny_models import Reference, edit_json, edit_tensors


@pytest.mark.parametrize("name", families.OURS | families.ON_TRANSFORMERS)
def test_every_family_matches_transformers(tmp_path, name):
    model = families.make(name, tmp_path)
    expected = Reference(model).distributions(PROMPT)
    assert not problems_of(model)
    for ranks, kernels in [(1, "native"), (3, "native"), (1, "reference"), (4, "reference")]:
        assert_close(logits_of(model, ranks=ranks, kernels=kernels), expected)
    if name in families.OURS:
        families.rewrite_as_version_4(model)
        assert_close(logits_of(model), expected)


@pytest.mark.parametrize("name", families.MULTIMODAL)
def test_a_multimodal_checkpoint_serves_its_text_model_and_reads_no_more(tmp_path, name, warnings):
    model = families.make_multimodal(name, tmp_path)
    expected = Reference(model, kind=transformers.AutoModelForImageTextToText).distributions(PROMPT)

    def spoil_the_rest(tensors):
        rest = [tensor for name, tensor in tensors.items() if "vis" in name]
        assert [tensor.fill_(torch.nan) for tensor in rest]

    edit_tensors(model / "model.safetensors", spoil_the_rest)
    for ranks in (1, 3):
        assert_close(logits_of(model, ranks=ranks), expected)
    assert not warnings


@pytest.mark.parametrize(
    "name",
    [
        "mistral",
        "gemma3",
        "falcon-alibi",
        "qwen3_moe",
        "deepseek_v3",
        "qwen3_5_moe",
        "gemma4",
        "gpt_oss",
        *families.NEW_STATES,
    ],
)
@pytest.mark.parametrize("quantize", ["", "int4"])
def test_bits_do_not_depend_on_chunks(tmp_path, name, quantize):
    model = families.make(name, tmp_path, torch.bfloat16)
    whole, *others = (
        logits_of(model, ranks=2, dtype=torch.bfloat16, chunks=chunks, quantize=quantize)
        for chunks in ((), [1] * len(PROMPT), (2, 3, 15, 5, 16))
    )
    assert all(torch.equal(whole, other) for other in others)


def test_gemma4_keeps_its_proportional_rotary_under_the_scaling_flags(tmp_path):
    model = families.make("gemma4", tmp_path)
    loader = loader_of(model, Problems())
    refused = problems_of(model, rope_scaling="dynamic", rope_factor=2.0)["--rope-scaling"]
    assert "`--rope-scaling dynamic` cannot apply" in refused.message
    scaled = loader_of(model, Problems(), rope_scaling="linear", rope_factor=2.0).config["rope_parameters"]
    own = loader.config["rope_parameters"]
    assert scaled == own | {"full_attention": own["full_attention"] | {"factor": 2.0}}
    edit_json(model / "config.json", rope_parameters=scaled)
    assert_close(logits_of(model), Reference(model).distributions(PROMPT))


@pytest.mark.parametrize("stacked", [False, True])
def test_mixtral_under_its_other_names(tmp_path, stacked):
    def rename(all):
        for name in list(all):
            new = (
                name.replace("block_sparse_moe", "mlp")
                .replace(".w1", ".gate_proj")
                .replace(".w3", ".up_proj")
            )
            all[new.replace(".w2", ".down_proj")] = all.pop(name)
        for at in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts") * stacked:
            for name, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                experts = [
                    torch.cat([all.pop(f"{at}.{e}.{role}_proj.weight") for role in roles]) for e in range(5)
                ]
                all[f"{at}.{name}"] = torch.stack(experts)

    model = families.make("mixtral", tmp_path)
    expected = Reference(model).distributions(PROMPT)
    edit_tensors(model / "model.safetensors", rename)
    assert_close(logits_of(model, ranks=2), expected)
    if stacked:
        edit_tensors(model / "model.safetensors", lambda all: all.pop("model.layers.1.mlp.experts.down_proj"))
        assert list(problems_of(model)) == ["model.layers.1.mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("name", "changes", "subject"),
    [
        ("deepseek_v2", {"n_group": 5}, "n_group"),
        ("deepseek_v2", {"topk_group": 9}, "topk_group"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("gemma3", {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (
            "phi3-long",
            families.rope("longrope", short_factor=[1], long_factor=[1, 1, 1]),
            "rope_parameters.short_factor",
        ),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("falcon-new", {"num_kv_heads": 3}, "num_kv_heads"),
        ("mistral", {"sliding_window": "wide"}, "sliding_window"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, name, changes, subject):
    edit_json(families.make(name, tmp_path) / "config.json", **changes)
    assert list(problems_of(tmp_path)) == [subject]


def test_a_config_whose_architecture_is_a_family_of_ours_is_that_family(tmp_path):
    model = families.make("deepseek_v3", tmp_path)
    expected = logits_of(model)
    edit_json(model / "config.json", model_type="a_later_model")
    assert loader_of(model, Problems()).is_built_in
    assert torch.equal(logits_of(model), expected)


def test_kimi_k25_is_served_as_its_text_model(tmp_path):
    model = families.make("deepseek_v3", tmp_path)
    expected, text = logits_of(model), json.loads((model / "config.json").read_text())
    wrapper = {"model_type": "kimi_k25", "text_config": text | {"model_type": "kimi_k2"}}
    (model / "config.json").write_text(json.dumps(wrapper))

    def wrap(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)

    edit_tensors(model / "model.safetensors", wrap)
    assert torch.equal(logits_of(model), expected)


def test_our_own_families_never_import_transformers():
    code = "import sys, shardline.jobs.dispatch; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
