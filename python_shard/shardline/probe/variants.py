"""Compares the GGUF variants of a repository or a folder, and takes the best that fits."""

import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

from loguru import logger

from shardline.problems import Problem, sendable, size_text
from shardline.proto import control_pb2 as control
from shardline.weights.sources.files import Files
from shardline.weights.sources.gguf.variants import Variant, select


class Needs(NamedTuple):
    # This is the least budget with which a variant starts without `--offload`.
    needed_bytes: int
    fits: bool


class Candidate(NamedTuple):
    """A variant whose headers have been read."""

    # This is equal for the variants of one model.
    model: object
    # Planning a large model takes far longer than reading its headers.
    plan: Callable[[], Needs]


def choose(
    files: Files, variants: Sequence[Variant], read: Callable[[Variant], Candidate], lists_all: bool
) -> tuple[Variant, list[control.Variant]]:
    """Gives the variant to serve, and what was learnt of those that were compared.

    `:QUANT` decides if it is given. Else the largest that fits wins, and if none does, the smallest, whose
    refusal says what would make it fit.
    """
    named = select(variants, files.quant, files.id) if files.quant or len(variants) == 1 else None
    if named and (not lists_all or len(variants) == 1):
        return named, []
    reports = {variant: control.Variant(name=sendable(variant.name)) for variant in variants}
    candidates = {}
    for variant, report in reports.items():
        report.files.extend(map(sendable, variant.files))
        try:
            report.file_bytes = sum(_size(files, name) for name in variant.files)
            candidates[variant] = read(variant)
        except Problem as problem:
            # A hub that fails says nothing of a variant. The cache alone may lack a part of one, though.
            if problem.kind == "download" and not named and problem.subject not in variant.files:
                raise
            report.problem = sendable(problem.message)
    if not named and len({candidate.model for candidate in candidates.values()}) > 1:
        listed = ", ".join(f"`{variant.files[0]}`" for variant in candidates)
        message = f"`{files.id}` holds GGUF files of different models: {listed}"
        raise Problem(
            "file", files.id, message, f"Name one, as in `{files.id}:{next(iter(candidates)).files[0]}`"
        )
    by_size = sorted(variants, key=lambda variant: -reports[variant].file_bytes)
    planned = []
    for variant in filter(candidates.__contains__, by_size):
        report = reports[variant]
        try:
            report.needed_bytes, report.fits = candidates.pop(variant).plan()
            planned.append(variant)
        except Problem as problem:
            report.problem = sendable(problem.message)
        if report.fits and not lists_all:
            break
    chosen = named or next((each for each in planned if reports[each].fits), (planned or by_size)[-1])
    reports[chosen].chosen = True
    if not named and planned:
        _log_choice(files, reports[chosen], [reports[each] for each in by_size[: by_size.index(chosen)]])
    return chosen, [reports[variant] for variant in by_size] if lists_all else []


def _size(files: Files, name: str) -> int:
    with files.open(name) as file:
        return file.seek(0, io.SEEK_END)


def _log_choice(files: Files, chosen: control.Variant, larger: list[control.Variant]) -> None:
    for report in larger:
        if report.HasField("problem"):
            logger.warning(f"Passing over `{report.name}`: {report.problem}")
    why = "the largest variant that fits" if chosen.fits else "the smallest variant, since none fits"
    logger.info(f"Taking `{files.id}:{chosen.name}` ({size_text(chosen.file_bytes)}), {why}")
