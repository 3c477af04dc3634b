"""Models at their full size: true headers, over holes that take no room on the disk."""

import copy
import json
import math
import shutil
import struct

import torch
import transformers

ITEM_BYTES = {"I32": 4, "F16": 2, "BF16": 2, "U8": 1}
LLAMA = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}
# Each has its `model_type`, and what differs from transformers' defaults.
CONFIGS = {
    "llama-8b": ("llama", LLAMA | {"intermediate_size": 14336}),
    "llama-70b": (
        "llama",
        LLAMA
        | {
            "hidden_size": 8192,
            "intermediate_size": 28672,
            "num_hidden_layers": 80,
            "num_attention_heads": 64,
        },
    ),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True, "max_position_embeddings": 262144},
    ),
    "gpt-oss-120b": ("gpt_oss", {}),
}


def config_of(name, **changes):
    model_type, settings = CONFIGS[name]
    return transformers.AutoConfig.for_model(model_type, **settings | changes)


def _gptq(name, outputs, inputs):
    yield f"{name}.qweight", "I32", [inputs // 8, outputs]
    yield f"{name}.qzeros", "I32", [inputs // 128, outputs // 8]
    yield f"{name}.scales", "F16", [inputs // 128, outputs]
    yield f"{name}.g_idx", "I32", [inputs]


def _mlp(name, hidden, inner):
    yield from _gptq(f"{name}.gate_proj", inner, hidden)
    yield from _gptq(f"{name}.up_proj", inner, hidden)
    yield from _gptq(f"{name}.down_proj", hidden, inner)


def _tensors(config):
    hidden, heads, inner = (
        config[key] for key in ("hidden_size", "num_attention_heads", "moe_intermediate_size")
    )
    plain, turned, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
    queries, latent = config["q_lora_rank"], config["kv_lora_rank"]
    for table in ("model.embed_tokens", "lm_head"):
        yield f"{table}.weight", "BF16", [config["vocab_size"], hidden]
    yield "model.norm.weight", "BF16", [hidden]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norms = {
            "input": hidden,
            "post_attention": hidden,
            "self_attn.q_a": queries,
            "self_attn.kv_a": latent,
        }
        for norm, width in norms.items():
            yield f"{layer}.{norm}_layernorm.weight", "BF16", [width]
        yield from _gptq(f"{layer}.self_attn.q_a_proj", queries, hidden)
        yield from _gptq(f"{layer}.self_attn.q_b_proj", heads * (plain + turned), queries)
        yield from _gptq(f"{layer}.self_attn.kv_a_proj_with_mqa", latent + turned, hidden)
        yield from _gptq(f"{layer}.self_attn.kv_b_proj", heads * (plain + value), latent)
        yield from _gptq(f"{layer}.self_attn.o_proj", hidden, heads * value)
        if index < config["first_k_dense_replace"]:
            yield from _mlp(f"{layer}.mlp", hidden, config["intermediate_size"])
            continue
        yield f"{layer}.mlp.gate.weight", "BF16", [config["n_routed_experts"], hidden]
        yield from _mlp(f"{layer}.mlp.shared_experts", hidden, inner * config["n_shared_experts"])
        for expert in range(config["n_routed_experts"]):
            yield from _mlp(f"{layer}.mlp.experts.{expert}", hidden, inner)


def deepseek(config_path, folder, without=()):
    """DeepSeek-V2 236B, as GPTQModel writes it."""
    folder.mkdir()
    shutil.copyfile(config_path, folder / "config.json")
    return _write(
        [each for each in _tensors(json.loads(config_path.read_text())) if each[0] not in without], folder
    )


def hollow(config, folder):
    """Replaces the folder's config and weights."""
    config.save_pretrained(folder)
    return _write(_dense(config), folder)


def hollow_gptq(config, folder):
    config = copy.deepcopy(config)
    tensors = []
    for name, dtype, shape in _dense(config):
        module = name.removesuffix(".weight")
        tensors += list(_gptq(module, *shape))[:3] if module.endswith("_proj") else [(name, dtype, shape)]
    config.quantization_config = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    config.save_pretrained(folder)
    return _write(tensors, folder)


def hollow_mxfp4(config, folder):
    """gpt-oss, as its makers published it."""
    config = copy.deepcopy(config)
    tensors = []
    for name, dtype, shape in _dense(config):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = shape
            tensors.append((f"{name}_blocks", "U8", [experts, outputs, inputs // 32, 16]))
            tensors.append((f"{name}_scales", "U8", [experts, outputs, inputs // 32]))
        else:
            tensors.append((name, dtype, shape))
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    return _write(tensors, folder)


def _dense(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return [(name, "BF16", list(tensor.shape)) for name, tensor in model.named_parameters()]


def _write(tensors, folder):
    header, size = {}, 0
    for name, dtype, shape in tensors:
        start, size = size, size + ITEM_BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)
    return folder
