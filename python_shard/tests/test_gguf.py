"""GGUF files as a source: what they serve, which variant is taken, and how each fault is refused."""

import json
import random
import shutil
import struct
import tracemalloc

import pytest
import tokenizers
import torch
from in_process import PROMPT, assert_close, logits_of, problems_of

import gguf_files
import tiny_models
from gguf_files import write
from shardline.probe.findings import examine
from shardline.problems import Problem
from shardline.proto import control_pb2 as control
from shardline.weights.sources.gguf.variants import select, variants_among
from tiny_models import END, START, Reference


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gguf_files.llama(tmp_path_factory.mktemp("original"))


def check(model_id, **fields):
    settings = {
        "device": "cpu",
        "cores": 1,
        "max_sequences": 2,
        "max_concurrent_requests": 2,
        "plan_only": True,
    }
    source = control.ModelSource(model_id=str(model_id))
    return examine(control.Settings(model=source, cuda_memory_fraction=1, **settings | fields), 0)


def refusal(model_id, **fields):
    return check(model_id, **fields).problems[0].message


def tokenizer_of(findings):
    assert not findings.problems
    return tokenizers.Tokenizer.from_str(findings.text.tokenizer_json)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_1"])
def test_a_split_set_matches_its_dequantized_weights(tmp_path, model, kind):
    write(model, tmp_path / "gguf/tiny.gguf", kind, tensors_in_a_part=8)
    expected = Reference(gguf_files.round_as(shutil.copytree(model, tmp_path / "rounded"), kind))
    for path, ranks in [(tmp_path / "gguf", 1), (tmp_path / "gguf/tiny-00002-of-00003.gguf", 3)]:
        assert_close(logits_of(path, ranks=ranks), expected.distributions(PROMPT))


def test_the_file_alone_describes_the_model(tmp_path, model):
    """Its name need not say what it is, and what lies beside it is another model's."""
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_k": 50, "tokenizer.ggml.eot_token_id": 7}
    file = write(
        model, tmp_path / "tiny.gguf", "Q8_0", sampling | {"tokenizer.chat_template.tool_use": "tools"}
    )
    for name in ("config.json", "generation_config.json", "tokenizer.json", "quantize_config.json"):
        (tmp_path / name).write_text("{")
    findings = check(file.rename(tmp_path / "sha256-0123"))
    text = "naïve <s>日本語</s>"
    assert tokenizer_of(findings).encode(text).ids == tiny_models.tokenizer_of(model).encode(text)
    assert list(findings.files) == [str(tmp_path / "sha256-0123")]
    assert (findings.text.chat_template, findings.text.tool_template) == (tiny_models.TEMPLATE, "tools")
    assert dict(findings.text.special_tokens) == {"bos_token": "<s>", "eos_token": "</s>"}
    assert list(findings.text.end_ids) == [END, 7]
    assert dict(findings.text.sampling_defaults) == {"temperature": 0.6, "top_k": 50}
    assert findings.deployment.dtype == "bfloat16"


def test_flags_replace_what_the_file_holds(tmp_path, model):
    file = write(model, tmp_path / "tiny.gguf", metadata={"tokenizer.ggml.pre": "novel"})
    assert "`tokenizer.ggml.pre` in `tiny.gguf` is 'novel'" in refusal(file)
    findings = check(file, tokenizer=str(shutil.copy(model / "tokenizer.json", tmp_path)))
    assert tokenizer_of(findings).encode("a").ids[0] == START
    assert findings.text.chat_template == tiny_models.TEMPLATE

    write(model, file, metadata={"general.sampling.temp": 0.6})
    (tmp_path / "own.jinja").write_text("own")
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": "listed", "eos_token": "<s>"}))
    assert check(file, chat_template=str(tmp_path / "own.jinja")).text.chat_template == "own"
    text = check(file, tokenizer_config=str(tmp_path / "own.json"), generation_config="none").text
    assert (text.chat_template, text.special_tokens["eos_token"]) == ("listed", "<s>")
    assert not text.sampling_defaults


