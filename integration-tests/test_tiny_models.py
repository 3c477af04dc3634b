"""Correctness on models made on the spot. `make gpu-check` runs this file on CUDA."""

import os
import random
import signal

import pytest
import torch

import tiny_models
from harness import DEVICE, Server, in_parallel
from tiny_models import VOCABULARY, Reference, assert_matches, assert_within_twice_transformers

PROMPT = random.Random(0).choices(range(VOCABULARY), k=45)
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "llama": (tiny_models.llama, {}),
    "llama-tied-biased": (
        tiny_models.llama,
        {
            "tie_word_embeddings": True,
            "attention_bias": True,
            "mlp_bias": True,
            "shard_size": "40KB",
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3},
        },
    ),
    "llama-one-kv-head": (
        tiny_models.llama,
        {
            "num_key_value_heads": 1,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0},
        },
    ),
    "gpt2": (tiny_models.gpt2, {}),
    "gpt2-untied": (
        tiny_models.gpt2,
        {
            "tie_word_embeddings": False,
            "activation_function": "gelu",
            "scale_attn_by_inverse_layer_idx": True,
        },
    ),
}


def sharded(shards):
    """NCCL refuses two ranks on one GPU, and gloo does not."""
    crowded = DEVICE == "cuda" and shards > torch.cuda.device_count()
    return ["--num-shard", shards, *(["--collective", "gloo"] if crowded else [])]


def usual_kernels():
    if DEVICE == "cpu":
        return "native"
    return "triton" if torch.cuda.get_device_capability() >= (8, 0) else "reference"


@pytest.mark.parametrize(
    ("variant", "shards", "flags"),
    [
        ("llama", 1, []),
        ("llama", 2, ["--kernels", "reference"]),
        ("llama", 6, []),
        ("llama-tied-biased", 4, ["--collective", "gloo"]),
        ("llama-one-kv-head", 3, []),
        ("gpt2", 1, ["--kernels", "reference"]),
        ("gpt2", 2, []),
        ("gpt2-untied", 3, ["--kernels", "reference", "--collective", "gloo"]),
    ],
    ids=lambda value: "-".join(value[1::2]) if isinstance(value, list) else None,
)
def test_float32_matches_transformers(tmp_path, variant, shards, flags):
    make, changes = VARIANTS[variant]
    model = make(tmp_path, **changes)
    reference = Reference(model)
    with Server(model, *sharded(shards), "--max-batch-prefill-tokens", 19, *flags) as server:
        assert_matches(server, reference, PROMPT, 24)
        prompts = [PROMPT[:length] for length in (1, 16, 17, 33)]
        answers = in_parallel(lambda prompt: server.complete(prompt, 20)["token_ids"], prompts)
        assert answers == [reference.greedy(prompt, 20) for prompt in prompts]
        status = server.status()
    expected_kernels = "reference" if "reference" in flags else usual_kernels()
    assert set(status["kernels"].values()) == {expected_kernels}
    assert [shard["device"][: len(DEVICE)] for shard in status["shards"]] == [DEVICE] * shards


@pytest.mark.parametrize(("dtype", "shards"), [(torch.bfloat16, 2), (torch.float16, 1)], ids=str)
def test_the_checkpoints_dtype_errs_at_most_twice_as_much_as_transformers(tmp_path, dtype, shards):
    model = tiny_models.llama(tmp_path, dtype)
    with Server(model, *sharded(shards)) as server:
        assert f"torch.{server.ok('/info')['model_dtype']}" == str(dtype)
        assert_within_twice_transformers(
            server, model, dtype, random.Random(1).choices(range(VOCABULARY), k=400)
        )


def test_no_token_is_lost_or_repeated_through_preemption_and_a_crash(llama):
    reference = Reference(llama)
    with Server(llama, *sharded(2), "--max-batch-total-tokens", 256) as server:
        with server.held():
            streams = [server.stream(PROMPT[index:], 200) for index in range(3)]
        streams[0].read(5)
        os.kill(server.shard_pid(1), signal.SIGKILL)
        for index, stream in enumerate(streams):
            tokens = [choice["token_ids"][0] for (choice,) in stream.choices()]
            distributions = reference.distributions(PROMPT[index:] + tokens[:-1])[-200:]
            assert len(tokens) == 200
            assert (distributions.max(1).values - distributions[range(200), tokens]).max() < 1e-3
        server.wait_for_restarts(1)
        assert server.metric("shardline_preemptions_total") > 0
        sampled = {"temperature": 1, "top_k": 50, "top_p": 0.9, "typical_p": 0.9, "repetition_penalty": 1.2}
        sampled |= {"frequency_penalty": 0.1, "logit_bias": {"7": -100}}
        first, again, other = (
            server.complete(PROMPT, 30, seed=seed, **sampled)["token_ids"] for seed in (1, 1, 2)
        )
        assert first == again != other
