"""Every family and format on the Triton kernels, against transformers."""

import pytest
import torch
import transformers
from in_process import PROMPT, assert_close, loader_of, logits_of
from on_triton import for_a_thread

import families
import quantized_models as formats
from shardline.backends.triton.self_test import ops as op_test
from shardline.distributed.collectives import Alone
from shardline.graph.inputs import Capacity
from shardline.graph.trace import trace
from shardline.problems import Problems
from tiny_models import Reference

TIERS = dict.fromkeys(["gemma3", "olmoe", "falcon-alibi"], pytest.mark.slow)
SHORT, CHUNKS = PROMPT[:40], (23, 1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=TIERS.get(name, pytest.mark.thorough))
        for name in families.OURS | families.ON_TRANSFORMERS
    ],
)
def test_every_family_matches_transformers(tmp_path, name):
    model = families.make(name, tmp_path)
    # Dynamic scalings go by the length, so the whole prompt is taken where one is used.
    tokens = PROMPT if name in ("llama-dynamic", "olmo2-dynamic", "phi3-long", "phi3-short") else SHORT
    found = logits_of(model, tokens, kernels=for_a_thread, chunks=CHUNKS)
    assert_close(found, Reference(model).distributions(tokens))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*families.HYBRID, *families.LATEST, "qwen3_5-multimodal", "gemma4-multimodal"]
)
def test_the_hybrid_families_on_two_shards(tmp_path, name):
    if name.endswith("-multimodal"):
        model = families.make_multimodal(name.removesuffix("-multimodal"), tmp_path)
        reference = Reference(model, kind=transformers.AutoModelForImageTextToText)
    else:
        reference = Reference(model := families.make(name, tmp_path))
    # Every window and index is shorter than this.
    tokens = SHORT[: 34 if name.startswith("deepseek_v4") else 24]
    found = logits_of(model, tokens, ranks=2, kernels=for_a_thread, chunks=(len(tokens) - 1,))
    assert_close(found, reference.distributions(tokens))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "gpt_oss", *families.NEW_STATES])
def test_the_self_test_passes_the_hybrid_families_ops(tmp_path, name):
    path = families.make(name, tmp_path / "dense", hidden_size=64, intermediate_size=32)
    path = formats.gpt_oss_mxfp4(path, tmp_path / "packed") if name == "gpt_oss" else path
    loader = loader_of(path, Problems(), kv_cache_dtype="fp8_e4m3fn" if name == "gemma4" else "")
    model, checkpoint = loader.build(Alone.plan, Problems())
    backend = for_a_thread(torch.bfloat16, Alone())
    backend.load(checkpoint.weights, lambda count: None)
    backend.graph_batches = [2]
    backend.choose_kernels(trace(model), Capacity(64, 4, 64))
    assert backend.warnings == []


WRITERS = {
    "gptq-act-order": [formats.gptq(4, 16, scattered=True)],
    "gptq-3-and-8-bits": [formats.gptq(3, 32), formats.gptq(8, 32), None],
    "compressed-tensors": [formats.packed(4, 32, symmetric=True), formats.packed(8, 16)],
    "fp8": [formats.fp8("weight_scale_inv", (16, 32))],
    "fp4": [formats.fp4("mxfp4"), formats.fp4("nvfp4")],
}


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "writers"),
    list(zip(["deepseek_v2", "qwen3", "mixtral", "mistral", "mixtral"], WRITERS, strict=True)),
)
def test_formats_on_uneven_shards(tmp_path, family, writers, dtype):
    sizes = {"hidden_size": 160, "intermediate_size": 96, "num_hidden_layers": 1}
    if family == "deepseek_v2":
        sizes |= {
            "first_k_dense_replace": 0,
            "moe_intermediate_size": 32,
            "q_lora_rank": 32,
            "kv_lora_rank": 32,
        }
        sizes |= {"v_head_dim": 16, "n_routed_experts": 4, "n_group": 2, "topk_group": 2}
    elif family == "qwen3":
        sizes |= {"head_dim": 16}
    dense = families.make(family, tmp_path / "dense", **sizes)
    model = formats.quantize(dense, tmp_path / "packed", *WRITERS[writers])
    found = logits_of(model, SHORT, ranks=3, kernels=for_a_thread, dtype=dtype, chunks=(39,))
    exact = Reference(dense).distributions(SHORT)
    if dtype == torch.float32:
        assert_close(found, exact, 1e-3)
    else:
        theirs = (Reference(dense, dtype).distributions(SHORT) - exact).abs().mean()
        assert (found.log_softmax(1) - exact).abs().mean() <= 2 * theirs


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "writer", "dtype", "wrong", "blamed"),
    [
        (
            "mixtral",
            formats.fp8("weight_scale_inv", (32, 32)),
            torch.bfloat16,
            "quantize_to_fp8",
            {"linear", "experts"},
        ),
        ("deepseek_v3", None, torch.float16, "rotate", {"rotate"}),
        ("gemma2", formats.packed(4, 32), torch.float32, "dequantize", {"linear"}),
    ],
    ids=["fp8", "latent", "transformers"],
)
def test_the_self_test_at_every_row_count_blames_only_the_wrong_kernel(
    tmp_path, monkeypatch, family, writer, dtype, wrong, blamed
):
    monkeypatch.setattr(op_test, "INTERPRETED_ROWS", None)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"hidden_size": 64, "intermediate_size": 32}
    sizes |= {"num_key_value_heads": 2} if family == "deepseek_v3" else {"head_dim": 16}
    path = families.make(family, tmp_path / "dense", **sizes)
    path = formats.quantize(path, tmp_path / "packed", writer) if writer else path
    model, checkpoint = loader_of(path, Problems()).build(Alone.plan, Problems())
    backend = for_a_thread(dtype, Alone())
    if wrong == "quantize_to_fp8" and not backend.queue.card.has_fp8:
        pytest.skip("this card has no FP8")
    backend.load(checkpoint.weights, lambda count: None)
    launch = backend.queue.launch

    def launch_wrongly(kernel, grid, out, *arguments, **settings):
        launch(kernel, grid, out, *arguments, **settings)
        if kernel.fn.__name__ == wrong:
            out[:, ::2] = 0

    backend.queue.launch = launch_wrongly
    kernels = backend.choose_kernels(trace(model), Capacity(700, 4, 700))
    assert {op for op, name in kernels.items() if name != "triton"} == blamed
    assert all("is off by" in warning for warning in backend.warnings)
