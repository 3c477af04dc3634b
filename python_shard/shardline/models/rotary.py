"""Rotary frequencies, from a config as transformers 4 or 5 writes it."""

import math

import torch

from shardline.models.config import Config
from shardline.ops.interface import Rotary


def read_rotary(config: Config, head_dim: int) -> Rotary:
    section = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    theta = section.number("rope_theta", config.number("rope_theta", 10_000.0))
    for place in (config, section):
        if place.number("partial_rotary_factor", 1.0) != 1:
            place.refuse("partial_rotary_factor", "1")
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    scale = section.choice("rope_type" if "rope_type" in section.values else "type", "default", SCALINGS)
    return Rotary(scale(frequencies, section))


def _unscaled(frequencies: torch.Tensor, section: Config) -> torch.Tensor:
    return frequencies


def _linear(frequencies: torch.Tensor, section: Config) -> torch.Tensor:
    return frequencies / section.number("factor")


def _llama3(frequencies: torch.Tensor, section: Config) -> torch.Tensor:
    """Slows what turns few times within the trained context, keeps what turns often, and blends between."""
    turns = section.count("original_max_position_embeddings") * frequencies / (2 * math.pi)
    few, often = section.number("low_freq_factor"), section.number("high_freq_factor")
    kept = ((turns - few) / (often - few)).clamp(0, 1)
    return (1 - kept) * _linear(frequencies, section) + kept * frequencies


SCALINGS = {"default": _unscaled, "linear": _linear, "llama3": _llama3}
