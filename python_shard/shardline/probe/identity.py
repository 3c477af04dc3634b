"""What the hosts of one model, or two runs of one batch, must have in common besides their settings.

The digests go into the fingerprint of a batch's records, so a change to them needs a new version of those.
"""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

import torch

from shardline.models.config import FILE as CONFIG_FILE
from shardline.ops.native import isa
from shardline.problems import Problems, read_json
from shardline.proto import control_pb2 as control
from shardline.weights.files import SIDE_FILES, open_local
from shardline.weights.headers import open_source
from shardline.weights.source import Source
from shardline.weights.stored import read_block, width_of

SAMPLED_COLUMNS = 256
# These say where and by what a checkpoint was saved, and nothing about the model.
INCIDENTAL_KEYS = ("_name_or_path", "transformers_version")


def describe(deployment: control.Deployment) -> dict[str, str]:
    """The names are those that a refusal uses."""
    problems = Problems()
    source = open_source(open_local(Path(deployment.weights_path)), problems, Path(deployment.config_folder))
    problems.raise_first()
    config = source.config or read_json(Path(deployment.config_folder, CONFIG_FILE), "config")
    config = {key: value for key, value in config.items() if key not in INCIDENTAL_KEYS}
    config_digest = hashlib.sha256(json.dumps(config, sort_keys=True, default=str).encode())
    identity = {
        "the digest of the checkpoint's weights": _sample(source)[:16],
        "the digest of the checkpoint's config": config_digest.hexdigest()[:16],
        "the digest of the checkpoint's quantization files and code": _side_files(deployment, config)[:16],
        "torch's version": str(torch.__version__),
    }
    if deployment.kernels == "native":
        # Each rank draws the next token for itself, and all must draw the same.
        identity[f"the instruction set (`{isa.VARIABLE}`)"] = isa.candidates()[0]
    return identity


def _side_files(deployment: control.Deployment, config: dict[str, Any]) -> str:
    folders = [Path(deployment.config_folder), Path(deployment.weights_path)]
    paths = [folder / name for folder in folders for name in SIDE_FILES]
    if deployment.trust_remote_code and "auto_map" in config:
        paths += folders[0].glob("*.py")
    contents = {(path.name, path.read_bytes()) for path in paths if path.is_file()}
    return hashlib.sha256(repr(sorted(contents)).encode()).hexdigest()


def _sample(source: Source) -> str:
    """Headers cannot tell a model from its fine-tune, and reading everything would double the loading."""
    digest = hashlib.sha256()
    for name, tensor in sorted(source.tensors.items()):
        digest.update(repr((name, tensor.shape, tensor.dtype)).encode())
        if 0 in tensor.shape:
            continue
        rows, columns = math.prod(tensor.shape[:-1]), range(min(width_of(tensor), SAMPLED_COLUMNS))
        for row in sorted({0, rows // 2, rows - 1}):
            block = read_block(tensor, range(row, row + 1), columns)
            digest.update(block.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
