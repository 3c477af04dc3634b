"""Every family as a tiny seeded model in awkward shapes: 5 or 10 heads, odd widths and short windows."""

import json

import torch
import transformers

from tiny_models import COMMON, save

BASE = COMMON | {
    "hidden_size": 60,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **values}}


YARN = rope("yarn", factor=8.0, original_max_position_embeddings=32)
LONGROPE = rope("longrope", short_factor=[1.0, 1.1, 1.3], long_factor=[1.5, 3.0, 9.0])
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
LATENT = {"kv_lora_rank": 22, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 9}
DEEPSEEK = LATENT | {"num_key_value_heads": 10, "moe_intermediate_size": 13, "first_k_dense_replace": 1}
GROUPED = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
OPT = {"ffn_dim": 67}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 10,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 9,
}
QWEN3_5 = DELTA | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "moe_intermediate_size": 11}
GEMMA4 = {
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 9,
    "hidden_size_per_layer_input": 7,
    "vocab_size_per_layer_input": COMMON["vocab_size"],
    "layer_types": ["sliding_attention", "full_attention"],
}
# Each is a `model_type` and what differs from `BASE`.
OURS = {
    "llama-yarn": ("llama", YARN),
    "llama-yarn-tuned": (
        "llama",
        rope("yarn", factor=4.0, beta_fast=8, beta_slow=2, mscale=0.7, mscale_all_dim=1.2, truncate=False),
    ),
    "llama-dynamic": ("llama", rope("dynamic", factor=3.0) | {"max_position_embeddings": 32}),
    "mistral": ("mistral", {"sliding_window": 21, "head_dim": 8}),
    "qwen2": ("qwen2", QWEN_WINDOW | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 14, "attention_bias": True}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 33}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 25, "num_experts_per_tok": 4, "moe_intermediate_size": 11, "mlp_only_layers": [0]},
    ),
    "qwen3_moe-normed": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 11, "norm_topk_prob": True},
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 12,
            "sliding_window": 9,
            "query_pre_attn_scalar": 20,
            "final_logit_softcapping": 3.0,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
            },
        },
    ),
    "phi3-partial": ("phi3", rope("default", partial_rotary_factor=0.67) | {"sliding_window": 30}),
    "phi3-long": ("phi3", LONGROPE | {"original_max_position_embeddings": 32}),
    "phi3-short": ("phi3", LONGROPE | {"original_max_position_embeddings": 128}),
    "opt": ("opt", OPT),
    "opt-projected": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 23}),
    "opt-bare": ("opt", OPT | {"enable_bias": False, "layer_norm_elementwise_affine": False}),
    "falcon-new": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-new-one-norm": (
        "falcon",
        {"new_decoder_architecture": True, "num_kv_heads": 5, "num_ln_in_parallel_attn": 1},
    ),
    "falcon-multi-query": ("falcon", {"ffn_hidden_size": 67}),
    "falcon-alibi": ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True, "alibi": True}),
    "deepseek_v2": (
        "deepseek_v2",
        DEEPSEEK
        | GROUPED
        | {"q_lora_rank": 17, "topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}
        | rope("yarn", factor=8.0, original_max_position_embeddings=32, mscale=1.0, mscale_all_dim=1.0),
    ),
    "deepseek_v2-lite": (
        "deepseek_v2",
        DEEPSEEK | {"q_lora_rank": None, "n_routed_experts": 24, "num_experts_per_tok": 5},
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | GROUPED | YARN | {"q_lora_rank": 17}),
    "deepseek_v3-halves": (
        "deepseek_v3",
        DEEPSEEK | GROUPED | {"q_lora_rank": 17, "rope_interleave": False, "attention_bias": True},
    ),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN3_5
        | EXPERTS
        | {
            "num_experts_per_tok": 2,
            "shared_expert_intermediate_size": 13,
            "linear_value_head_dim": 67,
            "linear_conv_kernel_dim": 3,
        },
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "layer_types": GEMMA4["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 3.0,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | EXPERTS
        | {
            "enable_moe_block": True,
            "top_k_experts": 2,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        },
    ),
    "gemma4-unified": (
        "gemma4_unified_text",
        {key: each for key, each in GEMMA4.items() if "per_layer" not in key},
    ),
    "gpt_oss": (
        "gpt_oss",
        YARN
        | {
            "head_dim": 8,
            "sliding_window": 11,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.1,
        },
    ),
    "glm4_moe": (
        "glm4_moe",
        GROUPED
        | {
            "head_dim": 12,
            "moe_intermediate_size": 13,
            "attention_bias": True,
            "use_qk_norm": True,
            "routed_scaling_factor": 2.5,
        },
    ),
}
HYBRID = ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma4-experts", "gpt_oss", "glm4_moe"]
ON_TRANSFORMERS = {
    "olmo2": ("olmo2", {}),
    "starcoder2": ("starcoder2", {"sliding_window": 13}),
    "gemma2": ("gemma2", {"head_dim": 8, "sliding_window": 11, "attn_logit_softcapping": 0.7}),
    "granite": ("granite", {"logits_scaling": 3.0, "embedding_multiplier": 2.0}),
    "gpt_neox": ("gpt_neox", rope("default", partial_rotary_factor=0.67)),
    "olmoe": ("olmoe", {"num_experts": 5, "num_experts_per_tok": 2}),
}


