"""Saves an OPT as Metaseq does: a pickle for each rank, with keys, values and queries fused in each."""

import argparse
import json
import shutil

import torch
from safetensors.torch import load_file

import families


class Trap:
    """Loading this with a real unpickler creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def opt(folder, **changes):
    sizes = {"hidden_size": 48, "num_attention_heads": 16, "ffn_dim": 80, "vocab_size": 272}
    return families.make("opt", folder, **sizes | changes)


def split(model, folder, count, **settings):
    whole = {
        name.removeprefix("model."): tensor for name, tensor in load_file(model / "model.safetensors").items()
    }
    config = json.loads((model / "config.json").read_text())
    described = {
        "decoder_layers": config["num_hidden_layers"],
        "decoder_embed_dim": config["hidden_size"],
        "decoder_ffn_embed_dim": config["ffn_dim"],
        "decoder_attention_heads": config["num_attention_heads"],
        "max_target_positions": config["max_position_embeddings"],
        "activation_fn": "relu",
        "no_scale_embedding": True,
        "model_parallel_size": count,
    }
    folder.mkdir()
    for rank in range(count):
        part = {"decoder.version": torch.tensor([3.0])}
        for name, tensor in whole.items():
            if "q_proj" in name:
                thirds = [whole[name.replace("q_proj", f"{role}_proj")].chunk(count)[rank] for role in "kvq"]
                part[name.replace("q_proj", "qkv_proj")] = torch.cat(thirds)
            elif "fc1" in name or "embed_tokens" in name:
                part[name] = tensor.chunk(count)[rank].clone()
            elif name.endswith(("fc2.weight", "out_proj.weight")):
                part[name] = tensor.chunk(count, dim=1)[rank]
            elif "k_proj" not in name and "v_proj" not in name:
                part[name.replace("decoder.final_layer_norm", "decoder.layer_norm")] = tensor
        part["decoder.output_projection.weight"] = whole["decoder.embed_tokens.weight"]
        content = {
            "model": part,
            "cfg": {"model": argparse.Namespace(**described | settings)},
            "extra_state": {"metrics": Trap(folder / "trap")},
            "optimizer_history": None,
        }
        torch.save(content, folder / f"checkpoint_1_4000.pt-model_part-{rank}.pt")
    for path in model.glob("tokenizer*"):
        shutil.copy(path, folder)
    return folder


def describe_for_deepspeed(folder, path):
    """The parts are listed as `ls` sorts them, and under the wrong type."""
    names = sorted(part.name for part in folder.glob("*.pt"))
    path.write_text(
        json.dumps({"type": "Megatron", "version": 1.0, "base_dir": str(folder), "checkpoints": names})
    )
    return path
