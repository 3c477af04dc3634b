"""How near one stream of each recent family comes to the memory's bandwidth, at about 1B weights."""

import argparse
import json
import random
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

import families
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

ROUNDS = 5
COMMON = {
    "vocab_size": 49_152,
    "hidden_size": 1536,
    "num_hidden_layers": 12,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
DELTA = {"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16}
GEMMA = {"num_key_value_heads": 1, "vocab_size_per_layer_input": 49_152}
HEADS = {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 64, "num_experts_per_tok": 4}
DENSE = {
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
}
LATENT = {
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "q_lora_rank": 512,
    "first_k_dense_replace": 1,
}
ROUTED = {
    "intermediate_size": 6144,
    "moe_intermediate_size": 512,
    "n_routed_experts": 28,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}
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
    "Qwen3-Next": ("qwen3_next", DELTA | {"num_experts": 24, "num_experts_per_tok": 4}),
    "GLM-4.7-Flash": ("glm4_moe_lite", LATENT | ROUTED),
    "Kimi K2": ("deepseek_v3", LATENT | ROUTED),
    "Ministral 3": ("ministral3", DENSE),
    "Mistral Small 4": ("mistral4", LATENT | ROUTED | {"qk_nope_head_dim": 64}),
    "MiniMax-M2": ("minimax_m2", HEADS | {"intermediate_size": 512, "num_local_experts": 28}),
    "Muse Glimmer": ("muse_glimmer_text", DENSE),
    "Llama 4": (
        "llama4_text",
        HEADS | {"intermediate_size": 2048, "num_local_experts": 6, "num_experts_per_tok": 1},
    ),
    "BLOOM": ("bloom", {"n_head": 16, "num_hidden_layers": 32}),
    "Nemotron 3": (
        "nemotron_h",
        HEADS
        | ROUTED
        | {"mamba_num_heads": 48, "moe_intermediate_size": 1024, "moe_shared_expert_intermediate_size": 2048}
        | {"layers_block_type": (["linear_attention", "moe"] * 3 + ["full_attention", "moe"]) * 2},
    ),
    "Granite 4": (
        "granitemoehybrid",
        HEADS
        | {"intermediate_size": 512, "num_local_experts": 24, "mamba_n_heads": 48, "mamba_d_state": 128}
        | {"layer_types": (["linear_attention"] * 5 + ["full_attention"]) * 2},
    ),
    "LFM2": (
        "lfm2",
        DENSE | {"block_auto_adjust_ff_dim": False, "layer_types": ["conv", "conv", "full_attention"] * 8},
    ),
    "DeepSeek-V3.2": ("deepseek_v32", LATENT | ROUTED | {"index_n_heads": 16}),
    "GLM-5": ("glm_moe_dsa", LATENT | ROUTED | {"index_n_heads": 16}),
    "DeepSeek-V4": (
        "deepseek_v4",
        {
            "num_attention_heads": 16,
            "q_lora_rank": 512,
            "o_groups": 2,
            "o_lora_rank": 512,
            "index_n_heads": 16,
        }
        | {"moe_intermediate_size": 512, "n_routed_experts": 24, "num_experts_per_tok": 4},
    ),
    "Qwen4-Exp": (
        "qwen4_exp_text",
        DELTA
        | {"num_experts": 20, "num_experts_per_tok": 4, "ple_layer_ids": [1], "ngram_vocab_size_base": 50_000}
        | {
            "partial_rotary_factor": 0.25,
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        },
    ),
}


def config_of(family: str, values: dict[str, Any]) -> Any:
    if family == "muse_glimmer_text":
        return transformers.AutoConfig.for_model("muse_glimmer", text_config=values, **families.MUSE_VISION)
    return transformers.AutoConfig.for_model(family, **values)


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=SHAPES, default=list(SHAPES))
    names = parser.parse_args().families
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for name in names:
        family, own = SHAPES[name]
        limits, speeds = Limits(), []
        with TemporaryDirectory() as temporary:
            folder = save(config_of(family, COMMON | own), Path(temporary))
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
        print(*rows[-1], sep=", ", file=sys.stderr, flush=True)
    print(table(["", "Weights", "Read for a token, MB", "tok/s", "Share of the bandwidth"], rows))


if __name__ == "__main__":
    main()