def make(name, folder, dtype=torch.float32, **changes):
    family, own = (OURS | ON_TRANSFORMERS)[name]
    values = json.loads(json.dumps(BASE | own | changes))
    if family in ("falcon", "opt"):
        del values["num_key_value_heads"]
    return save(transformers.AutoConfig.for_model(family, **values), folder, dtype, "1GB")


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 60}
# By `model_type`: the text model, and the vision tower's settings.
MULTIMODAL = {
    "qwen3_5": ("qwen3_5", QWEN_VISION),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN_VISION),
    "gemma4": ("gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "qwen2_5_vl": ("qwen2", QWEN_VISION | {"fullatt_block_indexes": [0]}),
    "qwen3_vl": ("qwen3", QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_vl_moe": ("qwen3_moe-normed", QWEN_VISION | {"deepstack_visual_indexes": []}),
    "glm4v_moe": ("glm4_moe", QWEN_VISION),
    "gemma3": ("gemma3", VISION | {"image_size": 32}),
    "mistral3": ("mistral", VISION | {"model_type": "pixtral", "head_dim": 8}),
    "idefics3": ("llama-yarn", VISION | {"image_size": 32}),
    "llava": ("llama-yarn", VISION | {"model_type": "clip_vision_model"}),
}


def make_multimodal(name, folder):
    text, vision = MULTIMODAL[name]
    family, own = OURS[text]
    if name.endswith(("_vl", "_vl_moe", "v_moe")):
        family, share = f"{name}_text", 0.5 if name == "glm4v_moe" else 1.0
        own = (
            own
            | {"use_qk_norm": False}
            | rope("default", mrope_section=[1, 1, 1], partial_rotary_factor=share)
        )
    # Gemma 3's wrapper leaves the cap out.
    own = own | {"final_logit_softcapping": None} if name == "gemma3" else own
    values = json.loads(
        json.dumps({"text_config": BASE | own | {"model_type": family}, "vision_config": vision})
    )
    config = transformers.AutoConfig.for_model(name, **values)
    return save(config, folder, torch.float32, "1GB", transformers.AutoModelForImageTextToText)


def rewrite_as_version_4(folder):
    """transformers 4 kept theta at the top, the scaling apart from it, and no `layer_types`."""
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"].startswith(("qwen3_5", "gemma4")):
        return rewrite_as_first_released(folder, config)
    config["torch_dtype"] = config.pop("dtype")
    parameters = config.pop("rope_parameters", None) or {"rope_type": "default"}
    if near := parameters.get("sliding_attention"):
        config |= {"rope_local_base_freq": near["rope_theta"], "sliding_window_pattern": 2}
        parameters = parameters["full_attention"]
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in parameters:
            config[key] = parameters.pop(key)
    kind = parameters.pop("rope_type")
    config["rope_scaling"] = (
        None if kind == "default" else parameters | {"type": kind.replace("longrope", "su")}
    )
    config.pop("layer_types", None)
    if config["model_type"] == "falcon":
        new = config.pop("new_decoder_architecture")
        config["model_type"] = "RefinedWeb" if new else "RefinedWebModel"
        config["n_head"], config["n_layer"] = (
            config.pop("num_attention_heads"),
            config.pop("num_hidden_layers"),
        )
        config["n_head_kv"] = config.pop("num_kv_heads")
    (folder / "config.json").write_text(json.dumps(config))


def rewrite_as_first_released(folder, config):
    if full := next(iter(config.pop("per_layer_config", {}).values()), None):
        config["global_head_dim"] = full["head_dim"]
        config["num_global_key_value_heads"] = full.get("num_key_value_heads")
    else:
        config |= {"layer_types": None, "full_attention_interval": 2}
    (folder / "config.json").write_text(json.dumps(config))
