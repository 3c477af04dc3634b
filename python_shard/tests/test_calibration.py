"""Calibration files as people save them."""

import gzip
import json

import pytest

import tiny_models
from shardline.probe.text import read_text_files
from shardline.problems import Problem, Problems
from shardline.proto.control_pb2 import Settings
from shardline.quantize import calibration
from shardline.quantize.calibration import Vocabulary, read_samples
from tiny_models import END, START, VOCABULARY, tokenizer_of

LINES = ["Naïve cafés serve 日本語 menus.", "A second line, with a\u2028separator.", "And {a third}."]
MESSAGES = [{"role": "user", "content": "Hé?"}, {"role": "assistant", "content": "Yes."}]
SAVED = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def read(model):
    text = read_text_files(Settings(), "", model, Problems())
    text.end_ids.append(END)
    vocabulary = Vocabulary(text, VOCABULARY)
    return lambda path, count=1, length=1000: read_samples(path, vocabulary, count, length)


@pytest.mark.parametrize(("encoding", "newline"), SAVED)
def test_text(model, read, tmp_path, encoding, newline):
    (path := tmp_path / "notes").write_text("\n".join(LINES), encoding=encoding, newline=newline)
    assert read(path).calibration.tolist() == [tokenizer_of(model).encode("\n".join(LINES))]


@pytest.mark.parametrize("name", ["data.jsonl", "data.JSON", "data.txt"])
@pytest.mark.parametrize(("encoding", "newline"), SAVED)
def test_json_lines(model, read, tmp_path, monkeypatch, name, encoding, newline):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hé?"}]}, MESSAGES[1]]
    records = [*({"id": 1, "text": line} for line in LINES), {"text": ""}, {"messages": parts}]
    content = "\n" + "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (path := tmp_path / name).write_text(content, encoding=encoding, newline=newline)
    tokenizer = tokenizer_of(model)
    texts = [*LINES, tokenizer.apply_chat_template(MESSAGES, tokenize=False)]
    monkeypatch.setattr(calibration, "CHARACTERS_AT_ONCE", 100)
    expected = [token for text in texts for token in (*tokenizer.encode(text, add_special_tokens=False), END)]
    assert read(path).calibration.tolist() == [[START, *expected]]


def test_one_json_list_is_read_as_its_records(read, tmp_path):
    (lines := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    (whole := tmp_path / "b.json").write_text(json.dumps([{"text": line} for line in LINES], indent=2))
    assert read(whole).calibration.equal(read(lines).calibration)


def test_held_out_text_never_takes_from_the_samples(read, tmp_path, warnings):
    (path := tmp_path / "text").write_text("x" * 100)
    shapes = [[tuple(each.shape) for each in vars(read(path, count, 11)).values()] for count in (3, 8, 10)]
    assert shapes == [[(3, 11), (4, 11)], [(8, 11), (2, 11)], [(10, 11), (0, 11)]] and not warnings
    assert read(path, 20, 11).calibration.shape == (10, 11)
    assert warnings == ["`text` has only 100 tokens, which make 10 samples of 11, and not 20 of 11"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no text"),
        (b'{"text": "a"}\n\n{"text": "b"\n', "is not valid JSON in line 3"),
        (b'{"text": "a"}\n{"prompt": "b"}\n', "has neither `text` nor `messages` in line 2, only `prompt`"),
        (b'{"messages": [{"from": "human"}]}', "line 1 that cannot be rendered: a message has no `role`"),
        (gzip.compress(b"text", mtime=0), "is not text in UTF-8 or UTF-16"),
        ('{"text": "café"}'.encode("cp1252"), "is not text in UTF-8 or UTF-16"),
        (None, "is missing from"),
    ],
)
def test_a_bad_file_is_explained(read, tmp_path, content, cause):
    path = tmp_path / "data.jsonl"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(Problem, match=cause):
        read(path)
