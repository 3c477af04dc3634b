"""Makes one source of a GGUF file, or of all the parts of a split one."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from shardline.problems import Problem, Problems
from shardline.weights.sources.files import HEADERS_AT_ONCE, Files, check_start, damaged
from shardline.weights.sources.gguf.config import MAX_HEAD_DIM, Described, config_of
from shardline.weights.sources.gguf.container import Container, read_container
from shardline.weights.sources.gguf.metadata import HINT, Metadata
from shardline.weights.sources.gguf.names import names_for
from shardline.weights.sources.gguf.tensors import Tensors, restore
from shardline.weights.sources.source import GgufOrigin, Source, StoredTensor
from shardline.weights.sources.stored import FileTensor

# The converter stores these settings of the rotary positions as tensors.
ROTARY_FACTORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def open_gguf(files: Files, parts: Sequence[str], problems: Problems) -> Source:
    """Raises a problem that leaves no model to speak of, and adds any others to `problems`."""
    with ThreadPoolExecutor(HEADERS_AT_ONCE) as pool:
        reads = [pool.submit(_read, files, name) for name in parts]
    containers, unread = [], Problems()
    for read in reads:
        with unread.collecting():
            containers.append(read.result())
    for problem in unread:
        problems.add(problem)
    unread.raise_first()
    metadata = Metadata(containers[0].metadata, files, parts[0])
    stored = _join(containers, metadata)
    factors = {
        tensor.name: _read_factors(files, part, stored.pop(tensor.name))
        for part, container in zip(parts, containers, strict=True)
        for tensor in container.tensors
        if tensor.name in ROTARY_FACTORS
    }
    config = config_of(Described(metadata, stored, factors))
    names = names_for(config)
    tensors = restore(stored, config, metadata.count(".block_count"), names, problems)
    paths = [container.path for container in containers]
    return Source(tensors, paths, config=config, gguf=GgufOrigin(metadata, names.in_file))


def _read(files: Files, name: str) -> Container:
    with files.open(name) as file:
        check_start(file, files.folder / name)
        return read_container(file, files.folder / name)


def _join(containers: list[Container], metadata: Metadata) -> Tensors:
    tensors: Tensors = {}
    for index, container in enumerate(containers):
        # A set that has been merged again says that it has 0 parts.
        number, count = container.metadata.get("split.no", 0), container.metadata.get("split.count") or 1
        if (number, count) != (index, len(containers)):
            name = container.path.name
            message = (
                f"`{name}` is named as part {index + 1} of {len(containers)}, but its `split.no` "
                f"(which counts from 0) is {str(number)[:20]} and its `split.count` is {str(count)[:20]}"
            )
            hint = "Keep all the parts of one set together, named as in `model-00001-of-00003.gguf`"
            raise Problem("file", name, message, hint)
        for tensor in container.tensors:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(container.path, f"holds `{tensor.name}` for a second time")
    if metadata.count("split.tensors.count", len(tensors), minimum=0) != len(tensors):
        hint = "The parts may be from different sets: download them again"
        raise metadata.refusal("split.tensors.count", f"{len(tensors)}, as the parts hold together", hint)
    return tensors


def _read_factors(files: Files, part: str, tensor: StoredTensor) -> list[float]:
    """These few bytes are read as the header is, since the file may still be on the hub."""
    name = tensor.name
    if (
        isinstance(tensor, FileTensor)
        and tensor.dtype == torch.float32
        and math.prod(tensor.shape) <= MAX_HEAD_DIM
    ):
        with files.open(part) as file:
            file.seek(tensor.offset)
            stored = file.read(4 * math.prod(tensor.shape))
        factors = np.frombuffer(stored, "<f4", len(stored) // 4)
        if (np.isfinite(factors) & (factors > 0)).all():
            return list(map(float, factors))
    raise Problem(
        "tensor", name, f"`{name}` in `{part}` is not a short list of float32 numbers above 0", HINT
    )
