"""Files from llama.cpp's own converter and quantizer, against transformers and the real tokenizers."""

import json
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
import transformers
from in_process import PROMPT, assert_close, loader_of, logits_of, problems_of

import families
import tiny_models
from families import rope
from ggml_blocks import TYPE_NAMES
from outside_tools import SCRIPTS, conda_program, llama_cpp_source, succeed
from quantized_models import gpt_oss_mxfp4
from shardline.probe.tokenizer.gguf_vocabulary import GgufVocabulary
from shardline.problems import Problems
from shardline.weights.handles import total_bytes
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.files import Folder
from shardline.weights.sources.gguf.container import read_container
from shardline.weights.sources.gguf.metadata import Metadata
from tiny_models import Reference, edit_json, edit_tensors

pytestmark = pytest.mark.slow

LLAMA3 = rope(
    "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)
# The converter keeps no window for these, and Gemma 3's usual scale and pattern are all that it knows.
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
GEMMA3 = {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 12}
# gpt-oss's file is served with the released models' settings too.
GPT_OSS = rope("yarn", factor=8.0, original_max_position_embeddings=32, truncate=False) | {
    "swiglu_limit": 7.0
}
# Each is one of `families.OURS`, changes to its config, and the converter's flags.
CASES = {
    "llama3": ("llama-yarn", LLAMA3 | {"attention_bias": True, "mlp_bias": True}, []),
    "llama-yarn-fused": ("llama-yarn", {"attention_bias": True}, ["--fuse-qkv"]),
    "llama-linear-tied": ("llama-yarn", rope("linear", factor=3.0) | {"tie_word_embeddings": True}, []),
    "mistral": ("mistral", {"sliding_window": None}, []),
    "mixtral": ("mixtral", {"sliding_window": None}, []),
    "qwen2": ("qwen2", NO_WINDOW, []),
    "qwen3": ("qwen3", {}, []),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": []}, []),
    "qwen3_5": ("qwen3_5", {}, ["--no-mtp"]),
    "qwen3_5_moe": ("qwen3_5_moe", {}, ["--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv"]),
    "gemma3": ("gemma3", GEMMA3, []),
    "gemma4": ("gemma4", {}, []),
    "gemma4-experts": ("gemma4-experts", {}, []),
    "gpt_oss": ("gpt_oss", GPT_OSS, []),
    "glm4_moe": ("glm4_moe", {}, []),
    "phi3-partial": ("phi3-partial", {}, []),
    "phi3-long": ("phi3-long", {}, []),
    "phi3-short": ("phi3-short", {}, []),
    "falcon-new": ("falcon-new", {}, []),
    "falcon-one-norm": ("falcon-new-one-norm", {}, []),
    "falcon-multi-query": ("falcon-multi-query", {"num_kv_heads": 1}, []),
    "deepseek_v2": ("deepseek_v2", {}, []),
    "deepseek_v2-lite": ("deepseek_v2-lite", {}, []),
    "deepseek_v3": ("deepseek_v3", {}, []),
}
# With these, all rows are whole blocks of 256, and a DeltaNet head is half a block.
WIDE = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256),
    "num_attention_heads": 4,
    "head_dim": 64,
}
WIDE_CASES = {
    "llama3": {},
    "mixtral": {},
    "qwen3_moe": {"num_experts": 5},
    "qwen3_5": {"linear_num_value_heads": 4, "linear_value_head_dim": 128},
    "qwen3_5_moe": {
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 64,
        "shared_expert_intermediate_size": 256,
    },
    "gemma3": {"query_pre_attn_scalar": 64},
    "gemma4": {"global_head_dim": 128, "hidden_size_per_layer_input": 256},
    "gemma4-experts": {"global_head_dim": 128},
    "gpt_oss": {},
    "glm4_moe": {},
    "phi3-partial": rope("default", partial_rotary_factor=0.5),
    "falcon-new": {"head_dim": None, "moe_intermediate_size": None},
    "deepseek_v3": {
        "head_dim": None,
        "num_key_value_heads": 4,
        "qk_nope_head_dim": 32,
        "v_head_dim": 64,
        "kv_lora_rank": 256,
        "q_lora_rank": 256,
        # `kv_b_proj` is dequantized. With wide experts it is a small part of all, as in the real models.
        "moe_intermediate_size": 768,
    },
}


