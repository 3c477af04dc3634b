"""Does what Triton does when a shard starts on a GPU, as far as it can without a driver."""

import subprocess
import sysconfig
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from shardline.backends.triton.host import triton_problems


@triton.jit
def one(out):
    tl.store(out, 1.0)


assert not (problems := list(triton_problems(compiles=True))), problems
backend = Path(triton.__file__).parent / "backends/nvidia"
includes = [f"-I{backend}/include", f"-I{sysconfig.get_path('include', 'posix_prefix')}"]
subprocess.run(
    ["gcc", "-shared", "-fPIC", *includes, backend / "driver.c", "-o", "/tmp/driver.so"], check=True
)
assert triton.compile(ASTSource(one, {"out": "*fp32"}), target=GPUTarget("cuda", 90, 32)).asm["cubin"]
