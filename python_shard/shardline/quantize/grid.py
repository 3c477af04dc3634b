"""The grid that weights are quantized to: a scale and a zero point for each group of a row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

# Scales are stored as float16.
SCALE_RANGE = (2.0**-24, 65504.0)
# The fewer the bits, the more it pays to clip a group's largest weights.
MIN_CLIP_RATIO = {2: 0.4, 3: 0.6, 4: 0.72, 8: 1.0}
CLIP_RATIOS = 8


@dataclass(frozen=True)
class QuantizedRows:
    """Some rows of a module. Codes are `[rows, inputs]`, and scales and zeros `[rows, groups]`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor

    def weights(self, groups: Tensor) -> Tensor:
        """Dequantizes the rows. `groups` has the group of each input."""
        weights = self.codes.float()
        return weights.sub_(self.zeros.index_select(1, groups)).mul_(self.scales.index_select(1, groups))


@dataclass(frozen=True)
class Scheme:
    bits: int
    # -1 is one group for all inputs.
    group_size: int
    symmetric: bool

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    def size(self, inputs: int) -> int:
        return inputs if self.group_size < 0 else min(inputs, self.group_size)

    def groups(self, inputs: int, device: torch.device) -> Tensor:
        return torch.arange(inputs, device=device) // self.size(inputs)

    def grouped(self, rows: Tensor) -> Tensor:
        """Gives `[rows, groups, size]`. Zeros fill up a short last group."""
        size = self.size(rows.shape[1])
        short = -rows.shape[1] % size
        return (functional.pad(rows, (0, short)) if short else rows).reshape(len(rows), -1, size)

    def fit(self, weights: Tensor, cost: Callable[[Tensor], Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Gives scales and zeros.

        With a `cost` for each group of `grouped` errors, outliers may be clipped.
        """
        grouped = self.grouped(weights)
        low = grouped.amin(2).clamp_(max=0)
        high = grouped.amax(2).clamp_(min=0)
        scales, zeros = self._span(low, high)
        if cost is None or MIN_CLIP_RATIO[self.bits] == 1:
            return scales, zeros
        minimum = torch.full_like(scales, torch.inf)
        errors = torch.empty_like(grouped)
        for ratio in torch.linspace(1, MIN_CLIP_RATIO[self.bits], CLIP_RATIOS).tolist():
            scale, zero = (each[:, :, None] for each in self._span(ratio * low, ratio * high))
            torch.div(grouped, scale, out=errors).round_().clamp_(-zero, self.top - zero)
            price = cost(errors.mul_(scale).sub_(grouped))
            better = price < minimum
            minimum = price.where(better, minimum)
            scales = scale[:, :, 0].where(better, scales)
            zeros = zero[:, :, 0].where(better, zeros)
        return scales, zeros

    def nearest(self, weights: Tensor, cost: Callable[[Tensor], Tensor] | None = None) -> QuantizedRows:
        scales, zeros = self.fit(weights, cost)
        codes = (self.grouped(weights) / scales[:, :, None]).round_().add_(zeros[:, :, None])
        return QuantizedRows(
            codes.clamp_(0, self.top).flatten(1)[:, : weights.shape[1]].byte(), scales, zeros
        )

    def _span(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        middle = 1 << self.bits - 1
        if self.symmetric:
            # There is one code more below zero than above. An end may lie half a step off the grid.
            exact = torch.maximum(high / (middle - 0.5), low / (-middle - 0.5))
        else:
            exact = (high - low) / self.top
        scales = exact.clamp_(*SCALE_RANGE).half().float()
        zeros = (
            torch.full_like(low, middle) if self.symmetric else (-low / scales).round_().clamp_(0, self.top)
        )
        return scales, zeros