@pytest.fixture(scope="module")
def convert():
    command = [sys.executable, SCRIPTS / "convert_tiny_models.py", llama_cpp_source()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as converter:

        def run(model, *flags):
            # Gemma's embedding is cut to the tokenizer's size.
            if "gemma" in (model / "config.json").read_text():
                tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
                tokenizer.add_tokens([f"<{number}>" for number in range(5)])
                tokenizer.save(str(model / "tokenizer.json"))
            edit_json(model / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
            arguments = [str(model), "--outtype", "f32", "--outfile", str(model / "model.gguf"), *flags]
            print(json.dumps(arguments), file=converter.stdin, flush=True)
            answer = converter.stdout.readline()
            if error := answer.strip():
                pytest.fail(json.loads(error))
            return model / "model.gguf"

        yield run


def make(case, folder, **more):
    name, changes, flags = CASES[case]
    changes = {key: value for key, value in (changes | more).items() if value is not None or key in changes}
    return families.make(name, folder, **changes), flags


def quantize(source, kind, *flags):
    out = source.with_name(f"{source.stem}-{kind}.gguf")
    succeed(conda_program("llama-quantize", "llama.cpp"), "--allow-requantize", *flags, source, out, kind, 1)
    return out


@pytest.mark.parametrize("case", CASES)
def test_every_family_matches_transformers(tmp_path, convert, case, warnings):
    model, flags = make(case, tmp_path)
    expected = Reference(model).distributions(PROMPT)
    file = convert(model, *flags)
    assert not problems_of(file)
    for ranks in (1, 3):
        assert_close(logits_of(file, ranks=ranks), expected)
    assert not warnings


def test_gpt2_matches_transformers(tmp_path, convert):
    model = tiny_models.gpt2(tmp_path, n_ctx=131)
    assert_close(logits_of(convert(model), ranks=3), Reference(model).distributions(PROMPT))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "glm4v_moe", "mistral3"])
def test_a_vision_model_s_file_serves_its_text_model(tmp_path, convert, name):
    model = families.make_multimodal(name, tmp_path)
    config = json.loads((model / "config.json").read_text())
    full = {"layer_types": ["full_attention"] * config["text_config"]["num_hidden_layers"]}
    edit_json(model / "config.json", text_config=config["text_config"] | NO_WINDOW | full)
    expected = Reference(model, kind=transformers.AutoModelForImageTextToText).distributions(PROMPT)

    def transpose_experts(tensors):
        tensors |= {key: each.mT.contiguous() for key, each in tensors.items() if ".experts." in key}

    if name == "qwen3_vl_moe":
        # The converter expects the released checkpoints' layout, which transformers no longer saves.
        edit_tensors(model / "model.safetensors", transpose_experts)
    assert_close(logits_of(convert(model), ranks=3), expected)


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path, convert):
    dense, _ = make("gpt_oss", tmp_path / "dense", hidden_size=64, intermediate_size=96)
    file = convert(gpt_oss_mxfp4(dense, tmp_path / "released"))
    assert_close(logits_of(file, ranks=3), Reference(dense).distributions(PROMPT), 1e-3)


