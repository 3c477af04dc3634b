"""Gives a checkpoint's tensors the names and the shapes that transformers' model has in memory."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from shardline.weights.sources.source import StoredTensor
from shardline.weights.sources.stored import Pieces, View, read_matrix, width_of
from shardline.weights.tensor_index import FLOATS, TensorIndex


@dataclass(eq=False)
class _Conversion:
    """One use of a converter, which joins, splits or reorders stored tensors."""

    converter: Any
    target: str
    # Each is the converter's pattern, a stored name and its tensor.
    sources: list[tuple[str, str, StoredTensor]] = field(default_factory=list)


class Names:
    """Make it before the model's weights are taken away, since converters ask for their shapes."""

    def __init__(self, model: Any, tensor_index: TensorIndex) -> None:
        self._model = model
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._shapes = SimpleNamespace(get_parameter=parameters.__getitem__, config=model.config)
        self._latest: tuple[_Conversion, dict[str, Tensor]] | None = None
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._wanted = model.state_dict().keys()
        self._tied: dict[str, str] = model.get_expanded_tied_weights_keys(all_submodels=True)
        mapping = get_model_conversion_mapping(model)
        renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        tensors: dict[str, StoredTensor] = {}
        conversions: dict[str, _Conversion] = {}
        for name in sorted(tensor_index.tensors, key=dot_natural_key):
            tensor = tensor_index.tensors[name]
            target, pattern = rename_source_key(name, renamings, converters)
            target = self._placed(target)
            if pattern and tensor.dtype in FLOATS and self._needs(by_pattern[pattern], target):
                conversion = conversions.setdefault(target, _Conversion(by_pattern[pattern], target))
                conversion.sources.append((pattern, name, tensor))
            else:
                renamed = self._placed(rename_source_key(name, renamings, [])[0])
                tensors[name if renamed not in self._wanted and name in self._wanted else renamed] = tensor
        for conversion in conversions.values():
            shapes = self._convert(conversion, lambda tensor: torch.empty(tensor.shape, device="meta"))
            for name, like in shapes.items():
                first = conversion.sources[0][2]
                tensors[name] = _Converted(first.name, tuple(like.shape), first, self, conversion, name)
        tensor_index.tensors = tensors
        self._stored_modules = {name.rpartition(".")[0] for name in tensors}
        self._stored = tensors.keys()

    def stored_as(self, name: str) -> str:
        """Of tied parameters, a checkpoint usually has only one."""
        source = self._tied.get(name, name)
        alike = (name, source, *(other for other, its in self._tied.items() if its == source))
        module_is_stored = (
            each
            for each in alike
            if each.endswith(".weight") and each.rpartition(".")[0] in self._stored_modules
        )
        return next((each for each in alike if each in self._stored), None) or next(module_is_stored, source)

    def are_tied(self, name: str, other: str) -> bool:
        return self._tied.get(name, name) == self._tied.get(other, other)

    def converted(self, conversion: _Conversion) -> dict[str, Tensor]:
        """A converter needs whole tensors. The latest result is kept, since loading reads it in pieces."""
        latest = self._latest
        if latest is None or latest[0] is not conversion:
            self.release()
            result = self._convert(conversion, lambda tensor: read_matrix(tensor).view(tensor.shape))
            latest = self._latest = conversion, result
        return latest[1]

    def release(self) -> None:
        self._latest = None

    def _placed(self, name: str) -> str:
        """A base model is saved without the prefix that its wrapper adds, and the other way round. A text
        model may come from inside a multimodal one.
        """
        root = f"{self._model.base_model_prefix}."
        for each in (name, root + name, name.removeprefix(root), name.replace("language_model.", "", 1)):
            parts = each.split(".")
            # A module's own tensor, quantized or not, or that of one of its numbered experts.
            holder, experts = ".".join(parts[:-1]), self._modules.get(".".join(parts[:-3]))
            if (
                each in self._wanted
                or (holder and holder in self._modules)
                or hasattr(experts, "_apply_gate")
            ):
                return each
        return name

    def _needs(self, converter: Any, target: str) -> bool:
        """Experts that are stored one by one are read one by one."""
        stacks = any(isinstance(each, MergeModulelist) for each in converter.operations)
        is_experts = hasattr(self._modules.get(target.rpartition(".")[0]), "_apply_gate")
        return target in self._wanted and not (stacks and is_experts)

    def _convert(self, conversion: _Conversion, read: Callable[[StoredTensor], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(conversion.converter)
        for pattern, name, tensor in conversion.sources:
            converter.add_tensor(conversion.target, name, pattern, read(tensor))
        results = converter.convert(conversion.target, model=self._shapes, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


@dataclass(frozen=True)
class _Converted(View):
    names: Names
    conversion: _Conversion
    key: str

    def read(self, rows: range, columns: range) -> Pieces:
        whole = self.names.converted(self.conversion)[self.key].reshape(-1, width_of(self))
        yield 0, whole[rows.start : rows.stop, columns.start : columns.stop].to(self.dtype)
