"""The server on Triton's kernels: under the interpreter, and on a GPU under `make gpu-check`."""

import os
import signal
from importlib.util import find_spec

import pytest
import torch

import families
import quantized_models as formats
from harness import DEVICE, Server, in_parallel, injecting, model_flags, run
from test_tiny_models import PROMPT, sharded
from tiny_models import Reference, assert_matches, assert_within_twice_transformers, echoed_logprobs

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
slow, thorough = pytest.mark.slow, pytest.mark.thorough
on_gpus = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU: `make gpu-check` runs it")
TRITON = ["--kernels", "triton", "--max-batch-size", 4]
# Sizes that packed words divide, and that two shards cut inside a group.
SIZES = {"hidden_size": 80, "intermediate_size": 112, "head_dim": 8}
LATENT = {"moe_intermediate_size": 16, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 8}
FEW_EXPERTS = {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
CHECKPOINTS = {
    "dense": ("qwen3", SIZES, None),
    "gptq-act-order": ("mistral", SIZES, formats.gptq(4, 16, scattered=True)),
    "awq": ("qwen2", SIZES, formats.awq(16)),
    "compressed-tensors": ("llama-yarn", SIZES, formats.packed(4, 16)),
    "fp8": ("llama-yarn", SIZES, formats.fp8("weight_scale_inv", (16, 16))),
    "experts": ("mixtral", SIZES, None),
    "deepseek": ("deepseek_v3", FEW_EXPERTS, None),
    "deepseek-gptq-act-order": (
        "deepseek_v2",
        {"hidden_size": 80, "intermediate_size": 112} | LATENT | FEW_EXPERTS,
        formats.gptq(4, 16, scattered=True),
    ),
}

TIERS = {"dense": (), "fp8": thorough, "deepseek-gptq-act-order": thorough}


def make(name, folder, dtype=torch.float32):
    """The checkpoint to serve, and its dense equal."""
    family, changes, writer = CHECKPOINTS[name]
    dense = families.make(family, folder / "dense", dtype, **changes)
    return formats.quantize(dense, folder / "packed", writer) if writer else dense, dense


def assert_all_triton(server):
    status = server.status()
    assert set(status["kernels"].values()) == {"triton"}
    assert [each for each in status["warnings"] if "gloo" not in each] == []


@pytest.mark.parametrize("name", [pytest.param(name, marks=TIERS.get(name, slow)) for name in CHECKPOINTS])
def test_two_shards_match_transformers_in_float32(tmp_path, name):
    model, dense = make(name, tmp_path)
    with Server(
        model, *sharded(2), *TRITON, "--dtype", "float32", "--max-batch-prefill-tokens", 32
    ) as server:
        assert_matches(server, Reference(dense), PROMPT, 3)
        assert_all_triton(server)


@thorough
@pytest.mark.parametrize(("name", "dtype"), [("dense", torch.bfloat16), ("awq", torch.float16)], ids=str)
def test_the_checkpoints_dtype_errs_at_most_twice_as_much_as_transformers(tmp_path, name, dtype):
    model, dense = make(name, tmp_path, dtype)
    with Server(model, *sharded(2), *TRITON, "--dtype", str(dtype).removeprefix("torch.")) as server:
        assert_within_twice_transformers(server, dense, dtype, PROMPT * 5)
        assert_all_triton(server)


@thorough
@formats.needs_shared
@pytest.mark.parametrize(
    "name", ["gptq-llama-4bit-g32-actorder-asym", "awq-llama-gemm-g128", "ct-llama-w4a16-asym"]
)
def test_checkpoints_that_other_tools_wrote(name):
    model, prompt, logits, greedy = formats.third_party(name)
    with Server(model, *sharded(2), *TRITON, "--dtype", "float32") as server:
        choice = server.complete(prompt, 2, echo=True)
        assert_all_triton(server)
    expected = logits.log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    assert (echoed_logprobs(choice)[: len(expected)] - expected).abs().max() < 1e-3
    assert choice["token_ids"] == greedy[:2]


@thorough
def test_graphs_give_what_eager_steps_do(llama):
    def answers(batches):
        with Server(llama, *sharded(1), *TRITON, "--cuda-graphs", batches) as server:
            assert (f"Recording decode steps of {batches}" in server.log) == (batches != "0")
            options = {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.3}
            return in_parallel(
                lambda n: server.complete(PROMPT[: 4 * n], n + 2, seed=n, **options), range(1, 4)
            )

    for replayed, eager in zip(answers("2,4"), answers("0"), strict=True):
        assert replayed["token_ids"] == eager["token_ids"]
        found, expected = (each["logprobs"]["token_logprobs"] for each in (replayed, eager))
        assert found == pytest.approx(expected, abs=1e-4)


@slow
def test_guesses_and_a_cached_prefix_change_no_token(llama):
    fields = {"logit_bias": {"70": 100}, "temperature": 2, "seed": 5, "frequency_penalty": 0.2}

    def answers(*flags):
        with Server(llama, *sharded(1), *TRITON, *flags) as server:
            found = [server.complete([*PROMPT[:15], 70, 70, 70, 71, 72], 10, **fields) for _ in range(2)]
            counts = ("cached_prompt_tokens", "accepted_guesses")
            return found, [server.metric(f"shardline_{name}_total") > 0 for name in counts]

    (quick, used), (plain, unused) = answers("--speculate", 3), answers("--prefix-caching", "false")
    assert (used, unused) == ([True, True], [False, False])
    for found, expected in zip(quick, plain, strict=True):
        assert found["token_ids"] == expected["token_ids"]
        logprobs = expected["logprobs"]["token_logprobs"]
        assert found["logprobs"]["token_logprobs"] == pytest.approx(logprobs, abs=1e-4)


def card_with_room_for(blocks):
    """The card's readings are made up. A block has 2 layers and 2 heads, with 16 tokens of 20 floats."""
    return injecting(card_has_free=(512 << 20) + blocks * 2 * 2 * 16 * 20 * 4)


SMALL_STEPS = [*TRITON, "--num-shard", 1, "--max-batch-prefill-tokens", 20]


@slow
def test_a_context_that_was_asked_for_must_fit_what_the_card_has_left(llama):
    flags = [*SMALL_STEPS, "--max-total-tokens", 64]
    refusal = run(*model_flags(llama, *flags), env=card_with_room_for(3)).last_line
    assert "holds 48 tokens, and one request may have 64" in refusal
    with Server(llama, *flags, env=card_with_room_for(7)) as server:
        assert server.status()["kv_blocks"]["total"] == 7
        assert_matches(server, Reference(llama), PROMPT[:9], 2)


@slow
def test_a_context_that_nobody_set_follows_what_the_card_has_left(llama):
    with Server(llama, *SMALL_STEPS, env=card_with_room_for(17)) as server:
        assert server.ok("/info")["max_total_tokens"] == 17 * 16
        assert any("Requests may have 272 tokens" in each for each in server.status()["warnings"])
        assert "272" in server.request("/v1/completions", {"prompt": [1] * 272}).json["error"]["message"]
        os.kill(server.shard_pid(0), signal.SIGKILL)
        server.wait_for_restarts(1)
        assert_matches(server, Reference(llama), PROMPT[:9], 2)


@thorough
def test_no_token_is_lost_or_repeated_when_a_rank_dies_or_freezes(llama):
    count, reference = 400 if DEVICE == "cuda" else 9, Reference(llama)
    with Server(llama, *sharded(2), *TRITON, "--step-timeout", 20 if DEVICE == "cuda" else 5) as server:
        for restarts, blow in enumerate([signal.SIGKILL, signal.SIGSTOP], 1):
            stream = server.stream(PROMPT[:9], count).read(2)
            os.kill(server.shard_pid(1), blow)
            tokens = [choice["token_ids"][0] for (choice,) in stream.choices()]
            distributions = reference.distributions(PROMPT[:9] + tokens[:-1])[-count:]
            assert len(tokens) == count
            assert (distributions.max(1).values - distributions[range(count), tokens]).max() < 1e-3
            server.wait_for_restarts(restarts)
        assert "rank 1" in server.log


@on_gpus
@pytest.mark.xfail(reason="NCCL may refuse two ranks on one card, whatever their host ids")
def test_two_ranks_over_nccl_on_one_card(llama):
    if torch.cuda.device_count() > 1:
        pytest.skip("with two cards, the other tests run over NCCL")
    flags = ["--num-shard", 2, "--collective", "gloo", "--step-timeout", 20, "--max-restarts", 0]
    with Server(llama, *flags, *TRITON, env=injecting(nccl_on_one_card=True)) as server:
        assert_matches(server, Reference(llama), PROMPT, 8)
        assert server.status()["warnings"] == []


@on_gpus
def test_more_shards_than_gpus_are_refused(llama):
    ended = run(*model_flags(llama, "--num-shard", torch.cuda.device_count() + 1))
    assert ended.last_line.startswith("Error: NotEnoughCUDADevices:")
