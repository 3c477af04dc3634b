"""Tells from their names alone which GGUF files belong together, and what each set is called."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from shardline.problems import Problem

SUFFIX = ".gguf"
SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
MAX_PARTS = 1024
# A quantization's name, such as `Q4_K_M`, `UD-IQ2_XXS` or `BF16`, as a whole word.
TAG = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])",
    re.IGNORECASE,
)
# These are a vision tower, a draft head, and what macOS leaves beside a copied file.
NOT_A_MODEL = re.compile(r"mmproj|^mtp-|^\._", re.IGNORECASE)


@dataclass(frozen=True)
class Variant:
    """One quantization of a model: a file, or all the parts of a split one."""

    # What follows the colon in `REPO:QUANT`. It is the first file's name where a tag would be ambiguous.
    name: str
    files: tuple[str, ...]


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def parts_of(name: str) -> tuple[str, ...]:
    """Gives the names of all the files in the split set that this one belongs to."""
    split = SPLIT.search(name)
    if not split or not 1 <= int(split[1]) <= int(split[2]) <= MAX_PARTS:
        return (name,)
    before, after = name[: split.start(1)], name[split.end(1) :]
    return tuple(f"{before}{number:05}{after}" for number in range(1, int(split[2]) + 1))


def variants_among(names: Iterable[str]) -> list[Variant]:
    by_stem: dict[str, tuple[str, ...]] = {}
    for name in sorted(filter(is_gguf_name, names)):
        if _is_model(PurePosixPath(name).name):
            # Where the same file is there both whole and split, the whole one sorts last, and wins.
            by_stem[SPLIT.sub("", name)] = parts_of(name)
    tags = Counter(map(_tag, by_stem))
    return [
        Variant(tag if (tag := _tag(stem)) and tags[tag] == 1 else files[0], files)
        for stem, files in by_stem.items()
    ]


def select(variants: Sequence[Variant], quant: str, owner: str) -> Variant:
    """Gives the variant that `quant` names, by tag or by file. Without `quant`, there must be only one."""

    def is_named(variant: Variant) -> bool:
        spellings = (_tag(variant.files[0]), *variant.files, *(PurePosixPath(f).name for f in variant.files))
        return quant.lower() in map(str.lower, spellings)

    found = list(filter(is_named, variants)) if quant else list(variants)
    if len(found) == 1:
        return found[0]
    if not variants:
        message = f"`{owner}` has no GGUF file, so `:{quant}` cannot choose one"
        raise Problem("file", quant, message, f"Leave `:{quant}` out")
    listed = ", ".join(f"`{variant.name}`" for variant in found or variants)
    if found:
        what = f"that `{quant}` could mean" if quant else "to choose from"
        message = f"`{owner}` has {len(found)} GGUF variants {what}: {listed}"
    else:
        message = f"`{owner}` has no GGUF variant `{quant}`, only {listed}"
    hint = f"Name one, as in `{owner}:{(found or variants)[0].name}`"
    raise Problem("file", quant or owner, message, hint)


def _is_model(file_name: str) -> bool:
    # With a tag, it is a model that was quantized with an importance matrix, and not the matrix itself.
    is_importance_matrix = "imatrix" in file_name.lower() and not _tag(file_name)
    return not is_importance_matrix and not NOT_A_MODEL.search(file_name)


def _tag(name: str) -> str:
    tags = TAG.findall(SPLIT.sub("", name))
    return tags[-1].upper() if tags else ""
