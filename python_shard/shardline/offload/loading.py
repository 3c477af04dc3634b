"""Loads each group of weights into the tier that the plan gave it."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import accumulate
from typing import BinaryIO

import torch
from loguru import logger
from torch import Tensor

from shardline import pinned
from shardline.backends.registry import start_expert_host
from shardline.graph.backend import Backend, ExpertHost
from shardline.graph.graph import Graph
from shardline.graph.nodes import MixExperts
from shardline.models.loader import ModelLoader
from shardline.offload.layouts import Layouts
from shardline.offload.pager import DeviceBuffer, Pager, StagingBuffer
from shardline.offload.paging_pass import OffloadedWeights
from shardline.offload.piece import Piece
from shardline.offload.pieces import (
    CPU,
    DISK,
    EMBEDDING,
    STAGING_BUFFERS,
    groups_of,
    offloaded_tables,
    pieces_of,
)
from shardline.offload.store import Files, Pinner
from shardline.offload.tables import StoredTable, stored_bytes, stored_pieces
from shardline.proto import control_pb2 as control
from shardline.weights.handles import Matrix, Weight
from shardline.weights.sources.sample import sampled_digest
from shardline.weights.storage import Storage, bytes_of, carve

# Raise this when a packed layout changes, so that cached files are written again.
LAYOUT_VERSION = 3

Advance = Callable[[int], None]


def load_offloaded(
    deployment: control.Deployment,
    loader: ModelLoader | None,
    graph: Graph,
    weights: Sequence[Weight],
    backend: Backend,
    device: torch.device,
    advance: Advance,
) -> OffloadedWeights:
    """Loads the resident weights too. The result's `rewrite` is the pass that the graph then needs.

    Weights that no `loader` has read are not kept between starts.
    """
    plan = backend.collective.plan
    storage = backend.storage
    dtype = getattr(torch, deployment.dtype)
    groups = {name: group for name, group in groups_of(graph).items() if name in deployment.offloaded}
    pieces: dict[Matrix, list[Piece]] = {matrix: [] for group in groups.values() for matrix in group}
    backend.load([weight for weight in weights if weight not in pieces], advance)

    cuts = {matrix: pieces_of(matrix, dtype) for matrix in pieces}
    on_cpu = _experts_on_cpu(deployment, graph, groups, dtype)
    # Experts on the CPU lie in RAM as its kernels read them.
    packers = {matrix: on_cpu[matrix].storage if matrix in on_cpu else storage for matrix in pieces}
    sizes = {piece: bytes_of(packers[matrix].array_specs(piece)) for matrix in cuts for piece in cuts[matrix]}
    pinner, largest = Pinner(device), max(sizes.values())
    if device.type == "cuda" or storage.changes_arrays or set(deployment.offloaded.values()) != {DISK}:
        on_device = [DeviceBuffer(pinner.memory(largest), device) for _ in range(STAGING_BUFFERS)]
        staging, buffer = list[StagingBuffer](on_device), on_device[0].host
    else:
        staging = [StagingBuffer() for _ in range(STAGING_BUFFERS)]
        buffer = pinner.memory(largest)
    files = Files(deployment, plan.rank)
    origin = _origin(loader, storage) if loader and deployment.offload_dir else None
    tables = _store_tables(
        offloaded_tables(graph, deployment.offloaded), dtype, storage.compute_dtype, files, origin, buffer
    )
    for name, group in groups.items():
        if name != EMBEDDING:
            own = [(matrix, piece) for matrix in group for piece in cuts[matrix]]
            packed = _packed([piece for _, piece in own], packers[group[0]], buffer)
            *offsets, size = accumulate((sizes[piece] for _, piece in own), initial=0)
            holder: BinaryIO | Tensor
            if deployment.offloaded[name] == DISK:
                holder = files.provide(name, _stamp(origin, offsets, size), size, packed, buffer)
            else:
                holder = pinner.memory(size)
                for offset, filled in zip(offsets, packed, strict=True):
                    holder[offset:][: len(filled)] = filled
            host = on_cpu.get(group[0])
            arrays = host.arrays_for_gpu if host else carve
            for (matrix, piece), offset in zip(own, offsets, strict=True):
                pieces[matrix].append(Piece(piece, holder, offset, sizes[piece], arrays))
            if host and isinstance(holder, Tensor):
                for matrix in group:
                    host.hold(matrix, [(each.matrix, holder[each.offset :]) for each in pieces[matrix]])
        advance(sum(matrix.bytes(dtype) for matrix in group))
    if files.reused:
        logger.info(f"Reused {files.reused} files of packed weights in `{deployment.offload_dir}`")
    paged = (piece.matrix for own in pieces.values() for piece in own)
    pager = Pager(storage, staging, Layouts(paged, storage, files), files, deployment.expert_cache_bytes)
    return OffloadedWeights(graph, pager, pieces, tables, on_cpu)


def _experts_on_cpu(
    deployment: control.Deployment, graph: Graph, groups: Mapping[str, Sequence[Matrix]], dtype: torch.dtype
) -> dict[Matrix, ExpertHost]:
    """Gives the matrices that the CPU computes with. One `ExpertHost` serves them all."""
    matrices = [matrix for name in groups if deployment.offloaded[name] == CPU for matrix in groups[name]]
    if not matrices:
        return {}
    # This host's ranks share its cores.
    ranks_here = max(1, deployment.shards // (deployment.hosts or 1))
    host = start_expert_host(max(1, deployment.cores // ranks_here), dtype)
    mixtures = (node.experts for node in graph.nodes if isinstance(node, MixExperts))
    host.load([bias for experts in mixtures for bias in experts.biases.values()], lambda _: None)
    return dict.fromkeys(matrices, host)


def _store_tables(
    tables: Sequence[Matrix],
    dtype: torch.dtype,
    compute_dtype: torch.dtype,
    files: Files,
    origin: object,
    buffer: Tensor,
) -> dict[Matrix, StoredTable]:
    if not tables:
        return {}
    *offsets, size = accumulate((stored_bytes(table, dtype) for table in tables), initial=0)
    pieces = (piece for table in tables for piece in stored_pieces(table, dtype))
    file = files.provide(EMBEDDING, _stamp(origin, offsets, size), size, pieces, buffer)
    return {
        table: StoredTable(table, dtype, compute_dtype, files, file, at)
        for table, at in zip(tables, offsets, strict=True)
    }


def _stamp(origin: object, offsets: Sequence[int], size: int) -> bytes:
    return hashlib.sha256(repr((origin, offsets, size)).encode()).digest()


def _packed(pieces: Sequence[Matrix], storage: Storage, buffer: Tensor) -> Iterator[Tensor]:
    """Gives each piece's bytes, which are valid until the next is asked for."""
    for specs in map(storage.array_specs, pieces):
        memory = buffer[: bytes_of(specs)].zero_()
        for spec, array in zip(specs, carve(memory, specs), strict=True):
            storage.fill(spec, array)
        yield memory


def _origin(loader: ModelLoader, storage: Storage) -> object:
    """Gives all that packed weights depend on, beyond what names their folder."""
    stats = [pinned.locate(path).stat() for path in loader.source.paths]
    files = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return (
        version("shardline"),
        LAYOUT_VERSION,
        storage.layout,
        files,
        # In an image, all files may have the same times.
        sampled_digest(loader.source),
        loader.config,
        loader.quantization.plain_zeros,
    )
