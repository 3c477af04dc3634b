"""The device and back end under test, and the sizes that suit them."""

import platform
import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import torch

from shardline.backends.registry import BACKENDS
from shardline.distributed.collectives import Alone
from shardline.graph.backend import Backend, BackendSetup, BackendSpec, TrialSetup
from shardline.memory import host as host_memory
from shardline.probe.devices import choose_devices, graph_batches
from shardline.problems import Problems, size_text
from shardline.proto import control_pb2 as control
from shardline.selftest.process import Say
from shardline.selftest.sizes import CPU_SIZES, GPU_SIZES, TINY_SIZES, Sizes


@dataclass(frozen=True)
class Host:
    device: torch.device
    dtype: torch.dtype
    kernels: str
    cores: int
    free_bytes: int

    @property
    def spec(self) -> BackendSpec:
        return BACKENDS[self.kernels]

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def sizes(self) -> Sizes:
        if self.is_gpu:
            return GPU_SIZES
        # A GPU's kernels are interpreted here.
        return TINY_SIZES if self.spec.captures_cuda_graphs else CPU_SIZES

    def start(self, spec: BackendSpec, sequences: int, repeats: int = 0) -> Backend:
        """It neither reads nor keeps verdicts, so that every candidate is tried."""
        if self.is_gpu:
            torch.cuda.set_device(self.device)
        batches = graph_batches([], sequences) if spec.captures_cuda_graphs else []
        trials = TrialSetup(repeats=repeats)
        return spec.start(
            BackendSetup(self.device, self.dtype, self.cores, self.cores, Alone(), batches, trials=trials)
        )


def find_host(device: str, kernels: str, say: Say) -> Host:
    """An empty `device` or `kernels` is chosen as a server would."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("shardline", "torch"))
    say(f"{versions}, Python {platform.python_version()}, Linux {platform.release()}")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, free = host_memory.cores(), host_memory.free_bytes()
    say(f"{processor[1] if processor else platform.machine()}, {cores} cores, {size_text(free)} of RAM free")
    problems = Problems()
    devices = choose_devices(control.Settings(device=device, kernels=kernels, shards=1), problems)
    problems.raise_first()
    if devices.kind == "cuda":
        free = torch.cuda.mem_get_info(0)[0]
        say(f"{torch.cuda.get_device_name(0)}, {size_text(free)} free, CUDA {torch.version.cuda}")
    dtype = torch.bfloat16 if devices.has_bfloat16 else torch.float16
    dtype_name = str(dtype).removeprefix("torch.")
    say(f"Testing the `{devices.backend.name}` kernels on {devices.kind}, in {dtype_name}")
    chosen = torch.device("cuda", 0) if devices.kind == "cuda" else torch.device("cpu")
    return Host(chosen, dtype, devices.backend.name, cores, free)
