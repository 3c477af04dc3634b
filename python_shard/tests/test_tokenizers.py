"""A folder's tokenizer gives the ids, the text and the named tokens of transformers' `AutoTokenizer`."""

import base64
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter

from shardline.probe.text import read_text_files
from shardline.probe.tokenizer import classes, converted, tiktoken_file
from shardline.problems import Problems
from shardline.proto.control_pb2 import ModelOptions, Settings

CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
CORPUS += ["in 2004 or  12345, WE'RE \N{DEVANAGARI LETTER KA}\N{DEVANAGARI VOWEL SIGN I}"] * 50
TEXTS = [
    "Licensed under the License",
    " the  work,\n\n  in 2004 or  12345, WE'RE \N{DEVANAGARI LETTER KA}\N{DEVANAGARI VOWEL SIGN I}",
    "cafe\N{COMBINING ACUTE ACCENT} 日本語 🙂",
    "<s>the </s> work<|turn|> the <|over|>and <tool> <image><|endoftext|><pad><mask> <think>",
]


@cache
def trained(byte_level):
    """Its steps differ from those of every class."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=not byte_level))
    special, alphabet = ["<unk>", "<s>", "</s>"], []
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        special += [f"<0x{byte:02X}>" for byte in range(256)]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    options = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(vocab_size=700, **options))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    values = json.loads(tokenizer.to_str())
    return values | {"added_tokens": values["added_tokens"][:3]}


def write(folder, family="llama", byte_level=True, **files):
    files = {"config": {"model_type": family}, "tokenizer": trained(byte_level)} | files
    for name, values in files.items():
        if values is not None:
            (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def read(path, trusted=False):
    problems = Problems()
    text = read_text_files(
        Settings(model_options=ModelOptions(trust_remote_code=trusted)), "", path, problems
    )
    return text, {problem.subject: problem for problem in problems}


def assert_as_transformers(folder, trusted=False):
    text, problems = read(folder, trusted)
    assert not problems
    ours = tokenizers.Tokenizer.from_str(text.tokenizer_json)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
    for sample in TEXTS:
        ids = theirs.encode(sample)
        assert ours.encode(sample).ids == ids
        for skip in (False, True):
            assert ours.decode(ids, skip) == theirs.backend_tokenizer.decode(ids, skip)
    assert dict(text.special_tokens) == theirs.special_tokens_map
    return ours


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.delattr(converted, "load_beside_json")


@pytest.mark.parametrize("family", sorted((classes.FIXED_CLASSES | classes.DEFAULT_CLASSES).keys() - {""}))
def test_each_model_type_gets_transformers_class(tmp_path, family, without_transformers):
    if family.startswith("gemma3"):
        assert_as_transformers(write(tmp_path, family, byte_level=False))
    else:
        assert_as_transformers(write(tmp_path, family))
    for named in ("GPT2TokenizerFast", "PreTrainedTokenizerFast"):
        assert_as_transformers(write(tmp_path, family, tokenizer_config={"tokenizer_class": named}))


@pytest.mark.parametrize("named", classes.CLASSES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_prefix_space": True, "legacy": True, "add_bos_token": False, "add_eos_token": True},
        {"add_prefix_space": False, "bos_token": None, "eos_token": "</s>"},
    ],
    ids=str,
)
def test_each_class_follows_its_settings(tmp_path, named, settings, without_transformers):
    config = {"tokenizer_class": named} | settings
    assert_as_transformers(
        write(tmp_path, "llama", classes.CLASSES[named].byte_level, tokenizer_config=config)
    )


def token(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


FILES_OWN = {str(id): token(content) for id, content in enumerate(["<unk>", "<s>", "</s>"])}
ADDITIONS = {
    "by id": {
        "tokenizer_config": {
            "added_tokens_decoder": FILES_OWN
            | {"701": token("<|over|>", special=False, lstrip=True), "700": token("<|turn|>", rstrip=True)}
            | {"702": {"content": "<think>"}},
            "eos_token": "<|over|>",
        },
        "special_tokens_map": {"pad_token": "<pad>"},
        "added_tokens": {"<tool>": 703},
    },
    "other flags": {
        "tokenizer_config": {
            "added_tokens_decoder": FILES_OWN | {"2": token("</s>", lstrip=True, rstrip=True)}
        }
    },
    "by name": {
        "tokenizer_config": {
            "additional_special_tokens": ["<tool>", "<|turn|>"],
            "image_token": "<image>",
            "pad_token": {"__type": "AddedToken", **token("<pad>", lstrip=True)},
            "eos_token": "<|over|>",
        }
    },
    "extra": {"tokenizer_config": {"extra_special_tokens": {"turn": "<|turn|>", "image_token": "<image>"}}},
    "older files": {
        "tokenizer_config": {"eos_token": "</s>"},
        "special_tokens_map": {"eos_token": {"content": "<|over|>", "rstrip": True}, "pad_token": "<pad>"},
        "added_tokens": {"<tool>": 701, "<pad>": 700},
    },
}


@pytest.mark.parametrize("named", ["PreTrainedTokenizerFast", "Qwen2Tokenizer", "LlamaTokenizer"])
@pytest.mark.parametrize("addition", ADDITIONS)
def test_tokens_that_only_the_other_files_add(tmp_path, addition, named, without_transformers, warnings):
    files = ADDITIONS[addition]
    files = files | {"tokenizer_config": files["tokenizer_config"] | {"tokenizer_class": named}}
    assert_as_transformers(write(tmp_path, byte_level=named != "LlamaTokenizer", **files))
    assert not warnings


def test_an_id_that_cannot_be_kept_is_named(tmp_path, warnings):
    config = {"added_tokens_decoder": FILES_OWN | {"750": token("<|turn|>")}}
    assert_as_transformers(write(tmp_path, tokenizer_config=config))
    assert "`<|turn|>` the id 750, but as in transformers it gets 700" in warnings[0]


@pytest.mark.parametrize(("family", "named"), [("gpt_neox", None), ("llama", "GPTNeoXTokenizer")])
def test_a_rare_class_is_left_to_transformers(tmp_path, family, named):
    ours = assert_as_transformers(write(tmp_path, family, tokenizer_config={"tokenizer_class": named}))
    assert ours.encode("the").ids[0] != 1


@pytest.mark.parametrize("named", ["LlamaTokenizer", "GemmaTokenizer", "NoSuchTokenizer"])
def test_a_class_that_does_not_suit_the_file_leaves_it_as_it_is(tmp_path, named):
    text, _ = read(write(tmp_path, tokenizer_config={"tokenizer_class": named}))
    ours, file = (
        tokenizers.Tokenizer.from_str(each) for each in (text.tokenizer_json, json.dumps(trained(True)))
    )
    assert [ours.encode(each).ids for each in TEXTS] == [file.encode(each).ids for each in TEXTS]


def test_the_flags_choose_the_config_and_keep_a_named_files_own_steps(tmp_path):
    write(tmp_path, "gpt_neox", other={"eos_token": "<|over|>"})
    settings = Settings(tokenizer_config=str(tmp_path / "other.json"))
    for path, normalizer in ((tmp_path, classes.NFC), (tmp_path / "tokenizer.json", None)):
        ours = json.loads(read_text_files(settings, "", path, Problems()).tokenizer_json)
        assert ours["normalizer"] == normalizer
        assert "<|over|>" in [token["content"] for token in ours["added_tokens"]]


OWN_CODE = """
import tokenizers, transformers

