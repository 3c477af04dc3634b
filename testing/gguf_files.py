"""Writes a tiny Llama as GGUF, for the quick tests. The slow ones use llama.cpp's own converter."""

import json

import gguf
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from safetensors.torch import load_file

import tiny_models

# Rows are whole blocks of 32, and three shards cut inside them.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 16}
VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}


def llama(folder, **changes):
    return tiny_models.llama(folder, **SIZES | changes)


def metadata_of(model):
    config = json.loads((model / "config.json").read_text())
    vocabulary = tiny_models.tokenizer_of(model).get_vocab()
    padding = [f"[PAD{id}]" for id in range(len(vocabulary), config["vocab_size"])]
    return {
        "general.name": "Tiny",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.key_length": config["head_dim"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": config["rope_parameters"]["rope_theta"],
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get) + padding,
        "tokenizer.ggml.token_type": [1] * 256 + [3] * 2 + [5] * len(padding),
        "tokenizer.ggml.bos_token_id": tiny_models.START,
        "tokenizer.ggml.eos_token_id": tiny_models.END,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": tiny_models.TEMPLATE,
    }


def write(model, path, kind="F32", metadata=None, edit=None, tensors_in_a_part=0):
    """`metadata` has changes, where `None` removes a key. `edit` may change the tensors."""
    values = {"general.architecture": "llama"} | metadata_of(model) | (metadata or {})
    config = json.loads((model / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name, tensor in load_file(model / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            tensor = (
                tensor.view(-1, 2, config["head_dim"] // 2, tensor.shape[1]).transpose(1, 2).flatten(0, 2)
            )
        tensors[names.get_name(name, try_suffixes=[".weight"])] = tensor
    if edit:
        edit(tensors)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), split_max_tensors=tensors_in_a_part)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, VALUE_TYPES[type(value)])
    for name, tensor in tensors.items():
        ggml_type = GGMLQuantizationType[kind if tensor.dim() == 2 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), ggml_type), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def round_as(model, kind):
    """Makes the checkpoint's matrices what they are in a file of this type."""

    def round_trip(tensors):
        for name, tensor in tensors.items():
            if tensor.dim() == 2:
                blocks = gguf.quantize(tensor.numpy(), GGMLQuantizationType[kind])
                tensors[name] = torch.from_numpy(gguf.dequantize(blocks, GGMLQuantizationType[kind]))

    tiny_models.edit_tensors(model / "model.safetensors", round_trip)
    return model
