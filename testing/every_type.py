"""A tiny model of any type that transformers has: its default config, with the sizes shrunk."""

import copy
import json
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import families
from tiny_models import COMMON, edit_tensors

# These have a causal head in transformers, and are no decoder-only language models.
ENCODERS = """bert bert-generation big_bird camembert data2vec-text electra ernie megatron-bert reformer
rembert roberta roberta-prelayernorm roc_bert roformer xlm xlm-roberta xlm-roberta-xl xlnet xmod"""
HALVES_OF_ENCODER_DECODERS = """bart bigbird_pegasus blenderbot blenderbot-small marian mbart musicgen
musicgen_melody mvp pegasus plbart prophetnet trocr whisper"""
DRAFTERS = "gemma4_assistant gemma4_unified_assistant"
DECODERS = sorted(
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - f"{ENCODERS} {HALVES_OF_ENCODER_DECODERS} {DRAFTERS}".split()
)

LAYERS = 4
# Each size goes to the keys that match its pattern, if their default is a number.
SIZES = {
    "hidden_size|n_embd|d_model|embed_dim|word_embed_proj_dim|embedding_dim|attention_hidden_size": 64,
    "num_hidden_layers|n_layers?|num_layers|num_blocks": LAYERS,
    "(swa_)?num_attention_heads|n_heads?|num_heads|attention_heads": 4,
    # With few heads, many of an indexer's scores are zero, and any choice among them is right.
    "index_n_heads": 32,
    "(swa_)?num_(global_)?key_value_heads|num_kv_heads|kv_n_heads|linear_num_key_heads": 2,
    "linear_num_(value_)?heads": 4,
    "(swa_|global_|v_|index_|linear_(key_|value_)?)?head_dim|dim_head|kv_channels|qk_nope_head_dim": 16,
    "qk_rope_head_dim|rotary_dim": 8,
    ".*intermediate_size.*|.*ffn_hidden_size|ffn_dim|dff|dim_ff|n_inner": 48,
    "(kv|q|o)_lora_rank|hidden_size_per_layer_input|laurel_rank": 32,
    "num_(local_)?experts|n_routed_experts|moe_num_experts": 8,
    "num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 2,
    "n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    "sliding_window(_size)?|window_size|attention_window_size|attention_chunk_size|index_topk": 16,
    "max_position_embeddings|n_positions|max_seq_len": 256,
    "vocab_size(_per_layer_input)?": COMMON["vocab_size"],
    "mamba_n_heads|mamba_num_heads": 8,
    "mamba_d_head|mamba_head_dim|mamba_d_state|ssm_state_size|state_size": 16,
    "mamba_chunk_size|chunk_size": 32,
    "num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# What a type needs beyond that, so that its sizes go together and each kind of its layers occurs.
EXPERTS = {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2}
GEMMA_4 = {"global_head_dim": 32}
DOTS_3 = {
    "head_dim": 24,
    "per_layer_config": {
        layer: {"num_attention_heads": 2, "num_key_value_heads": 2, "qk_nope_head_dim": 16}
        for layer in (2, 3)
    },
}
INKLING = {"unpadded_vocab_size": 250}
QWEN_4_EXP = families.BASE | families.OURS["qwen4_exp"][1] | {"layer_types": None, "num_hidden_layers": 4}
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 97, "global_config": {"encoder_cross_output_size": 128}}
    | {f"{part}_config": {"hidden_size_global": 64} for part in ("encoder", "decoder")},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
        }
    },
    "dory": {
        "num_hidden_layers": 6,
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "gemma4": {"text_config": GEMMA_4},
    "gemma4_text": GEMMA_4,
    "gemma4_unified": {"text_config": GEMMA_4},
    "gemma4_unified_text": GEMMA_4,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "index_compression": 4,
        "index_pool_size": 32,
        "index_num_local_tokens": 4,
        "index_num_sink_tokens": 2,
        "index_num_heads": 2,
    },
    "qwen4_exp": {"text_config": QWEN_4_EXP, "vision_config": families.QWEN_VISION},
    "qwen4_exp_text": QWEN_4_EXP,
    "recurrent_gemma": {"lru_width": 64},
    "rwkv": {"rescale_every": 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "deepseek_v2": EXPERTS,
    "deepseek_v4": {"o_groups": 2},
    "dots1": EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 128},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "inkling2_loop_text": INKLING,
    "inkling2_text": INKLING,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4": {"text_config": {"num_experts_per_tok": 1}},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_dt_rank": 8},
    "zamba2": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "mamba_headdim": 16,
        "hybrid_layer_ids": [2, 3],
    },
    "zaya": {"num_experts_per_tok": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "emu3": {
        "vocabulary_map": {"<image>": 5, "<|extra_200|>": 6},
        "vq_config": {"base_channels": 32, "codebook_size": 16, "embed_dim": 4, "channel_multiplier": [1, 2]},
    },
    "dots3_note": {
        "text_config": DOTS_3,
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {
            "adapter_input_size": 64,
            "adapter_out_dim": 64,
            "downsample_hidden_size": 8,
            "conv_output_size": 128,
        },
    },
    "dots3_note_text": DOTS_3,
}


def shrunk(values):
    """Takes a config's dict. A wrapper's towers shrink as its text model does."""
    depth = next((values[key] for key in ("num_hidden_layers", "n_layer", "num_layers") if key in values), 0)
    small = {}
    for key, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if key == "per_layer_config":
            continue
        if isinstance(value, dict) and key.endswith("_config"):
            value = shrunk(value)
        elif isinstance(value, list) and depth and len(value) == depth:
            value = [size] * LAYERS if size else _each_kind(value)
        elif type(value) is int and size is not None:
            value = size
        elif re.search("token_(id|index)$", key) and value is not None:
            value = 0 if "pad" in key else COMMON.get(key, COMMON["vocab_size"] - 1)
        small[key] = value
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4}
        for derived in ("head_dim", "qk_head_dim"):
            small.pop(derived, None)
    return small


def _each_kind(by_layer):
    kinds = [each for at, each in enumerate(by_layer) if each not in by_layer[:at]]
    return sorted((kinds * LAYERS)[:LAYERS], key=kinds.index)


def config_of(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    values = shrunk(kind().to_dict())
    for key, value in copy.deepcopy(OWN.get(model_type, {})).items():
        values[key] = values.get(key, {}) | value if key.endswith("_config") else value
    return kind.from_dict(values)


@torch.no_grad()
def make(model_type, folder):
    """Saves a model, and gives it as transformers loads it again."""
    if model_type == "gemma3n":
        return _make_gemma3n(folder)
    config = config_of(model_type)
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert sum(each.numel() for each in kind.from_config(copy.deepcopy(config)).parameters()) < 3e7
    torch.manual_seed(0)
    model = kind.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        # Dory's scales multiply these weights so much that float32 itself would be far off.
        if parameter.is_floating_point() and model_type != "dory":
            parameter.normal_(0.5 if parameter.dim() < 2 else 0, 0.12)
    model.save_pretrained(folder)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind.from_pretrained(folder, dtype=torch.float32, **options).eval()


def _make_gemma3n(folder):
    """Its vision tower needs timm, so this gives its text model the wrapper's config and names."""
    model = make("gemma3n_text", folder)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": text}))

    def wrap(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)

    edit_tensors(folder / "model.safetensors", wrap)
    return model
