"""AWQ: busy inputs get larger weights, which round more finely, and their producer shrinks to match."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.calibration import Matmuls
from shardline.quantize.grid import Scheme
from shardline.quantize.layers import Names, dense_slices
from shardline.quantize.rounder import Nearest, mean_squares
from shardline.quantize.scale_sites import Outputs, ScaleSite
from shardline.quantize.spill import Kept
from shardline.quantize.tensor_file import TensorFile
from shardline.weights.handles import Vector

EXPONENTS = [step / 20 for step in range(13)]
# The search for an exponent looks at about so many weights and so many activations.
SAMPLE_ELEMENTS = 1 << 20
# Keeps scales within float16, and dead inputs from getting none.
WIDEST_RATIO = 1e3
# Larger groups are clipped by each input's size alone, since their Gram matrices are large.
LARGEST_HESSIAN = 256


class Awq(Nearest):
    def __init__(
        self, scheme: Scheme, inputs: Sequence[Kept], factors: Tensor | None, device: torch.device
    ) -> None:
        squares = mean_squares(inputs)
        super().__init__(scheme, len(squares), device, factors)
        self.facts = {"method": "awq", "scaled": factors is not None}
        divisors = squares.mean().sqrt().float() * (1 if factors is None else factors)
        self.cost = self._group_cost(inputs, divisors, squares)

    def _group_cost(
        self, inputs: Sequence[Kept], divisors: Tensor, squares: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """What each group's errors add to the outputs' squared error."""
        grouped = self.scheme.grouped
        if self.scheme.size(len(squares)) > LARGEST_HESSIAN:
            importance = grouped((squares / divisors.square()).float()[None])
            return lambda errors: errors.square_().mul_(importance).sum(2)
        parts = (grouped(chunk() / divisors).transpose(0, 1) for chunk in inputs)
        grams = reduce(torch.add, (x.mT @ x for x in parts))
        return lambda errors: (errors.transpose(0, 1) @ grams).transpose(0, 1).mul_(errors).sum(2)


def search_factors(
    site: ScaleSite, inputs: Sequence[Kept], scheme: Scheme, names: Names, matmuls: Matmuls
) -> Tensor:
    """For each of the producer's channels: its size, raised to the power that leaves the least error."""
    squares = mean_squares(inputs)
    channels = site.channels.to(matmuls.device)
    device = matmuls.device
    sizes = squares.new_zeros(int(channels.max()) + 1).index_add_(0, channels, squares).sqrt_()
    sizes = (sizes / sizes.max()).clamp_(min=1 / WIDEST_RATIO).float()
    rows = max(256, SAMPLE_ELEMENTS // len(channels))
    x = (
        torch.cat([_spread(chunk(), ceil_div(rows, len(inputs))) for chunk in inputs])
        / squares.mean().sqrt().item()
    )
    modules = [module for matrix in site.readers if not matrix.exact for module in names.modules(matrix)]
    parts = [(module, part) for module in modules for part in module.parts(device)]
    parts = parts[:: ceil_div(len(parts), 16)]
    weights = torch.cat([_spread(module.read(part, device), rows // len(parts)) for module, part in parts])
    groups = scheme.groups(len(channels), device)

    def error(factors: Tensor) -> float:
        rounded = scheme.nearest(weights * factors[channels]).weights(groups).div_(factors[channels])
        return matmuls.multiply(x, rounded.sub_(weights), torch.bfloat16).square_().sum().item()

    centred = sizes / sizes.log().mean().exp()
    return min((centred**exponent for exponent in EXPONENTS), key=error)


def _spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: max(1, len(rows) // count)][:count].clone()


def fold(site: ScaleSite, factors: Tensor, names: Names, file: TensorFile) -> None:
    """Divides the producer's channels in the block's file, where it already stands."""
    factors, producer = factors.cpu(), site.producer

    def divide(name: str, at: range, by: Tensor, offset: float = 0.0) -> None:
        if name in file.entries:
            values = file.read(name).float()
            values[..., at.start : at.stop].add_(offset).div_(by).sub_(offset)
            file.write(name, values.clamp_(max=torch.finfo(file.entries[name].dtype).max))

    if isinstance(producer, Vector):
        module = names.module_of(producer.slices[0].tensor)
        whole = range(len(factors))
        offset = producer.adjust(torch.zeros(1)).item() if producer.adjust else 0.0
        divide(f"{module}.weight", whole, factors, offset)
        divide(f"{module}.bias", whole, factors)
    elif isinstance(producer, Outputs):
        first = -producer.first
        for part in dense_slices(producer.matrix):
            local = range(max(first, 0), min(first + len(part.outputs), len(factors)))
            # A row is rounded alike at any scale, so its codes stay.
            for role in ("scales", "bias") if local else ():
                rows = part.outputs[local.start - first : local.stop - first]
                divide(f"{names.module_of(part.tensor)}.{role}", rows, factors[local.start : local.stop])
            first += len(part.outputs)
    else:
        file.write(producer, factors)
    for router in (module for matrix in site.readers if matrix.exact for module in names.modules(matrix)):
        divide(f"{router.name}.weight", range(len(factors)), factors.reciprocal())