@pytest.mark.parametrize(
    ("changes", "pieces"),
    [
        ({}, ["<s>", "▁a", "bc", "</s>", "▁a", "<0x64>"]),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, ["<s>", "▁a", "bc", "</s>", "a", "<0x64>"]),
        (
            {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False},
            ["a", "bc", "</s>", "a", "<0x64>"],
        ),
    ],
)
def test_sentencepiece_joins_by_score(tmp_path, model, changes, pieces):
    scores = {"<unk>": 0, "<s>": 0, "</s>": 0, "<0x64>": 0, "ab": -3, "bc": -1, "▁a": -2} | dict.fromkeys(
        "▁abc", -9
    )
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(scores),
        "tokenizer.ggml.scores": list(map(float, scores.values())),
        "tokenizer.ggml.token_type": [2, 3, 3, 6] + [1] * 7,
        **dict.fromkeys(["tokenizer.ggml.bos_token_id", "tokenizer.ggml.eos_token_id"]),
    }
    findings = check(write(model, tmp_path / "tiny.gguf", metadata=metadata | changes))
    assert tokenizer_of(findings).encode("abc</s>ad").tokens == pieces


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"general.architecture": "mamba"}, "`general.architecture` in `tiny.gguf` is 'mamba'"),
        ({"general.type": "adapter"}, "holds no model"),
        ({"llama.block_count": None}, "`llama.block_count` in `tiny.gguf` is missing"),
        ({"llama.block_count": 4000}, "`llama.block_count` in `tiny.gguf` is 4000, but must be 2"),
        ({"llama.expert_count": 4000}, "`llama.expert_count` in `tiny.gguf` is 4000, but must be 0"),
        ({"llama.block_count": 1}, "is not one that this architecture computes with"),
        ({"llama.feed_forward_length": 96}, "`blk.0.ffn_gate.weight` of `tiny.gguf` has the shape [160, 64]"),
        ({"llama.rope.dimension_count": 8}, "`llama.rope.dimension_count` in `tiny.gguf` is 8"),
        ({"llama.rope.scaling.type": "spiral"}, "`llama.rope.scaling.type`"),
        ({"llama.logit_scale": 8.0}, "`llama.logit_scale` in `tiny.gguf` is 8.0"),
        ({"llama.attention.causal": False}, "`llama.attention.causal`"),
        ({"tokenizer.ggml.model": "rwkv"}, "`tokenizer.ggml.model` in `tiny.gguf` is 'rwkv'"),
        ({"tokenizer.ggml.pre": None}, "`tokenizer.ggml.pre` in `tiny.gguf` is missing"),
        ({"tokenizer.ggml.merges": ["a b"]}, "has 'a b', which joins no two tokens"),
        ({"tokenizer.ggml.tokens": ["a"] * 263}, "has the token 'a' twice"),
        ({"tokenizer.ggml.eos_token_id": 999}, "`tokenizer.ggml.eos_token_id` in `tiny.gguf` is 999"),
        ({"tokenizer.chat_template": 3}, "`tokenizer.chat_template` in `tiny.gguf` is 3"),
    ],
)
def test_bad_metadata_is_refused_by_name(tmp_path, model, changes, words):
    assert words in refusal(write(model, tmp_path / "tiny.gguf", metadata=changes))


def test_a_tensor_that_nothing_computes_with_is_refused(tmp_path, model):
    extra = {"blk.0.attn_q_norm.weight": torch.ones(16), "blk.1.novel.weight": torch.ones(3)}
    assert (
        problems_of(write(model, tmp_path / "tiny.gguf", edit=lambda all: all.update(extra))).keys()
        == extra.keys()
    )


def test_a_missing_tensor_has_its_name_in_the_file(tmp_path, model):
    file = write(model, tmp_path / "tiny.gguf", edit=lambda all: all.pop("blk.1.attn_q.weight"))
    assert refusal(file) == "`blk.1.attn_q.weight` of `tiny.gguf` is missing"


