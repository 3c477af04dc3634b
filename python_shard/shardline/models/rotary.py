"""RoPE's frequencies and their scalings, from a config as transformers 4 or 5 writes it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from loguru import logger
from torch import Tensor

from shardline.graph.attributes import Rotary, RotaryLimit, Temperature
from shardline.models.config import Config
from shardline.problems import Problem
from shardline.weights.sources.gguf.config import FREQUENCY_DIVISORS

# This marks the section that `--rope-scaling` writes, whose `dynamic` is fixed for the longest request.
FROM_FLAG = "from_flag"


@dataclass(frozen=True)
class Unscaled:
    config: Config
    section: Config
    width: int
    theta: float
    context: int

    def periods(self, stretch: float = 1.0) -> Tensor:
        """Gives each pair's positions per radian."""
        periods: Tensor = (self.theta * stretch) ** (torch.arange(0, self.width, 2).float() / self.width)
        if FREQUENCY_DIVISORS in self.section.values:
            # This is all that a GGUF file keeps of Llama 3's scaling.
            return periods * torch.tensor(self.section.numbers(FREQUENCY_DIVISORS, self.width // 2))
        return periods

    def frequencies(self, stretch: float = 1.0) -> Tensor:
        return self.periods(stretch).reciprocal()

    def trained_context(self) -> int:
        key = "original_max_position_embeddings"
        return self.config.count(key, self.section.count(key, self.context))

    def factor(self) -> float:
        return self.section.number("factor", self.context / self.trained_context())


def rotary_section(config: Config) -> Config:
    """As in transformers, `rope_scaling` replaces the whole of `rope_parameters`."""
    return config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")


def rescaled(config: Config, kind: str, factor: float) -> dict[str, Any]:
    """Gives the config's values, with this scaling in place of its own. Windowed layers keep theirs."""

    def replaced(section: Config) -> dict[str, Any]:
        kept = {key: section.values.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        if section.values.get("rope_type") != "proportional":
            return kept | {"rope_type": kind, "factor": factor, FROM_FLAG: True}
        if kind != "linear":
            message = f"`--rope-scaling {kind}` cannot apply to this model's proportional rotary positions"
            raise Problem("arguments", "--rope-scaling", message, "Use `--rope-scaling linear`")
        return {**section.values, "factor": factor}

    by_kind = config.section("rope_parameters")
    if "full_attention" in by_kind.values:
        full = replaced(by_kind.section("full_attention"))
        parameters = {**by_kind.values, "full_attention": full}
        return {**config.values, "rope_parameters": parameters, "rope_scaling": None}
    return {**config.values, "rope_scaling": replaced(rotary_section(config))}


def read_rotary(
    config: Config, head_dim: int, section: Config | None = None, may_be_partial: bool = False
) -> Rotary:
    """`may_be_partial` says whether the family reads `partial_rotary_factor`."""
    section = section or rotary_section(config)
    theta = section.number("rope_theta", config.number("rope_theta", 10_000.0))
    share = section.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    for layer_type in {"full_attention", "sliding_attention"}.intersection(section.values):
        section.refuse(layer_type, "left out: this family has no rotary settings by layer type here")
    _warn_if_replaced(config, theta)
    if section.values.get("rope_type") == "proportional":
        # The whole head has its frequencies, and the slower of them are zero.
        turns = torch.arange(head_dim // 2) < int(share * head_dim // 2)
        return _fixed(
            Unscaled(config, section, head_dim // 2 * 2, theta, 1).frequencies()
            * turns
            / section.number("factor", 1.0)
        )
    scale = section.choice("rope_type" if "rope_type" in section.values else "type", "default", SCALINGS)
    if share != 1 and not may_be_partial:
        # transformers passes over the key in these families, and fails if it comes with a scaling.
        if scale is not _unscaled:
            owner = section if section.values.get("partial_rotary_factor") else config
            owner.refuse("partial_rotary_factor", "1: this family rotates whole heads")
        share = 1.0
    width = int(head_dim * share)
    if width % 2 or not 0 < width <= head_dim:
        if not config.problems:
            key = "head_dim" if share == 1 else "partial_rotary_factor"
            config.refuse(
                key, f"such that pairs can be rotated, which {width} of {head_dim} dimensions cannot"
            )
        width = 2
    return scale(Unscaled(config, section, width, theta, config.count("max_position_embeddings", 2048)))


def read_temperature(config: Config) -> Temperature | None:
    """Mistral keeps Llama 4's factor for queries among its rotary settings."""
    section = rotary_section(config)
    growth = section.optional_number("llama_4_scaling_beta")
    return Temperature(growth, section.count("original_max_position_embeddings")) if growth else None


def refuse_limit(config: Config, rotary: Rotary) -> None:
    """A pooled entry is rotated for an earlier position, which a table of the step's own rows lacks."""
    if rotary.limit:
        config.refuse("rope_parameters", "a scaling that does not depend on the length, in this family")


def refuse_two_limits(config: Config, rotaries: Iterable[Rotary]) -> None:
    """The scheduler follows one limit."""
    if len({rotary.limit for rotary in rotaries} - {None}) > 1:
        config.refuse("rope_parameters", "such that the layer types' scalings change at the same length")


def is_scaled(section: Config) -> bool:
    return section.values.get("rope_type", section.values.get("type")) not in (None, "default")


def _warn_if_replaced(config: Config, theta: float) -> None:
    stated = config.section("rope_parameters").values.get("rope_theta")
    if config.values.get("rope_scaling") and stated not in (None, theta):
        logger.warning(
            f"`rope_scaling` replaces `rope_parameters` in `{config.file}`, as in transformers, so "
            f"`rope_theta` is {theta:g} and not {stated}. Merge the two if that is not meant"
        )


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _fixed(frequencies: Tensor, magnitude: float = 1.0) -> Rotary:
    return Rotary(lambda _: frequencies, magnitude)


def _unscaled(base: Unscaled) -> Rotary:
    return _fixed(base.frequencies())


def _blend(base: Unscaled, factor: float, kept: Tensor) -> Tensor:
    return (1 - kept) * base.frequencies() / factor + kept * base.frequencies()


def _dynamic(base: Unscaled) -> Rotary:
    factor = base.section.number("factor")
    power = base.width / max(1, base.width - 2)
    unscaled = base.frequencies()

    def frequencies(length: int) -> Tensor:
        if length <= base.context:
            return unscaled
        return base.frequencies((factor * (length / base.context - 1) + 1) ** power)

    limit = None if base.section.values.get(FROM_FLAG) else RotaryLimit(base.context, recomputes=False)
    return Rotary(frequencies, limit=limit)


def _llama3(base: Unscaled) -> Rotary:
    """Slows what turns few times within the trained context, keeps what turns often, and blends between."""
    turns = base.trained_context() * base.frequencies() / (2 * math.pi)
    few = base.section.number("low_freq_factor")
    often = base.section.number("high_freq_factor")
    kept = ((turns - few) / max(often - few, 1e-9)).clamp(0, 1)
    return _fixed(_blend(base, base.section.number("factor"), kept))


def _yarn(base: Unscaled) -> Rotary:
    """Works as llama3, but the blend is linear in the pair's number."""
    section, factor = base.section, base.factor()

    def pair_that_turns(times: float) -> float:
        return (
            base.width / 2 * math.log(base.trained_context() / (2 * math.pi * times), max(base.theta, 1.001))
        )

    first = pair_that_turns(section.number("beta_fast", 32))
    last = pair_that_turns(section.number("beta_slow", 1))
    if section.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, base.width - 1)
    kept = 1 - ((torch.arange(base.width // 2) - first) / (last - first or 0.001)).clamp(0, 1)
    rotated = section.optional_number("mscale")
    whole = section.optional_number("mscale_all_dim")
    usual = (
        yarn_magnitude(factor, rotated) / yarn_magnitude(factor, whole)
        if rotated and whole
        else yarn_magnitude(factor)
    )
    return _fixed(_blend(base, factor, kept), section.number("attention_factor", usual))


def _longrope(base: Unscaled) -> Rotary:
    trained = base.trained_context()
    short, long = (
        1.0 / (torch.tensor(base.section.numbers(key, base.width // 2)) * base.periods())
        for key in ("short_factor", "long_factor")
    )
    usual = math.sqrt(1 + math.log(max(base.factor(), 1), max(trained, 2)))
    magnitude = base.section.number("attention_factor", usual)
    limit = RotaryLimit(trained, recomputes=True)
    return Rotary(lambda length: long if length > trained else short, magnitude, limit=limit)


SCALINGS: dict[str, Callable[[Unscaled], Rotary]] = {
    "default": _unscaled,
    # An image's three axes all have a text token's one position.
    "mrope": _unscaled,
    "linear": lambda base: _fixed(base.frequencies() / base.section.number("factor")),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
