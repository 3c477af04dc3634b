"""Tokenizers that come without a `tokenizer.json` give the ids of the library that wrote them."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

from shardline.probe.text import read_text_files
from shardline.problems import Problems
from shardline.proto.control_pb2 import Settings

CORPUS = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
TEXTS = ["Licensed under the License", "naïve 日本語 🙂", "two  spaces\nand a line", "1234 You're"]


def read(folder, family):
    problems = Problems()
    text = read_text_files(Settings(), family, folder, problems)
    return text, {problem.subject: problem.message for problem in problems}


def ids_of(folder, family):
    text, problems = read(folder, family)
    assert not problems
    return [tokenizers.Tokenizer.from_str(text.tokenizer_json).encode(each).ids for each in TEXTS]


def byte_pairs(folder, special):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, 500, show_progress=False, special_tokens=special)
    tokenizer.save_model(str(folder))
    return [tokenizer.encode(each).ids for each in TEXTS]


def pieces(folder, **options):
    """Trained with the settings of Llama's."""
    model = io.BytesIO()
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "split_digits": True, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=600, **settings
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(TEXTS, add_bos=True)


def test_vocab_and_merges_also_as_windows_saves_them(tmp_path):
    expected = byte_pairs(tmp_path, ["<|endoftext|>"])
    assert ids_of(tmp_path, "gpt2") == expected
    for path in list(tmp_path.iterdir()):
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert ids_of(tmp_path, "gpt2") == expected


def test_opt_starts_with_its_end_token(tmp_path):
    expected = byte_pairs(tmp_path, ["<s>", "<pad>", "</s>", "<unk>"])
    assert ids_of(tmp_path, "opt") == [[2, *ids] for ids in expected]
    assert read(tmp_path, "opt")[0].special_tokens["eos_token"] == "</s>"


@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "LlamaTokenizer", "legacy": True}])
@pytest.mark.parametrize("options", [{}, {"model_type": "unigram", "hard_vocab_limit": False}], ids=str)
def test_sentencepiece(tmp_path, settings, options):
    expected = pieces(tmp_path, **options)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert ids_of(tmp_path, "llama") == expected


def test_damaged_files_are_named(tmp_path):
    byte_pairs(tmp_path, [])
    (tmp_path / "merges.txt").unlink()
    assert list(read(tmp_path, "gpt2")[1]) == ["merges.txt"]
    (tmp_path / "tokenizer.model").write_bytes(b"\x0a\xff not a model")
    assert "cannot be made into a tokenizer" in read(tmp_path, "llama")[1]["tokenizer.model"]
