"""Families, formats and sources on the real binary, with the checkpoints of users' bug reports.

`python_shard/tests` runs the same families and formats in one process. Here the long lists are slow tests.
"""

import json
import os
import shutil
import signal

import pytest
import torch

import families
import full_size
import metaseq
from harness import Server, model_flags, run
from quantized_models import SHARED, THIRD_PARTY, gptq, needs_shared, quantize, third_party
from tiny_models import VOCABULARY, Reference, assert_matches, echoed_logprobs, edit_json

PROMPT = [7 * at % VOCABULARY for at in range(45)]
FAMILIES = """mistral qwen2 qwen3 mixtral qwen3_moe gemma3 phi3-long opt-projected falcon-new deepseek_v2
deepseek_v3 olmo2 starcoder2"""
DEEPSEEK = "gptq-deepseek-v2-4bit-actorder"


def cases(names, counts, quick):
    return [
        pytest.param(name, count, marks=() if (name, count) in quick else pytest.mark.slow)
        for name in names
        for count in counts
    ]


def assert_as_its_writer_expects(server, name, tolerance=1e-3):
    _, prompt, logits, greedy = third_party(name)
    choice = server.complete(prompt, len(greedy), echo=True)
    expected = logits.log_softmax(1)[range(len(prompt)), [*prompt[1:], choice["token_ids"][0]]]
    torch.testing.assert_close(echoed_logprobs(choice)[: len(prompt)], expected, atol=tolerance, rtol=0)
    return choice["token_ids"] == greedy


@pytest.mark.parametrize(
    ("name", "shards"),
    # The other counts run in one process, since a start takes seconds.
    [
        case
        for at, name in enumerate(THIRD_PARTY)
        for case in cases([name], [2 + at % 2], {(THIRD_PARTY[0], 2)})
    ],
)
def test_what_the_real_tools_wrote(name, shards):
    with Server(third_party(name)[0], "--num-shard", shards, "--dtype", "float32") as server:
        assert assert_as_its_writer_expects(server, name)


@pytest.mark.parametrize(("name", "shards"), cases(FAMILIES.split(), [3], {("deepseek_v3", 3)}))
def test_a_family_matches_transformers(tmp_path, name, shards):
    model = families.make(name, tmp_path)
    with Server(model, "--num-shard", shards, "--max-batch-prefill-tokens", 19) as server:
        with server.held():
            neighbour = server.stream(PROMPT[::-1], 30)
        assert_matches(server, Reference(model), PROMPT, 20)
        assert [choice["token_ids"][0] for (choice,) in neighbour.choices()] == Reference(model).greedy(
            PROMPT[::-1], 30
        )
        expected = {"native", "transformers"} if name in families.ON_TRANSFORMERS else {"native"}
        assert set(server.status()["kernels"].values()) == expected


def test_a_quantized_windowed_mixture_keeps_its_bits_through_company_and_a_crash(tmp_path):
    dense = families.make("mixtral", tmp_path / "dense")
    model = quantize(dense, tmp_path / "model", gptq(4, 16, scattered=True))
    with Server(model, "--num-shard", 2, "--dtype", "bfloat16") as server:
        alone = server.stream(PROMPT, 200, temperature=1, seed=3).choices()
        with server.held():
            neighbour, stream = (
                server.stream(PROMPT[9:], 150),
                server.stream(PROMPT, 200, temperature=1, seed=3),
            )
        stream.read(3)
        os.kill(server.shard_pid(1), signal.SIGKILL)
        assert stream.choices() == alone
        assert len(neighbour.choices()) == 150
        server.wait_for_restarts(1)


@pytest.mark.parametrize(("count", "shards"), cases([2, 16], [1, 3, 4], {(16, 3)}))
def test_metaseq_parts_match_the_unsplit_model(tmp_path, count, shards):
    whole = metaseq.opt(tmp_path / "whole")
    parts = metaseq.split(whole, tmp_path / "parts", count)
    path = metaseq.describe_for_deepspeed(parts, tmp_path / "checkpoints.json") if shards == 3 else parts
    with Server(path, "--num-shard", shards) as server:
        assert_matches(server, Reference(whole), PROMPT, 12)


def test_a_missing_part_is_named(tmp_path):
    parts = metaseq.split(metaseq.opt(tmp_path / "whole"), tmp_path / "parts", 16)
    (lost := parts / "checkpoint_1_4000.pt-model_part-11.pt").unlink()
    assert f"ShardCannotStart: `{lost.name}`" in run(*model_flags(parts)).last_line


def test_an_opt_with_fewer_rows_than_its_config_says_is_quantized_as_it_loads(tmp_path):
    model = families.make("opt", tmp_path / "my fine-tune (final)", torch.float16, vocab_size=50265)
    prompt = [*PROMPT, 50264]
    expected = Reference(model).logprobs(prompt)
    edit_json(model / "config.json", vocab_size=50272)
    with Server(model, "--quantize", "int4", "--num-shard", 2) as server:
        found = echoed_logprobs(server.complete(prompt, 0, echo=True))
        assert server.request("/v1/completions", {"prompt": [50265]}).status == 422
    assert torch.corrcoef(torch.stack([found, expected]))[0, 1] > 0.95
    assert "50272" in server.log


@needs_shared
def test_an_act_order_deepseek_starts_with_tgis_command_line():
    folder = third_party(DEEPSEEK)[0]
    flags = "--num-shard 4 --max-input-length 14000 --max-total-tokens 16000 --max-batch-prefill-tokens 14000"
    flags += " --trust-remote-code --quantize gptq"
    with Server(folder, "--weights-cache-override", folder, *flags.split()) as server:
        assert_as_its_writer_expects(server, DEEPSEEK, tolerance=0.2)
        assert server.ok("/info")["max_total_tokens"] == 16000


def check_full_size(folder, gpus, size):
    flags = ["--device", "cuda", "--num-shard", gpus, "--max-gpu-memory", size]
    ended = run("check", "--json", "--model-id", folder, "--port", 0, *flags)
    return ended, json.loads(ended.stdout)


@needs_shared
@pytest.mark.slow
def test_the_full_size_deepseek_is_planned_from_its_headers(tmp_path):
    model = full_size.deepseek(SHARED / "deepseek-v2-236b-gptq.config.json", tmp_path / "model")
    shutil.copyfile(third_party(DEEPSEEK)[0] / "tokenizer.json", model / "tokenizer.json")
    stored = (model / "model.safetensors").stat().st_size
    for gpus in (4, 8):
        ended, report = check_full_size(model, gpus, "80GB")
        assert ended.status == 0
        assert all(1 < rank["weight_bytes"] * gpus / stored < 1.15 for rank in report["plan"]["ranks"])
    ended, report = check_full_size(model, 2, "40GB")
    assert "the model does not fit in memory" in ended.last_line
    assert "--num-shard 4" in report["problems"][0]["hint"]


@needs_shared
def test_all_that_the_full_size_deepseek_lacks_is_named_at_once(tmp_path):
    lost = {"model.layers.59.self_attn.q_a_proj.qweight", "model.layers.31.mlp.experts.117.up_proj.scales"}
    model = full_size.deepseek(SHARED / "deepseek-v2-236b-gptq.config.json", tmp_path / "model", lost)
    ended, report = check_full_size(model, 4, "80GB")
    assert {problem["subject"] for problem in report["problems"]} == {*lost, "tokenizer.json"}
    assert all(name in ended.last_line for name in (*lost, "tokenizer.json"))
