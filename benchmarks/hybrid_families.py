"""How near one stream of each hybrid or MoE family comes to the memory's bandwidth, at about 1B weights."""

import json
import random
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from limits import Limits
from random_models import save
from serving import serving
from shardline.distributed.collectives import Alone
from shardline.graph.nodes import Embed, MixExperts
from shardline.graph.trace import trace
from shardline.problems import Problems
from shardline.proto import control_pb2 as control
from shardline.shard import start as shard
from tables import spread, table
from workloads import over_http, single

ROUNDS = 7
COMMON = {"vocab_size": 49_152, "hidden_size": 1536, "num_hidden_layers": 12, "eos_token_id": 2}
DELTA = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
GEMMA = {"num_key_value_heads": 1, "vocab_size_per_layer_input": 49_152}
HEADS = {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 64, "num_experts_per_tok": 4}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5": ("qwen3_5_text", DELTA | {"intermediate_size": 6144, "num_hidden_layers": 20}),
    "Qwen3.5 MoE": ("qwen3_5_moe_text", DELTA | {"num_experts": 24, "num_experts_per_tok": 4}),
    "Gemma 4": (
        "gemma4_text",
        GEMMA | {"intermediate_size": 6144, "num_hidden_layers": 18, "num_kv_shared_layers": 6},
    ),
    "gpt-oss": ("gpt_oss", HEADS | {"intermediate_size": 1024, "num_local_experts": 14}),
    "GLM-4 MoE": (
        "glm4_moe",
        HEADS | {"intermediate_size": 6144, "moe_intermediate_size": 512, "n_routed_experts": 28},
    ),
}


def bytes_used(folder: Path) -> float:
    """Gives the bytes that one token reads: only the chosen experts, and no table that is only looked up."""
    deployment = control.Deployment(config_folder=str(folder), weights_path=str(folder))
    nodes = trace(shard.open_loader(deployment, Problems()).build(Alone.plan, Problems())[0], 1).nodes
    used = 0.0
    for node in (node for node in nodes if not isinstance(node, Embed)):
        share = node.routes.width / 2 / len(node.experts.downs) if isinstance(node, MixExperts) else 1
        used += share * sum(matrix.bytes(torch.bfloat16) for matrix in node.matrices)
    return used


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for name, (family, own) in SHAPES.items():
        limits, speeds = Limits(), []
        with TemporaryDirectory() as temporary:
            folder = save(transformers.AutoConfig.for_model(family, **COMMON | own), Path(temporary))
            weights = (
                json.loads((folder / "model.safetensors.index.json").read_text())["metadata"]["total_size"]
                / 2
            )
            with serving(str(folder), "--max-total-tokens", "512") as server:
                complete = over_http(server.url)
                for turn in range(ROUNDS):
                    limits.measure()
                    speeds.append(single(complete, random.Random(turn), 48)["decode_tok_s"])
            used = bytes_used(folder)
        share = statistics.median(speeds) * used / limits.bandwidth
        rows.append(
            [
                name,
                f"{weights / 1e9:.2f}B",
                f"{used / 1e6:,.0f}",
                spread(speeds),
                f"{share:.0%} of {limits.bandwidth / 1e9:.1f} GB/s",
            ]
        )
    print(table(["", "Weights", "Read for a token, MB", "tok/s", "Share of the bandwidth"], rows))


if __name__ == "__main__":
    main()
