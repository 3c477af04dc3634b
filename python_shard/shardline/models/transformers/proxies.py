"""Takes a skeleton's matrices away, so that each use of one becomes a call of `Compute`."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardline.graph.attributes import Scoring


class Compute(Protocol):
    """Each `name` is a module's. All tensors are whole, on every rank."""

    def multiply(self, name: str, x: Tensor) -> Tensor:
        """Takes `[rows, inputs]`, and gives `[rows, outputs]`."""

    def embed(self, name: str) -> Tensor:
        """Gives the rows of all the step's tokens, `[tokens, width]`."""

    def mix(self, name: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Takes `[rows, hidden]` and two of `[rows, top_k]`, and gives `[rows, hidden]`."""

    def attend(
        self, call: int, q: Tensor, k: Tensor, v: Tensor, window: int | None, scoring: Scoring
    ) -> Tensor:
        """The step's nth call takes `[1, heads, tokens, dim]`, and gives `[1, tokens, heads, dim]`."""


class UsedDirectly(NotImplementedError):
    """The model does more with a module's weight than a proxy can, so it has to be a plain tensor."""

    def __init__(self, name: str) -> None:
        super().__init__(f"it uses the weight of `{name}` in a way that a rehearsal did not show")
        self.pattern = pattern_of(name)


def pattern_of(name: str) -> str:
    """Gives what a module's name has in common with those of its like in other layers."""
    return re.sub(r"\d+(?=\.|$)", "*", name)


class WeightProxy:
    """Stands where a module's weight was, and works only in the one call that such a module makes."""

    def __init__(
        self, name: str, like: Tensor, call: Callable[..., Tensor], replacement: Callable[[Tensor], Tensor]
    ) -> None:
        self._name, self._call, self._replacement = name, call, replacement
        self.shape = like.shape
        self.dtype = like.dtype
        self.device = torch.device("cpu")

    def to(self, *_: object, **__: object) -> "WeightProxy":
        """A product takes the dtype and the device of its input anyway."""
        return self

    float = type = to

    def __getattr__(self, attribute: str) -> Any:
        if hasattr(Tensor, attribute) and not attribute.startswith("_"):
            raise UsedDirectly(self._name)
        raise AttributeError(attribute)

    def _refuse(self, *_: object) -> Tensor:
        raise UsedDirectly(self._name)

    __getitem__ = __matmul__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = _refuse

    @classmethod
    def __torch_function__(
        cls, call: Any, _: object, arguments: tuple[Any, ...], named: Any = None
    ) -> Tensor:
        given = (*arguments, *(named or {}).values())
        flat = (each for one in given for each in (one if isinstance(one, list | tuple) else [one]))
        proxy = next(each for each in flat if isinstance(each, WeightProxy))
        if call is not proxy._call or proxy is arguments[0]:
            raise UsedDirectly(proxy._name)
        result = proxy._replacement(arguments[0])
        bias = (*arguments, (named or {}).get("bias"))[2] if call is nn.functional.linear else None
        return result if bias is None else result + bias


@dataclass(frozen=True)
class Projection:
    outputs: int
    inputs: int
    # GPT-2's `Conv1D` stores `[inputs, outputs]`.
    transposed: bool = False


@dataclass(frozen=True)
class StackedExperts:
    module: Any
    count: int
    hidden: int
    inner: int


class Proxies:
    """`plain` has the patterns of the modules that keep their weight. `idle` names those that never run."""

    compute: Compute
    # Gives a table's rows for these token ids.
    look_up: Callable[[str, Tensor], Tensor]

    def __init__(self, model: Any, plain: Collection[str], idle: Collection[str] = ()) -> None:
        self.model = model
        self.projections: dict[str, Projection] = {}
        self.tables: dict[str, Projection] = {}
        self.experts: dict[str, StackedExperts] = {}
        self._proxies: list[WeightProxy] = []
        under = tuple(f"{name}." for name in idle)
        self._modules = {
            name: module for name, module in model.named_modules() if not f"{name}.".startswith(under)
        }
        for name, module in self._modules.items():
            if hasattr(module, "_apply_gate") and hasattr(module, "has_gate"):
                self._take_experts(name, module)
            elif "weight" in module._parameters and pattern_of(name) not in plain:
                self._take_weight(name, module)

    def others(self) -> Iterator[tuple[str, dict[str, Any], str, bool]]:
        """Gives each remaining tensor's name, the dict and key that hold it, and whether it is computed."""
        for name, module in self._modules.items():
            for place in (module._parameters, module._buffers):
                for key in [key for key, tensor in place.items() if tensor is not None]:
                    computed = key in module._non_persistent_buffers_set
                    yield f"{name}.{key}".removeprefix("."), place, key, computed

    def move_to(self, like: Tensor) -> None:
        """Models often cast an activation to a weight's dtype and device."""
        for proxy in self._proxies:
            proxy.dtype, proxy.device = like.dtype, like.device

    def _take_weight(self, name: str, module: Any) -> None:
        if type(module) is Conv1D:
            self._take_transposed(name, module)
        elif isinstance(module, nn.Linear):
            self.projections[name] = Projection(*module.weight.shape)
            self._hold(name, module, nn.functional.linear, partial(self._multiply, name))
        elif isinstance(module, nn.Embedding):
            self.tables[name] = Projection(*module.weight.shape)
            self._hold(name, module, nn.functional.embedding, lambda ids: self.look_up(name, ids))

    def _take_transposed(self, name: str, module: Any) -> None:
        inputs, outputs = module._parameters.pop("weight").shape
        self.projections[name] = Projection(outputs, inputs, transposed=True)
        module.forward = lambda x: self._multiply(name, x) + module.bias

    def _hold(
        self, name: str, module: Any, call: Callable[..., Tensor], replacement: Callable[[Tensor], Tensor]
    ) -> None:
        self._proxies.append(WeightProxy(name, module._parameters.pop("weight"), call, replacement))
        module.weight = self._proxies[-1]

    def _multiply(self, name: str, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.projections[name].outputs)
        if not x.numel():
            return x.new_zeros(shape)
        return self.compute.multiply(name, x.reshape(-1, x.shape[-1])).to(x.dtype).reshape(shape)

    def _take_experts(self, name: str, module: Any) -> None:
        count, *sides = module._parameters.pop("down_proj").shape
        del module._parameters["gate_up_proj" if module.has_gate else "up_proj"]
        hidden, inner = sides[::-1] if module.is_transposed else sides
        self.experts[name] = StackedExperts(module, count, hidden, inner)

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            return self.compute.mix(name, hidden_states, top_k_index, top_k_weights)

        module.forward = forward


def mix_one_by_one(
    module: Any,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    project_up: Callable[[int, Tensor], Tensor],
    project_down: Callable[[int, Tensor], Tensor],
) -> Tensor:
    """Computes what transformers' experts interface describes, with the module's gate, biases and norm."""
    total = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows, choices = (chosen == expert).nonzero(as_tuple=True)
        y = project_up(expert, x[rows])
        if module.has_bias:
            y = y + (module.gate_up_proj_bias if module.has_gate else module.up_proj_bias)[expert]
        y = project_down(expert, module._apply_gate(y) if module.has_gate else module.act_fn(y))
        if module.has_bias:
            y = y + module.down_proj_bias[expert]
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, chosen[rows, choices])
        total.index_add_(0, rows, (y * weights[rows, choices, None]).to(x.dtype))
    return total
