"""The table of model families, by the `model_type` in `config.json`."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

from shardline.models.config import Config
from shardline.models.decoder import Decoder
from shardline.models.families import (
    bert,
    bloom,
    deepseek,
    deepseek_v4,
    deepseek_v32,
    falcon,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite_hybrid,
    lfm2,
    llama,
    llama4,
    minimax_m2,
    mistral,
    mistral4,
    muse_glimmer,
    nemotron_h,
    opt,
    phi3,
    qwen,
    qwen3_5,
    qwen4,
)
from shardline.weights.checkpoint import Checkpoint

FAMILIES: dict[str, Callable[[Config, Checkpoint], Decoder]] = {
    "llama": llama.build,
    "mistral": mistral.build,
    "mixtral": mistral.build_mixtral,
    "qwen2": qwen.build_qwen2,
    "qwen3": qwen.build_qwen3,
    "qwen3_moe": qwen.build_qwen3_moe,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_5_moe_text": qwen3_5.build_moe,
    **dict.fromkeys(["qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"], qwen.build_qwen2_vl),
    "qwen3_vl_text": qwen.build_qwen3_vl,
    "qwen3_vl_moe_text": qwen.build_qwen3_vl_moe,
    "gemma3_text": gemma3.build,
    "gemma4_text": gemma4.build,
    "gemma4_unified_text": gemma4.build_unified,
    "gpt_oss": gpt_oss.build,
    "glm4_moe": glm4_moe.build,
    "glm4v_moe_text": glm4_moe.build_vision,
    "phi3": phi3.build,
    "gpt2": gpt2.build,
    "opt": opt.build,
    "falcon": falcon.build,
    "RefinedWeb": falcon.build,
    "RefinedWebModel": falcon.build,
    "deepseek_v2": deepseek.build_v2,
    "deepseek_v3": deepseek.build_v3,
    "kimi_k2": deepseek.build_v3,
    "deepseek_v32": deepseek_v32.build,
    "glm_moe_dsa": deepseek_v32.build_glm,
    "deepseek_v4": deepseek_v4.build,
    "glm4_moe_lite": glm4_moe.build_lite,
    "qwen3_next": qwen3_5.build_next,
    "qwen4_text": qwen4.build,
    **dict.fromkeys(["qwen4_exp_text", "qwen4_moe_text"], qwen4.build_moe),
    "ministral3": mistral4.build_ministral3,
    "mistral4": mistral4.build,
    "minimax_m2": minimax_m2.build,
    "muse_glimmer_text": muse_glimmer.build,
    "llama4_text": llama4.build,
    "bloom": bloom.build,
    "nemotron_h": nemotron_h.build,
    "granitemoehybrid": granite_hybrid.build,
    "lfm2": lfm2.build,
    "lfm2_moe": lfm2.build_moe,
}
# These attend both ways, and so embed or rerank.
ENCODERS: dict[str, Callable[[Config, Checkpoint], Decoder]] = {
    "bert": bert.build,
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], bert.build_roberta),
}
# A fine-tune or a successor may have a `model_type` of its own, and name its family's class.
FAMILIES_BY_CLASS = {
    f"{name.replace('_', '').removesuffix('text')}forcausallm": name for name in FAMILIES if name.islower()
} | {"gpt2lmheadmodel": "gpt2"}
# These families were published with their makers' own code, whose results our families reproduce. Their model
# cards, and so most command lines for them, have `--trust-remote-code`.
MAKERS_CLASSES = {
    "RefinedWeb": "modelling_RW.RWForCausalLM",
    "RefinedWebModel": "modelling_RW.RWForCausalLM",
    "falcon": "modeling_falcon.FalconForCausalLM",
    "phi3": "modeling_phi3.Phi3ForCausalLM",
    "deepseek_v2": "modeling_deepseek.DeepseekV2ForCausalLM",
    "deepseek_v3": "modeling_deepseek.DeepseekV3ForCausalLM",
    "kimi_k2": "modeling_deepseek.DeepseekV3ForCausalLM",
    "kimi_k25": "modeling_kimi_k25.KimiK25ForConditionalGeneration",
    "minimax_m2": "modeling_minimax_m2.MiniMaxM2ForCausalLM",
    "nemotron_h": "modeling_nemotron_h.NemotronHForCausalLM",
}
# These are the sizes of the 7B models, which LLaVA's `text_config` leaves out.
SEVEN_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 32_000}
OMITTED_SIZES = {
    "llama": SEVEN_B | {"intermediate_size": 11_008},
    "mistral": SEVEN_B | {"intermediate_size": 14_336},
}


def family_of(config: Mapping[str, object], default: str = "") -> str:
    """Gives the `model_type`, or the family that `architectures` names for one that is unknown."""
    stated, classes = str(config.get("model_type") or default), config.get("architectures")
    if stated in FAMILIES or not isinstance(classes, list) or _transformers_knows(stated):
        return stated
    named = (FAMILIES_BY_CLASS.get(str(name).replace("_", "").lower()) for name in classes)
    return next(filter(None, named), stated)


def _transformers_knows(model_type: str) -> bool:
    """There, such a type overrules the class. Importing transformers to ask would take seconds."""
    package = find_spec("transformers")
    folders = (package and package.submodule_search_locations) or ()
    name = model_type.replace("-", "_").removesuffix("_text")
    return name.isidentifier() and any(Path(folder, "models", name).is_dir() for folder in folders)
