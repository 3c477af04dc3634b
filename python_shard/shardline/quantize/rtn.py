"""What a method makes of a matmul's inputs: a way to quantize the weights that meet them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardline.quantize.grid import QuantizedRows, Scheme
from shardline.quantize.spill import Kept

# With fewer tokens, calibration would fit noise.
MIN_TOKENS = 16


class Nearest:
    """Round-to-nearest (RTN). The other methods build on it, and fall back to it."""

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
        # This has the group of each input.
        self.groups = scheme.groups(inputs, device)
        self.cost: Callable[[Tensor], Tensor] | None = None
        # These go into the report.
        self.facts: dict[str, Any] = {"method": "rtn"} | ({"fallback": fallback} if fallback else {})

    def quantize(self, weights: Tensor) -> QuantizedRows:
        return self.scheme.nearest(weights if self._factors is None else weights * self._factors, self.cost)

    def effect(self, quantized: QuantizedRows) -> Tensor:
        """Gives the weights that would do to the original inputs what the stored ones do."""
        weights = quantized.weights(self.groups)
        return weights if self._factors is None else weights.div_(self._factors)


class Uncalibrated(Exception):
    """Says why the inputs cannot guide the quantization."""


def mean_squares(inputs: Sequence[Kept]) -> Tensor:
    """Gives each input's mean square, in float64. That is the Hessian's diagonal."""
    tokens, sums = 0, torch.zeros((), dtype=torch.float64)
    for x in (chunk() for chunk in inputs):
        tokens = tokens + len(x)
        sums = sums + x.square().sum(0).double()
    if tokens < MIN_TOKENS:
        raise Uncalibrated("it saw too few tokens" if tokens else "it saw no tokens")
    squares = sums / tokens
    if not squares.isfinite().all():
        raise Uncalibrated("its inputs are not finite")
    if not squares.any():
        raise Uncalibrated("its inputs are all zero")
    return squares
