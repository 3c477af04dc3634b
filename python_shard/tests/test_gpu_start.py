"""What is decided for a GPU host, with its cards and readings made up."""

import pytest
import torch

import tiny_models
from shardline.backends.triton import host
from shardline.memory.gpu import CONTEXT_BYTES, CUDA_SLACK_BYTES, Reading, spare_for_cache
from shardline.memory.plan import GPU_SHARD_BYTES
from shardline.probe import devices, findings
from shardline.proto.control_pb2 import ModelSource, Settings

GIB = 1 << 30


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_models.llama(tmp_path_factory.mktemp("llama"), torch.bfloat16)


@pytest.fixture
def examine(model, monkeypatch):
    def with_cards(*majors, **fields):
        monkeypatch.setattr(devices, "_visible_gpus", lambda: ([(16 * GIB, major) for major in majors], ""))
        monkeypatch.setattr(host, "triton_problems", lambda compiles: [])
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (15 * GIB, 16 * GIB))
        fields = {"cores": 2, "max_sequences": 20, "cuda_memory_fraction": 1} | fields
        return findings.examine(Settings(model=ModelSource(model_id=str(model)), **fields), resting_bytes=0)

    return with_cards


def test_each_gpu_gets_a_shard_on_triton_with_graphs(examine):
    found = examine(9, 9, cuda_memory_fraction=0.5)
    chosen = found.deployment
    assert not found.problems
    assert (chosen.shards, chosen.kernels, chosen.collective, chosen.dtype) == (
        2,
        "triton",
        "nccl",
        "bfloat16",
    )
    assert (chosen.graph_batches, chosen.kernels_named, chosen.warnings) == ([1, 2, 4, 8, 16, 20], False, [])
    assert chosen.gpu_budget_bytes == 8 * GIB
    assert examine(9, max_gpu_memory=3 * GIB).deployment.gpu_budget_bytes == 3 * GIB
    assert examine(9, max_cache_tokens=1600).deployment.cache_blocks == 100


def test_a_gpu_takes_512_requests_and_large_steps_where_they_fit(examine):
    def limits(**fields):
        chosen = examine(9, max_sequences=0, **fields).deployment
        return chosen.max_concurrent_requests, chosen.max_sequences, chosen.max_step_tokens

    assert limits() == (512, 512, 8192)
    assert limits(max_gpu_memory=GPU_SHARD_BYTES + (24 << 20)) == (512, 128, 4096)
    assert limits(max_step_tokens=1000) == (512, 512, 1000)
    assert limits(device="cpu") == (128, 128, 512)


def test_too_few_gpus_are_a_problem(examine):
    (problem,) = examine(9, shards=2).problems
    assert (problem.kind, problem.message) == ("gpus", "2 shards need 2 GPUs, and there are 1")


def test_an_old_card_runs_the_reference_in_float16_and_says_so(examine, warnings):
    chosen = examine(7, cuda_graphs=[4]).deployment
    assert (chosen.kernels, chosen.dtype, chosen.graph_batches) == ("reference", "float16", [])
    assert (
        chosen.warnings
        == warnings
        == [
            "`--cuda-graphs` has no effect on the `reference` kernels",
            "This GPU is below sm_80, so it runs the slower `reference` kernels, in float16",
        ]
    )
    (problem,) = examine(7, kernels="triton").problems
    assert "`linear`" in problem.message


def test_what_triton_lacks_on_a_host_is_named(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "file").touch()
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(host.sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setattr(host, "OLDEST", (99, 0))
    messages = [problem.message for problem in host.triton_problems(compiles=True)]
    causes = ["too old", "`no-such-compiler`", "`Python.h`", "cannot keep its kernels"]
    assert all(cause in message for cause, message in zip(causes, messages, strict=True))
    monkeypatch.setattr(host.metadata, "version", {"triton": "3.6.0", "numpy": "2.4.1"}.get)
    assert "interpreter does not work" in list(host.triton_problems(compiles=False))[-1].message
    monkeypatch.setattr(host.util, "find_spec", lambda _: None)
    assert [str(problem) for problem in host.triton_problems(compiles=False)] == ["Triton is not installed"]


def test_the_cache_gets_what_is_left_of_the_card_or_of_the_budget():
    # Another program holds 10 GiB. We then take 20 through torch, and NCCL and the graphs 1 more.
    first, now = (
        Reading(70 * GIB - CONTEXT_BYTES, 80 * GIB, 0),
        Reading(49 * GIB - CONTEXT_BYTES, 80 * GIB, 20 * GIB),
    )
    unusable = CONTEXT_BYTES + CUDA_SLACK_BYTES
    assert spare_for_cache(first, now, 80 * GIB, 1, restarted=False) == 49 * GIB - unusable
    assert spare_for_cache(first, now, 30 * GIB, 1, restarted=False) == 9 * GIB - unusable
    assert spare_for_cache(first, now, 60 * GIB, 2, restarted=False) == 10 * GIB - unusable
    assert spare_for_cache(first, now, 30 * GIB, 1, restarted=True) > 9 * GIB - unusable
