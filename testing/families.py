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
INDEXED = {"index_n_heads": 16, "index_head_dim": 10, "index_topk": 12, "q_lora_rank": 17}
MISTRAL_YARN = {"factor": 8.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.4}
LFM2 = {"layer_types": ["conv", "full_attention"]}
NEMOTRON = {"head_dim": 8, "mamba_num_heads": 10, "mamba_head_dim": 7, "ssm_state_size": 9, "chunk_size": 16}
GRANITE = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 6,
    "mamba_d_state": 9,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 13,
    "attention_multiplier": 0.3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
QWEN4 = (
    QWEN3_5
    | rope("default", partial_rotary_factor=0.375, mrope_section=[1, 1, 1])
    | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 10, "indexer_budget": 12}
    | {"indexer_compress_ratio": 4, "hc_count": 3, "hc_lowrank": 7}
)
QWEN_EXPERTS = EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 13}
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
    "qwen3_next": ("qwen3_next", QWEN3_5 | QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "glm4_moe_lite": ("glm4_moe_lite", DEEPSEEK | GROUPED | {"q_lora_rank": 17}),
    "ministral3": ("ministral3", rope("yarn", **MISTRAL_YARN) | {"head_dim": 8}),
    "mistral4": (
        "mistral4",
        DEEPSEEK
        | GROUPED
        | {"q_lora_rank": 17}
        | rope("yarn", **MISTRAL_YARN, mscale=1.0, mscale_all_dim=1.0),
    ),
    "minimax_m2": (
        "minimax_m2",
        rope("default", partial_rotary_factor=0.5)
        | {"head_dim": 8, "num_local_experts": 5, "num_experts_per_tok": 2},
    ),
    "muse_glimmer": (
        "muse_glimmer_text",
        {"head_dim": 8, "sliding_window": 9, "final_logit_softcapping": 3.0},
    ),
    "llama4": (
        "llama4_text",
        {
            "head_dim": 8,
            "num_local_experts": 5,
            "intermediate_size_mlp": 29,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 19,
            "floor_scale": 11,
            "attn_scale": 0.5,
        },
    ),
    "bloom": ("bloom", {}),
    "bloom-normed-residual": ("bloom", {"apply_residual_connection_post_layernorm": True}),
    "nemotron_h": (
        "nemotron_h",
        NEMOTRON
        | GROUPED
        | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "n_groups": 2}
        | {"moe_intermediate_size": 11, "moe_shared_expert_intermediate_size": 13},
    ),
    "nemotron_h-latent": (
        "nemotron_h",
        NEMOTRON
        | {
            "layers_block_type": ["linear_attention", "moe"],
            "n_groups": 5,
            "use_bias": True,
            "mlp_bias": True,
        }
        | {"moe_intermediate_size": 11, "moe_shared_expert_intermediate_size": 13, "moe_latent_size": 21}
        | {"time_step_limit": [0.4, 1.5]},
    ),
    "granite_hybrid": ("granitemoehybrid", GRANITE | {"num_local_experts": 5}),
    "granite_hybrid-dense": (
        "granitemoehybrid",
        GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 3},
    ),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 7, "conv_bias": True}),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "num_experts_per_tok": 2}),
    "deepseek_v32": ("deepseek_v32", DEEPSEEK | GROUPED | YARN | INDEXED),
    "glm_moe_dsa": (
        "glm_moe_dsa",
        DEEPSEEK | GROUPED | INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    ),
    "deepseek_v4": (
        "deepseek_v4",
        INDEXED
        | YARN
        | {
            "num_hidden_layers": 3,
            "layer_types": [
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
            ],
            "mlp_layer_types": ["hash_moe", "moe", "moe"],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 20},
            "index_topk": 5,
            "num_key_value_heads": 1,
            "head_dim": 12,
            "partial_rotary_factor": 0.5,
            "sliding_window": 9,
            "o_groups": 2,
            "o_lora_rank": 7,
            "hc_mult": 3,
            "n_routed_experts": 5,
            "num_experts_per_tok": 3,
            "swiglu_limit": 1.1,
        },
    ),
    "qwen4": ("qwen4_text", QWEN4 | {"indexer_compress_ratio": 3}),
    "qwen4_moe": ("qwen4_moe_text", QWEN4 | QWEN_EXPERTS),
    "qwen4_exp": (
        "qwen4_exp_text",
        QWEN4
        | QWEN_EXPERTS
        | {"ple_layer_ids": [1], "ple_embed_dim": 20, "heads_per_ngram": 2, "ngram_vocab_size_base": 97}
        | {"split_ngram_parts": 4, "output_gate_type": "sigmoid", "eos_token_id": 110},
    ),
}
# Each of these output groups is half a head.
OURS["deepseek_v4-groups"] = ("deepseek_v4", OURS["deepseek_v4"][1] | {"o_groups": 20})
LATEST = list(OURS)[list(OURS).index("qwen3_next") :]
# These keep a kind of state or cache that no family before them in the table does.
NEW_STATES = ["nemotron_h", "lfm2", "llama4", "deepseek_v32", "deepseek_v4", "qwen4_exp"]
HYBRID = ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma4-experts", "gpt_oss", "glm4_moe"]
ON_TRANSFORMERS = {
    "olmo2-dynamic": ("olmo2", rope("dynamic", factor=3.0) | {"max_position_embeddings": 32}),
    "phimoe-long": (
        "phimoe",
        {"num_local_experts": 4}
        | rope(
            "longrope",
            short_factor=[1.0, 1.1, 1.3],
            long_factor=[1.5, 3.0, 9.0],
            original_max_position_embeddings=32,
            short_mscale=1.1,
            long_mscale=1.3,
        ),
    ),
    # These keep their own cache: for attention sinks, and for a state beside attention.
    "granite_swa": (
        "granite_swa",
        {"sliding_window": 13, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "bamba": (
        "bamba",
        {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 15, "mamba_d_state": 8},
    ),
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
    if family == "muse_glimmer_text":
        # transformers has this model only inside its wrapper.
        config = transformers.AutoConfig.for_model("muse_glimmer", text_config=values, **MUSE_VISION)
        return save(config, folder, dtype, "1GB", transformers.AutoModelForImageTextToText)
    return save(transformers.AutoConfig.for_model(family, **values), folder, dtype, "1GB")


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MUSE_VISION = {"vision_config": VISION, "out_hidden_size": 16, "projector_hidden_size": 16}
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
    if config["model_type"].startswith(("qwen4", "muse_glimmer", "deepseek_v4")):
        return None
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
    if config["model_type"] == "qwen3_next":
        config["full_attention_interval"] = 2
    if config["model_type"] == "nemotron_h":
        letters = {"linear_attention": "M", "moe": "E", "full_attention": "*", "mlp": "-"}
        config["hybrid_override_pattern"] = "".join(map(letters.get, config.pop("layers_block_type")))
    if not config["model_type"].startswith(("lfm2", "granite")):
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
