"""`--offload` on the real binary. `benchmarks/offload.py` measures the memory that it takes."""

import json
import os
import re
import signal

import pytest
import torch
import transformers

import families
import full_size
import gguf_files
import metaseq
import tiny_models
from harness import Server, completion, in_parallel, injecting, model_flags, run
from quantized_models import awq, quantize

PROMPT = list(range(30, 75))
WIDE = {"hidden_size": 256, "num_attention_heads": 16, "num_hidden_layers": 12}
LIMITS = ["--max-total-tokens", 128, "--max-batch-size", 4, "--max-batch-prefill-tokens", 32]
LIMITS += ["--max-batch-total-tokens", 256]
# What our processes hold at rest varies by more than these small models weigh.
STEADY = injecting(resting_bytes=400_000_000)


def check(model, *flags):
    ended = run("check", "--json", *model_flags(model, *flags), env=STEADY)
    return json.loads(ended.stdout), ended


def tight(model, *flags):
    """Flags under which about a third of the weights must be offloaded."""
    plan = check(model, *LIMITS, *flags)[0]["plan"]
    budget = plan["total_bytes"] - sum(rank["weight_bytes"] for rank in plan["ranks"]) // 3
    return [*LIMITS, *flags, "--max-cpu-memory", budget]


def awq_llama(folder):
    dense = tiny_models.llama(folder / "dense", intermediate_size=512, head_dim=16, **WIDE)
    return quantize(dense, folder / "model", awq(64)), ["--num-shard", 2]


def gguf_llama(folder):
    dense = gguf_files.llama(folder / "dense", intermediate_size=512, **WIDE)
    return gguf_files.write(dense, folder / "model.gguf", "Q5_1"), ["--num-shard", 2]


def metaseq_parts(folder):
    return metaseq.split(metaseq.opt(folder / "whole", ffn_dim=512, **WIDE), folder / "parts", 2), [
        "--num-shard",
        3,
    ]


def short_opt(folder):
    sizes = {"hidden_size": 512, "ffn_dim": 2048, "num_hidden_layers": 30, "word_embed_proj_dim": 64}
    model = families.make("opt", folder / "model", torch.float16, vocab_size=50265, **WIDE | sizes)
    tiny_models.edit_json(model / "config.json", vocab_size=50272)
    return model, ["--quantize", "int4"]


@pytest.mark.parametrize(
    "make",
    [
        awq_llama,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (gguf_llama, metaseq_parts, short_opt)),
    ],
)
def test_answers_are_those_of_the_resident_model_also_through_a_crash(tmp_path, make):
    model, flags = make(tmp_path)
    with Server(model, *LIMITS, *flags) as server:
        expected = server.stream(PROMPT, 20).choices()
    with Server(model, *tight(model, *flags), "--offload-dir", tmp_path / "cache", env=STEADY) as server:
        assert re.search(
            r"Plan: in RAM: layers? 0.*\n(.*\n)*.*Plan: on disk: layers \d+ to \d+ \(", server.log
        )
        assert "steps a second, at the" in server.log
        assert in_parallel(lambda _: server.stream(PROMPT, 20).choices(), range(2)) == [expected] * 2
        stream = server.stream(PROMPT, 20).read(2)
        os.kill(server.shard_pid(0), signal.SIGKILL)
        assert stream.choices() == expected
        server.wait_for_restarts(1)
        assert "Reused" in server.log
        # A file that is damaged while it is in use costs a restart, and nothing more.
        os.truncate(next((tmp_path / "cache").rglob("layer-*.packed")), 10)
        assert server.stream(PROMPT, 20).choices() == expected
        assert set(server.status()["kernels"].values()) == {"native"}


@pytest.mark.slow
def test_a_batch_file_is_answered_as_by_the_resident_model(tmp_path):
    model, flags = awq_llama(tmp_path)
    (tmp_path / "in").write_text("\n".join(json.dumps(completion(PROMPT[first:], 5)) for first in range(9)))

    def answers(output, *flags):
        ended = run(
            "generate",
            *model_flags(model, "--input", tmp_path / "in", "--output", output, *flags),
            env=STEADY,
        )
        assert ("Plan: on disk" in ended.stderr) == ("--offload" in flags)
        return [json.loads(line)["choices"] for line in output.read_text().splitlines()]

    assert answers(tmp_path / "one", *tight(model, *flags), "--offload") == answers(
        tmp_path / "other", *flags
    )


@pytest.fixture(scope="module")
def opt_6_7b(tmp_path_factory):
    sizes = {"hidden_size": 4096, "ffn_dim": 16384, "num_hidden_layers": 32, "num_attention_heads": 32}
    config = transformers.OPTConfig(vocab_size=50265, **sizes)
    return full_size.hollow(config, tiny_models.llama(tmp_path_factory.mktemp("opt")))


def test_a_plan_for_a_small_gpu_uses_all_three_tiers(opt_6_7b):
    flags = ["--device", "cuda", "--max-gpu-memory", "4GB", "--max-cpu-memory", "8GB"]
    assert "`--offload`" in check(opt_6_7b, *flags)[0]["problems"][0]["hint"]
    report, ended = check(opt_6_7b, *flags, "--offload")
    assert ended.status == 0
    held = {
        tier: sum(each["bytes"] for each in report["plan"]["placement"] if each["tier"] == tier)
        for tier in ("gpu", "ram", "disk")
    }
    assert sum(held.values()) == pytest.approx(13.3e9, rel=0.01)
    assert held["gpu"] > 0 and 5e9 < held["ram"] < 7e9 and report["plan"]["total_bytes"] <= 4e9
    # The slowest way in sets the pace: the disk at its measured rate, or the bus that all of it crosses.
    slowest = max(held["disk"] / report["plan"]["disk_rate"], (held["ram"] + held["disk"]) / 12e9)
    assert report["plan"]["seconds_a_step"] == pytest.approx(slowest, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-cpu-memory 500MB", r"it needs \d+ MB \(the floor for RAM, with all matrices offloaded\)"),
        ("--device cuda --max-gpu-memory 4GB --max-cpu-memory 1GB", "of RAM beside the GPUs"),
        (
            "--max-cpu-memory 2GB --offload-dir /proc/version/cache",
            "`/proc/version`, which is no writable folder",
        ),
    ],
)
def test_the_tier_that_runs_out_is_named(opt_6_7b, flags, cause):
    _, ended = check(opt_6_7b, "--offload", "--max-total-tokens", 64, *flags.split())
    assert ended.status == 1 and re.search(cause, ended.last_line)


def test_a_disk_that_is_too_full_is_named(opt_6_7b):
    flags = model_flags(opt_6_7b, "--offload", "--max-cpu-memory", "2GB")
    ended = run(*flags, env=injecting(free_disk_bytes=10**9))
    assert re.search(
        r"ShardCannotStart: the disk is too full: offloaded weights need 1\d.\d GB", ended.last_line
    )
