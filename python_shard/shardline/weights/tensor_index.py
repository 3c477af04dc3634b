"""Hands out a source's tensors by name, and notes each one that is missing, misshapen or unused."""

import difflib
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from loguru import logger

from shardline import pinned
from shardline.problems import Problem, Problems
from shardline.weights.sources.pickles import share_storage
from shardline.weights.sources.safetensors import OpaqueTensor
from shardline.weights.sources.source import Source, StoredTensor
from shardline.weights.sources.stored import FileTensor, read_matrix

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
NOT_NEEDED = re.compile(
    # These are saved by old versions of transformers, though they are computed rather than learnt.
    r"\.(attn\.bias|attention\.bias|masked_bias|rotary_emb\.inv_freq|version)$"
    # These are for quantizing activations with stored scales, which we do not do, or for an FP8 cache alone.
    r"|\.((input|input_global|output|k|v|kv|q)_(scale|zero_point)|input_scale_ub|\w*activation_scale)$"
    # The shapes say the same.
    r"|\.weight_shape$|^gptq_"
)
# Finding near names is slow, and a long list of problems is summarised anyway.
MAX_SUGGESTIONS, MAX_CANDIDATES = 12, 2000
OTHER_MODEL = "`config.json` may be another model's"


class TensorIndex:
    def __init__(self, source: Source, problems: Problems) -> None:
        self.source, self.problems = source, problems
        self.tensors = dict(source.tensors)
        # These are the stacked experts' tensors whose pieces have been added to `tensors`.
        self.stacks: set[str] = set()
        self._asked: set[str] = set()
        self._missing: list[str] = []

    def shape(self, name: str) -> tuple[int, ...]:
        """Gives a shape without marking the tensor as used. A missing tensor has no dimensions."""
        return tensor.shape if (tensor := self.tensors.get(name)) else ()

    def are_one(self, name: str, other: str) -> bool:
        one, two = self.tensors.get(name), self.tensors.get(other)
        return one is not None and two is not None and share_storage(one, two)

    def find(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[torch.dtype] = FLOATS
    ) -> StoredTensor | None:
        """`None` means that a problem has been noted."""
        tensor = self.tensors.get(name)
        if self.source.imagined:
            dtype = self.source.imagined if self.source.imagined in dtypes else next(iter(dtypes))
            return FileTensor(name, shape or (), dtype, Path(), 0)
        if tensor is None:
            if name not in self._asked and self.source.lost is not None and name not in self.source.lost:
                self._missing.append(name)
        elif tensor.dtype not in dtypes:
            found, wanted = (
                str(dtype).removeprefix("torch.") for dtype in (tensor.dtype, next(iter(dtypes)))
            )
            if isinstance(tensor, OpaqueTensor):
                found = tensor.stored_type
            message = f"`{name}` is stored as {found}, not as {'floats' if dtypes is FLOATS else wanted}"
            self.refuse(name, message, "It belongs to a quantized layout that is not supported")
            return None
        elif shape is not None and tensor.shape != shape:
            shapes = f"has the shape {list(tensor.shape)}, but the config implies {list(shape)}"
            if self.source.gguf:
                self._refuse_in_gguf(name, shapes.replace("the config", "the metadata"))
            else:
                self.refuse(name, f"`{name}` {shapes}", OTHER_MODEL)
            return None
        self._asked.add(name)
        return tensor

    def excuse(self, names: Iterable[str]) -> None:
        """These are reported neither as missing nor as unused."""
        self._asked.update(names)

    def refuse(self, name: str, message: str, hint: str = "") -> None:
        self._asked.add(name)
        self.problems.add(Problem("tensor", name, message, hint))

    def report(self, unused_too: bool) -> None:
        """Call this once the model is built, when it is known which stored names nothing asked for."""
        candidates = self.tensors if unused_too else ()
        unused = [name for name in candidates if name not in self._asked and not NOT_NEEDED.search(name)]
        if self.source.gguf:
            # The converter writes only what llama.cpp computes with, so a tensor that is left over matters.
            for name in self._missing:
                self._refuse_in_gguf(name, "is missing")
            for name in unused:
                self._refuse_in_gguf(name, "is not one that this architecture computes with here")
            return
        for count, name in enumerate(self._missing):
            self.problems.add(self._missing_problem(name, unused if count < MAX_SUGGESTIONS else []))
        modules = {name.rpartition(".")[0] for name in self._asked & self.tensors.keys()} if unused else ()
        for name in unused:
            module, _, role = name.rpartition(".")
            if module in modules and ("scale" in role or (role == "bias" and self._is_nonzero(name))):
                message = f"`{name}` would be ignored, though it changes what `{module}` computes"
                self.problems.add(Problem("tensor", name, message, OTHER_MODEL))
        if unused and not self.problems:
            logger.warning(f"{len(unused)} tensors of the checkpoint are not used, such as `{unused[0]}`")

    def _refuse_in_gguf(self, name: str, what: str) -> None:
        assert self.source.gguf
        self._asked.add(name)
        tensor = self.tensors.get(name)
        stored = tensor.name if tensor else self.source.gguf.stored_name(name)
        file = tensor.path if tensor else self.source.paths[0]
        hint = "The file is damaged, or holds a variation of the architecture that cannot be served"
        self.problems.add(Problem("tensor", stored, f"`{stored}` of `{file.name}` {what}", hint))

    def _missing_problem(self, name: str, unused: list[str]) -> Problem:
        if place := self.source.promised.get(name):
            hint = "The index is stale, or the files are from different saves"
            return Problem("tensor", name, f"`{name}` is missing from {place}", hint)
        hint = "The checkpoint is incomplete, or `config.json` is another model's"
        if near := difflib.get_close_matches(name, unused[:MAX_CANDIDATES], n=3, cutoff=0.5):
            hint = "The nearest unused names are " + ", ".join(f"`{other}`" for other in near)
        return Problem("tensor", name, f"`{name}` is missing from the checkpoint", hint)

    def _is_nonzero(self, name: str) -> bool:
        tensor = self.tensors[name]
        # One that is still on the hub is judged when the shards build the model.
        if len(tensor.shape) != 1 or not all(tensor.shape) or not pinned.exists(tensor.path):
            return False
        values = read_matrix(tensor)
        return bool((values if values.dtype in FLOATS else values.view(torch.uint8)).any())
