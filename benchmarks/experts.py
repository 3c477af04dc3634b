"""A mixture of experts twice the size of its budget, with the page cache evicted, beside its plan's speed."""

import argparse
import json
import os
import subprocess
from collections import OrderedDict
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from safetensors.torch import load_file, save_file

import random_models
from drafts import speed, starved
from offload import BUDGET, OFFLOAD
from serving import BINARY, cpu_name, serving
from workloads import over_http

EXPERTS, CHOSEN = 256, 5
# This is the spread of the experts' favour, against that of the tokens' taste. With it, a cache of the latest
# eighth serves two thirds of the uses, as llama.cpp's users have measured on a trained model with 10 of 512.
SKEW = 1.05


def favour() -> torch.Tensor:
    return torch.special.ndtri((torch.randperm(EXPERTS) + 0.5) / EXPERTS)  # type: ignore[no-any-return]


def recent_share() -> float:
    """Gives the share of uses that find their expert among the eighth that were used last."""
    uses = (torch.randn(2000, EXPERTS) + SKEW * favour()).topk(CHOSEN).indices.flatten().tolist()
    recent, hits = OrderedDict[int, None](), 0
    for expert in uses:
        hits += expert in recent
        recent[expert] = None
        recent.move_to_end(expert)
        if len(recent) > EXPERTS // 8:
            recent.popitem(last=False)
    return hits / len(uses)


def save_mixture(folder: Path) -> Path:
    sizes = {"hidden_size": 1024, "num_hidden_layers": 8, "moe_intermediate_size": 256, "vocab_size": 49152}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", num_experts=EXPERTS, num_experts_per_tok=CHOSEN, **sizes, **heads
    )
    random_models.save(config, folder)

    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            if name.endswith("mlp.gate.weight"):
                tensor.normal_(0, 0.02)[:, 0] = 0.04 * SKEW * favour()
            elif name.endswith("embed_tokens.weight"):
                # Otherwise the layers would drown the token, and all tokens would choose alike.
                # The first feature is the same for every token, and carries the favour.
                tensor.normal_(0, 4)[:, 0] = 64
        save_file(tensors, path, metadata={"format": "pt"})
    return folder


def measure(name: str, binary: str, model: Path, tokens: int) -> None:
    command = [
        binary,
        "check",
        "--json",
        "--model-id",
        str(model),
        "--device",
        "cpu",
        "--port",
        "0",
        *OFFLOAD,
    ]
    expected = (
        1 / json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["plan"]["seconds_a_step"]
    )
    with serving(str(model), *OFFLOAD, binary=binary) as server, starved(server, model) as sizes:
        speed(over_http(server.url, temperature=1, seed=1), ["Hello"], 32)
        found = speed(over_http(server.url, temperature=1, seed=2), ["Once upon a time"], tokens)
    print(f"| {name} | {found:.1f} | {expected:.1f} | {max(sizes) >> 20:,} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", help="the `shardline` of another installation")
    parser.add_argument("--tokens", type=int, default=128)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    print(f"\nA mixture in {BUDGET >> 20} MiB on {len(os.sched_getaffinity(0))} cores of {cpu_name()}")
    print(f"The latest eighth of its experts serves {recent_share():.0%} of the uses.\n")
    print("| | tok/s | the plan expects | peak, MiB |\n| --- | --- | --- | --- |")
    with TemporaryDirectory(dir="/var/tmp") as folder:
        model = save_mixture(Path(folder))
        if arguments.baseline:
            measure("baseline", arguments.baseline, model, arguments.tokens)
        measure("Shardline", BINARY, model, arguments.tokens)


if __name__ == "__main__":
    main()
