"""A kernel or a capture that fails at a start is replaced, for that op alone, and the next start skips it."""

import json
from importlib.util import find_spec

import pytest

from harness import DEVICE, Server, injecting, model_flags, run
from test_tiny_models import PROMPT, sharded
from tiny_models import Reference, assert_matches

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
slow = pytest.mark.slow
TRITON = ["--kernels", "triton", "--max-batch-size", 4, "--max-batch-prefill-tokens", 32]


@pytest.fixture
def planting(tmp_path):
    """Each test has verdicts of its own."""
    return lambda **faults: injecting(kernels_as_if_auto=True, **faults) | {"TRITON_CACHE_DIR": str(tmp_path)}


def answering(model, environment, *flags, shards=1):
    """Starts a server, checks an answer, and gives its status and log."""
    with Server(model, *sharded(shards), *TRITON, *flags, env=environment) as server:
        assert_matches(server, Reference(model), PROMPT[:12], 3)
        return server.status(), server.log


def replaced(status):
    return {op: name for op, name in status["kernels"].items() if name != "triton"}


@slow
def test_a_kernel_that_is_wrong_on_one_rank_is_replaced_on_all(llama, planting, tmp_path):
    status, log = answering(llama, planting(wrong_kernels=["attend", "sample"], rank=1), shards=2)
    assert (replaced(status), status["restarts"]) == ({"attend": "reference"}, 0), log
    for op in ("attend", "sampling"):
        assert any(f"`{op}`" in each and "Plain torch takes its place" in each for each in status["warnings"])
    assert all(warning in log for warning in status["warnings"])
    assert "as CUDA graphs" in log or DEVICE == "cuda"

    # Were it tried again, it would now crash.
    status, _ = answering(llama, planting(crashing_kernels=["attend", "sample"]), shards=2)
    assert (replaced(status), status["restarts"]) == ({"attend": "reference"}, 0)
    assert all(
        "at an earlier start" in each and str(tmp_path) in each
        for each in status["warnings"]
        if "gloo" not in each
    )


@slow
def test_a_wrong_tile_steps_down_to_the_safe_one(llama, planting, tmp_path):
    status, _ = answering(llama, planting(wrong_tiles=["matmul"]))
    assert replaced(status) == {"linear": "triton-safe"}
    assert "It now runs in its safe tile" in status["warnings"][-1]
    (path,) = (tmp_path / "shardline").iterdir()
    kept = json.loads(path.read_text())
    assert {"version", "card", "driver", "torch", "triton", "kernels"} < set(kept)
    assert kept["verdicts"]["linear/triton"]["outcome"] == "failed"

    # A damaged file costs only the trial.
    path.write_text(path.read_text()[:-9])
    assert replaced(answering(llama, planting())[0]) == {}


def test_a_kernel_that_crashes_the_shard_is_left_out_of_the_next_start(llama, planting):
    faults = planting(crashing_kernels=["take_rows"])
    status, log = answering(llama, faults)
    assert replaced(status) == {"embed": "reference", "pick": "reference"}
    assert "Starting the shards again without `embed/triton`, because rank 0 was killed by SIGSEGV" in log
    assert answering(llama, faults)[0]["restarts"] == 0


@slow
def test_a_kernel_that_hangs_is_left_out_too(llama, planting):
    status, log = answering(
        llama, planting(hanging_kernels=["attend"], rank=1), "--step-timeout", 8, shards=2
    )
    assert replaced(status) == {"attend": "triton-safe"}
    assert "without `attend/triton`, because rank 1 made no progress" in log


@slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("raises", "not permitted when stream"), ("is empty", "is off by")]
)
def test_a_failing_capture_steps_down_to_launch_lists(llama, planting, fault, cause):
    status, log = answering(llama, planting(capture=fault))
    assert replaced(status) == {}
    assert cause in status["warnings"][0]
    assert "and mixed steps, as lists of bound launches" in log
    status, _ = answering(llama, planting(capture="raises"))
    assert (status["restarts"], "at an earlier start" in status["warnings"][0]) == (0, True)


@slow
def test_kernels_asked_for_by_name_are_not_replaced_by_plain_torch(llama, tmp_path):
    faults = injecting(wrong_kernels=["matmul"]) | {"TRITON_CACHE_DIR": str(tmp_path)}
    ended = run(*model_flags(llama, *sharded(1), *TRITON), env=faults)
    assert ended.status == 1
    assert ended.last_line.startswith("Error: ShardCannotStart:")
    assert "the Triton kernel for `linear` in its safe tile failed its self-test: on " in ended.last_line
