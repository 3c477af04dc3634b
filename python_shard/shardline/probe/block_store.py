"""Checks `--kv-cache-dir`, and names all that its blocks depend on beside their sequences."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

from shardline import pinned
from shardline.block_store.files import SUBFOLDER, private_folder
from shardline.problems import Problem
from shardline.proto import control_pb2 as control

FLAG = "--kv-cache-dir"


def describe(settings: control.Settings, findings: control.Findings) -> None:
    deployment, folder = findings.deployment, Path(settings.block_store.folder).expanduser().absolute()
    if deployment.keeps_own_cache or (findings.HasField("pooling") and not findings.pooling.skips_prefixes):
        if not settings.HasField("shared_budget"):
            deployment.warnings.append(f"`{FLAG}` has no effect, since this model has no prefix cache")
        return
    try:
        # `check` creates nothing.
        if settings.plan_only and not os.path.lexists(folder / SUBFOLDER):
            nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                raise OSError(f"`{nearest}` is no writable folder")
        else:
            with private_folder(folder):
                pass
    except OSError as error:
        message = f"`{FLAG} {folder}` cannot be used: {error.strerror or error}"
        raise Problem("disk", FLAG, message, "Choose a folder that this user can write to") from error
    deployment.block_store.folder = str(folder)
    deployment.block_store.max_bytes = settings.block_store.max_bytes


def cache_key(deployment: control.Deployment, identity: Mapping[str, str], weights: Sequence[Path]) -> bytes:
    """`identity` samples the weights. Their stamps catch the rest, since no write keeps a file's ctime."""
    paths = {*weights, *pinned.files_in(Path(deployment.config_folder))}
    found = [(path.name, pinned.locate(path).stat()) for path in paths]
    stamps = sorted(
        (name, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for name, each in found
    )
    options = deployment.model_options
    parts = [
        # An adapter is in the keys of its own sequences.
        sorted(pair for pair in identity.items() if "--lora-adapters" not in pair[0]),
        stamps,
        (deployment.device, deployment.dtype, deployment.kernels, deployment.shards),
        options.SerializeToString(deterministic=True),
        options.rope_scaling == "dynamic" and deployment.max_total_tokens,
        (deployment.images.max_tokens, deployment.images.max_pixels),
        # This lists a digest of each of our files, so no other build's blocks are taken.
        [
            line
            for line in (metadata.distribution("shardline").read_text("RECORD") or "").splitlines()
            if _is_code(line)
        ],
        metadata.version("transformers"),
    ]
    return hashlib.sha256(repr(parts).encode()).digest()


def _is_code(record: str) -> bool:
    return record.startswith("shardline/") and "sha256=" in record
