"""One shard, from fork to serving: join the group, load this rank's weights, and run steps."""

import ctypes
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
from loguru import logger

from shardline import footprint
from shardline.engine.engine import Engine
from shardline.models import Recipe
from shardline.ops.collective import Alone, Collective, Distributed, SharedMemory, check_collective
from shardline.ops.interface import BLOCK_TOKENS, Backend, Capacity
from shardline.ops.native import library
from shardline.ops.native.backend import NativeBackend
from shardline.ops.native.isa import start_machine
from shardline.ops.reference.backend import ReferenceBackend
from shardline.ops.trace import Trace
from shardline.problems import Problem, Problems, size_text
from shardline.process.channel import Channel
from shardline.progress import PROGRESS
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol
from shardline.service import ShardService
from shardline.weights.files import open_local
from shardline.weights.headers import open_source
from shardline.weights.plan import ShardPlan


def serve(job: control.ShardJob, channel: Channel, shared_memory: int | None) -> NoReturn:
    threading.Thread(target=_beat, args=(channel, job.heartbeat_seconds), daemon=True).start()
    deployment, plan = job.deployment, ShardPlan(job.rank, job.deployment.shards)
    device = torch.device("cuda", job.gpu) if deployment.device == "cuda" else torch.device("cpu")
    dtype: torch.dtype = getattr(torch, deployment.dtype)

    channel.begin("joining")
    backend = _start_backend(job, plan, device, dtype, shared_memory)

    channel.begin("loading")
    problems = Problems()
    # The probe has already given this model's warnings.
    logger.disable("shardline")
    files, folder = open_local(Path(deployment.weights_path)), Path(deployment.config_folder)
    options = (deployment.quantize, deployment.trust_remote_code)
    recipe = Recipe.read(open_source(files, problems), folder, files.folder, *options, problems)
    model, checkpoint = recipe.build(plan, problems)
    logger.enable("shardline")
    problems.raise_first()
    weight_bytes = footprint.weight_bytes(checkpoint.weights, dtype)
    backend.load(checkpoint.weights, channel.transfer("Loading weights", weight_bytes))
    _return_free_memory()

    trace = Trace(model, plan.ranks)
    capacity = Capacity(deployment.max_step_tokens, deployment.max_sequences, deployment.max_total_tokens)
    blocks = deployment.cache_blocks
    if device.type == "cuda":
        # Ranks may share a card, so all must have loaded before any measures it.
        check_collective(backend.collective, device)
        blocks = min(blocks, _blocks_that_fit(job, trace, capacity, dtype))
    info = protocol.InfoResponse(
        rank=plan.rank,
        generation=job.generation,
        weight_bytes=weight_bytes,
        kernels=dict.fromkeys(trace.op_names(), backend.name)
        | ({} if trace.replayable else {"other": "transformers"}),
        block_tokens=BLOCK_TOKENS,
        caches=[
            protocol.CacheGroup(kind=group.kind.name, window=group.window, blocks=blocks)
            for group in trace.groups
        ],
    )

    def start_engine(granted: Sequence[int]) -> Engine:
        channel.begin("warming_up")
        engine = Engine(
            backend, model, model.vocabulary, capacity, dict(zip(trace.groups, granted, strict=True))
        )
        engine.warm_up()
        return engine

    service = ShardService(info, start_engine)
    service.listen(job.socket_path)
    channel.send(control.Report(listening=True))
    service.run()


def _start_backend(
    job: control.ShardJob,
    plan: ShardPlan,
    device: torch.device,
    dtype: torch.dtype,
    shared_memory: int | None,
) -> Backend:
    deployment = job.deployment
    threads = len(plan.share(deployment.cores, "cores")) if deployment.cores >= plan.ranks else 1
    native = deployment.kernels == "native"
    # Beside the native kernels, torch's own threads would only compete for the cores.
    torch.set_num_threads(1 if native else threads)
    if device.type == "cuda":
        if (visible := torch.cuda.device_count()) < deployment.gpus:
            message = f"a GPU has vanished: {visible} of {deployment.gpus} are left"
            raise Problem(
                "gpus", "--device", message, "See `nvidia-smi` and `dmesg`; the host may need a reboot"
            )
        torch.cuda.set_device(device)
    machine = start_machine(threads, dtype) if native else library.Machine("portable", 1)
    if native:
        logger.info(f"Computing with {machine.isa} kernels on {threads} of {deployment.cores} cores")

    collective: Collective = Alone()
    if shared_memory is not None:
        collective = SharedMemory(plan, machine, shared_memory, crowded=plan.ranks > deployment.cores)
    elif plan.ranks > 1:
        collective = Distributed(plan, deployment.collective, job.rendezvous_path, device)
    check_collective(collective, device)
    return (
        NativeBackend(machine, dtype, collective) if native else ReferenceBackend(device, dtype, collective)
    )


def _blocks_that_fit(job: control.ShardJob, trace: Trace, capacity: Capacity, dtype: torch.dtype) -> int:
    """The plan could not know what other programs hold of the GPU."""
    free, total = torch.cuda.mem_get_info()
    deployment = job.deployment
    sharers = len(range(job.gpu, deployment.shards, deployment.gpus))
    # A restart must find room for the same cache, even if a little less is free than at first.
    slack = footprint.CUDA_SLACK_BYTES // (2 if job.generation else 1)
    room = free // sharers - footprint.workspace_bytes(trace, capacity, deployment.kernels) - slack
    blocks = max(0, room) // footprint.block_bytes(trace, dtype)
    if blocks * BLOCK_TOKENS < capacity.positions:
        message = (
            f"out of GPU memory: {size_text(free)} of {size_text(total)} are free beside the weights, which "
            f"holds {blocks * BLOCK_TOKENS} tokens, and one request may have {capacity.positions}"
        )
        raise Problem("memory", "--max-total-tokens", message, "Lower `--max-total-tokens`, or free the GPU")
    return blocks


def _return_free_memory() -> None:
    """glibc keeps the pieces that loading freed, which would count against the memory budget."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _beat(channel: Channel, seconds: float) -> None:
    while True:
        progress, waiting = (
            PROGRESS.count + library.progress(),
            PROGRESS.in_collective or library.is_waiting(),
        )
        channel.send(control.Report(heartbeat=control.Heartbeat(progress=progress, in_collective=waiting)))
        time.sleep(seconds)
