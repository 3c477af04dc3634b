"""The table of model families, by the `model_type` in `config.json`."""

from collections.abc import Callable

from shardline.models.config import Config
from shardline.models.decoder import Decoder
from shardline.models.families import (
    deepseek,
    falcon,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_oss,
    llama,
    mistral,
    opt,
    phi3,
    qwen,
    qwen3_5,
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
}
# These families were published with their makers' own code, whose results our families reproduce. Their model
# cards, and so most command lines for them, have `--trust-remote-code`.
MAKERS_CLASSES = {
    "RefinedWeb": "modelling_RW.RWForCausalLM",
    "RefinedWebModel": "modelling_RW.RWForCausalLM",
    "falcon": "modeling_falcon.FalconForCausalLM",
    "phi3": "modeling_phi3.Phi3ForCausalLM",
    "deepseek_v2": "modeling_deepseek.DeepseekV2ForCausalLM",
    "deepseek_v3": "modeling_deepseek.DeepseekV3ForCausalLM",
}
# These are the sizes of the 7B models, which LLaVA's `text_config` leaves out.
SEVEN_B = {"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, "vocab_size": 32_000}
OMITTED_SIZES = {
    "llama": SEVEN_B | {"intermediate_size": 11_008},
    "mistral": SEVEN_B | {"intermediate_size": 14_336},
}
