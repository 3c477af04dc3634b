"""Rotary scalings that depend on a sequence's length.

transformers takes the length from a batch's largest position, and keeps the frequencies in the module. So one
request would change another's. Here each token brings its own length, and the module is left as it is.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardline.graph.attributes import RotaryLimit


class LengthDependentRotaries:
    def __init__(self, model: Any) -> None:
        # `[tokens]`, for the next forward pass. Without it, the largest position decides.
        self.lengths: Tensor | None = None
        limits = set()
        for module in model.modules():
            if own := _limits(module):
                limits |= own
                module.forward = partial(self._forward, module)
        if len(limits) > 1:
            raise NotImplementedError("its layers' rotary frequencies change at different lengths")
        self.limit = next(iter(limits), None)

    def _forward(self, module: Any, x: Tensor, position_ids: Tensor, *others: Any, **named: Any) -> Any:
        """Takes positions as `[..., tokens]`, and gives cosines and sines as `[..., tokens, dim]`."""

        def rotate(positions: Tensor) -> Any:
            fresh = copy.copy(module)
            fresh._buffers = {name: buffer.clone() for name, buffer in module._buffers.items()}
            return type(module).forward(fresh, x, positions, *others, **named)

        if self.lengths is None:
            return rotate(position_ids)
        assert self.limit
        # All lengths up to the limit are alike, and so are all of longrope's beyond it.
        longest = self.limit.tokens + 1 if self.limit.recomputes else None
        lengths = self.lengths.clamp(self.limit.tokens, longest).to(position_ids.device)
        tables: list[Tensor] = []
        for length in lengths.unique().tolist():
            rows = (lengths == length).nonzero()[:, 0]
            # One more position, which is dropped again, tells the module the length.
            parts = rotate(torch.nn.functional.pad(position_ids[..., rows], (0, 1), value=length - 1))
            tables = tables or [
                each.new_empty(*each.shape[:-2], len(lengths), each.shape[-1]) for each in parts
            ]
            for table, part in zip(tables, parts, strict=True):
                table[..., rows, :] = part[..., :-1, :]
        return tuple(tables)


def _limits(module: Any) -> set[RotaryLimit]:
    kinds = getattr(module, "rope_type", None)
    limits = set()
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if kind == "longrope":
            parameters = module.config.rope_parameters
            trained = parameters.get(layer_type, parameters)["original_max_position_embeddings"]
            limits.add(RotaryLimit(trained, recomputes=True))
        elif "dynamic" in str(kind):
            limits.add(RotaryLimit(module.config.max_position_embeddings, recomputes=False))
    return limits
