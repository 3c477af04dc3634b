"""`shardline selftest`, run as a user would."""

import ctypes
import time
from importlib.util import find_spec

import pytest
import torch

from harness import injecting, run
from shardline.selftest.process import run_in_process
from shardline.selftest.stages import STAGES

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def test_the_report_has_what_was_printed(tmp_path):
    ended = run(
        "selftest", "--device", "cpu", "--stages", "start", "int4", "--report", tmp_path / "report.md"
    )
    assert ended.status == 0, ended.stdout + ended.stderr
    assert (tmp_path / "report.md").read_text() == ended.stdout
    assert "Testing the `native` kernels on cpu" in ended.stdout
    assert "from the reference's" in ended.stdout
    assert ended.stdout.endswith("Passed (2 of 2 stages passed)\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernels", ["native", pytest.param("triton", marks=[needs_triton, pytest.mark.thorough])]
)
def test_every_stage_passes_on_a_cpu(kernels):
    ended = run("selftest", "--device", "cpu", "--kernels", kernels, timeout=590)
    assert ended.stdout.endswith(f"Passed ({len(STAGES)} of {len(STAGES)} stages passed)\n"), ended.stdout
    assert all(each in ended.stdout for each in ("Steady arrivals", "with top-p", "one of them after"))


@pytest.mark.slow
@needs_triton
def test_a_stage_that_fails_does_not_stop_the_next(tmp_path):
    faults = injecting(crashing_kernels=["route"], wrong_tiles=["attend"], outside_a_shard=True)
    arguments = [
        "--device",
        "cpu",
        "--kernels",
        "triton",
        "--stages",
        "start",
        "dense",
        "experts",
        "deltanet",
    ]
    ended = run("selftest", *arguments, env=faults)
    assert ended.status == 1
    assert "The Triton kernel for `attend` failed its self-test" in ended.stdout
    assert "it was killed by SIGSEGV" in ended.stdout
    assert ended.stdout.endswith("FAILED: dense, experts (2 of 4 stages passed)\n")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this host has a GPU")
def test_a_missing_gpu_is_named():
    ended = run("selftest", "--device", "cuda")
    assert (ended.status, "FAILED: no GPU can be used" in ended.stdout) == (1, True)


def test_a_report_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    ended = run("selftest", "--report", tmp_path / "missing" / "report.md")
    assert (ended.status, ended.stdout) == (1, "")
    assert "the report cannot be written" in ended.last_line


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("end", "seconds", "failure"),
    [
        (lambda: time.sleep(60), 1, "had not ended after 1 s"),
        (lambda: ctypes.CDLL(None)._exit(3), 60, "exited with 3"),
    ],
)
def test_a_stage_keeps_its_lines_however_it_ends(end, seconds, failure):
    lines = []
    assert failure in run_in_process(lambda say: (say("first"), end()), lines.append, seconds).failure
    assert lines == ["first"]
