"""One shard, from fork to serving: join the group, load this rank's weights, and run steps."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn, Protocol

import torch
from loguru import logger

from shardline.backends.native import library
from shardline.backends.native.backend import NativeBackend
from shardline.backends.native.self_test import start_machine
from shardline.backends.reference.backend import ReferenceBackend
from shardline.backends.triton.start import TritonStart
from shardline.distributed.collectives import (
    Alone,
    Collective,
    Distributed,
    NetworkRendezvous,
    SharedMemory,
    check_collective,
)
from shardline.engine.engine import Engine
from shardline.graph.interface import BLOCK_TOKENS, Backend, Capacity
from shardline.graph.trace import Trace
from shardline.jobs.channel import Channel
from shardline.memory import host
from shardline.memory import workspace as footprint
from shardline.memory.gpu import Reading, blocks_in, spare_for_cache
from shardline.memory.kv_cache import CacheSizes
from shardline.models.loader import ModelLoader, ServedModel
from shardline.offload.loading import load_offloaded
from shardline.problems import Problem, Problems
from shardline.progress import PROGRESS
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol
from shardline.shard.service import ShardService
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.files import open_deployed
from shardline.weights.sources.headers import open_source


class Reporter(Protocol):
    def begin(self, phase: str) -> None: ...

    def transfer(self, label: str, total: int) -> Callable[[int], None]: ...


def serve(job: control.ShardJob, channel: Channel, inherited: int | None) -> NoReturn:
    """`inherited` is the shared memory or, for rank 0 of several hosts, the store's listening socket."""
    threading.Thread(target=_beat, args=(channel, job.heartbeat_seconds), daemon=True).start()
    service = ShardService(*load(job, channel, inherited))
    service.listen(job.socket_path)
    channel.send(control.Report(listening=True))
    service.run()


def open_loader(deployment: control.Deployment, problems: Problems) -> ModelLoader:
    files = open_deployed(deployment)
    folder = Path(deployment.config_folder)
    options = (deployment.quantize, deployment.trust_remote_code)
    loader = ModelLoader.read(open_source(files, problems, folder), folder, files.folder, *options, problems)
    loader = loader.with_rope_scaling(deployment.rope_scaling.kind, deployment.rope_scaling.factor)
    return loader.with_cache_dtype(deployment.cache_dtype)


def load(
    job: control.ShardJob, channel: Reporter, inherited: int | None
) -> tuple[protocol.InfoResponse, Callable[[Sequence[int]], Engine]]:
    """What this rank holds, and the function that starts its engine with so many blocks in each cache."""
    deployment = job.deployment
    plan = ShardPlan(job.rank, job.deployment.shards)
    device = torch.device("cuda", job.gpu) if deployment.device == "cuda" else torch.device("cpu")
    dtype: torch.dtype = getattr(torch, deployment.dtype)

    channel.begin("joining")
    first_reading = _open_gpu(deployment, device)
    backend, triton = _start_backend(job, plan, device, dtype, inherited)

    channel.begin("loading")
    problems = Problems()
    # The probe has already given this model's warnings.
    logger.disable("shardline")
    loader = open_loader(deployment, problems)
    model, checkpoint = loader.build(plan, problems)
    logger.enable("shardline")
    problems.raise_first()
    trace, weights = Trace(model, plan.ranks), checkpoint.weights
    advance = channel.transfer("Loading weights", footprint.weight_bytes(weights, dtype))
    offloaded = None
    if deployment.offloaded:
        model = offloaded = load_offloaded(deployment, loader, model, weights, backend, device, advance)
        weights = [weight for weight in weights if weight not in offloaded.pieces]
    else:
        backend.load(weights, advance)
    host.return_free_memory()

    capacity = Capacity(deployment.max_step_tokens, deployment.max_sequences, deployment.max_total_tokens)
    blocks = deployment.cache_blocks
    kernels = dict.fromkeys(trace.op_names(), backend.name)
    if triton:
        with offloaded.specimen(backend) if offloaded else nullcontext(model) as tested:
            triton.prepare(tested, trace)
        kernels |= dict.fromkeys(triton.backend.replaced, ReferenceBackend.name)
    if first_reading:
        blocks = min(
            blocks, _blocks_that_fit(job, device, first_reading, backend.collective, model, capacity, triton)
        )
    maximum = CacheSizes(trace, dtype, capacity, deployment.kernels).pools(blocks)
    info = protocol.InfoResponse(
        rank=plan.rank,
        generation=job.generation,
        weight_bytes=footprint.weight_bytes(weights, dtype),
        kernels=kernels | ({} if trace.replayable else {"other": "transformers"}),
        warnings=[*deployment.warnings, *(triton.warnings if triton else ())],
        block_tokens=BLOCK_TOKENS,
        max_short_tokens=limit.tokens if (limit := trace.rotary_limit) and limit.recomputes else 0,
        caches=[
            protocol.CacheGroup(kind=group.kind.name, window=group.window, blocks=maximum[group])
            for group in trace.groups
        ],
    )

    def start_engine(granted: Sequence[int]) -> Engine:
        channel.begin("warming_up")
        pools = dict(zip(trace.groups, granted, strict=True))
        engine = (
            triton.engine(model, capacity, pools)
            if triton
            else Engine(backend, model, model.vocabulary, capacity, pools)
        )
        engine.warm_up()
        return engine

    return info, start_engine


