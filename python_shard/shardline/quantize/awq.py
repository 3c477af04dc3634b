"""AWQ: salient channels get larger weights, which quantize more finely. Their producer shrinks to match."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.calibration import Matmuls
from shardline.quantize.grid import Scheme
from shardline.quantize.layers import Names, dense_slices
from shardline.quantize.rtn import Nearest, mean_squares
from shardline.quantize.scale_sites import Outputs, ScaleSite
from shardline.quantize.spill import Kept
from shardline.quantize.tensor_file import TensorFile
from shardline.weights.handles import Vector

EXPONENTS = [step / 20 for step in range(13)]
# The search for an exponent looks at about so many weights and so many activations.
SAMPLE_ELEMENTS = 1 << 20
# This keeps scales within float16, and dead inputs from getting none.
MAX_SCALE_RATIO = 1e3
# Larger groups are clipped by each input's size alone, since their Hessians are large.
MAX_HESSIAN_SIZE = 256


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
        """Gives what each group's errors add to the outputs' squared error."""
        grouped = self.scheme.grouped
        if self.scheme.size(len(squares)) > MAX_HESSIAN_SIZE:
            importance = grouped((squares / divisors.square()).float()[None])
            return lambda errors: errors.square_().mul_(importance).sum(2)
        parts = (grouped(chunk() / divisors).transpose(0, 1) for chunk in inputs)
        hessians = reduce(torch.add, (x.mT @ x for x in parts))
        return lambda errors: (errors.transpose(0, 1) @ hessians).transpose(0, 1).mul_(errors).sum(2)


def search_factors(
    site: ScaleSite, inputs: Sequence[Kept], scheme: Scheme, names: Names, matmuls: Matmuls
) -> Tensor:
    """Gives each of the producer's channels its size, raised to the power that leaves the minimum error."""
    squares = mean_squares(inputs)
    channels = site.channels.to(matmuls.device)
    device = matmuls.device
    sizes = squares.new_zeros(int(channels.max()) + 1).index_add_(0, channels, squares).sqrt_()
    sizes = (sizes / sizes.max()).clamp_(min=1 / MAX_SCALE_RATIO).float()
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
        dequantized = scheme.nearest(weights * factors[channels]).weights(groups).div_(factors[channels])
        return matmuls.multiply(x, dequantized.sub_(weights), torch.bfloat16).square_().sum().item()

    centred = sizes / sizes.log().mean().exp()
    return min((centred**exponent for exponent in EXPONENTS), key=error)


def _spread(rows: Tensor, count: int) -> Tensor:
    return rows[:: max(1, len(rows) // count)][:count].clone()


def fold(site: ScaleSite, factors: Tensor, names: Names, file: TensorFile) -> None:
    """Divides the producer's channels in the layer's file, where it already stands."""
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
        for piece in dense_slices(producer.matrix):
            overlap = range(max(first, 0), min(first + len(piece.outputs), len(factors)))
            # A row is quantized alike at any scale, so its codes stay.
            if overlap:
                rows = piece.outputs[overlap.start - first : overlap.stop - first]
                by = factors[overlap.start : overlap.stop]
                for role in ("scales", "bias"):
                    divide(f"{names.module_of(piece.tensor)}.{role}", rows, by)
            first += len(piece.outputs)
    else:
        file.write(producer, factors)
    for router in (module for matrix in site.readers if matrix.exact for module in names.modules(matrix)):
        divide(f"{router.name}.weight", range(len(factors)), factors.reciprocal())
