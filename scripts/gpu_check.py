"""Unpacks `gpu-bundle/` beside the host's own torch and runs the portable tests. Needs no pip or network."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(device: str, *pytest_arguments: str) -> int | str:
    wheels = sorted((ROOT / "gpu-bundle").glob("*.whl"))
    if not wheels:
        return "There is no `gpu-bundle/`: run `make gpu-bundle` where there is a network, and copy it here."
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no GPU. `make gpu-check DEVICE=cpu` rehearses without one."
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"Testing on {device}, with torch {torch.__version__} and the GPUs {cards}", flush=True)

    with tempfile.TemporaryDirectory() as site:
        for wheel in wheels:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
        (binary,) = Path(site).glob("shardline-*.data/scripts/shardline")
        binary.chmod(0o755)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")])),
            "SHARDLINE_PYTHON": sys.executable,
            "SHARDLINE_TEST_BINARY": str(binary),
            "SHARDLINE_TEST_DEVICE": device,
            "HF_HUB_OFFLINE": "1",
            # The host's own plugins are none of our business.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        pytest = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider", "-v"]
        command = [*pytest, "integration-tests/test_tiny_models.py", *pytest_arguments]
        return subprocess.run(command, cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