@pytest.mark.parametrize("case", WIDE_CASES)
def test_every_family_stays_quantized_and_matches_its_dequantized_weights(tmp_path, convert, case):
    model, flags = make(case, tmp_path, **WIDE | WIDE_CASES[case])
    # At this width, the usual random weights would magnify float32's own rounding to near the tolerance.
    edit_tensors(
        model / "model.safetensors", lambda all: [each.mul_(0.5) for each in all.values() if each.dim() > 1]
    )
    file = quantize(convert(model, *flags), "Q4_K_M")
    expected = logits_of(quantize(file, "F32"))
    for ranks in (1, 3):
        assert_close(logits_of(file, ranks=ranks), expected, 1e-3)
    _, checkpoint = loader_of(file, Problems()).build(ShardPlan(0, 1), Problems())
    assert total_bytes(checkpoint.weights, checkpoint.dtype()) <= 1.1 * file.stat().st_size


@pytest.fixture(scope="module")
def with_importance(tmp_path_factory, convert):
    """Gives a Llama's file and an importance matrix, without which llama.cpp writes no low I-quant."""
    folder = tmp_path_factory.mktemp("types")
    file = convert(make("llama3", folder, **WIDE, num_hidden_layers=1)[0])
    matrices = [each for each in gguf.GGUFReader(file).tensors if len(each.shape) == 2]
    entries = [struct.pack("<i", len(matrices))]
    for each in matrices:
        name, inputs = each.name.encode(), int(each.shape[0])
        entries.append(struct.pack(f"<i{len(name)}sii", len(name), name, 1, inputs))
        entries.append(np.linspace(1, 2, inputs, dtype=np.float32).tobytes())
    (folder / "imatrix").write_bytes(b"".join(entries))
    return file, folder / "imatrix"


@pytest.mark.parametrize("name", TYPE_NAMES)
def test_every_type_of_the_quantizer_matches_its_dequantized_weights(with_importance, name):
    source, importance = with_importance
    file = quantize(source, "Q8_0", "--imatrix", importance, "--tensor-type", f"blk={name}")
    assert sum(each.tensor_type.name == name for each in gguf.GGUFReader(file).tensors) >= 7
    expected = logits_of(quantize(file, "F32"))
    for ranks, kernels in [(1, "native"), (3, "native"), (3, "reference")]:
        assert_close(logits_of(file, ranks=ranks, kernels=kernels), expected, 1e-3)
    _, checkpoint = loader_of(file, Problems()).build(ShardPlan(0, 1), Problems())
    assert total_bytes(checkpoint.weights, checkpoint.dtype()) <= 1.1 * file.stat().st_size


def test_split_sets_of_both_tools_match_the_whole(tmp_path, convert):
    model, _ = make("mixtral", tmp_path)
    expected = Reference(model).distributions(PROMPT)
    split = conda_program("llama-gguf-split", "llama.cpp")
    succeed(split, "--split-max-tensors", 7, convert(model), tmp_path / "tool")
    convert(model, "--split-max-tensors", "9", "--no-tensor-first-split")
    for name in ("tool", "model"):
        parts = sorted(tmp_path.glob(f"{name}-0*.gguf"))
        assert len(parts) > 2
        assert_close(logits_of(parts[1], ranks=3), expected)
    succeed(split, "--merge", parts[0], tmp_path / "merged.gguf")
    assert_close(logits_of(tmp_path / "merged.gguf"), expected)


VOCABULARIES = [
    *("llama-spm", "llama-bpe", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "falcon"),
    *("deepseek-llm", "deepseek-coder", "starcoder", "refact", "command-r", "mpt"),
]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_token_ids_equal_the_original_tokenizer_s(name):
    """llama.cpp keeps real vocabularies, and the ids that the models' own tokenizers gave for some texts."""
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    with path.open("rb") as file:
        metadata = Metadata(read_container(file, path).metadata, Folder(path.parent), path.name)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(GgufVocabulary(metadata).tokenizer()[0]))
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    expected = [
        list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    texts = texts[: len(expected)]
    assert len(texts) > 40
    if name == "qwen35":
        # Its last cases are for llama.cpp's handling of combining marks, and were recorded without NFC.
        tokenizer.normalizer = tokenizers.normalizers.Sequence([])
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected
    assert [tokenizer.decode(ids, skip_special_tokens=False) for ids in expected] == texts