def _ranks_here(deployment: control.Deployment) -> int:
    return deployment.shards // (deployment.hosts or 1)


def _open_gpu(deployment: control.Deployment, device: torch.device) -> Reading | None:
    if device.type != "cuda":
        return None
    if (visible := torch.cuda.device_count()) < deployment.gpus:
        message = f"a GPU has vanished: {visible} of {deployment.gpus} are left"
        raise Problem("gpus", "--device", message, "See `nvidia-smi` and `dmesg`; the host may need a reboot")
    torch.cuda.set_device(device)
    return Reading.take()


def _start_backend(
    job: control.ShardJob,
    plan: ShardPlan,
    device: torch.device,
    dtype: torch.dtype,
    inherited: int | None,
) -> tuple[Backend, TritonStart | None]:
    deployment = job.deployment
    neighbours = _ranks_here(deployment)
    on_host = ShardPlan(plan.rank % neighbours, neighbours)
    threads = len(on_host.share(deployment.cores, "cores")) if deployment.cores >= neighbours else 1
    native = deployment.kernels == "native"
    # Beside the native kernels, torch's own threads would only compete for the cores.
    torch.set_num_threads(1 if native else threads)
    machine = start_machine(threads, dtype) if native else library.Machine("portable", 1)
    if native:
        logger.info(f"Computing with {machine.isa} kernels on {threads} of {deployment.cores} cores")

    collective: Collective = Alone()
    if job.HasField("network"):
        rendezvous = NetworkRendezvous(job.network.store_path, job.network.interface, inherited)
        collective = Distributed(plan, deployment.collective, rendezvous, device)
    elif inherited is not None:
        collective = SharedMemory(plan, machine, inherited, crowded=plan.ranks > deployment.cores)
    elif plan.ranks > 1:
        collective = Distributed(plan, deployment.collective, job.rendezvous_path, device)
    check_collective(collective, device)
    if deployment.kernels == "triton":
        triton = TritonStart(deployment, device, dtype, collective)
        return triton.backend, triton
    if native:
        return NativeBackend(machine, dtype, collective), None
    return ReferenceBackend(device, dtype, collective), None


def _blocks_that_fit(
    job: control.ShardJob,
    device: torch.device,
    first: Reading,
    collective: Collective,
    model: ServedModel,
    capacity: Capacity,
    triton: TritonStart | None,
) -> int:
    deployment = job.deployment
    trace = Trace(model, deployment.shards)
    sharers = len(range(job.gpu, _ranks_here(deployment), deployment.gpus))

    def room() -> int:
        # Ranks may share a card, so none may allocate or free while another measures.
        check_collective(collective, device)
        now = Reading.take()
        check_collective(collective, device)
        return spare_for_cache(first, now, deployment.gpu_budget_bytes, sharers, job.generation > 0)

    torch.cuda.empty_cache()
    if triton:
        left = triton.measure(model, trace, capacity, room)
        torch.cuda.empty_cache()
    else:
        # The reference's attention takes more with each position, so its largest step is slow to try.
        left = room() - footprint.workspace_bytes(trace, capacity, deployment.kernels)
    sizes = CacheSizes(trace, getattr(torch, deployment.dtype), capacity, deployment.kernels)
    return blocks_in(left, sizes.bytes, capacity.positions)


def _beat(channel: Channel, seconds: float) -> None:
    while True:
        progress = PROGRESS.count + library.progress()
        waiting = PROGRESS.in_collective or library.is_waiting()
        channel.send(control.Report(heartbeat=control.Heartbeat(progress=progress, in_collective=waiting)))
        time.sleep(seconds)
