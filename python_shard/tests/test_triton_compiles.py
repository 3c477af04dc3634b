"""The kernels compile for each card, within its shared memory, with tensor cores and without spills.

`make gpu-compile` does so for every case, card and dtype. These are a share of that.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_compile.py"


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize(
    ("card", "case", "instruction"),
    [
        (90, "dense", "wgmma"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (80, "int4", "mma.sync"),
                (86, "latent", "mma.sync"),
                (89, "fp8", "mma.sync"),
                (90, "layer", "wgmma"),
                (90, "sampling", ""),
                (100, "experts-dense", "tcgen05.mma"),
                (120, "heads-of-256-capped", "mma.sync"),
            ]
        ),
    ],
)
def test_kernels_compile_without_a_gpu(card, case, instruction):
    command = [sys.executable, SCRIPT, "--cards", str(card), "--cases", case, "--dtypes", "bfloat16"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert instruction in done.stdout
    assert done.stdout.endswith(" with 0 faults\n")
