"""The sizes of the made-up models and their traffic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    # This says what the dense model is shaped like.
    label: str
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int
    chosen_experts: int
    expert_inner: int

    step_tokens: int
    # The numbers of streams to time. The last is the large batch.
    streams: tuple[int, ...]
    # A usual request has so many tokens in and out.
    tokens_in: int
    tokens_out: int
    long_prompt: int
    long_context: int
    timed_steps: int
    # So many requests arrive in the test of steady arrivals.
    arrivals: int
    # A kernel must give the same bits so many times.
    repeats: int


GPU_SIZES = Sizes(
    label="Llama-3.1-8B's shape",
    layers=32,
    hidden=4096,
    inner=14336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocabulary=128256,
    experts=64,
    chosen_experts=8,
    expert_inner=768,
    step_tokens=8192,
    streams=(1, 32, 256),
    tokens_in=128,
    tokens_out=256,
    long_prompt=4096,
    long_context=65536,
    timed_steps=64,
    arrivals=150,
    repeats=100,
)
CPU_SIZES = Sizes(
    label="the shape of a model of 0.1B weights",
    layers=6,
    hidden=1024,
    inner=4096,
    heads=16,
    kv_heads=4,
    head_dim=64,
    vocabulary=16384,
    experts=16,
    chosen_experts=4,
    expert_inner=256,
    step_tokens=512,
    streams=(1, 4, 16),
    tokens_in=32,
    tokens_out=32,
    long_prompt=512,
    long_context=2048,
    timed_steps=16,
    arrivals=16,
    repeats=1,
)
TINY_SIZES = Sizes(
    label="a tiny shape, whose figures mean nothing",
    layers=1,
    hidden=128,
    inner=128,
    heads=2,
    kv_heads=1,
    head_dim=32,
    vocabulary=64,
    experts=4,
    chosen_experts=2,
    expert_inner=128,
    step_tokens=32,
    streams=(1, 2, 3),
    tokens_in=4,
    tokens_out=4,
    long_prompt=20,
    long_context=40,
    timed_steps=1,
    arrivals=2,
    repeats=2,
)
