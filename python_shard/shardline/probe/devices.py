"""Turns `auto` into a device, a tensor parallel size, a back end and a collective."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from shardline.backends.registry import choose_backend
from shardline.backends.shared_memory import map_shared_memory
from shardline.graph.backend import Target
from shardline.memory.devices import Devices
from shardline.problems import Problem, Problems
from shardline.proto import control_pb2 as control


def choose_devices(settings: control.Settings, problems: Problems) -> Devices:
    """Adds what is wrong to `problems`, and still returns a choice, so that the model can be checked."""
    planning = settings.plan_only and settings.device == "cuda" and settings.HasField("max_gpu_memory")
    gpus, complaint = ([], "") if settings.device == "cpu" else _visible_gpus()
    if (
        not gpus
        and not planning
        and (settings.device == "cuda" or (not settings.device and _has_nvidia_card()))
    ):
        hint = "Update the driver or install torch's CUDA build; `--device cpu` serves without a GPU"
        if settings.plan_only:
            hint += "; `--max-gpu-memory` plans for GPUs that this host lacks"
        problems.add(Problem("gpus", "--device", f"no GPU can be used: {complaint}", hint))

    kind = settings.device or ("cuda" if gpus else "cpu")
    hosts = settings.hosts or 1
    shards = settings.shards or hosts * max(1, len(gpus))
    here = shards // hosts
    if settings.must_shard and shards == 1:
        message = f"`--sharded true` needs at least 2 GPUs or a `--num-shard`, and there are {len(gpus)} GPUs"
        problems.add(Problem("gpus", "--sharded", message))
    has_bfloat16 = planning or all(major >= 8 for _, major in gpus[:here])
    target = Target(kind, has_bfloat16, is_present=not planning and (bool(gpus) or kind == "cpu"))
    backend = choose_backend(settings.kernels, target)
    for problem in backend.problems(target):
        problems.add(problem)
    collective = settings.collective or ("nccl" if kind == "cuda" else "shm" if hosts == 1 else "gloo")
    if collective == ("shm" if kind == "cuda" else "nccl"):
        message = f"`--collective {collective}` does not work on the device `{kind}`"
        problems.add(Problem("arguments", "--collective", message, "Use `--collective auto` or `gloo`"))
    if gpus and here > len(gpus) and collective == "nccl" and not planning:
        where = " on this host" if hosts > 1 else ""
        message = f"{here} shards{where} need {here} GPUs, and there are {len(gpus)}"
        problems.add(
            Problem("gpus", "--num-shard", message, "Lower `--num-shard`, or check `CUDA_VISIBLE_DEVICES`")
        )
    with problems.collecting():
        if collective == "shm" and shards > 1:
            with os.fdopen(os.memfd_create("shardline-check")) as trial:
                map_shared_memory(trial.fileno(), shards).close()
    sizes = () if planning else tuple(size for size, _ in gpus)
    return Devices(kind, shards, backend, collective if shards > 1 else "none", sizes, has_bfloat16)


def graph_batches(asked: Sequence[int], sequences: int) -> list[int]:
    """Gives the decode batch sizes to capture as CUDA graphs.

    A step is padded to the next, which costs little at these gaps.
    """
    usual = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
    return sorted({min(batch, sequences) for batch in asked or usual if batch})


def _visible_gpus() -> tuple[list[tuple[int, int]], str]:
    """Gives each GPU's memory and major compute capability, and if there is none, the reason."""
    if torch.version.cuda is None:
        return [], f"torch {torch.__version__} was built without CUDA"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return [], str(caught[0].message).splitlines()[0] if caught else "CUDA finds no device"
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [(card.total_memory, card.major) for card in cards], ""


def _has_nvidia_card() -> bool:
    """Serving on the CPU of a GPU host by accident would be a hundred times slower, and silent."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(Path("/dev").glob("nvidia[0-9]*"))
