"""Finds a module's low-rank pair among an adapter's tensors, and checks the shapes.

It reads weights lazily.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.adapters.files import Adapter, Module
from shardline.adapters.targets import Expert
from shardline.weights.handles import Slice
from shardline.weights.sources.source import StoredTensor

OTHER_BASE = "It was trained on another base model"


def read(tensor: StoredTensor, rows: range | None = None, columns: range | None = None) -> Tensor:
    """Gives float32, and refuses values that are not finite. A vector is one row."""
    rows = range(tensor.shape[0] if len(tensor.shape) > 1 else 1) if rows is None else rows
    return Slice(tensor, rows, range(tensor.shape[-1]) if columns is None else columns).read(torch.float32)


@dataclass(frozen=True)
class Pair:
    """The change `scale * b @ a` of an `[outputs, inputs]` weight."""

    a: StoredTensor
    b: StoredTensor
    rank: int
    scale: float
    # If all experts' pairs are stacked, this is the expert's number, and how many there are.
    number: int = 0
    count: int = 1
    # Whether the pair was made for the transposed weight, as an embedding's is.
    is_transposed: bool = False

    def down(self, inputs: range) -> Tensor:
        """Gives `[rank, inputs]`."""
        return self._of_b(inputs) if self.is_transposed else self._of_a(inputs)

    def up(self, outputs: Sequence[range]) -> Tensor:
        """Gives `[rank, outputs]`, scaled."""
        side = self._of_a if self.is_transposed else self._of_b
        spans = (side(range(some.start, some.stop))[:, :: some.step] for some in outputs)
        return torch.cat(list(spans), dim=1) * self.scale

    def _of_a(self, columns: range) -> Tensor:
        return read(self.a, range(self.number * self.rank, (self.number + 1) * self.rank), columns)

    def _of_b(self, rows: range) -> Tensor:
        return read(self.b, rows)[:, self.number :: self.count].T


class Finder:
    """Hands out an adapter's tensors, and knows which are left."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.used: set[str] = set()

    def take(self, module: Module | None, role: str, shape: tuple[int, ...] | None) -> StoredTensor | None:
        tensor = module.tensors.get(role) if module else None
        if tensor:
            self.used.add(tensor.name)
            if shape and tensor.shape != shape:
                shapes = f"with the shape {list(tensor.shape)}, where this model needs {list(shape)}"
                raise self.adapter.problem(tensor.name, f"has `{tensor.name}` {shapes}", OTHER_BASE)
        return tensor

    def pair(
        self, module: Module | None, outputs: int, inputs: int, is_embedding: bool = False
    ) -> Pair | None:
        roles = ("embedding A", "embedding B") if is_embedding else ("A", "B")
        if not module or not self._has_both(module, roles):
            return None
        # PEFT can target a module's parameter in its place.
        parameter = f"{module.name}.weight"
        rank, scale = self.adapter.rank_and_scale(parameter if self._is_listed(parameter) else module.name)
        sides = (outputs, inputs) if is_embedding else (inputs, outputs)
        a, b = self.take(module, roles[0], (rank, sides[0])), self.take(module, roles[1], (sides[1], rank))
        assert a and b
        return Pair(a, b, rank, scale, is_transposed=is_embedding)

    def magnitude(self, module: Module, size: int) -> StoredTensor | None:
        """Gives DoRA's. Without `use_dora` it is left over, and so refused."""
        if not self.adapter.config.get("use_dora"):
            return None
        if magnitude := self.take(module, "magnitude", (size,)):
            return magnitude
        raise self.adapter.problem("use_dora", f"has `use_dora`, but no magnitudes for `{module.name}`", "")

    def stacked_pair(self, expert: Expert, is_gated: bool, inner: int, hidden: int) -> Pair | None:
        """PEFT wraps the stacks one after the other, so the first one's pair lies a `base_layer` deeper."""
        modules = [self.adapter.modules.get(expert.stack + end) for end in (".base_layer", "")]
        wrapped = [module for module in modules if module and self._has_both(module, ("A", "B"))]
        if not wrapped:
            return None
        name = wrapped[-1].name.removesuffix(".base_layer")
        sides = {
            "gate_up_proj" if is_gated else "up_proj": ((1 + is_gated) * inner, hidden),
            "down_proj": (hidden, inner),
        }
        listed = [each for each in sides if len(wrapped) == 2 or self._is_listed(f"{name}.{each}")]
        if len(listed) != len(wrapped):
            complaint = f"has tensors for `{name}` that its `target_parameters` do not account for"
            raise self.adapter.problem("target_parameters", complaint)
        by_parameter = dict(zip(listed, wrapped, strict=True))
        # Older versions of PEFT took every stack for `[experts, inputs, outputs]`.
        stored = {
            each: (module.tensors["B"].shape[0], module.tensors["A"].shape[-1])
            for each, module in by_parameter.items()
        }
        is_transposed = any(stored[each] == sides[each][::-1] != sides[each] for each in listed)
        parameter = list(sides)[expert.is_down]
        if parameter not in by_parameter:
            return None
        rank, scale = self.adapter.rank_and_scale(f"{name}.{parameter}")
        rows, columns = sides[parameter][:: -1 if is_transposed else 1]
        a = self.take(by_parameter[parameter], "A", (expert.count * rank, columns))
        b = self.take(by_parameter[parameter], "B", (rows, expert.count * rank))
        assert a and b
        return Pair(a, b, rank, scale, expert.number, expert.count, is_transposed)

    def _has_both(self, module: Module, roles: tuple[str, str]) -> bool:
        found = [module.tensors[role] for role in roles if role in module.tensors]
        if len(found) == 1:
            raise self.adapter.problem(
                found[0].name, f"has `{found[0].name}` without the other of its pair", ""
            )
        return bool(found)

    def _is_listed(self, parameter: str) -> bool:
        listed = self.adapter.config.get("target_parameters")
        return isinstance(listed, list) and any(f".{parameter}".endswith(f".{each}") for each in listed)
