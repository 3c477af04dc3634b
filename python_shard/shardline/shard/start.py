"""One shard, from fork to serving: join the tensor parallel group, load its weights, and run steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from loguru import logger

from shardline.adapters.slots import AdapterSlots
from shardline.backends.registry import BACKENDS
from shardline.block_store.store import BlockStore, Pool
from shardline.distributed.collectives import (
    Alone,
    Collective,
    Distributed,
    NetworkRendezvous,
    SharedMemoryFile,
    check_collective,
)
from shardline.engine.engine import Engine, Extras
from shardline.engine.image_encoder import ImageEncoder
from shardline.graph.backend import Backend, BackendSetup, BackendSpec, TrialSetup
from shardline.graph.inputs import Capacity
from shardline.memory import host, vision
from shardline.memory.kv_cache import CacheSizes
from shardline.models.assembly import Assembly, Drafting, assemble
from shardline.models.loader import ModelLoader
from shardline.offload.loading import load_offloaded
from shardline.problems import Problems
from shardline.proto import control_pb2 as control
from shardline.proto import shard_pb2 as protocol
from shardline.shard import gpu
from shardline.shard.checks import Checks
from shardline.weights.handles import total_bytes
from shardline.weights.sharding import ShardPlan
from shardline.weights.sources.files import open_deployed
from shardline.weights.sources.headers import open_source


class Reporter(Protocol):
    def begin(self, phase: str) -> None: ...

    def begin_trial(self, name: str) -> None: ...

    def transfer(self, label: str, total: int) -> Callable[[int], None]: ...


class LoadedShard(NamedTuple):
    info: protocol.InfoResponse
    # Starts the engine, given how many blocks each cache group gets.
    start_engine: Callable[[Sequence[int]], Engine]
    checks: Checks
    # Gives the prefix cache on disk, if there is one.
    open_store: Callable[[Engine], BlockStore | None]


def open_loader(deployment: control.Deployment, problems: Problems) -> ModelLoader:
    files = open_deployed(deployment)
    folder = Path(deployment.config_folder)
    source = open_source(files, problems, folder)
    return ModelLoader.read(source, folder, files.folder, deployment.model_options, problems)


def load(job: control.ShardJob, reporter: Reporter, inherited: int | None) -> LoadedShard:
    """`inherited` is the shared memory or, for rank 0 of several hosts, the store's listening socket."""
    deployment = job.deployment
    spec = BACKENDS[deployment.kernels]
    device = torch.device("cuda", job.gpu) if deployment.device == "cuda" else torch.device("cpu")
    capacity = Capacity(
        deployment.max_step_tokens,
        deployment.max_sequences,
        deployment.max_total_tokens,
        deployment.max_outputs,
    )

    reporter.begin("joining")
    first_reading = gpu.open_gpu(deployment, device)
    backend = _start_backend(job, spec, device, reporter, inherited)

    reporter.begin("loading")
    assembly, weight_bytes = _load_model(deployment, backend, device, reporter)
    graph, extras = assembly.graph, _extras(deployment, assembly, backend, spec)
    host.return_free_memory()
    kernels = backend.choose_kernels(graph, capacity)
    if graph.eager:
        kernels["other"] = "transformers"
    if draft := assembly.draft:
        own_capacity = draft.capacity(capacity)
        its_backend = backend.companion(own_capacity.sequences)
        its_backend.choose_kernels(draft.graph, own_capacity)
        extras = replace(extras, draft=(draft, its_backend))

    cache_sizes = CacheSizes(graph, _dtype(deployment), capacity, spec, assembly.draft, assembly.spare_states)
    blocks = deployment.cache_blocks
    if first_reading:
        spare = gpu.measure_spare_bytes(job, spec, backend, graph, capacity, first_reading, extras)
        # The tower has not run, so its activations are not in the measurement.
        spare -= vision.device_bytes(assembly.vision, spec, _dtype(deployment)) if assembly.vision else 0
        min_tokens = min(deployment.min_total_tokens or capacity.positions, capacity.positions)
        blocks = min(blocks, cache_sizes.blocks_in(spare, min_tokens, not deployment.min_total_tokens))
    pools = cache_sizes.pools(blocks)
    rotary_limit = graph.rotary_limit
    info = protocol.InfoResponse(
        rank=job.rank,
        generation=job.generation,
        weight_bytes=weight_bytes,
        kernels=kernels,
        warnings=[*deployment.warnings, *backend.warnings],
        block_tokens=spec.block_size,
        max_adapters=deployment.adapters.slots,
        max_total_tokens=min(capacity.positions, blocks * spec.block_size),
        max_short_tokens=rotary_limit.tokens if rotary_limit and rotary_limit.recomputes else 0,
        caches=[
            protocol.CacheGroup(
                kind=group.kind.name, window=cache_sizes.held_window(group), blocks=pools[group]
            )
            for group in graph.groups
        ],
    )

    def start_engine(granted: Sequence[int]) -> Engine:
        reporter.begin("warming_up")
        engine = Engine(backend, graph, capacity, dict(zip(graph.groups, granted, strict=True)), extras)
        engine.warm_up()
        return engine

    def open_store(engine: Engine) -> BlockStore | None:
        if not deployment.HasField("block_store"):
            return None
        memory = [Pool(group, engine.memory_of(group)) for group in graph.groups]
        return BlockStore(deployment.block_store, job.rank, memory)

    return LoadedShard(info, start_engine, Checks(extras.image_encoder, assembly.sites), open_store)


