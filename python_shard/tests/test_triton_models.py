"""Every family and format on the Triton kernels, against transformers."""

import pytest
import torch
from in_process import PROMPT, assert_close, logits_of
from on_triton import for_a_thread

import families
import quantized_models as formats
from tiny_models import Reference

TIERS = {"gemma3": (), "olmoe": pytest.mark.slow, "falcon-alibi": pytest.mark.slow}
SHORT, CHUNKS = PROMPT[:40], (23, 1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=TIERS.get(name, pytest.mark.thorough))
        for name in families.OURS | families.HOSTED
    ],
)
def test_every_family_matches_transformers(tmp_path, name):
    model = families.make(name, tmp_path)
    # Dynamic scalings go by the length, so the whole prompt is taken where one is used.
    tokens = PROMPT if name in ("llama-dynamic", "phi3-long", "phi3-short") else SHORT
    found = logits_of(model, tokens, kernels=for_a_thread, chunks=CHUNKS)
    assert_close(found, Reference(model).distributions(tokens))


WRITERS = {
    "gptq-act-order": [formats.gptq(4, 16, scattered=True)],
    "gptq-3-and-8-bits": [formats.gptq(3, 32), formats.gptq(8, 32), None],
    "compressed-tensors": [formats.packed(4, 32, symmetric=True), formats.packed(8, 16)],
    "fp8": [formats.fp8("weight_scale_inv", (16, 32))],
}


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "writers"), list(zip(["deepseek_v2", "qwen3", "mixtral", "mistral"], WRITERS, strict=True))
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
