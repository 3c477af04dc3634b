"""Loads each group of weights into the tier that the plan gave it."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from itertools import accumulate
from typing import BinaryIO

import torch
from loguru import logger
from torch import Tensor

from shardline import pinned
from shardline.graph.interface import Backend
from shardline.graph.trace import Trace
from shardline.models.loader import ModelLoader, ServedModel
from shardline.offload.layouts import Layouts
from shardline.offload.model import OffloadedModel
from shardline.offload.pager import DeviceSlot, Pager, Piece, Slot
from shardline.offload.pieces import DISK, EMBEDDING, RAM, SLOTS, groups_of, offloaded_tables, pieces_of
from shardline.offload.store import Files, Pinner
from shardline.offload.tables import StoredTable, stored_bytes, stored_pieces
from shardline.proto import control_pb2 as control
from shardline.weights.handles import Matrix, Weight
from shardline.weights.sources.sample import sampled_digest
from shardline.weights.storage import Storage, bytes_of, carve

# Raise this when a packed layout changes, so that cached files are written again.
LAYOUT_VERSION = 1

Advance = Callable[[int], None]


def load_offloaded(
    deployment: control.Deployment,
    loader: ModelLoader,
    model: ServedModel,
    weights: Sequence[Weight],
    backend: Backend,
    device: torch.device,
    advance: Advance,
) -> OffloadedModel:
    plan = backend.collective.plan
    storage = backend.storage
    dtype = getattr(torch, deployment.dtype)
    trace = Trace(model, plan.ranks)
    groups = {name: group for name, group in groups_of(trace).items() if name in deployment.offloaded}
    pieces: dict[Matrix, list[Piece]] = {matrix: [] for group in groups.values() for matrix in group}
    backend.load([weight for weight in weights if weight not in pieces], advance)

    cuts = {matrix: pieces_of(matrix, dtype) for matrix in pieces}
    sizes = {piece: bytes_of(storage.array_specs(piece)) for cut in cuts.values() for piece in cut}
    pinner, largest = Pinner(device), max(sizes.values())
    # Triton reorders codes in place, so it needs copies under its interpreter too.
    if device.type == "cuda" or deployment.kernels == "triton" or RAM in deployment.offloaded.values():
        on_device = [DeviceSlot(pinner.memory(largest), device) for _ in range(SLOTS)]
        slots, buffer = list[Slot](on_device), on_device[0].host
    else:
        slots = [Slot() for _ in range(SLOTS)]
        buffer = pinner.memory(largest)
    files = Files(deployment, plan.rank)
    origin = _origin(loader, storage) if deployment.offload_dir else None
    tables = _store_tables(offloaded_tables(trace, deployment.offloaded), dtype, files, origin, buffer)
    for name, group in groups.items():
        if name != EMBEDDING:
            own = [(matrix, piece) for matrix in group for piece in cuts[matrix]]
            packed = _packed([piece for _, piece in own], storage, buffer)
            *offsets, size = accumulate((sizes[piece] for _, piece in own), initial=0)
            shelf: BinaryIO | Tensor
            if deployment.offloaded[name] == DISK:
                shelf = files.provide(name, _stamp(origin, offsets, size), size, packed, buffer)
            else:
                shelf = pinner.memory(size)
                for offset, filled in zip(offsets, packed, strict=True):
                    shelf[offset:][: len(filled)] = filled
            for (matrix, piece), offset in zip(own, offsets, strict=True):
                pieces[matrix].append(Piece(piece, shelf, offset, sizes[piece]))
        advance(sum(matrix.bytes(dtype) for matrix in group))
    if files.reused:
        logger.info(f"Reused {files.reused} files of packed weights in `{deployment.offload_dir}`")
    paged = (piece.matrix for own in pieces.values() for piece in own)
    pager = Pager(storage, slots, Layouts(paged, storage, files))
    return OffloadedModel(model, trace, pager, pieces, tables, files, storage.compute_dtype)


def _store_tables(
    tables: Sequence[Matrix], dtype: torch.dtype, files: Files, origin: object, buffer: Tensor
) -> dict[Matrix, StoredTable]:
    if not tables:
        return {}
    *offsets, size = accumulate((stored_bytes(table, dtype) for table in tables), initial=0)
    pieces = (piece for table in tables for piece in stored_pieces(table, dtype))
    file = files.provide(EMBEDDING, _stamp(origin, offsets, size), size, pieces, buffer)
    return {table: StoredTable(table, dtype, file, at) for table, at in zip(tables, offsets, strict=True)}


def _stamp(origin: object, offsets: Sequence[int], size: int) -> bytes:
    return hashlib.sha256(repr((origin, offsets, size)).encode()).digest()


def _packed(pieces: Sequence[Matrix], storage: Storage, buffer: Tensor) -> Iterator[Tensor]:
    """Each piece's bytes, which are valid until the next is asked for."""
    for specs in map(storage.array_specs, pieces):
        memory = buffer[: bytes_of(specs)].zero_()
        for spec, array in zip(specs, carve(memory, specs), strict=True):
            storage.fill(spec, array)
        yield memory


def _origin(loader: ModelLoader, storage: Storage) -> object:
    """All that packed weights depend on, beyond what names their folder."""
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
