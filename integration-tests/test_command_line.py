"""Flags, variables, logs, and what the launcher says when it will not start."""

import json
import os
import pty
import socket
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, Server, environment, in_parallel, model_flags, run


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--num-shard 0", 1, "`--num-shard` is 0"),
        ("--num-shard -1", 2, "--num-shard"),
        ("--sharded true --num-shard 1", 1, "contradicts"),
        ("--max-input-tokens 9 --max-total-tokens 9", 1, "`--max-input-tokens` (9) must be less"),
        ("--max-input-tokens 9 --max-input-length 9", 1, "give only one"),
        (
            "--max-total-tokens 99 --max-batch-total-tokens 50",
            1,
            "must be at most `--max-batch-total-tokens`",
        ),
        ("--cuda-memory-fraction 1.5", 1, "`--cuda-memory-fraction` is 1.5"),
        ("--max-cpu-memory lots", 2, "--max-cpu-memory"),
        ("--max-cpu-memory 4", 1, "only 4 bytes"),
        ("--step-timeout soon", 2, "--step-timeout"),
        ("--dtype int3", 2, "--dtype"),
        ("--num-shards 2", 2, "--num-shards"),
        ("--cuda-graphs 0,4", 1, "`--cuda-graphs` takes batch sizes above 0"),
        ("--ngrok", 1, "`--ngrok` is not supported"),
        ("--lora-adapters a=x,a=y", 1, "`--lora-adapters` has the name `a` twice"),
        ("--lora-adapters tgi=x", 1, "stands for the base model"),
        ("--allow-image-hosts https://example.com", 1, "which is no host"),
        ("--speculate 65", 1, "`--speculate` is 65, but must be from 0 to 64"),
        ("--cors-allow-origin example.com", 1, "`--cors-allow-origin example.com` is not one origin"),
        ("--otlp-endpoint https://localhost:4317", 1, "TLS is not supported"),
        ("--shards-only --grpc-port 0", 1, "there is no scheduler"),
        ("--rope-factor 0", 1, "`--rope-factor` is 0"),
        ("--quantize exl2", 1, "`--quantize exl2` is not supported"),
        ("--quantize gptq", 1, "`--quantize gptq` needs a checkpoint in that format"),
        ("--collective nccl", 1, "`--collective nccl` does not work on the device `cpu`"),
    ],
)
def test_bad_flags_are_named_in_the_last_line(llama, flags, status, cause):
    ended = run(*model_flags(llama, *flags.split()))
    assert ended.status == status
    assert ended.last_line.startswith("Error: ArgumentValidation: ")
    assert cause in ended.last_line


@pytest.mark.parametrize(
    ("variables", "flags", "cause"),
    [
        ({"MASTER_PORT": "high"}, "", "invalid value 'high' for the variable `MASTER_PORT`: "),
        ({"DTYPE": "int3"}, "", "invalid value 'int3' for the variable `DTYPE`"),
        ({"DTYPE": "float16"}, "--dtype=int3", "invalid value 'int3' for '--dtype"),
        ({"JSON_OUTPUT": "maybe"}, "", "invalid value 'maybe' for the variable `JSON_OUTPUT`"),
        ({"REVISION": os.fsdecode(b"\xff")}, "", "the variable `REVISION` is not valid UTF-8"),
        ({"NUM_SHARD": 0}, "", "`--num-shard` (from the variable `NUM_SHARD`) is 0"),
        ({"NUM_SHARD": 2}, "--num-shard 0", "`--num-shard` is 0"),
        ({"QUANTIZE": "exl2"}, "", "`--quantize exl2` (from the variable `QUANTIZE`) is not supported"),
    ],
)
def test_a_bad_value_is_blamed_on_where_it_came_from(llama, variables, flags, cause):
    ended = run(*model_flags(llama, *flags.split()), env=variables)
    assert ended.last_line.startswith(f"Error: ArgumentValidation: {cause}")


def test_kubernetes_service_links_are_not_taken_for_ports(llama):
    names = ["MASTER_PORT", "SHARDLINE_GRPC_PORT", "PROMETHEUS_PORT"]
    with Server(llama, env=dict.fromkeys(names, "tcp://127.0.0.1:80"), ready=False) as server:
        assert all(f"`{name}` is ignored: it holds a Kubernetes Service's" in server.log for name in names)
        assert "gRPC" not in server.log


def test_a_model_is_required_and_help_is_no_error():
    assert (run().status, run("--help").status, run("check", "--help").status) == (2, 0, 0)
    assert "--model-id" in run().last_line
    assert run("--version").stdout.startswith("shardline ")


