"""The host's share of a GPU's work, measured without one: the time of a step, and the speed of loading.

Steps go through Triton's real launcher to a driver that does nothing. So gRPC, cuBLAS, NCCL and the real
driver are not counted. Loading reads real files from the page cache, for a device that takes no time.
"""

import ctypes
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

import torch
import triton
from loguru import logger
from torch import Tensor
from triton.backends.nvidia.driver import CudaDriver

import full_size
from shardline.backends.reference import store
from shardline.backends.triton.backend import TritonBackend
from shardline.backends.triton.card import SHARED_BYTES, Card
from shardline.backends.triton.queue import Call, LaunchList, Queue
from shardline.distributed.collectives import Alone
from shardline.engine.engine import Engine
from shardline.graph.inputs import Capacity
from shardline.graph.ops import Model
from shardline.graph.trace import trace
from shardline.models.loader import ModelLoader
from shardline.probe.devices import graph_batches
from shardline.problems import Problems
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol
from shardline.weights import torch_matrix, upload
from shardline.weights.handles import Matrix, Weight
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.files import open_local
from shardline.weights.sources.headers import open_source
from shardline.weights.storage import ArraySpec, bytes_of, carve
from tables import table

CAPACITY = Capacity(tokens=8192, sequences=512, positions=8192)
SAMPLING = protocol.Sampling(temperature=0.7, top_p=0.9, seed=1)
STEPS = 31
LOADED_LAYERS = 2


class StubQueue(Queue):
    """Our kernels reach the driver. Each of torch's calls, and each CUDA graph, is one call of it too."""

    def __init__(self) -> None:
        super().__init__(Card(90, 132, SHARED_BYTES[90]), torch.device("cpu"))
        self._call_driver: Call = ctypes.CDLL("libcuda.so.1").cuGraphLaunch

    def call(self, function: Callable[..., object], *arguments: object, **named: object) -> None:
        is_ours = "OVERLAP" in named
        super().call(partial(function, *arguments, **named) if is_ours else self._call_driver)

    def capture(self, lists: Sequence[LaunchList]) -> list[Call]:
        return [self._call_driver] * len(lists)

    def fetch(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values)


def build(folder: Path) -> tuple[Model, list[Weight]]:
    problems, files = Problems(), open_local(folder)
    loader = ModelLoader.read(open_source(files, problems), folder, folder, control.ModelOptions(), problems)
    model, checkpoint = loader.build(ShardPlan(0, 1), problems)
    problems.raise_first()
    return model, checkpoint.weights


def engine_of(folder: Path) -> Engine:
    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)

    def untouched(specs: Sequence[ArraySpec], *_: object) -> list[Tensor]:
        """Nothing reads the weights, so they all share the same pages."""
        memory = torch.empty(max(bytes_of([spec]) for spec in specs), dtype=torch.uint8)
        return [carve(memory, [spec])[0] for spec in specs]

    model, weights = build(folder)
    backend = TritonBackend(StubQueue(), torch.bfloat16, Alone(), graph_batches([], CAPACITY.sequences))
    with mock.patch.object(store, "upload", untouched):
        backend.load(weights, lambda count: None)
    graph = trace(model, 1)
    return Engine(backend, graph, CAPACITY, dict.fromkeys(graph.groups, 1))


def admission(slot: int, tokens: int) -> protocol.Entry:
    blocks = protocol.Blocks(ids=[0] * (tokens // 16 + STEPS))
    admitted = protocol.Admission(tokens=[1] * tokens, sampling=SAMPLING)
    return protocol.Entry(slot=slot, admission=admitted, new_blocks=[blocks], count=tokens, sample=True)


def step_milliseconds(engine: Engine, streams: int, prompt: int) -> float:
    """Gives the median, from the step's bytes to its result's."""
    engine.run(protocol.Step(entries=[admission(slot, 1) for slot in range(streams)]), may_admit=True)
    times = []
    for start in range(1, 1 + STEPS):
        entries = [protocol.Entry(slot=slot, start=start, count=1, sample=True) for slot in range(streams)]
        sent = protocol.Step(
            entries=entries + [admission(streams, prompt)] * bool(prompt)
        ).SerializeToString()
        began = time.thread_time()
        result = engine.run(protocol.Step.FromString(sent), may_admit=True)
        result.SerializeToString()
        times.append(time.thread_time() - began)
        assert all(outcome.tokens for outcome in result.outcomes), result
    return 1e3 * statistics.median(times)


def step_rows(folder: Path) -> Iterator[list[str]]:
    engine = engine_of(full_size.hollow(full_size.config_of("llama-8b"), folder))
    for streams in (1, 32, 128, 256):
        yield [
            str(streams),
            *(f"{step_milliseconds(engine, streams, prompt):.2f}" for prompt in (0, 100, 4000)),
        ]


def loading_row(name: str, folder: Path) -> list[str]:
    """Only the layers' matrices are timed."""
    _, weights = build(folder)
    matrices = [each for each in weights if isinstance(each, Matrix) and each.outputs < 100_000]
    specs = [spec for matrix in matrices for spec in torch_matrix.array_specs_of(matrix, torch.bfloat16)]
    millions = sum(matrix.outputs * matrix.inputs for matrix in matrices) / 1e6

    def rate(threads: int) -> str:
        times = []
        for _ in range(5):
            began = time.perf_counter()
            upload.upload(specs, torch.device("meta"), threads, lambda count: None)
            times.append(time.perf_counter() - began)
        return f"{millions / statistics.median(times):.0f}"

    with mock.patch.object(upload, "_check_finite"):
        return [name, rate(1), rate(len(os.sched_getaffinity(0)))]


def fill_with_noise(folder: Path) -> Path:
    """A hole is read faster than a page of the cache. No byte is above 63, so every float is finite."""
    noise = bytes(random.Random(0).choices(range(64), k=1 << 20))
    with (folder / "model.safetensors").open("r+b") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        end = file.seek(0, os.SEEK_END)
        for at in range(start, end, len(noise)):
            os.pwrite(file.fileno(), noise[: end - at], at)
    return folder


def main(folder: Path) -> None:
    logger.remove()
    torch.set_num_threads(1)
    columns = ["Streams", "Decode, ms", "With a prompt of 100, ms", "With one of 4,000, ms"]
    print(table(columns, list(step_rows(folder / "hollow"))))
    config = full_size.config_of("llama-8b", num_hidden_layers=LOADED_LAYERS, vocab_size=1024)
    dense, gptq = full_size.hollow(config, folder / "dense"), full_size.hollow_gptq(config, folder / "gptq")
    rows = [loading_row(name, fill_with_noise(each)) for name, each in (("bfloat16", dense), ("GPTQ", gptq))]
    print(table(["Loading", "One thread, M weights/s", "All cores"], rows))


if __name__ == "__main__":
    if stub_folder := os.environ.get("STUB_DRIVER_FOLDER"):
        main(Path(stub_folder))
    else:
        # The loader reads its search path only as a process starts.
        with tempfile.TemporaryDirectory() as stub_folder:
            source, library = Path(__file__).with_name("stub_driver.c"), f"{stub_folder}/libcuda.so.1"
            subprocess.run(
                ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True
            )
            paths = dict.fromkeys(
                ["STUB_DRIVER_FOLDER", "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"], stub_folder
            )
            status = subprocess.run([sys.executable, __file__], env=os.environ | paths).returncode
        sys.exit(status)
