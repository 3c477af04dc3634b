"""GPTQ: each input's quantization error is made up for by the inputs that are quantized after it.

With the Hessian `XᵀX` of the inputs factored as `L Lᵀ` (Cholesky), the error of the outputs is `|E L|²` for
weight errors `E`. Going from the last input to the first, input `k` should therefore be quantized from
`w[k] + Σ E[j] L[j, k] / L[k, k]` over `j > k`. That is GPTQ's update, with one factorization and no
inverse. `L` is kept as panels of columns, which can spill.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from shardline.backends.calibration import Matmuls
from shardline.quantize.grid import QuantizedRows, Scheme
from shardline.quantize.rtn import Nearest, Uncalibrated, mean_squares
from shardline.quantize.spill import Kept, Spill

USUAL_DAMPING = 0.01
MIN_RAISED_DAMPING, MAX_DAMPING = 1e-3, 1.0
# A pivot this far below its diagonal entry is float32's noise.
MIN_PIVOT = 1e-5


def panel_width(inputs: int) -> int:
    return 256 if inputs <= 4096 else 512


@dataclass(frozen=True)
class Panel:
    """Some columns of `L`, each divided by its diagonal entry, and transposed."""

    columns: slice
    square: Kept
    # These are the rows below the square, prepared for a matmul.
    below: Kept | None


class Gptq(Nearest):
    def __init__(
        self,
        scheme: Scheme,
        inputs: Sequence[Kept],
        act_order: bool,
        damping: float,
        matmuls: Matmuls,
        spill: Spill,
    ) -> None:
        squares = mean_squares(inputs)
        super().__init__(scheme, len(squares), matmuls.device)
        self._matmuls, self._spill = matmuls, spill
        # The most salient channels come last, and so are quantized first, with or without act-order.
        self._order = squares.argsort(stable=True)
        self._grouping = self._order.flip(0) if act_order else None
        if self._grouping is not None:
            self.groups = self.groups[self._grouping.argsort()]
        self._importance = (squares / squares.mean()).float() + damping
        self._panels, damping = self._factor_with_enough_damping(damping, inputs, squares.mean().item())
        self.facts = {"method": "gptq", "damping": damping}
        if dead := int((squares == 0).sum()):
            self.facts["dead_inputs"] = dead

    def quantize(self, weights: Tensor) -> QuantizedRows:
        grouping = slice(None) if self._grouping is None else self._grouping
        importance = self.scheme.grouped(self._importance[None, grouping])
        scales, zeros = self.scheme.fit(weights[:, grouping], lambda e: e.square_().mul_(importance).sum(2))
        # Each column turns into its error once it is quantized.
        errors = weights.index_select(1, self._order)
        codes = torch.empty_like(weights, dtype=torch.uint8)
        for panel in reversed(self._panels):
            own = errors[:, panel.columns]
            targets = own.clone()
            if panel.below:
                later = errors[:, panel.columns.stop :]
                targets += self._matmuls.apply(later, panel.below(), torch.empty_like(targets))
            groups = self.groups[self._order[panel.columns]]
            transposed = [each.T.contiguous() for each in (targets, own, scales[:, groups], zeros[:, groups])]
            with _one_thread():
                codes[:, panel.columns] = self._quantize_panel(panel.square(), *transposed).T
            own.copy_(transposed[1].T)
        if not errors.isfinite().all():
            self.facts = {"method": "rtn", "fallback": "its corrections overflowed"}
            return QuantizedRows(self._nearest_codes(weights, scales, zeros), scales, zeros)
        return QuantizedRows(codes.index_select(1, self._order.argsort()), scales, zeros)

    def _nearest_codes(self, weights: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        steps = (weights / scales[:, self.groups]).round_()
        return steps.add_(zeros[:, self.groups]).clamp_(0, self.scheme.top).byte()

    def _quantize_panel(
        self, square: Tensor, targets: Tensor, errors: Tensor, scales: Tensor, zeros: Tensor
    ) -> Tensor:
        """Quantizes one panel's inputs, which are rows here, and returns their codes."""
        rows = list(zip(targets, errors, scales, -zeros, self.scheme.top - zeros, strict=True))
        for first, middle, end in _halves_backwards(0, len(rows)):
            if first < middle:
                targets[first:middle].addmm_(square[first:middle, middle:end], errors[middle:end])
            else:
                target, error, scale, minimum, maximum = rows[first]
                error.addcmul_(target.div_(scale).round_().clamp_(minimum, maximum), scale, value=-1)
        return targets.add_(zeros).byte()

    def _factor_with_enough_damping(
        self, damping: float, inputs: Sequence[Kept], mean_square: float
    ) -> tuple[list[Panel], float]:
        tokens, columns = 0, []
        for x in (chunk() for chunk in inputs):
            tokens += len(x)
            # The inputs become bfloat16 here, so that both operands of the Hessian's matmul are the same
            # numbers.
            columns.append(
                self._spill.keep(
                    (x * mean_square**-0.5).bfloat16().T.contiguous().index_select(0, self._order)
                )
            )
        while (panels := self._factor(columns, tokens, damping)) is None:
            if damping >= MAX_DAMPING:
                raise Uncalibrated("its inputs are ill-conditioned at any damping")
            damping = min(MAX_DAMPING, max(MIN_RAISED_DAMPING, 10 * damping))
        return panels, damping

    def _factor(self, columns: Sequence[Kept], tokens: int, damping: float) -> list[Panel] | None:
        inputs, width = len(self._order), panel_width(len(self._order))
        multiply, done = self._matmuls.multiply, list[Kept]()
        for first in range(0, inputs, width):
            panel = self._importance.new_zeros(inputs - first, min(width, inputs - first))
            for x in (chunk(first) for chunk in columns):
                panel += multiply(x.float(), x[:width], torch.bfloat16)
            diagonal = panel.div_(tokens).diagonal().add_(damping).clone()
            for rows in (earlier(first - index * width) for index, earlier in enumerate(done)):
                panel -= multiply(rows, rows[:width])
            square, failed = torch.linalg.cholesky_ex(panel[:width].double())
            if failed or not (square.diagonal().square() > MIN_PIVOT * diagonal).all():
                return None
            identity = torch.eye(len(square), dtype=square.dtype, device=square.device)
            panel = multiply(panel, torch.linalg.solve_triangular(square, identity, upper=False))
            panel[:width] = square
            done.append(self._spill.keep(panel))
        return [self._finish(done.pop(0)(), first) for first in range(0, inputs, width)]

    def _finish(self, panel: Tensor, first: int) -> Panel:
        width, keep = panel.shape[1], self._spill.keep
        unit = (panel / panel.diagonal()).T
        below = keep(self._matmuls.prepare(unit[:, width:])) if len(panel) > width else None
        return Panel(slice(first, first + width), keep(unit[:, :width]), below)


def _halves_backwards(first: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Visits the upper half, then its effect on the lower half, then the lower half.

    A single row is `(row, row, row + 1)`.
    """
    middle = (first + end) // 2
    if first < middle:
        yield from _halves_backwards(middle, end)
    yield first, middle, end
    if first < middle:
        yield from _halves_backwards(first, middle)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Speeds up small operations, each of which would wait longer for a second thread than it takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
