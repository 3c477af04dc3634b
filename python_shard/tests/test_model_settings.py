"""What transformers applies from `config.json`, we apply or refuse by name."""

import json

import pytest
import torch
import transformers
from in_process import PROMPT, assert_close, loader_of, logits_of, problems_of

import families
from shardline.problems import Problems
from tiny_models import Reference, edit_json

LINEAR = {"rope_type": "linear", "factor": 4.0}
ABSENT = "absent"


def change_config(folder, changes, section=None):
    config = json.loads((folder / "config.json").read_text())
    values = config[section] if section else config
    for key, value in changes.items():
        values.pop(key, None) if value is ABSENT else values.update({key: value})
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {"rope_parameters": ABSENT}) for name in ["mixtral", "gemma3", "glm4_moe", "qwen3_5"]),
        *((name, {"rope_parameters": gone}) for name in ["gpt_oss", "gemma4"] for gone in (ABSENT, None)),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default"}}),
        ("qwen3", {"rope_scaling": LINEAR, "rope_theta": 70.0}),
        ("qwen3", {"rope_theta": 70.0}),
        ("qwen3", {"partial_rotary_factor": 0.5}),
        ("llama-yarn", {"original_max_position_embeddings": 16}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        ("gemma3", {"rope_scaling": {"factor": 2.0}, "rope_theta": 70.0, "rope_local_base_freq": 20.0}),
        ("deepseek_v2", {"rope_interleave": False}),
        ("deepseek_v3", families.rope("default", factor=8.0, mscale_all_dim=1.0)),
        ("mistral", {"is_causal": True}),
    ],
    ids=str,
)
def test_rotary_keys_that_are_absent_or_given_twice(tmp_path, name, changes):
    change_config(families.make(name, tmp_path), changes)
    assert_close(logits_of(tmp_path), Reference(tmp_path).distributions(PROMPT))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v_moe"])
def test_a_text_model_has_its_own_defaults(tmp_path, name):
    model = families.make_multimodal(name, tmp_path)
    rotary = json.loads((model / "config.json").read_text())["text_config"]["rope_parameters"]
    del rotary["rope_theta"]
    changes = dict.fromkeys(["rms_norm_eps", "attention_bias", "max_window_layers", "layer_types"], ABSENT)
    if name == "qwen3_vl":
        del changes["attention_bias"]
    windows = {"use_sliding_window": True, "sliding_window": 5}
    change_config(model, changes | windows | {"rope_parameters": rotary}, "text_config")
    expected = Reference(model, kind=transformers.AutoModelForImageTextToText).distributions(PROMPT)
    assert_close(logits_of(model), expected)


def test_a_base_that_the_older_spelling_drops_is_named(tmp_path, warnings):
    edit_json(families.make("llama-yarn", tmp_path) / "config.json", rope_scaling=LINEAR)
    assert_close(logits_of(tmp_path), Reference(tmp_path).distributions(PROMPT))
    assert "`rope_theta` is 10000 and not 300.0" in warnings[0]


def test_an_alias_overrules_the_key_that_it_stands_for(tmp_path):
    model = families.save(
        transformers.GPT2Config(n_embd=36, n_head=6, n_layer=1, vocab_size=263),
        tmp_path,
        torch.float32,
        "1GB",
    )
    edit_json(model / "config.json", num_attention_heads=4)
    assert_close(logits_of(model), Reference(model).distributions(PROMPT))


DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 6}


@pytest.mark.parametrize(
    ("name", "changes", "subject"),
    [
        *((name, {"is_causal": False}, "is_causal") for name in ["qwen3", "opt", "falcon-new", "gemma4"]),
        ("qwen3", {"rope_parameters": {"full_attention": LINEAR}}, "rope_parameters.full_attention"),
        ("qwen3", {"rope_parameters": LINEAR, "partial_rotary_factor": 0.3}, "partial_rotary_factor"),
        ("gemma3", {"rope_parameters": LINEAR}, "rope_parameters"),
        ("gemma4", {"rope_scaling": LINEAR}, "rope_scaling"),
        (
            "gemma3",
            {"rope_parameters": {"full_attention": DYNAMIC, "sliding_attention": LONGROPE}},
            "rope_parameters",
        ),
    ],
    ids=str,
)
def test_what_cannot_be_applied_is_named(tmp_path, name, changes, subject):
    edit_json(families.make(name, tmp_path) / "config.json", **changes)
    assert list(problems_of(tmp_path)) == [subject]


@pytest.mark.parametrize(
    ("section", "subject"), [(None, "is_causal"), ("text_config", "text_config.is_causal")]
)
def test_a_multimodal_checkpoint_is_causal_at_both_levels(tmp_path, section, subject):
    change_config(families.make_multimodal("llava", tmp_path), {"is_causal": False}, section)
    assert list(problems_of(tmp_path)) == [subject]


def test_the_text_models_quantization_config_counts_unless_the_whole_has_one(tmp_path):
    model, gptq = families.make_multimodal("llava", tmp_path), {"quant_method": "gptq", "bits": 4}
    change_config(model, {"quantization_config": gptq | {"checkpoint_format": "gptq_v2"}}, "text_config")
    assert loader_of(model, Problems()).quantization.plain_zeros
    change_config(model, {"quantization_config": gptq})
    assert not loader_of(model, Problems()).quantization.plain_zeros


OWN_CODE = """
import transformers

class Own(transformers.Qwen3ForCausalLM):
    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = output.logits * 2
        return output
"""


def test_trusted_code_takes_the_place_of_a_family_of_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    # The class would stay registered for the rest of the process.
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "register", lambda *_, **__: None)
    model = families.make("qwen3", tmp_path / "model")
    plain = Reference(model).distributions(PROMPT)
    edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    assert_close(logits_of(model, trusted=True), plain)

    (model / "own.py").write_text(OWN_CODE)
    assert_close(logits_of(model), plain)
    assert_close(logits_of(model, trusted=True), plain * 2)

    (model / "own.py").write_text("from transformers import LongGone as Own")
    problem = problems_of(model, trusted=True)["auto_map"]
    assert "`own.Own`" in problem.message
    assert "LongGone" in problem.message
    assert "Leave `--trust-remote-code` out" in problem.hint