def with_type(content, type_id):
    at = content.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    return content[:at] + struct.pack("<I", type_id) + content[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\nsize 9000\n", "is a git-lfs pointer"),
        (lambda content: b"<html>" + content, "is not a GGUF file"),
        (lambda content: content[:1000], "ends inside its header"),
        (lambda content: content[:-1000], "ends 1.00 kB early"),
        (lambda content: content + bytes(64), "64 bytes too long"),
        (lambda content: b"GGUF\1\0\0\0" + content[8:], "is in version 1 of GGUF"),
        (lambda content: b"GGUF\0\0\0\3" + content[8:], "big-endian"),
        (lambda content: content[:8] + struct.pack("<Q", 2**60) + content[16:], "tensors, and the limit is"),
        (
            lambda content: content.replace(b"ggml.bos_", b"ggml.eos_"),
            "the key `tokenizer.ggml.eos_token_id` twice",
        ),
        (lambda content: content.replace(b"blk.1.attn_q.", b"blk.0.attn_q."), "for a second time"),
        (
            lambda content: with_type(content, 139),
            "`token_embd.weight` in `tiny.gguf` has the ggml type IQ4_K",
        ),
        (lambda content: with_type(content, 999), "the unknown ggml type 999"),
        (lambda content: with_type(content, 12), "rows of 64, and Q4_K has blocks of 256"),
        (lambda content: with_type(content, 2), "does not begin where `token_embd.weight` ends"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, model, damage, words):
    file = write(model, tmp_path / "tiny.gguf", "Q8_0")
    file.write_bytes(damage(file.read_bytes()))
    [problem] = check(file).problems
    assert words in problem.message
    assert "`tiny.gguf`" in problem.message


def test_a_split_set_must_be_whole_and_in_order(tmp_path, model):
    write(model, tmp_path / "tiny.gguf", tensors_in_a_part=8)
    first, second, third = sorted(tmp_path.iterdir())
    alone = shutil.copy(first, tmp_path / "alone.bin")
    assert "is named as part 1 of 1" in refusal(alone)
    alone.unlink()
    second.unlink()
    assert f"`{second.name}` is missing" in refusal(tmp_path)
    shutil.copy(third, second)
    assert f"`{second.name}` is named as part 2 of 3" in refusal(first)


def mutations(content, header_bytes, count):
    """Most land on the few bytes of counts, types and sizes, and not on the vocabulary's text."""
    seeded = random.Random(0)
    vocabulary = range(
        content.index(b"tokenizer.ggml.tokens") + 50, content.index(b"tokenizer.ggml.bos_") - 8
    )
    places = [at for at in range(header_bytes) if at not in vocabulary or at % 16 == 0]
    for _ in range(count):
        at, size = seeded.choice(places), seeded.choice([1, 1, 1, 4, 8])
        value = seeded.choice(
            [0, 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1, content[at] + 1, seeded.getrandbits(64)]
        )
        new = value.to_bytes(9, "little")[:size]
        yield seeded.choice(
            [content[:at] + new + content[at + size :]] * 8
            + [content[:at], content[:at] + new + content[at:]]
        )


def test_mutated_headers_give_a_refusal_or_a_model_in_little_memory(tmp_path, model):
    file = write(model, tmp_path / "tiny.gguf", "Q8_0")
    content, served = file.read_bytes(), 0
    assert not check(file).problems
    for number, mutated in enumerate(mutations(content, content.index(b"output_norm.weight") + 40, 400)):
        file.write_bytes(mutated)
        if number % 8 == 0:
            tracemalloc.start()
        findings = check(file)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
        tracemalloc.stop()
        assert all("`" in problem.message for problem in findings.problems)
        served += not findings.problems
    assert 10 < served < 200


def test_variants_are_told_by_their_names():
    names = [
        *("Qwen3-4B-Q4_K_M.gguf", "Qwen3-4B-UD-Q4_K_M.gguf", "qwen3-4b.iq4_xs-imatrix.gguf", "other.gguf"),
        *("Q8_0/Qwen3-4B-00002-of-00002.gguf", "m-fp16.gguf", "m-fp16-00001-of-00002.gguf"),
        *(
            "a-Q2_K.gguf",
            "b-Q2_K.gguf",
            "mmproj-F16.gguf",
            "mtp-Q4_0.gguf",
            "imatrix.gguf",
            "._a.gguf",
            "README.md",
        ),
    ]
    variants = variants_among(names)
    assert {variant.name for variant in variants} == {
        *("Q4_K_M", "UD-Q4_K_M", "IQ4_XS", "other.gguf", "Q8_0", "FP16", "a-Q2_K.gguf", "b-Q2_K.gguf")
    }
    for quant, files in [
        ("q4_k_m", names[:1]),
        ("b-Q2_K.gguf", ["b-Q2_K.gguf"]),
        ("FP16", ["m-fp16.gguf"]),
        ("Q8_0", [f"Q8_0/Qwen3-4B-0000{number}-of-00002.gguf" for number in (1, 2)]),
    ]:
        assert list(select(variants, quant, "repo").files) == files
    with pytest.raises(Problem, match="2 GGUF variants that `Q2_K` could mean"):
        select(variants, "Q2_K", "repo")
    with pytest.raises(Problem, match=r"no GGUF variant `Q4_K`, only .*`Q4_K_M`"):
        select(variants, "Q4_K", "repo")


def test_a_folder_gives_the_largest_variant_that_fits(tmp_path, model):
    write(model, tmp_path / "tiny-F16.gguf", "F16")
    write(model, tmp_path / "Q8_0/tiny-Q8_0.gguf", "Q8_0", tensors_in_a_part=8)
    write(model, tmp_path / "tiny-Q4_0.gguf", "Q4_0")
    cut = write(model, tmp_path / "tiny-F32.gguf")
    cut.write_bytes(cut.read_bytes()[:-100])
    limits = {"max_total_tokens": 256}

    def chosen(model_id=tmp_path, **fields):
        findings = check(model_id, **limits | fields)
        return findings.deployment.weights_path.removeprefix(f"{tmp_path}/"), len(findings.problems)

    damaged, *variants = check(tmp_path, **limits).variants
    assert "ends 100 bytes early" in damaged.problem
    assert [(each.name, each.fits, each.chosen) for each in variants] == [
        ("F16", True, True),
        ("Q8_0", True, False),
        ("Q4_0", True, False),
    ]
    middle = "Q8_0/tiny-Q8_0-00001-of-00003.gguf"
    for plan_only in (True, False):
        assert chosen(max_cpu_memory=variants[1].needed_bytes, plan_only=plan_only) == (middle, 0)
        assert chosen(max_cpu_memory=variants[1].needed_bytes - 1, plan_only=plan_only) == (
            "tiny-Q4_0.gguf",
            0,
        )
    assert chosen(max_cpu_memory=variants[2].needed_bytes - 1) == ("tiny-Q4_0.gguf", 1)
    assert chosen(f"{tmp_path}:q8_0") == (middle, 0)

    write(model, tmp_path / "tuned-Q5_0.gguf", "Q5_0", {"general.name": "Tuned"})
    assert "holds GGUF files of different models" in refusal(tmp_path)
    assert chosen(f"{tmp_path}:Q5_0") == ("tuned-Q5_0.gguf", 0)


def test_a_checkpoint_beside_gguf_files_stays_the_model(tmp_path, model):
    folder = shutil.copytree(model, tmp_path / "both")
    assert "has no GGUF file" in refusal(f"{folder}:Q8_0")
    write(model, folder / "tiny-Q8_0.gguf", "Q8_0")
    assert [check(each).deployment.is_gguf for each in (folder, f"{folder}:Q8_0")] == [False, True]
