"""Pickles and model-parallel parts give the same model as safetensors, and never run code."""

import json
import os
import zipfile

import pytest
import torch
from in_process import PROMPT, assert_close, logits_of, problems_of
from safetensors.torch import load_file

import metaseq
import tiny_models
from shardline.problems import Problem
from shardline.weights.sources import stored
from tiny_models import Reference, edit_tensors

BIN, PART = "pytorch_model.bin", "checkpoint_1_4000.pt-model_part-{}.pt"
ZIPPED = pytest.mark.parametrize("zipped", [True, False])


def pickled(model, zipped=True, change=lambda tensors: tensors):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    torch.save(change(tensors), model / BIN, _use_new_zipfile_serialization=zipped)
    (model / "model.safetensors").unlink()


def edit_part(path, change):
    content = torch.load(path, weights_only=False)
    content.pop("extra_state").get("metrics").close()
    change(content)
    torch.save(content, path)


@ZIPPED
def test_a_pickle_with_views_parameters_and_foreign_objects(tmp_path, zipped, warnings):
    def disguise(tensors):
        up, down, norm = (
            f"model.layers.0.{name}.weight" for name in ("mlp.up_proj", "mlp.down_proj", "input_layernorm")
        )
        tensors[up] = tensors[up].T.contiguous().T
        tensors[down] = torch.nn.functional.pad(tensors[down], (3, 4000, 2, 0))[2:, 3:-4000]
        tensors[norm] = torch.nn.Parameter(tensors[norm].double())
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        return {"state_dict": tensors, "hook": metaseq.Trap(tmp_path / "trap"), "steps": {1, 2}}

    model = tiny_models.llama(tmp_path, tie_word_embeddings=True)
    expected = logits_of(model, ranks=2)
    pickled(model, zipped, disguise)
    assert torch.equal(logits_of(model, ranks=2), expected)
    assert not problems_of(model)
    assert not warnings
    assert not (tmp_path / "trap").exists()


def test_sharded_pickles_and_their_index(tmp_path):
    model = tiny_models.llama(tmp_path, torch.bfloat16, shard_size="30KB")
    expected, index = logits_of(model), model / "model.safetensors.index.json"
    for path in list(model.glob("*.safetensors")):
        torch.save(load_file(path), model / f"pytorch_{path.stem}.bin")
        path.unlink()
    listing = index.read_text().replace('"model-', '"pytorch_model-').replace(".safetensors", ".bin")
    index.rename(model / f"{BIN}.index.json").write_text(listing)
    torch.save({"seed": 1}, model / "training_args.bin")
    assert torch.equal(logits_of(model), expected)
    (lost := next(model.glob("*00002-of*"))).unlink()
    assert list(problems_of(model)) == [lost.name]


@ZIPPED
@pytest.mark.parametrize("kept", [0, 10, 300, -100])
def test_a_pickle_that_is_cut_short_is_named(tmp_path, zipped, kept):
    pickled(tiny_models.llama(tmp_path), zipped)
    os.truncate(tmp_path / BIN, kept % (tmp_path / BIN).stat().st_size)
    assert list(problems_of(tmp_path)) == [BIN]


def test_pickles_that_cannot_be_sliced_say_why(tmp_path):
    pickled(tiny_models.llama(tmp_path), change=lambda all: all | {"model.norm.weight": torch.ones(108)[::2]})
    with pytest.raises(Problem, match="not adjacent"):
        logits_of(tmp_path)
    with zipfile.ZipFile(tmp_path / BIN) as plain:
        records = {name: plain.read(name) for name in plain.namelist()}
    with zipfile.ZipFile(tmp_path / BIN, "w", zipfile.ZIP_DEFLATED) as compressed:
        for name, content in records.items():
            compressed.writestr(name, content)
    assert "is compressed" in problems_of(tmp_path)[BIN].message
    torch.save(torch.nn.Linear(2, 2), tmp_path / BIN)
    assert "state_dict()" in problems_of(tmp_path)[BIN].hint


