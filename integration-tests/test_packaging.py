"""The ways in which Shardline gets installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import SMOL, Server, Stream

ROOT = Path(__file__).parents[1]
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


def test_the_toolchain_check_says_all_that_is_lacking(tmp_path):
    for tool in ("sed", "cut", "uname", "sort", "head"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    command = ["scripts/check-toolchain", "python3"]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1
    assert all(advice in done.stderr for advice in ("rustup.rs", "build-essential", "Python 3.11 or later"))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_chats_on_two_shards(tmp_path, source):
    uv, environment = shutil.which(os.environ.get("UV", "uv")), tmp_path / "environment"
    package = next(ROOT.glob("dist/shardline-*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    subprocess.run([uv, "venv", "--python", sys.executable, environment], check=True)
    subprocess.run([uv, "pip", "install", "--python", environment, package], check=True)
    with Server(SMOL, "--num-shard", 2, binary=environment / "bin/shardline", cwd=tmp_path) as server:
        chunks = Stream(server.send("/v1/chat/completions", QUESTION | {"stream": True})).choices()
        assert set(server.status()["kernels"].values()) == {"native"}
    assert "Paris" in "".join(choice["delta"]["content"] for (choice,) in chunks)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_gpu_bundle_runs_with_no_network_and_no_rust(tmp_path):
    if subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode:
        pytest.skip("no network namespace can be made here")
    subprocess.run(["make", "gpu-bundle"], cwd=ROOT, check=True)
    copy, tools, host = tmp_path / "copy", tmp_path / "tools", tmp_path / "host"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "target", "dist"))
    assert sum(path.stat().st_size for path in copy.rglob("*")) < 64 << 20

    # A host that has only what the bundle counts on.
    uv = shutil.which(os.environ.get("UV", "uv"))
    subprocess.run([uv, "venv", "--python", sys.executable, host], check=True)
    packages = ["torch", "transformers", "grpcio", "protobuf", "--constraint", ROOT / "requirements.lock"]
    subprocess.run([uv, "pip", "install", "--compile-bytecode", "--python", host, *packages], check=True)
    tools.mkdir()
    for tool in ("make", "find", "sh", "unshare"):
        (tools / tool).symlink_to(shutil.which(tool))
    loopback_up = (
        "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))"
    )
    offline = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'python3 -c "$0" && make gpu-check DEVICE=cpu ARGS="$1"',
    ]
    variables = {"PATH": f"{host}/bin:{tools}", "HOME": str(tmp_path)}
    # The whole of it takes too long under the interpreter.
    few = "--parts ranks offload -k 'dense or test_offload or mixtral-awq'"
    command = [*offline, loopback_up, few]
    done = subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\d+) passed\.$", (copy / "gpu-report.md").read_text(), re.MULTILINE) == ["1", "9"]
