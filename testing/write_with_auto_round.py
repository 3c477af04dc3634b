"""Quantizes a model with AutoRound itself. It runs in the peers' environment: `DENSE OUT`.

For each setting, `OUT/NAME/packed` is what AutoRound wrote, and `OUT/NAME/meant` has the weights that its own
layers multiply by.
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

MIXED = {"down_proj": {"bits": 8}, "k_proj": {"bits": 16}}
SETTINGS = {
    "as-gptq": ("auto_round", {"bits": 4, "group_size": 32, "sym": True}),
    "as-awq": ("auto_round:auto_awq", {"bits": 4, "group_size": 32, "sym": False}),
    "3-bits-with-plain-zeros": ("auto_round", {"bits": 3, "group_size": 32, "sym": False}),
    "mixed-bits": ("auto_round", {"bits": 4, "group_size": 32, "layer_config": MIXED}),
    "mxfp8": ("auto_round", {"scheme": "MXFP8"}),
}


def write(dense, out, packing, options):
    from auto_round import AutoRound

    load = transformers.AutoModelForCausalLM.from_pretrained
    model, tokenizer = load(dense, dtype=torch.float16), transformers.AutoTokenizer.from_pretrained(dense)
    meant = {name: tensor.float() for name, tensor in model.state_dict().items()}
    samples = {"nsamples": 2, "seqlen": 16, "batch_size": 1, "dataset": list(torch.randint(200, (2, 1, 16)))}
    rounder = AutoRound(model, tokenizer, iters=2, device_map="cpu", **samples, **options)
    rounder.quantize_and_save(str(out / "saved"), format=packing)
    packed = next(out.glob("saved/*")).rename(out / "packed")
    for name, module in load(
        packed, quantization_config=transformers.AutoRoundConfig(backend="torch")
    ).named_modules():
        if name.endswith("_proj"):
            with torch.no_grad():
                identity = torch.eye(meant[f"{name}.weight"].shape[1], dtype=torch.float16)
                meant[f"{name}.weight"] = module(identity).T.float().contiguous()
    shutil.copytree(dense, out / "meant")
    save_file(meant, out / "meant/model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, setting in SETTINGS.items():
        write(sys.argv[1], Path(sys.argv[2], name), *setting)
