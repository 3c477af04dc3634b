"""The wheel, the image's steps, the compose file and the workflow."""

import json
import os
import re
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest

from harness import completion, process_table
from namespaces import ServerOn, two_hosts
from outside_tools import ROOT, SCRIPTS, TOOLS, conda_program, succeed
from root_file_system import Builder, Stage, copy_context, install_debootstrap, stages_of


def test_x86_code_stays_in_its_own_modules():
    sources = [*(ROOT / "launcher").rglob("*.rs"), *(ROOT / "kernels").rglob("*.rs")]
    pattern = re.compile(r"arch::x86|is_x86_feature_detected|target_feature|\b_mm\d*_\w+|\basm!")
    found = {f"{path.parent.name}/{path.stem}" for path in sources if pattern.search(path.read_text())}
    assert found == {"simd/amx", "simd/avx2", "simd/avx512"}
    gated = re.findall(r'"x86_64"\)\]\n(?:pub )?mod (\w+);', (ROOT / "kernels/src/simd/mod.rs").read_text())
    assert gated == ["amx", "avx2", "avx512"]


@pytest.mark.slow
def test_actionlint_accepts_the_workflow():
    succeed(conda_program("actionlint"), *(ROOT / ".github/workflows").iterdir())


@pytest.mark.slow
def test_compose_reads_our_file():
    command = [conda_program("docker-compose"), "--profile", "*", "config", "--format", "json"]
    services = json.loads(succeed("env", "-i", *command, cwd=ROOT))["services"]
    assert set(services) == {"cpu", "cuda"}
    for name, service in services.items():
        assert service["build"]["target"] == name and name in stages_of(ROOT / "Dockerfile")
        assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", 80)]


@pytest.fixture(scope="module")
def uv():
    return Path(shutil.which(os.environ.get("UV", "uv")) or TOOLS / "uv/bin/uv").absolute()


@pytest.fixture(scope="module")
def context(tmp_path_factory, uv):
    """What an engine would be sent, after `make dist` has run in it with this host's Rust."""
    folder = tmp_path_factory.mktemp("wheel") / "source"
    copy_context(ROOT, folder)
    succeed("env", f"CARGO_TARGET_DIR={ROOT}/target", "make", "dist", f"UV={uv}", cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_make_dist_builds_one_whole_manylinux_wheel(context):
    (wheel,) = (context / "dist").iterdir()
    assert re.fullmatch(r"shardline-[\d.]+-py3-none-manylinux_\w+\.whl", wheel.name)
    names = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert names >= {"shardline", "libkernels.so", "fork_parent.py", "LICENSE"}


@pytest.fixture(scope="module")
def image(request, tmp_path_factory, uv):
    """The CUDA target. The CPU one differs by its build of torch, and by lacking the compiler."""
    if (
        not install_debootstrap()
        or subprocess.run(["unshare", "--mount", "--pid", "--fork", "true"]).returncode
    ):
        pytest.skip("a root file system needs root, `debootstrap`, and mount and process namespaces")
    context, folder = request.getfixturevalue("context"), tmp_path_factory.mktemp("stages")
    caches = {"/root/.cache/uv": succeed(uv, "cache", "dir").strip()}
    try:
        yield Builder(ROOT / "Dockerfile", context, folder, {"wheel": Stage(context.parent)}, caches).build(
            "cuda"
        )
    finally:
        shutil.rmtree(folder)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_images_steps_serve_a_read_only_model_without_root_or_rust(image, llama, tiny_server, tmp_path):
    assert not [name for name in ("cargo", "rustc") for _ in image.root.glob(f"usr/**/bin/{name}")]
    model = shutil.copytree(llama, tmp_path / "model")
    succeed("chmod", "--recursive", "a=rX", model)
    *prefix, binary = [*image.container(tmp_path, {"/model": (model, "ro")}), *image.entrypoint]
    with two_hosts() as (host, neighbour):
        # As Docker does.
        host.call(lambda: Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0"))
        flags = ["--model-id", "/model", "--num-shard", 2]
        server = ServerOn(host, None, *flags, prefix=prefix, binary=binary, listens_on=r"\[::\]")
        try:
            assert neighbour.get(host, 80, "/health").status == 200
            expected = tiny_server.complete("Hello", 20)["token_ids"]
            first, *_, last = processes = server.descendants()
            assert {Path(f"/proc/{pid}").stat().st_uid for pid in processes} == {1000}
            assert re.search(r"^NSpid:.*\s1$", Path(f"/proc/{first}/status").read_text(), re.MULTILINE)
            os.kill(last, signal.SIGKILL)
            assert (
                server.ok("/v1/completions", completion("Hello", 20))["choices"][0]["token_ids"] == expected
            )
            os.kill(first, signal.SIGTERM)
            ended = server.wait_for_exit()
            assert (ended.status, ended.last_line.split()[-1]) == (0, "Stopped")
            assert not set(processes) & set(process_table())
        finally:
            server.process.kill()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_image_has_what_triton_and_tgis_scripts_need(image, tmp_path):
    script = shutil.copy(SCRIPTS / "triton_in_image.py", tmp_path)
    container = image.container(tmp_path, {"/check.py": (script, "ro")})
    succeed(*container, "python", "/check.py")
    assert "download-weights" in succeed(*container, "text-generation-server", "--help")
    succeed(*container, "sh", "-c", 'touch "$HF_HOME/file" && ! touch /var/tmp/file && sleep 0')
