"""Damaged checkpoints are explained before any weight is read; merely untidy ones just work."""

import json
import os
import shutil

import pytest
import torch

import tiny_models
from harness import Server, injecting, model_flags, run
from tiny_models import Reference, assert_matches, edit_json, edit_tensors

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


def cut(name, size):
    return lambda folder: os.truncate(folder / name, size % (folder / name).stat().st_size)


def remove(name):
    return lambda folder: (folder / name).unlink()


def tensors(change):
    return lambda folder: edit_tensors(folder / WEIGHTS, change)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def dangle(folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to("../blobs/4d7a")


def lose_start_token(folder):
    processor = json.loads((folder / "tokenizer.json").read_text())["post_processor"]
    edit_json(folder / "tokenizer.json", post_processor=processor | {"special_tokens": {}})


DAMAGES = {
    "lfs pointer": (
        write(WEIGHTS, POINTER),
        "`model.safetensors` is a git-lfs pointer of 74 bytes, not the 269 MB",
    ),
    "empty": (write(WEIGHTS, ""), "`model.safetensors` is empty"),
    "web page": (
        write(WEIGHTS, "<!DOCTYPE html><title>Sign in"),
        "`model.safetensors` is not a safetensors file",
    ),
    "cut in the header": (cut(WEIGHTS, 100), "`model.safetensors` is cut short"),
    "cut in the data": (cut(WEIGHTS, -5000), "`model.safetensors` ends 5.00 kB early: it should hold"),
    "no weights": (remove(WEIGHTS), "`model.safetensors` is missing"),
    "dangling link": (dangle, "`model.safetensors` is a link to `../blobs/4d7a`, which does not exist"),
    "misshapen": (tensors(lambda all: all.update({UP: all[UP][1:]})), f"`{UP}` has the shape [66, 54], but"),
    "NaN": (
        tensors(lambda all: all[UP][-1, -1].fill_(torch.nan)),
        f"`{UP}` in `model.safetensors` holds NaN",
    ),
    "infinite": (
        tensors(lambda all: all[NORM][3].fill_(-torch.inf)),
        f"`{NORM}` in `model.safetensors` holds NaN",
    ),
    "untied head missing": (tensors(lambda all: all.pop("lm_head.weight")), "`lm_head.weight` is missing"),
    "ignored bias": (
        tensors(lambda all: all.update({UP.replace("weight", "bias"): torch.ones(67)})),
        "up_proj.bias` would be ignored",
    ),
    "ignored scale": (
        tensors(lambda all: all.update({f"{UP}_scale": torch.ones(1)})),
        f"`{UP}_scale` would be",
    ),
    "no config": (remove("config.json"), "`config.json` is missing"),
    "broken config": (write("config.json", '{"model_type": "llama",}'), "`config.json` is not valid JSON"),
    "other family": (config(model_type="t5"), '`model_type` in `config.json` is "t5"'),
    "no tokenizer": (remove("tokenizer.json"), "`tokenizer.json` is missing"),
    "broken tokenizer": (write("tokenizer.json", '{"model": 3}'), "`tokenizer.json` is not a tokenizer"),
    "contradictory tokenizer": (lose_start_token, "`tokenizer.json` is not a tokenizer"),
    "broken template": (
        write("chat_template.jinja", "{% for %}"),
        "`chat_template.jinja` has a broken chat template",
    ),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_the_last_line_names_the_damage(own_llama, name):
    damage, cause = DAMAGES[name]
    damage(own_llama)
    ended = run(*model_flags(own_llama, "--num-shard", 2))
    assert ended.status == 1
    assert ended.last_line.startswith("Error: ShardCannotStart: ")
    assert cause in ended.last_line
    assert ended.stderr.count(cause) == 1
    assert "memory" not in ended.last_line
    assert "Traceback" not in ended.stderr


def test_every_problem_is_listed_at_once(tmp_path):
    model = tiny_models.llama(tmp_path, num_hidden_layers=12, shard_size="300KB")
    places = json.loads((model / INDEX).read_text())["weight_map"]
    first, second, *_ = sorted(set(places.values()) - {places[NORM]})
    (model / first).unlink()
    os.truncate(model / second, (model / second).stat().st_size - 1)
    edit_tensors(model / places[NORM], lambda all: all.pop(NORM))
    (model / "tokenizer.json").write_text(POINTER)
    (model / "chat_template.jinja").write_text("{{ messages | frobnicate }}")

    ended = run("check", "--json", *model_flags(model, "--num-shard", 7))
    report = json.loads(ended.stdout)
    assert (ended.status, report["ok"]) == (1, False)
    found = {problem["subject"]: problem for problem in report["problems"]}
    assert set(found) == {first, second, NORM, "tokenizer.json", "chat_template.jinja", "--num-shard"}
    assert f"though `{INDEX}` lists it" in found[first]["message"]
    assert f"missing from `{places[NORM]}`, where `{INDEX}` puts it" in found[NORM]["message"]
    assert found["--num-shard"]["hint"] == "Every `--num-shard` from 1 to 6 works"
    assert all(problem["message"] in ended.stderr for problem in found.values())
    assert ended.last_line.endswith("; and 3 more problems")


def test_a_long_list_is_summarised_with_the_nearest_names(tmp_path):
    def misname(all):
        for name in [name for name in all if "up_proj" in name]:
            all[name.replace("up_proj", "upper_proj")] = all.pop(name)

    model = tiny_models.llama(tmp_path, num_hidden_layers=40)
    edit_tensors(model / WEIGHTS, misname)
    ended = run("check", "--json", *model_flags(model))
    assert len(json.loads(ended.stdout)["problems"]) == 40
    assert ended.last_line == (
        "Error: ShardCannotStart: `model.layers.0.mlp.up_proj.weight` is missing from the checkpoint, "
        "and likewise 39 more `model.layers.*.mlp.up_proj.weight`"
    )
    assert "The nearest unused names are `model.layers.0.mlp.upper_proj.weight`" in ended.stderr
    assert len(ended.stderr.splitlines()) < 10


def test_all_bad_config_values_are_listed_and_no_tensor_is_blamed(own_llama):
    edit_json(
        own_llama / "config.json", hidden_size="54", num_hidden_layers=None, rope_scaling={"type": "spiral"}
    )
    problems = json.loads(run("check", "--json", *model_flags(own_llama)).stdout)["problems"]
    assert {problem["subject"] for problem in problems} == {
        "hidden_size",
        "num_hidden_layers",
        "rope_scaling.type",
    }


def test_a_context_beyond_learnt_positions_is_refused(tmp_path):
    ended = run("check", *model_flags(tiny_models.gpt2(tmp_path), "--max-total-tokens", 132))
    assert ended.last_line.endswith("requests of 132 tokens, and the model has 131 positions")


def test_a_name_cannot_forge_a_line(tmp_path):
    ended = run(*model_flags(tmp_path / "a\nError: Fake: \x1b[31m"))
    assert ended.last_line.startswith("Error: ShardCannotStart: the folder")
    assert "\x1b" not in ended.stderr


def test_check_reads_no_weight_and_starts_no_shard(own_llama):
    edit_tensors(own_llama / WEIGHTS, lambda all: [tensor.fill_(torch.nan) for tensor in all.values()])
    ended = run("check", *model_flags(own_llama), env=injecting(warm_up_raises="a shard started"))
    assert ended.status == 0
    assert "rank 0: weights" in ended.stdout
    assert ended.stdout.endswith("would start.\n")


def test_files_as_people_save_them(llama, tmp_path):
    stored = shutil.copytree(llama, tmp_path / "blobs")
    for path, encoding in zip(sorted(stored.glob("*.json")), ["utf-8-sig", "utf-16"] * 2, strict=True):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_text(text, encoding=encoding, newline="\r\n")
    folder = tmp_path / "Mes modèles (été 100%) #1?"
    folder.mkdir()
    for path in stored.iterdir():
        (folder / path.name).symlink_to(f"../blobs/{path.name}")
    (tmp_path / "link").symlink_to(folder)
    with Server(
        "link/", "--num-shard", 2, "--collective", "gloo", env={"TMPDIR": temporary(folder)}, cwd=tmp_path
    ) as server:
        assert_matches(server, Reference(llama), [1, 2, 3], 5)
        assert (
            server.request(
                "/v1/chat/completions", {"messages": [{"role": "user", "content": "é"}], "max_tokens": 1}
            ).status
            == 200
        )


def temporary(folder):
    """A short path, as sockets need, that still has awkward characters."""
    link = folder.parent.parent / "é %41?"
    link.symlink_to(folder)
    return link


@pytest.mark.parametrize("prefix", ["", "_orig_mod.model."])
def test_other_names_for_the_same_weights(tmp_path, prefix):
    def rename(all):
        all["lm_head.weight"] = all.pop("model.embed_tokens.weight")
        all["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(5)
        all["model.layers.0.mlp.up_proj.bias"] = torch.zeros(67)
        all["value_head.weight"] = torch.ones(1, 54)
        for name in [name for name in all if name.startswith("model.")]:
            all[prefix + name.removeprefix("model.")] = all.pop(name)

    model = tiny_models.llama(tmp_path, tie_word_embeddings=True)
    reference = Reference(shutil.copytree(model, tmp_path / "original"))
    edit_tensors(model / WEIGHTS, rename)
    edit_json(model / "config.json", vocab_size=270)
    (model / INDEX).write_text(json.dumps({"weight_map": {NORM: "model-00001-of-00002.safetensors"}}))
    with Server(model, "--num-shard", 2) as server:
        assert_matches(server, reference, [1, 2, 3], 5)
    assert server.log.count(f"`{INDEX}` is taken to be stale") == 1
    assert server.log.count("2 tensors of the checkpoint are not used") == 1
    assert server.log.count("has 263 rows, which overrules `vocab_size` (270)") == 1


def test_weights_and_tokenizer_from_other_folders(llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    with Server(tmp_path, "--weights-cache-override", llama, "--tokenizer", llama) as server:
        assert_matches(server, Reference(llama), [1, 2, 3], 5)
        assert server.complete("Hi", 0, echo=True)["logprobs"]["tokens"] == ["<s>", "H", "i"]


def test_too_little_shared_memory_is_found_first(llama):
    ended = run("check", *model_flags(llama, "--num-shard", 2), prefix=["prlimit", "--fsize=1000000"])
    assert "2 shards need 4.20 MB of shared memory" in ended.last_line
    assert "--collective gloo" in ended.stderr