class Lower(transformers.PreTrainedTokenizerFast):
    def __init__(self, **options):
        super().__init__(**options)
        self.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
"""


def test_the_repositorys_own_class_applies_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder := tmp_path / "model").mkdir()
    write(folder, tokenizer_config={"auto_map": {"AutoTokenizer": [None, "own.Lower"]}})
    (folder / "own.py").write_text(OWN_CODE)
    assert assert_as_transformers(folder, trusted=True).normalizer
    for path, trusted in ((folder, False), (folder / "tokenizer.json", True)):
        assert json.loads(read(path, trusted)[0].tokenizer_json)["normalizer"] is None
    (folder / "own.py").unlink()
    assert "--tokenizer" in read(folder, trusted=True)[1]["auto_map"].hint


@pytest.mark.parametrize(
    ("files", "subject"),
    [
        ({"tokenizer_config": {"split_special_tokens": True}}, "split_special_tokens"),
        ({"tokenizer_config": {"added_tokens_decoder": {"x": token("<a>")}}}, "added_tokens_decoder"),
        ({"tokenizer_config": {"added_tokens_decoder": [1]}}, "added_tokens_decoder"),
        ({"added_tokens": {"<a>": "7"}}, "added_tokens.json"),
    ],
)
def test_what_cannot_be_applied_is_named(tmp_path, files, subject):
    assert list(read(write(tmp_path, **files))[1]) == [subject]


def test_a_usual_tokenizer_does_not_import_transformers(tmp_path):
    write(tmp_path, "qwen3", **ADDITIONS["by id"])
    code = "import pathlib, sys; from shardline.probe import tokenizer;"
    code += (
        "tokenizer.load(pathlib.Path(sys.argv[1]), {}, '', False); sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 0


def write_ranks(path):
    unspelled = {spelled: byte for byte, spelled in tiktoken_file.SPELLING.items()}
    pieces = list(trained(True)["model"]["vocab"])[3:]
    ranks = {piece.translate(unspelled).encode("latin-1"): rank for rank, piece in enumerate(pieces)}
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items()))
    return ranks


@pytest.mark.parametrize("name", ["tokenizer.model", "tiktoken.model"])
def test_a_tiktoken_file(tmp_path, name, monkeypatch):
    ranks = write_ranks(tmp_path / name)
    added = {"697": token("<s>"), "699": token("<|turn|>", special=False)}
    config = {"added_tokens_decoder": added, "bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    text, problems = read(write(tmp_path, tokenizer=None, tokenizer_config=config))
    assert not problems
    assert Path(text.tokenizer_path).name == name
    # Only the reading of the file needs the `tiktoken` package.
    monkeypatch.setattr(TikTokenConverter, "load_tiktoken_bpe", staticmethod(lambda _: ranks))
    theirs = TikTokenConverter(extra_special_tokens=["<s>", "<|unused|>", "<|turn|>", "</s>"]).converted()
    ours = tokenizers.Tokenizer.from_str(text.tokenizer_json)
    for sample in TEXTS:
        ids = ours.encode(sample).ids
        assert ids == [697, *theirs.encode(sample).ids]
        assert ours.decode(ids[1:], skip_special_tokens=False) == sample


def test_kimis_tiktoken_file_needs_none_of_its_code(tmp_path):
    write_ranks(tmp_path / "tiktoken.model")
    config = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    text, problems = read(write(tmp_path, tokenizer=None, tokenizer_config=config))
    assert not problems
    sample = "in日本語WeAre"
    words = tokenizers.Tokenizer.from_str(text.tokenizer_json).pre_tokenizer.pre_tokenize_str(sample)
    assert [sample[slice(*span)] for _, span in words] == ["in", "日本語", "We", "Are"]


def test_a_damaged_tiktoken_file_is_named(tmp_path):
    write_ranks(path := tmp_path / "tokenizer.model")
    lines = path.read_text().splitlines()
    path.write_text("\n".join([*lines[:300], "dGh"]))
    assert "line 301" in read(tmp_path)[1]["tokenizer.model"].message
    path.write_text("\n".join(lines[:100]))
    assert "no token for the byte" in read(tmp_path)[1]["tokenizer.model"].message
