"""The size that a module will have, by the quantization config alone. Such a module is never read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from shardline.weights.formats.module import Module
from shardline.weights.formats.quantization_config import QuantizationConfig
from shardline.weights.quantized import CodeTile, CodeType, Coding, Quantized

# Each tool lists the modules that it left dense under one of these keys.
SPARING_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
)


@dataclass(eq=False)
class Imagined(Quantized):
    planned: Coding

    def coding(self) -> Coding:
        return self.planned

    def groups_in_a_run(self) -> int:
        return 4 if self.planned.fp4_group else 1

    def read(self, outputs: range, inputs: range, groups: range) -> CodeTile:
        raise NotImplementedError("an imagined module has no weights")


def open_module(module: Module) -> Imagined | None:
    """Gives `None` for a module that stays dense."""
    quantization = module.quantization
    if not quantization.method or any(_matches(module.name, each) for each in _spared(quantization.settings)):
        return None
    coding = _coding(quantization, is_expert=".experts." in module.name)
    tensor = module.find("weight", (module.outputs, module.inputs))
    usual_group = 64 if quantization.method == "bitsandbytes" and coding.bits == 4 else module.inputs
    size = coding.fp4_group or min(next(iter(quantization.group_sizes), usual_group), module.inputs)
    return Imagined(tensor, coding.bits, size, coding) if tensor else None


def _coding(quantization: QuantizationConfig, is_expert: bool) -> Coding:
    settings = quantization.settings
    groups = settings.get("config_groups")
    first = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    scheme = first["weights"] if isinstance(first, dict) and isinstance(first.get("weights"), dict) else {}
    keys = ("quant_algo", "checkpoint_format", "data_type")
    described = " ".join([quantization.method, *(str(settings.get(key)) for key in keys)]).replace("_", "")
    bits = scheme.get("num_bits") or quantization.bits or (8 if settings.get("load_in_8bit") else 4)
    if "nvfp" in described:
        return Coding(4, 0, CodeType.NVFP4)
    if "mxfp4" in described or (is_expert and settings.get("expert_dtype") == "fp4"):
        return Coding(4, 0, CodeType.MXFP4)
    if "fp8" in described or scheme.get("type") == "float":
        return Coding(8, 0, CodeType.FP8)
    # Narrower codes are planned as 4 bits, which they may need.
    return Coding(8 if bits == 8 else 4, None)


def _spared(settings: dict[str, Any]) -> Iterator[str]:
    for key in SPARING_KEYS:
        yield from map(str, settings[key]) if isinstance(settings.get(key), list) else ()
    if isinstance(dynamic := settings.get("dynamic"), dict):
        yield from (f"re:{pattern[2:]}" for pattern in dynamic if pattern.startswith("-:"))
    if isinstance(extra := settings.get("extra_config"), dict):
        yield from (name for name, own in extra.items() if isinstance(own, dict) and own.get("bits") == 16)


def _matches(name: str, pattern: str) -> bool:
    """A pattern is a regular expression, a glob, or whole parts of a name from its layer on."""
    if pattern.startswith("re:"):
        try:
            return bool(re.match(pattern[3:], name))
        except re.error:
            return False
    if pattern.startswith(("model.language_model.", "language_model.")):
        pattern = pattern[max(0, pattern.find("layers.")) :]
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
