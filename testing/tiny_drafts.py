"""Tiny models with an MTP head, as their publishers lay it out, and a tiny assistant of Gemma 4's."""

import json

import torch
import transformers

import families
from tiny_models import edit_json, edit_tensors, save

WIDTH = families.BASE["hidden_size"]
QWEN_NAMES = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc")
LAYER_NAMES = tuple(f"model.layers.2.{name}" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj"))
BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types")


def with_mtp(name, folder):
    """Makes the family with a third layer, and turns that into the head."""
    if name == "deepseek_v4":
        return deepseek_v4(folder)
    is_qwen = name.startswith("qwen")
    kinds = families.QWEN3_5["layer_types"]
    families.make(name, folder, num_hidden_layers=3, **{"layer_types": [*kinds, kinds[1]]} if is_qwen else {})

    def add_head(tensors):
        *norms, join = QWEN_NAMES if is_qwen else LAYER_NAMES
        tensors.update({f"{norm}.weight": torch.randn(WIDTH) * 0.2 + 0.5 for norm in norms})
        tensors[f"{join}.weight"] = torch.randn(WIDTH, 2 * WIDTH) * 0.2
        for old in [each for each in tensors if is_qwen and ".layers.2." in each]:
            tensors["mtp.layers.0." + old.partition(".layers.2.")[2]] = tensors.pop(old)

    edit_tensors(folder / "model.safetensors", add_head)
    config = json.loads((folder / "config.json").read_text())
    own = {key: config[key][:2] for key in BY_LAYER if config.get(key)}
    own["mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"] = 1
    edit_json(folder / "config.json", num_hidden_layers=2, **own)
    return folder


def deepseek_v4(folder, **changes):
    """Makes the family with a fourth layer, which has only a window, and turns that into the head."""
    usual = {key: families.OURS["deepseek_v4"][1][key] for key in ("layer_types", "mlp_layer_types")}
    longer = {
        "layer_types": [*usual["layer_types"], "sliding_attention"],
        "mlp_layer_types": [*usual["mlp_layer_types"], "moe"],
    }
    families.make("deepseek_v4", folder, num_hidden_layers=4, **longer | changes)

    def add_head(tensors):
        for old in [each for each in tensors if ".layers.3." in each]:
            own = old.partition(".layers.3.")[2].replace("attn.norm", "attn.kv_norm")
            tensors[f"mtp.0.{own}"] = tensors.pop(old)
        (width,) = tensors["model.norm.weight"].shape
        for norm in ("enorm", "hnorm", "norm"):
            tensors[f"mtp.0.{norm}.weight"] = torch.randn(width) * 0.2 + 0.5
        for projection in ("e_proj", "h_proj"):
            tensors[f"mtp.0.{projection}.weight"] = torch.randn(width, width) * 0.2
        for role in ("fn", "base", "scale"):
            tensors[f"mtp.0.hc_head_{role}"] = torch.randn_like(tensors[f"model.hc_head.hc_{role}"]) * 0.2

    edit_tensors(folder / "model.safetensors", add_head)
    edit_json(folder / "config.json", num_hidden_layers=3, **usual)
    return folder


def assistant(folder, ordered=False):
    """It drafts for the family `gemma4`."""
    sizes = {"hidden_size": 20, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text = json.loads(json.dumps(families.BASE | families.GEMMA4 | sizes))
    # The vocabulary's size is a prime, so each cluster has one token.
    clusters = {"num_centroids": text["vocab_size"], "centroid_intermediate_top_k": 100}
    config = transformers.Gemma4AssistantConfig(
        text_config=text, backbone_hidden_size=WIDTH, use_ordered_embeddings=ordered, **clusters
    )
    save(config, folder, torch.float32, "1GB")
    if ordered:
        ordering = {"masked_embedding.token_ordering": torch.randperm(text["vocab_size"])}
        edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(ordering))
    return folder
