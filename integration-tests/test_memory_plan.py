"""The memory plan, and the flags that a refusal proposes. `make bench` measures the plan's accuracy."""

import json
import re
import shutil

import pytest
import transformers

import full_size
import tiny_models
from harness import Server, model_flags, run
from tiny_models import edit_json


def plan_of(*flags):
    ended = run("check", "--json", *flags)
    return json.loads(ended.stdout), ended


def proposed(ended):
    assert ended.status == 1
    assert ended.last_line.startswith("Error: ShardCannotStart: the model does not fit in memory: it needs")
    return re.search(r"fits with `(.*?)`", ended.stderr)[1].split()


def test_the_plan_is_what_the_shards_then_hold(llama):
    flags = ["--num-shard", 4, "--max-cpu-memory", "2GB", "--max-concurrent-requests", 500]
    report, _ = plan_of(*model_flags(llama, *flags))
    ranks = report["plan"]["ranks"]
    assert report["plan"]["budget_bytes"] == 2 * 10**9
    assert 0.24 < sum(rank["cache_bytes"] for rank in ranks) / (2 * 10**9) <= 0.25
    with Server(llama, *flags) as server:
        status = server.status()
    assert [shard["weight_bytes"] for shard in status["shards"]] == [rank["weight_bytes"] for rank in ranks]
    assert 16 * status["kv_blocks"]["total"] == report["plan"]["cache_tokens"]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (
            ["--max-cpu-memory", "1500MB", "--max-total-tokens", 4_000_000, "--max-input-length", 3_999_999],
            "--max-input-length",
        ),
        (["--max-cpu-memory", "50MB"], "--max-cpu-memory"),
    ],
)
def test_the_flags_that_a_refusal_proposes_start(llama, flags, remedy):
    better = proposed(run(*model_flags(llama, *flags)))
    assert remedy in better
    with Server(llama, *flags, *better) as server:
        assert len(server.complete("Hello", 5)["token_ids"]) == 5


def test_a_context_that_does_not_fit_shrinks_to_the_cache(own_llama):
    edit_json(own_llama / "config.json", max_position_embeddings=10**9)
    report, ended = plan_of(*model_flags(own_llama, "--max-cpu-memory", "2GB"))
    assert ended.status == 0
    assert report["settings"]["max_total_tokens"] == report["plan"]["cache_tokens"] > 10**6
    assert "of the model's 1000000000 tokens: no more fit" in ended.stderr


def test_a_context_that_fits_is_granted_and_requests_get_what_is_left(own_llama):
    edit_json(own_llama / "config.json", max_position_embeddings=2_000_000)
    flags = ["--max-cpu-memory", "1500MB", "--max-batch-size", 4, "--max-request-memory", "50MB"]
    report, ended = plan_of(*model_flags(own_llama, *flags))
    plan = report["plan"]
    assert report["settings"]["max_total_tokens"] == 2_000_000 and "no more fit" not in ended.stderr
    assert plan["ranks"][0]["cache_bytes"] > plan["budget_bytes"] / 3
    assert (plan["request_bytes"], plan["spare_request_bytes"]) == (50_000_000, 0)
    plan = plan_of(*model_flags(own_llama, "--max-cpu-memory", "1GB", "--max-total-tokens", 4096))[0]["plan"]
    assert plan["total_bytes"] + plan["spare_request_bytes"] == plan["budget_bytes"]


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    """True headers, in a sparse file."""
    folder = tiny_models.llama(tmp_path_factory.mktemp("70b"))
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    edit_json(folder / "config.json", max_position_embeddings=8192, **sizes, **heads)
    full_size.hollow(transformers.AutoConfig.from_pretrained(folder), folder)
    yield folder, (folder / "model.safetensors").stat().st_size
    (folder / "model.safetensors").unlink()


def test_planning_for_gpus_that_this_host_lacks(llama_70b):
    folder, weight_bytes = llama_70b
    flags = model_flags(folder, "--device", "cuda", "--max-gpu-memory", "80GB")
    report, ended = plan_of(*flags, "--num-shard", 4)
    assert (ended.status, report["settings"]["collective"]) == (0, "nccl")
    for rank in report["plan"]["ranks"]:
        assert rank["weight_bytes"] == pytest.approx(weight_bytes / 4, rel=1e-3)
        # 80 layers, 2 of the 8 KV heads, a key and a value of 128, in two bytes.
        assert rank["cache_bytes"] == report["plan"]["cache_tokens"] * 80 * 2 * 2 * 128 * 2
    assert 79e9 < report["plan"]["total_bytes"] <= 80e9

    better = proposed(run("check", *flags, "--num-shard", 1))
    assert better == ["--num-shard", "2"]
    halved, _ = plan_of(*flags, "--num-shard", 4, "--cuda-memory-fraction", 0.5)
    assert halved["plan"]["budget_bytes"] == 40e9


@pytest.mark.parametrize("named", ["", "config.json"])
def test_a_config_alone_gives_the_plan_that_the_weights_would(llama, tmp_path, named):
    flags = ["--max-cpu-memory", "2GB", "--max-total-tokens", 1024, "--max-batch-total-tokens", 5000]
    shutil.copy(llama / "config.json", tmp_path)
    real, _ = plan_of(*model_flags(llama, *flags))
    planned, ended = plan_of(*model_flags((llama if named else tmp_path) / named, *flags))
    assert (ended.status, planned["from_config"], "from_config" in real) == (0, True, False)
    assert planned["plan"]["ranks"] == real["plan"]["ranks"]
    assert planned["plan"]["full_requests"] == real["plan"]["full_requests"] == 4


def test_a_model_that_has_lost_its_weights_is_planned_and_would_not_start(own_llama):
    for path in own_llama.glob("model*.safetensors*"):
        path.unlink()
    report, ended = plan_of(*model_flags(own_llama))
    assert (ended.status, report["from_config"]) == (1, True)
    assert "has no other weights either" in ended.last_line


def test_a_proposal_says_what_it_gives_up(tmp_path):
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained(tmp_path)
    ended = run("check", *model_flags(tmp_path, "--max-cpu-memory", "5.5GB"))
    assert "int4" in proposed(ended)
    assert "gives up some quality (4-bit weights) and context (" in ended.stderr


def test_gpt_oss_120b_fits_a_small_gpu_with_its_experts_on_the_cpu(own_llama):
    full_size.hollow_mxfp4(transformers.GptOssConfig(), own_llama)
    budgets = ("--max-gpu-memory", "12GB", "--max-cpu-memory", "64GiB")
    report, ended = plan_of(
        *model_flags(own_llama, "--device", "cuda", "--num-shard", 1, "--offload", *budgets)
    )
    (own_llama / "model.safetensors").unlink()
    assert ended.status == 0
    placement = report["plan"]["placement"]
    assert {each["tier"] for each in placement if each["weights"].startswith("layer")} == {"gpu"}
    assert sum(each["bytes"] for each in placement if each["tier"] == "cpu") > 50e9
    assert {each["weights"] for each in placement if each["tier"] in ("ram", "disk")} <= {"embedding"}
