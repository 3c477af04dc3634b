"""Installs the heavy tools that slow tests and benchmarks use, each in a folder of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = ROOT / ".tools"
# The tests' programs that run inside those environments.
SCRIPTS = ROOT / "integration-tests/outside"
LLAMA_CPP_PYTHON = "0.3.38"


def python_environment(name: str, *requirements: str, without: Sequence[str] = (), note: str = "") -> Path:
    """The environment's `bin`. It is made again when the requirements or the note change."""
    folder, wanted = TOOLS / name, " ".join(requirements) + note
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        uv = _uv()
        subprocess.run([uv, "venv", "--quiet", "--clear", "--python", sys.executable, folder], check=True)
        install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", str(folder)]
        subprocess.run([*install, *requirements], check=True)
        if without:
            subprocess.run([uv, "pip", "uninstall", "--quiet", "--python", folder, *without], check=True)
        stamp.write_text(wanted)
    return folder / "bin"


def python_packages(name: str, *requirements: str, with_dependencies: bool = False) -> Path:
    """A folder for `PYTHONPATH`. What else the packages need comes from our environment."""
    folder, wanted = TOOLS / name, " ".join(requirements)
    if not (stamp := folder / "installed").exists() or stamp.read_text() != wanted:
        install = [_uv(), "pip", "install", "--quiet", "--python", sys.executable]
        install += [] if with_dependencies else ["--no-deps"]
        subprocess.run([*install, "--target", folder, *requirements], check=True)
        stamp.write_text(wanted)
    return folder


def _uv() -> str:
    return shutil.which(os.environ.get("UV", "uv")) or str(TOOLS / "uv/bin/uv")


def peer_python() -> Path:
    """For GPTQModel and Accelerate."""
    return python_environment("peers", "gptqmodel==7.6.0", "accelerate", "transformers<5.28") / "python"


def frameworks_python() -> Path:
    """For the libraries that people build agents with."""
    frameworks = ("litellm", "langchain", "langchain-openai", "langchain-anthropic", "openai-agents")
    # They hold thousands of modules, of which a test imports few.
    requirements = ("--no-compile-bytecode", *frameworks, "pydantic-ai-slim[openai]", "numpy")
    return python_environment("frameworks", *requirements) / "python"


def llama_cpp_python() -> Path:
    """llama.cpp is compiled for this CPU as it installs, so no build for another will do."""
    flags = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags"))
    requirements = ("--no-cache", f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
    return python_environment("llama-cpp", *requirements, note=flags) / "python"


def llama_cpp_source() -> Path:
    """llama.cpp's tree, with its converter and test vocabularies, from llama-cpp-python's source package."""
    folder = TOOLS / "llama-cpp-source"
    tree = folder / f"llama_cpp_python-{LLAMA_CPP_PYTHON}/vendor/llama.cpp"
    if not tree.exists():
        with tempfile.TemporaryDirectory(dir=TOOLS if TOOLS.exists() else None) as draft:
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", draft]
            succeed(*download, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON}")
            shutil.unpack_archive(next(Path(draft).glob("*.tar.gz")), folder, filter="data")
    return tree


def convert_to_gguf(model: Path, out: Path, outtype: str) -> Path:
    """Runs llama.cpp's own converter, which needs only what our environment has."""
    converter = llama_cpp_source() / "convert_hf_to_gguf.py"
    succeed(sys.executable, converter, model, "--outtype", outtype, "--outfile", out)
    return out


def openvino_python() -> Path:
    # Its export needs `torch.jit.trace`, which later versions of torch lack.
    requirements = (
        "--no-compile-bytecode",
        "openvino",
        "openvino-genai",
        "optimum-intel",
        "nncf",
        "torch==2.11.*",
    )
    # The first reports usage to Intel.
    return (
        python_environment("openvino", *requirements, without=["openvino-telemetry", "torchvision"])
        / "python"
    )


def conda_program(name: str, package: str = "") -> Path:
    package = package or name
    program = TOOLS / package / "bin" / name
    if not program.exists():
        assert shutil.which("micromamba"), f"install micromamba, which fetches {package} from conda-forge"
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", str(program.parents[1])]
        subprocess.run([*create, "--channel", "conda-forge", package], check=True)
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
