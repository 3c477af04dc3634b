"""The kernels compile for each card, and their machine code has none of the faults that we know to look for.

`make gpu-compile` does so for every case, card and dtype. These are a share of that.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import shardline

ROOT = Path(__file__).parents[2]
OLDEST_TRITON = ROOT / ".tools" / "triton-3.6"
pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_oldest = pytest.mark.skipif(not OLDEST_TRITON.exists(), reason="`make test-full` installs Triton 3.6")


def compiled(card, case, *paths):
    command = [sys.executable, ROOT / "scripts" / "gpu_compile.py", "--cards", str(card), "--cases", case]
    search_path = os.pathsep.join(map(str, [*paths, *filter(None, [os.environ.get("PYTHONPATH")])]))
    environment = os.environ | {"PYTHONPATH": search_path}
    return subprocess.run([*command, "--dtypes", "bfloat16"], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    ("card", "case", "instruction"),
    [
        (90, "dense", "wgmma"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (80, "int4-symmetric", "mma.sync"),
                (86, "latent", "mma.sync"),
                (89, "fp8", "mma.sync"),
                (90, "layer", "wgmma"),
                (90, "Q4_K", "wgmma"),
                (90, "Q8_0", "wgmma"),
                (90, "attention-int4-cache", "mma"),
                (90, "recurrent", "mma"),
                (90, "sampling", ""),
                (100, "experts-dense", "tcgen05.mma"),
                (120, "heads-of-256-capped", "mma.sync"),
            ]
        ),
    ],
)
def test_kernels_compile_without_a_gpu(card, case, instruction):
    done = compiled(card, case)
    assert done.returncode == 0, done.stdout + done.stderr
    assert instruction in done.stdout
    assert done.stdout.endswith(" with 0 faults\n")


@pytest.mark.slow
@needs_oldest
@pytest.mark.parametrize(
    ("case", "fault"), [("mxfp4", "of a wgmma in flight"), ("int4-symmetric", "bank conflicts")]
)
def test_the_oldest_triton_has_a_fault_only_where_it_may_fold_a_constant(tmp_path, case, fault):
    mended = compiled(90, case, OLDEST_TRITON)
    assert mended.stdout.endswith("Triton 3.6.0, with 0 faults\n"), mended.stdout + mended.stderr
    package = shutil.copytree(Path(shardline.__file__).parent, tmp_path / "shardline")
    source = package / "backends" / "triton" / "kernels" / "packed.py"
    constant = "tl.where(tl.full(headers.shape, 0, tl.int1), NEVER, VALUE)"
    source.write_text(source.read_text().replace("tl.where(headers == 0x7FFFFFFF, NEVER, VALUE)", constant))
    assert fault in compiled(90, case, tmp_path, OLDEST_TRITON).stdout
