"""What a checkpoint's JSON files say about its quantization, in whichever of them it is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loguru import logger

from shardline import pinned
from shardline.problems import Problem, Problems, read_json
from shardline.weights.sources.files import SIDE_FILES

HINT = "Serve the original model with `--quantize int8` or `int4`, or an export in GPTQ, AWQ or FP8"
SYNONYMS = {
    "w_bit": "bits",
    "q_group_size": "group_size",
    "format": "checkpoint_format",
    "method": "quant_method",
}
# AutoRound packs as GPTQ does, and under these names stores zero points as GPTQ's v2 does.
PLAIN_ZEROS = ("auto_round", "auto_round:gptqmodel")
# For each method, these values of its settings name a layout that we read.
SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {
        "checkpoint_format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32",),
        "bits": (2, 3, 4, 8),
        "is_marlin_format": (False,),
        "rotation": (),
        "adapter": (),
    },
    "awq": {"version": ("gemm", "gemv"), "checkpoint_format": ("gemm", "gemv"), "bits": (4,)},
    "compressed-tensors": {
        "checkpoint_format": (
            *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
            *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense"),
        ),
        "transform_config": (),
    },
    "auto-round": {
        "packing_format": (
            *PLAIN_ZEROS,
            "auto_round:auto_gptq",
            "auto_round:auto_awq",
            "auto_round:llm_compressor",
        ),
    },
    "fp8": {"fmt": ("e4m3", "float8_e4m3fn"), "weight_scale_semantics": ()},
    "fbgemm_fp8": {},
    "mxfp8": {},
    "mxfp4": {},
    "modelopt": {
        "quant_algo": ("fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4", "mixed_precision")
    },
    "bitsandbytes": {"bnb_4bit_quant_type": ("nf4", "fp4")},
}


@dataclass
class QuantizationConfig:
    method: str = ""
    bits: int | None = None
    group_sizes: Sequence[int] = ()
    # This says whether compressed-tensors must have stored zero points.
    asymmetric: bool = False
    act_order: bool | None = None
    # GPTQ's v2 stores its zero points as they are, and v1 less one.
    plain_zeros: bool = False
    # This says whether modules may differ from `bits` and `group_sizes`.
    varies: bool = False
    packs_weights: bool = False
    # These are all that the files state, for a plan that has no tensors to go by.
    settings: dict[str, Any] = field(default_factory=dict)
    _told: set[str] = field(default_factory=set)

    def contradict(self, key: str, stated: object, found: str) -> None:
        if key not in self._told:
            self._told.add(key)
            logger.warning(
                f"The checkpoint's settings give `{key}` as {stated}, but {found}. The tensors win"
            )

    def compare(self, module: str, bits: int, group_size: int, inputs: int) -> None:
        if self.varies:
            return
        if self.bits not in (None, bits):
            self.contradict("bits", self.bits, f"`{module}` has {bits}")
        if self.group_sizes and group_size not in (min(size, inputs) for size in self.group_sizes):
            self.contradict("group_size", self.group_sizes[0], f"`{module}` has groups of {group_size}")


def read_quantization_config(
    config: dict[str, Any], folders: Sequence[Path], problems: Problems
) -> QuantizationConfig:
    """Raises if the layout is one that cannot be served."""
    settings: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for file, stated in _statements(config, folders, problems):
        for key, value in stated.items():
            usual_key = SYNONYMS.get(key, key)
            value = value.lower() if isinstance(value, str) else value
            if value in (None, {}, []) or (usual_key != key and usual_key in stated):
                continue
            if settings.setdefault(usual_key, value) != value and usual_key == "checkpoint_format":
                message = f"{origins[usual_key]} is {settings[usual_key]}, but `{key}` in `{file}` is {value}"
                problems.add(
                    Problem("config", key, message, "The tensors cannot tell: correct the wrong one")
                )
            origins.setdefault(usual_key, f"`{key}` in `{file}`")
    if not settings:
        return QuantizationConfig()
    method = settings.get("quant_method") or _infer_method(settings)
    if method in ("auto-round", "auto_round", "intel/auto-round"):
        # Its first versions named the packing otherwise.
        method = "auto-round"
        settings.setdefault("packing_format", settings.get("backend", "auto_round:auto_gptq"))

    def refuse(key: str, value: object, origin: str = "") -> Problem:
        origin = origin or origins.get(key, "`quantization_config` in `config.json`")
        return Problem("config", key, f"{origin} is {str(value)[:80]}, a layout that cannot be served", HINT)

    settings.setdefault("expert_dtype", config.get("expert_dtype"))
    if not isinstance(method, str) or method not in SUPPORTED:
        raise refuse("quant_method", method)
    for key, values in SUPPORTED[method].items():
        if key in settings and settings[key] not in values:
            raise refuse(key, settings[key])
    schemes = [_section(group) for group in _section(settings.get("config_groups")).values()]
    for section in (*schemes, _section(settings.get("sparsity_config"))):
        if section.get("format") not in (None, *SUPPORTED["compressed-tensors"]["checkpoint_format"]):
            raise refuse("format", section["format"], "a `format` in `config.json`")
    return _quantization(method, settings, [_section(scheme.get("weights")) for scheme in schemes])


def _statements(
    config: dict[str, Any], folders: Sequence[Path], problems: Problems
) -> Iterator[tuple[str, dict[str, Any]]]:
    # As in transformers, a multimodal checkpoint's own settings win over its text model's.
    sections = (config, _section(config.get("text_config")))
    keys = ("quantization_config", "compression_config")
    yield "config.json", next((_section(each[key]) for each in sections for key in keys if each.get(key)), {})
    for path in dict.fromkeys(folder / name for folder in folders for name in SIDE_FILES):
        stated = {}
        with problems.collecting():
            stated = read_json(path, "config") if pinned.exists(path) else {}
        # ModelOpt's own file nests its settings.
        yield path.name, _section(stated.get("quantization")) or stated


def _infer_method(settings: dict[str, Any]) -> str:
    """Serves exports from before `quant_method` existed."""
    if "quant_algo" in settings:
        return "modelopt"
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "awq" if "zero_point" in settings or "version" in settings else "gptq"


def _section(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _quantization(method: str, settings: dict[str, Any], schemes: list[dict[str, Any]]) -> QuantizationConfig:
    by_module = _section(settings.get("dynamic")) | _section(settings.get("extra_config"))
    overrides = [_section(each) for each in by_module.values()]
    sizes = [each.get("group_size") for each in (settings, *overrides, *schemes)]
    for tile in (settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)):
        sizes += tile if isinstance(tile, list) else []
    return QuantizationConfig(
        method,
        settings.get("bits"),
        # -1 is one group for all inputs.
        [size if size > 0 else 2**31 for size in sizes if isinstance(size, int)],
        asymmetric=bool(schemes) and all(scheme.get("symmetric") is False for scheme in schemes),
        act_order=any(each.get("desc_act") for each in overrides) or settings.get("desc_act"),
        plain_zeros=settings.get("checkpoint_format") == "gptq_v2"
        or settings.get("packing_format") in PLAIN_ZEROS,
        varies=bool(overrides or settings.get("dynamic_bits")),
        packs_weights=str(settings.get("checkpoint_format")).endswith("pack-quantized"),
        settings=settings,
    )
