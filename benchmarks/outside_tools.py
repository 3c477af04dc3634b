"""Installs the heavy tools that slow tests and benchmarks use, each in a folder of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools"
# The tests' programs that run inside those environments.
SCRIPTS = ROOT / "integration-tests/outside"


def python_environment(name: str, *requirements: str) -> Path:
    """The environment's `bin`. It is made again when the requirements change."""
    folder, wanted = TOOLS / name, " ".join(requirements)
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        uv = shutil.which(os.environ.get("UV", "uv")) or TOOLS / "uv/bin/uv"
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, folder], check=True)
        install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", folder]
        subprocess.run([*install, *requirements], check=True)
        stamp.write_text(wanted)
    return folder / "bin"


def peer_python() -> Path:
    """For GPTQModel and Accelerate."""
    return python_environment("peers", "gptqmodel==7.6.0", "accelerate", "transformers<5.28") / "python"


def grpcurl() -> Path:
    program = TOOLS / "grpcurl/bin/grpcurl"
    if not program.exists():
        assert shutil.which("micromamba"), "install micromamba, which fetches grpcurl from conda-forge"
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(program.parents[1])]
        subprocess.run([*create, "--channel", "conda-forge", "grpcurl"], check=True)
    return program


def chromium() -> str:
    if not shutil.which("chromium") and shutil.which("apt-get") and os.geteuid() == 0:
        subprocess.run(["apt-get", "update", "--quiet"], check=True)
        subprocess.run(["apt-get", "install", "--yes", "--no-install-recommends", "chromium"], check=True)
    found = shutil.which("chromium")
    assert found, "install your system's `chromium` package"
    return found


def succeed(*command: object, cwd: Path | None = None) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
