"""Gives a model handles to the tensors it asks for, and notes every way in which they disappoint."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from loguru import logger

from shardline.problems import Problem, Problems
from shardline.weights.files import INDEX_FILE
from shardline.weights.handles import Matrix, Slice, Vector, Weight
from shardline.weights.plan import ShardPlan
from shardline.weights.source import Source, StoredTensor

DENSE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Left in front of names by DistributedDataParallel, torch.compile and PEFT.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")
# Saved by old versions of transformers, though they are computed rather than learnt.
BUFFERS = re.compile(r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)$")
# Finding near names is slow, and a long list of problems is summarised anyway.
MOST_SUGGESTIONS = 12


@dataclass(frozen=True)
class Part:
    """Some outputs of a linear module that has `size` in all."""

    module: str
    size: int
    ours: range


@dataclass
class Checkpoint:
    """One rank's view of a source."""

    source: Source
    plan: ShardPlan
    problems: Problems
    weights: list[Weight] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._tensors = {WRAPPERS.sub("", name): tensor for name, tensor in self.source.tensors.items()}
        self._asked: set[str] = set()
        self._missing: list[str] = []

    def has(self, name: str) -> bool:
        return name in self._tensors

    def prefix(self, usual: str) -> str:
        """A base model is saved without the prefix that its causal wrapper adds."""
        names = [*self._tensors, *self.source.promised]
        return usual if not names or any(name.startswith(usual) for name in names) else ""

    def rows(self, name: str) -> int | None:
        shape = self._tensors[name].shape if self.has(name) else ()
        return shape[0] if len(shape) == 2 else None

    def matrix(self, parts: Sequence[Part], size: int, ours: range, transposed: bool = False) -> Matrix:
        """The `weight`s of the parts, each with `size` inputs, of which we take `ours`."""
        slices = []
        for part in parts:
            shape = (size, part.size) if transposed else (part.size, size)
            if tensor := self._find(f"{part.module}.weight", shape):
                slices.append(Slice(tensor, part.ours, ours, transposed))
        matrix = Matrix(tuple(slices), sum(len(part.ours) for part in parts), len(ours))
        self.weights.append(matrix)
        return matrix

    def vector(self, parts: Sequence[Part], name: str) -> Vector:
        found = [(self._find(f"{part.module}.{name}", (part.size,)), part) for part in parts]
        slices = tuple(Slice(tensor, range(1), part.ours) for tensor, part in found if tensor)
        vector = Vector(slices, sum(len(part.ours) for part in parts))
        self.weights.append(vector)
        return vector

    def dtype(self) -> torch.dtype:
        """The type that most of the weights are stored in."""
        counts: Counter[torch.dtype] = Counter({torch.float32: 0})
        for name in self._asked & self._tensors.keys():
            counts[self._tensors[name].dtype] += math.prod(self._tensors[name].shape)
        return max(DENSE_DTYPES[:3], key=lambda dtype: counts[dtype])

    def report_missing_and_unused(self) -> None:
        """Call once the model is built, when it is known which stored names nothing asked for."""
        unused = [name for name in self._tensors if name not in self._asked and not BUFFERS.search(name)]
        for count, name in enumerate(self._missing):
            self.problems.add(self._missing_problem(name, unused if count < MOST_SUGGESTIONS else []))
        modules = {name.removesuffix(".weight") for name in self._asked & self._tensors.keys()}
        for name in unused:
            module, _, role = name.rpartition(".")
            if module in modules and ("scale" in role or (role == "bias" and self._is_nonzero(name))):
                message = f"`{name}` would be ignored, though it changes what `{module}` computes"
                self.problems.add(Problem("tensor", name, message, "`config.json` may be another model's"))
        if unused and not self.problems:
            logger.warning(f"{len(unused)} tensors of the checkpoint are not used, such as `{unused[0]}`")

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor | None:
        first_time = name not in self._asked
        self._asked.add(name)
        tensor = self._tensors.get(name)
        if tensor is None:
            if first_time and self.source.lost is not None and name not in self.source.lost:
                self._missing.append(name)
        elif tensor.dtype not in DENSE_DTYPES:
            message = f"`{name}` is stored as {str(tensor.dtype).removeprefix('torch.')}, not as floats"
            self.problems.add(Problem("tensor", name, message, "Quantized checkpoints cannot be served"))
        elif tensor.shape != shape:
            message = f"`{name}` has the shape {list(tensor.shape)}, but `config.json` implies {list(shape)}"
            self.problems.add(Problem("tensor", name, message, "`config.json` may be another model's"))
        else:
            return tensor
        return None

    def _missing_problem(self, name: str, unused: list[str]) -> Problem:
        if place := self.source.promised.get(name):
            message = f"`{name}` is missing from `{place}`, where `{INDEX_FILE}` puts it"
            return Problem(
                "tensor", name, message, "The index is stale, or the files are from different saves"
            )
        hint = "The checkpoint is incomplete, or `config.json` is another model's"
        if near := difflib.get_close_matches(name, unused, n=3, cutoff=0.5):
            hint = "The nearest unused names are " + ", ".join(f"`{other}`" for other in near)
        return Problem("tensor", name, f"`{name}` is missing from the checkpoint", hint)

    def _is_nonzero(self, name: str) -> bool:
        tensor = self._tensors[name]
        # One that is still on the hub is judged when the shards build the model.
        if len(tensor.shape) != 1 or not tensor.path.exists():
            return False
        return any(piece.any() for _, piece in tensor.read(range(1), range(tensor.shape[0])))
