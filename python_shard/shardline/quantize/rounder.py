"""What a method makes of a product's inputs: a way to round the weights that meet them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardline.quantize.grid import QuantizedOnLoad, Scheme
from shardline.quantize.spill import Kept

# With fewer tokens, calibration would fit noise.
FEWEST_TOKENS = 16


class Nearest:
    """Round to nearest. The other methods build on it, and fall back to it."""

    def __init__(
        self,
        scheme: Scheme,
        inputs: int,
        device: torch.device,
        factors: Tensor | None = None,
        fallback: str | None = None,
    ) -> None:
        """Each input reaches the stored weights divided by its factor."""
        self.scheme, self._factors = scheme, factors
        # The group of each input.
        self.groups = scheme.groups(inputs, device)
        self.cost: Callable[[Tensor], Tensor] | None = None
        # For the report.
        self.facts: dict[str, Any] = {"method": "rtn"} | ({"fallback": fallback} if fallback else {})

    def round(self, weights: Tensor) -> QuantizedOnLoad:
        return self.scheme.nearest(weights if self._factors is None else weights * self._factors, self.cost)

    def effect(self, rounded: QuantizedOnLoad) -> Tensor:
        """The weights that would do to the original inputs what the stored ones do."""
        weights = rounded.weights(self.groups)
        return weights if self._factors is None else weights.div_(self._factors)


class Uncalibrated(Exception):
    """Says why the inputs cannot guide the rounding."""


def mean_squares(inputs: Sequence[Kept]) -> Tensor:
    """Of each input, in float64."""
    tokens, sums = 0, torch.zeros((), dtype=torch.float64)
    for x in (chunk() for chunk in inputs):
        tokens = tokens + len(x)
        sums = sums + x.square().sum(0).double()
    if tokens < FEWEST_TOKENS:
        raise Uncalibrated("it saw too few tokens" if tokens else "it saw no tokens")
    squares = sums / tokens
    if not squares.isfinite().all():
        raise Uncalibrated("its inputs are not finite")
    if not squares.any():
        raise Uncalibrated("its inputs are all zero")
    return squares
