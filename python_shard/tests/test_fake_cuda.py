"""The real CUDA start and steps, on the stand-in for a card in `testing/fake_cuda.py`."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import tokenizers
import torch

import families
import full_size
import quantized_models as formats
import tiny_drafts

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
slow = pytest.mark.slow
# The largest step is too large for a CUDA graph, so that the outside kernels are tried.
SMALL = {"max_sequences": 2, "max_step_tokens": 40, "max_total_tokens": 64}
LARGE = {"max_sequences": 2, "max_step_tokens": 1152, "max_total_tokens": 1200}
ALIGNED = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 1}
ALIGNED |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}


def on_fake_card(*cases):
    command = [
        sys.executable,
        find_spec("fake_cuda").origin,
        *(json.dumps(case, default=str) for case in cases),
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_sound(found):
    assert not found["faults"], "\n".join(found["faults"])
    assert (found["warnings"], found["untested_kernels"]) == ([], [])


def test_a_rank_starts_and_steps_and_a_tensor_on_the_host_would_show(tmp_path):
    case = {
        "model": families.make("qwen3", tmp_path, torch.bfloat16, num_hidden_layers=1),
        "ranks": 2,
        "settings": SMALL,
    }
    found, planted = on_fake_card(case, case | {"planted": ["tensor-on-the-host"]})
    assert_sound(found)
    # Four steps each replay `hidden` and `logits`, and two score a prompt. Only the sampler is launched.
    assert found["replays"] == 10
    assert found["eager_launches"] <= 3 * 4
    assert "matmul got `arrivals` on cpu" in planted["faults"][0]


@slow
def test_a_step_with_draft_tokens_waits_for_the_card_once(tmp_path):
    small, gemma = (families.make(name, tmp_path / name, torch.bfloat16) for name in ("mistral", "gemma4"))
    assistant = tiny_drafts.assistant(tmp_path / "assistant", ordered=True)
    proposers = [
        (small, {"draft": {"model_id": small}}),
        (small, {"drafts_itself": True}),
        (tiny_drafts.with_mtp("deepseek_v3", tmp_path / "mtp"), {}),
        (tiny_drafts.with_mtp("deepseek_v4", tmp_path / "streams"), {}),
        (gemma, {"draft": {"model_id": assistant}}),
    ]
    cases = ({"model": model, "settings": SMALL | {"draft_tokens": 3} | own} for model, own in proposers)
    for found in on_fake_card(*cases):
        assert_sound(found)
        assert found["waits"] == 6


@slow
def test_every_kind_of_layer(tmp_path):
    names = ["deepseek_v3", "qwen3_5_moe", "gemma4", "gpt_oss", "falcon-alibi"]
    cases = [
        {"model": families.make(name, tmp_path / name, torch.bfloat16), "ranks": 2, "settings": SMALL}
        for name in names
    ]
    dense = families.make("mixtral", tmp_path / "dense", torch.bfloat16, **ALIGNED)
    packed = formats.quantize(dense, tmp_path / "packed", formats.gptq(4, 16, scattered=True))
    for found in on_fake_card(*cases, {"model": packed, "settings": SMALL}):
        assert_sound(found)


@slow
def test_torchs_own_kernels_accept_our_tensors(tmp_path):
    """On fake tensors, torch still checks each op's shapes, strides and dtypes."""
    experts = families.make("mixtral", tmp_path / "experts", torch.bfloat16, **ALIGNED)
    dense = families.make("mistral", tmp_path / "dense", torch.bfloat16, **ALIGNED)
    fp8 = formats.quantize(dense, tmp_path / "fp8", formats.fp8("weight_scale_inv", (128, 128)))
    results = on_fake_card(*({"model": model, "settings": LARGE} for model in (experts, fp8)))
    for found in results:
        assert_sound(found)
    called = {op for found in results for op in found["torch_ops"]}
    assert {"_flash_attention_forward", "_grouped_mm", "_scaled_mm"} <= called


def full_size_case(name, folder, ranks):
    write = full_size.hollow_mxfp4 if name.startswith("gpt-oss") else full_size.hollow
    write(full_size.config_of(name), folder)
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word")).save(
        str(folder / "tokenizer.json")
    )
    return {"model": folder, "ranks": ranks, "is_full_size": True}


@slow
@pytest.mark.parametrize(
    ("name", "ranks", "context"),
    [("qwen3-30b-a3b", 1, 160_000), ("gpt-oss-120b", 1, 131_072), ("llama-70b", 2, 40_000)],
)
def test_large_models_start_on_cards_of_80_gb_with_default_flags(tmp_path, name, ranks, context):
    (found,) = on_fake_card(full_size_case(name, tmp_path, ranks))
    assert not found["faults"], "\n".join(found["faults"])
    assert found["context"] >= context
    assert found["free_bytes"] > 256 << 20


@slow
def test_an_allocation_for_each_expert_would_not_leave_room_for_the_planned_context(tmp_path):
    planted = ["allocation-for-each-matrix", "context-as-planned"]
    (found,) = on_fake_card(full_size_case("qwen3-30b-a3b", tmp_path, 1) | {"planted": planted})
    assert "out of GPU memory" in found["faults"][0]
