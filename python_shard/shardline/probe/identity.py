"""What the hosts of one model, or two runs of one batch, must have in common besides their settings.

The digests go into the fingerprint of a batch's records, so a change to them needs a new version of those.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from shardline import pinned
from shardline.backends.registry import BACKENDS
from shardline.models.config import FILE as CONFIG_FILE
from shardline.probe import block_store
from shardline.problems import Problems, read_file, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import SIDE_FILES, open_deployed
from shardline.weights.sources.headers import open_source
from shardline.weights.sources.sample import sampled_digest

# These say where and by what a checkpoint was saved, and nothing about the model.
INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


def describe(deployment: control.Deployment) -> control.Findings:
    """The identity's names are those that a refusal uses."""
    problems = Problems()
    source = open_source(open_deployed(deployment), problems, Path(deployment.config_folder))
    problems.raise_first()
    config = source.config or read_json(Path(deployment.config_folder, CONFIG_FILE), "config")
    config = {key: value for key, value in config.items() if key not in INCIDENTAL_KEYS}
    config_digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
    identity = {
        "the digest of the checkpoint's weights": sampled_digest(source)[:16],
        "the digest of the checkpoint's config": config_digest.hexdigest()[:16],
        "the digest of the checkpoint's quantization files and code": _side_files(deployment, config)[:16],
        "torch's version": str(torch.__version__),
    }
    if listed := deployment.adapters.listed:
        named = repr([(each.name, each.digest) for each in listed]).encode()
        identity["the digest of `--lora-adapters`"] = hashlib.sha256(named).hexdigest()[:16]
    identity |= BACKENDS[deployment.kernels].identity()
    findings = control.Findings(identity=identity)
    if deployment.HasField("block_store"):
        findings.cache_key = block_store.cache_key(deployment, identity, source.paths)
    return findings


def _side_files(deployment: control.Deployment, config: dict[str, Any]) -> str:
    folders = [] if deployment.is_gguf else [Path(deployment.config_folder), Path(deployment.weights_path)]
    paths = [folder / name for folder in folders for name in SIDE_FILES]
    if deployment.model_options.trust_remote_code and "auto_map" in config:
        paths += (path for path in pinned.files_in(folders[0]) if path.suffix == ".py")
    contents = {(path.name, read_file(path, "file")) for path in paths if pinned.exists(path)}
    return hashlib.sha256(repr(sorted(contents)).encode()).hexdigest()
