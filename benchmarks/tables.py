"""Figures as Markdown."""

import statistics
from collections.abc import Sequence


def spread(figures: Sequence[float]) -> str:
    digits = 1 if statistics.median(figures) < 100 else 0
    middle, low, high = (f"{pick(figures):,.{digits}f}" for pick in (statistics.median, min, max))
    return middle if len(figures) == 1 else f"{middle} ({low} to {high})"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))