def _extras(
    deployment: control.Deployment, assembly: Assembly, backend: Backend, spec: BackendSpec
) -> Extras:
    sites, images, pooling = assembly.sites, assembly.vision, assembly.pooling
    base_files = assembly.checkpoint.tensor_index.source.paths
    return Extras(
        adapter_slots=AdapterSlots(sites, backend.storage, backend.collective, base_files) if sites else None,
        image_encoder=ImageEncoder(images, backend, spec.block_size) if images else None,
        pooling=pooling and replace(pooling, answer_ids=list(deployment.answer_ids)),
        vocabulary=assembly.vocabulary + deployment.adapters.added_tokens,
        spare_states=assembly.spare_states,
    )


def _dtype(deployment: control.Deployment) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, deployment.dtype)
    return dtype


def _start_backend(
    job: control.ShardJob, spec: BackendSpec, device: torch.device, reporter: Reporter, inherited: int | None
) -> Backend:
    deployment = job.deployment
    ranks_here = deployment.shards // (deployment.hosts or 1)
    on_host = ShardPlan(job.rank % ranks_here, ranks_here)
    setup = BackendSetup(
        device=device,
        dtype=_dtype(deployment),
        threads=len(on_host.share(deployment.cores, "cores")) if deployment.cores >= ranks_here else 1,
        cores=deployment.cores,
        link=_connect(job, device, inherited),
        graph_batches=list(deployment.graph_batches),
        is_named=deployment.kernels_named,
        trials=TrialSetup(reporter.begin_trial, dict(deployment.crashed_trials), remembers=True),
    )
    backend = spec.start(setup)
    check_collective(backend.collective, device)
    return backend


def _connect(
    job: control.ShardJob, device: torch.device, inherited: int | None
) -> Collective | SharedMemoryFile:
    deployment = job.deployment
    plan = ShardPlan(job.rank, deployment.shards)
    if job.HasField("network"):
        rendezvous = NetworkRendezvous(job.network.store_path, job.network.interface, inherited)
        return Distributed(plan, deployment.collective, rendezvous, device)
    if inherited is not None:
        return SharedMemoryFile(plan, inherited, crowded=plan.ranks > deployment.cores)
    if plan.ranks > 1:
        return Distributed(plan, deployment.collective, job.rendezvous_path, device)
    return Alone()


def _drafting(speculation: control.Speculation, problems: Problems) -> Drafting | None:
    loader = open_loader(speculation.draft, problems) if speculation.HasField("draft") else None
    return Drafting(speculation.proposer, speculation.max_tokens, loader) if speculation.max_tokens else None


def _load_model(
    deployment: control.Deployment, backend: Backend, device: torch.device, reporter: Reporter
) -> tuple[Assembly, int]:
    """Traces the model and reads its weights. Gives what is to run, and the bytes that are resident."""
    plan = backend.collective.plan
    problems = Problems()
    # The probe has already given this model's warnings.
    logger.disable("shardline")
    loader = open_loader(deployment, problems)
    model, checkpoint = loader.build(plan, problems)
    problems.raise_first()
    images = deployment.images if deployment.HasField("images") else None
    assembly = assemble(loader, model, checkpoint, images, _drafting(deployment.speculation, problems))
    logger.enable("shardline")
    if deployment.adapters.slots:
        assembly = assembly.with_adapters(deployment.adapters)
    graph, resident = assembly.graph, assembly.weights
    advance = reporter.transfer("Loading weights", total_bytes(resident, _dtype(deployment)))
    if deployment.offloaded:
        offloaded = load_offloaded(deployment, loader, graph, resident, backend, device, advance)
        graph = graph.map_nodes(offloaded.rewrite)
        if draft := assembly.draft:
            # It may share the model's embedding and head.
            assembly = replace(assembly, draft=replace(draft, graph=draft.graph.map_nodes(offloaded.rewrite)))
        resident = [weight for weight in resident if weight not in offloaded.pieces]
    else:
        backend.load(resident, advance)
    return replace(assembly, graph=graph), total_bytes(resident, _dtype(deployment))