def test_an_images_default_address_yields_to_the_users_own(llama):
    ended = run(*model_flags(llama), env={"SHARDLINE_DEFAULT_HOSTNAME": "everywhere"})
    assert ended.last_line.endswith("`SHARDLINE_DEFAULT_HOSTNAME` is `everywhere`, which is no IP address")
    variables = {"SHARDLINE_DEFAULT_HOSTNAME": "127.0.0.2", "HOSTNAME": "127.0.0.1"}
    with Server(llama, env=variables, ready=False) as server:
        assert server.request("/live").status == 200


def test_a_secret_is_never_repeated(llama):
    secrets = {"API_KEY": "sesamé", "NGROK_AUTHTOKEN": "sesame"}
    refused, helped = run(*model_flags(llama), env=secrets), run("--help", env=secrets)
    assert refused.last_line.endswith("`--api-key` must be printable ASCII, and not empty")
    assert "sesam" not in refused.stderr + helped.stdout


def test_the_flag_reference_is_current():
    page = Path(__file__).parents[1] / "docs/flags.md"
    assert page.read_text() == run("flag-reference").stdout, "run `make flags`"


def test_tgi_variables_and_json_logs_tagged_by_rank(llama):
    variables = {
        "NUM_SHARD": 2,
        "MAX_INPUT_LENGTH": 30,
        "MAX_TOTAL_TOKENS": 99,
        "JSON_OUTPUT": 1,
        "REVISION": "",
    }
    variables |= {"HOSTNAME": "some-pod-7f9c", "MAX_WAITING_TOKENS": 7, "USAGE_STATS": "off", "SPECULATE": 0}
    with Server(llama, "--max-total-tokens", 64, env=variables) as server:
        info = server.ok("/info")
        assert (info["max_input_tokens"], info["max_total_tokens"], len(server.status()["shards"])) == (
            30,
            64,
            2,
        )
    records = [json.loads(line) for line in server.wait_for_exit().stderr.splitlines()]
    assert {record.get("rank") for record in records if "Computing with" in record["message"]} == {0, 1}
    (warning,) = (record["message"] for record in records if "is ignored" in record["message"])
    assert warning.startswith("`--max-waiting-tokens` (from the variable `MAX_WAITING_TOKENS`) is ignored")


def test_two_servers_share_nothing(llama):
    flags = ["--num-shard", 2, "--collective", "gloo"]
    with Server(llama, *flags, ready=False) as first, Server(llama, *flags) as second:
        first.wait_for_log("Ready at")
        one, other = in_parallel(lambda server: server.complete("Hello", 20), [first, second])
        assert one == other
        cores = len(os.sched_getaffinity(0))
        shares = [
            first.wait_for_log(rf"\[rank {rank}\] Computing .* on (\d+) of (\d+) cores") for rank in (0, 1)
        ]
        assert sum(int(share[1]) for share in shares) == max(2, int(shares[0][2])) <= max(2, cores)
        for phase in ("checking", "joining", "loading", "warming up"):
            first.wait_for_log(rf"Finished {phase} in [\d.]+ s")


def test_a_busy_port_is_reported_before_anything_else(llama):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        served, checked = (
            run(command, *model_flags(llama, "--port", port)) for command in ("serve", "check")
        )
    for ended in (served, checked):
        assert ended.status == 1
        assert ended.last_line.startswith(
            f"Error: WebserverFailed: port {port} on 127.0.0.1 cannot be opened"
        )
    assert "Finished checking" not in served.stderr


def test_a_python_that_is_missing_or_lacks_the_package_is_named(llama, tmp_path):
    missing = run(*model_flags(llama), env={"SHARDLINE_PYTHON": tmp_path / "python"})
    assert missing.last_line.startswith(f"Error: ShardCannotStart: `{tmp_path}/python` cannot be run")
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    broken = run(*model_flags(llama), env={"PYTHONPATH": tmp_path})
    assert broken.last_line.endswith("ImportError: libcudnn.so.9 is missing")


def test_asking_for_gpus_where_there_are_none(llama):
    ended = run(*model_flags(llama, "--device", "cuda"), env={"CUDA_VISIBLE_DEVICES": ""})
    assert ended.last_line.startswith("Error: NotEnoughCUDADevices: no GPU can be used")


def test_a_terminal_gets_a_progress_bar(llama):
    ours, theirs = pty.openpty()
    command = [BINARY, *map(str, model_flags(llama))]
    with subprocess.Popen(command, stderr=theirs, env=environment({"TERM": "xterm"})) as process:
        os.close(theirs)
        shown = b""
        try:
            while b"Ready at" not in shown:
                shown += os.read(ours, 4096)
        finally:
            process.terminate()
    os.close(ours)
    assert "Loading weights ░" in shown.decode(errors="ignore") or "Loading weights █" in shown.decode(
        errors="ignore"
    )