def test_another_format_is_refused_by_name(tmp_path):
    (tiny_models.llama(tmp_path) / "model.safetensors").rename(tmp_path / "m.onnx")
    for path in (tmp_path, tmp_path / "m.onnx"):
        assert "is in ONNX" in problems_of(path)["m.onnx"].message


@pytest.mark.parametrize("count", [1, 2, 16])
def test_parts_are_resplit_for_any_shard_count(tmp_path, count, monkeypatch):
    monkeypatch.setattr(stored, "READ_BYTES", 1000)
    model = metaseq.opt(tmp_path / "whole")
    parts, expected = metaseq.split(model, tmp_path / "parts", count), Reference(model).distributions(PROMPT)
    listed = metaseq.describe_for_deepspeed(parts, tmp_path / "checkpoints.json")
    for ranks, path in [(1, parts), (3, listed), (4, parts)]:
        assert_close(logits_of(path, ranks=ranks), expected)
    assert not problems_of(parts)
    assert not (parts / "trap").exists()


def test_metaseqs_scaled_embeddings_and_gelu(tmp_path):
    model = metaseq.opt(tmp_path / "whole", activation_function="gelu_new")
    parts = metaseq.split(model, tmp_path / "parts", 2, no_scale_embedding=False, activation_fn="gelu")

    def scale(all):
        all["lm_head.weight"] = all["model.decoder.embed_tokens.weight"].clone()
        all["model.decoder.embed_tokens.weight"] *= 48**0.5

    edit_tensors(model / "model.safetensors", scale)
    tiny_models.edit_json(model / "config.json", tie_word_embeddings=False)
    assert_close(logits_of(parts, ranks=2), Reference(model).distributions(PROMPT))


@pytest.fixture
def parts(tmp_path):
    return metaseq.split(metaseq.opt(tmp_path / "whole"), tmp_path / "parts", 4)


@pytest.mark.parametrize("gone", [[0], [3], [1, 2, 3]])
def test_missing_parts_are_named(parts, tmp_path, gone):
    listed = metaseq.describe_for_deepspeed(parts, tmp_path / "all.json")
    for number in gone:
        (parts / PART.format(number)).unlink()
    for path in (parts, listed, metaseq.describe_for_deepspeed(parts, tmp_path / "rest.json")):
        assert list(problems_of(path)) == [PART.format(number) for number in gone]


def test_a_list_of_parts_under_any_names_and_relative_to_the_json(parts):
    expected, names = logits_of(parts), [f"rank{letter}.pt" for letter in "dcba"]
    for number, name in enumerate(names):
        (parts / PART.format(number)).rename(parts / name)
    (listed := parts / "list.json").write_text(json.dumps({"checkpoints": names}), encoding="utf-8-sig")
    assert torch.equal(logits_of(listed), expected)
    listed.write_text(json.dumps({"checkpoints": names[:3]}))
    assert "4 parts, and 3 are listed" in problems_of(listed)[names[0]].message
    listed.write_text(json.dumps({"checkpoints": {"non_tp": [], "tp": []}}))
    assert "pre-split export" in problems_of(listed)["list.json"].message


@pytest.mark.parametrize(
    ("change", "numbers", "complaint"),
    [
        (
            lambda all: all["model"].pop("decoder.layers.1.fc2.weight"),
            [2],
            f"is missing from `{PART.format(2)}`",
        ),
        (
            lambda all: all["model"].update({"decoder.layers.0.fc2.bias": torch.ones(3)}),
            [1],
            "differs in shape",
        ),
        (
            lambda all: all["model"].update({"decoder.layers.0.attn_ln.weight": torch.ones(3)}),
            range(4),
            "no part of an OPT",
        ),
        (
            lambda all: all.update(model={"decoder.flat_param_0": torch.ones(9)}),
            range(4),
            "FSDP's flattened buffers",
        ),
        (lambda all: all.pop("cfg"), range(4), f"`num_attention_heads` in `{PART.format(0)}` is missing"),
    ],
)
def test_parts_that_do_not_add_up(parts, change, numbers, complaint):
    for number in numbers:
        edit_part(parts / PART.format(number), change)
    (problem,) = problems_of(parts).values()
    assert complaint in problem.message
