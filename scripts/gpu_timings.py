"""The timings of `make gpu-check`: random weights in Llama-3.1-8B's shape, beside the card's own limits.

It times a whole server over HTTP, and transformers. `shardline selftest` times more traffic, on the engine
alone.

On a CPU it rehearses with a tiny model, and its figures mean nothing.
"""

import gc
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

ON_GPU = os.environ["SHARDLINE_TEST_DEVICE"] == "cuda"
os.environ["TRITON_INTERPRET"] = str(int(not ON_GPU))

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from harness import Server, completion, in_parallel
from shardline.backends.triton.arena import Arena
from shardline.backends.triton.matmuls import Matmuls
from shardline.backends.triton.matrices import DeviceSubmatrix, Kind
from shardline.backends.triton.queue import queue_for
from shardline.weights.packed import PANEL
from shardline.weights.quantized import Coding

DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, VOCABULARY = (
    (4096, 14336, 32, 32, 8, 128256) if ON_GPU else (128, 256, 1, 2, 1, 320)
)
# These are one stream's tokens, a long prompt's, and a large batch's streams with their tokens in and out.
STREAM, PROMPT, (STREAMS, TOKENS_IN, TOKENS_OUT) = (
    (256, 4096, (256, 128, 256)) if ON_GPU else (3, 40, (3, 5, 2))
)
REPEATS, GROUP = 3 if ON_GPU else 1, 128
# These are each matmul's outputs and inputs.
MATMULS = {
    "qkv": (HIDDEN + 2 * HIDDEN * KV_HEADS // HEADS, HIDDEN),
    "o": (HIDDEN, HIDDEN),
    "gate and up": (2 * INNER, HIDDEN),
    "down": (HIDDEN, INNER),
}
LAYER_WEIGHTS = LAYERS * sum(outputs * inputs for outputs, inputs in MATMULS.values())
# A token reads one row of the embedding, and all of the head.
DENSE_BYTES = 2 * (LAYER_WEIGHTS + VOCABULARY * HIDDEN)
PREFILL_FLOPS = 2 * LAYER_WEIGHTS * PROMPT + 2 * LAYERS * HIDDEN * PROMPT**2
SCORED = random.Random(0).choices(range(VOCABULARY), k=TOKENS_IN * 4)


@dataclass
class Speeds:
    stream: float
    prefill_seconds: float
    large_batch: float


def seconds(work: Callable[[], object], repeats: int = REPEATS) -> float:
    """Gives the median, after a first run that is not counted."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def speeds(generate: Callable[[int, int, int], object]) -> Speeds:
    """`generate` takes the streams, and their tokens in and out."""
    short, long = (seconds(partial(generate, 1, 32, count)) for count in (1, 1 + STREAM))
    large_batch = seconds(partial(generate, STREAMS, TOKENS_IN, TOKENS_OUT), 1)
    return Speeds(
        STREAM / (long - short), seconds(partial(generate, 1, PROMPT, 1)), STREAMS * TOKENS_OUT / large_batch
    )


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def words(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=DEVICE)


def limits() -> tuple[float, float]:
    """Gives bytes read and written in a second of copying, and operations in a second of multiplying."""
    source = noise(1 << (30 if ON_GPU else 16))
    side = 8192 if ON_GPU else 64
    copy = torch.empty_like(source)
    a = noise(side, side)
    b = noise(side, side)
    copying = seconds(lambda: [copy.copy_(source) for _ in range(10)]) / 10
    multiplying = seconds(lambda: [a @ b for _ in range(10)]) / 10
    return 2 * source.nbytes / copying, 2 * side**3 / multiplying


def matmul_rows() -> Iterator[str]:
    """Times one row through each matmul, as a CUDA graph, over more weights than the card caches."""
    queue = queue_for(DEVICE)
    matmuls = Matmuls(queue, torch.bfloat16)

    def rate(multiply: Callable[[DeviceSubmatrix], object], submatrices: list[DeviceSubmatrix]) -> str:
        with queue.recording(Arena(DEVICE)) as launches:
            for submatrix in submatrices:
                multiply(submatrix)
        (replay,) = queue.capture([launches])
        return f"{sum(submatrix.weights.nbytes for submatrix in submatrices) / seconds(replay) / 1e9:.0f}"

    def row(name: str, outputs: int, inputs: int) -> str:
        x = noise(1, inputs)
        out = noise(1, outputs)
        runs = inputs // GROUP
        lines = runs * (GROUP // 8 + 1)
        copies = max(1, DENSE_BYTES // 8 // (outputs * inputs))
        dense = [
            DeviceSubmatrix(Kind(0, outputs, inputs, torch.bfloat16), noise(outputs, inputs))
            for _ in range(copies)
        ]
        kind = Kind(0, outputs, inputs, torch.int32, Coding(4, 8), GROUP, quads=queue.card.deals_quads)
        packed = [
            DeviceSubmatrix(kind, words(outputs // PANEL, lines, PANEL), runs, lines) for _ in range(copies)
        ]
        with_shardline = partial(matmuls.linear, out, x, bias=None)
        with_torch = rate(lambda submatrix: queue.call(torch.mm, x, submatrix.weights.T, out=out), dense)
        return f"| {name} | {with_torch} | {rate(with_shardline, dense)} | {rate(with_shardline, packed)} |"

    return (row(name, *shape) for name, shape in (MATMULS | {"head": (VOCABULARY, HIDDEN)}).items())


def write_checkpoints(model: Any, dense: Path, packed: Path) -> None:
    """The second is GPTQ's 4 bits in groups of 128, with the head left in bfloat16, as is usual."""
    tensors = {}
    for name, weight in model.state_dict().items():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight.cpu()
            continue
        module = name.removesuffix(".weight")
        (outputs, inputs) = weight.shape
        tensors[f"{module}.qweight"] = words(inputs // 8, outputs).cpu()
        tensors[f"{module}.qzeros"] = torch.full(
            (inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32
        )
        tensors[f"{module}.scales"] = torch.full((inputs // GROUP, outputs), 0.004, dtype=torch.float16)
    model.save_pretrained(dense, max_shard_size="2GB")
    packed.mkdir()
    save_file(tensors, packed / "model.safetensors", metadata={"format": "pt"})
    quantization = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    config = json.loads((dense / "config.json").read_text()) | {"quantization_config": quantization}
    (packed / "config.json").write_text(json.dumps(config))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{id}": id for id in range(VOCABULARY)}, "w0")
    )
    for folder in (dense, packed):
        tokenizer.save(str(folder / "tokenizer.json"))


@torch.inference_mode()
def with_transformers(dense: Path, packed: Path) -> tuple[Speeds, torch.Tensor, torch.Tensor | None]:
    """Gives its speeds, and its log-probabilities in bfloat16 and, if the card has the memory, in float32."""
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "vocab_size": VOCABULARY,
    }
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": 8192}
    torch.manual_seed(0)
    # cuDNN's attention builds a plan for each new length, which would slow every token down.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with DEVICE:
        config = transformers.AutoConfig.for_model("llama", **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    write_checkpoints(model, dense, packed)

    def generate(streams: int, tokens_in: int, tokens_out: int) -> None:
        ids = torch.randint(VOCABULARY, (streams, tokens_in), device=DEVICE)
        settings = transformers.GenerationConfig(
            max_new_tokens=tokens_out, eos_token_id=VOCABULARY, pad_token_id=0
        )
        assert (
            model.generate(ids, settings, attention_mask=torch.ones_like(ids)).shape[1]
            == tokens_in + tokens_out
        )

    def logprobs() -> torch.Tensor:
        logits: torch.Tensor = model(torch.tensor([SCORED], device=DEVICE)).logits[0].float()
        return logits.log_softmax(1)[range(len(SCORED) - 1), SCORED[1:]].cpu()

    # The large batch's KV cache takes as much as the weights, and so does float32.
    if ON_GPU and torch.cuda.get_device_properties(DEVICE).total_memory < 3 * DENSE_BYTES:
        return Speeds(*[torch.nan] * 3), logprobs(), None
    found = speeds(generate), logprobs()
    model.float()
    return *found, logprobs()


def generate_on(server: Any, streams: int, tokens_in: int, tokens_out: int) -> None:
    def stream(_: int) -> None:
        prompt = random.choices(range(VOCABULARY), k=tokens_in)
        body = completion(
            prompt, tokens_out, stream=True, logprobs=None, stream_options={"include_usage": True}
        )
        # Parsing each event would make this client the bottleneck.
        with closing(server.send("/v1/completions", body)) as connection:
            *_events, usage, _done = connection.getresponse().read().strip().split(b"\n\n")
        assert json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"] == tokens_out

    in_parallel(stream, range(streams))


def free_bytes() -> int:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] if ON_GPU else 0


def serve(model: Path) -> tuple[Speeds, torch.Tensor]:
    before, began = free_bytes(), time.monotonic()
    flags = ["--num-shard", 1, *([] if ON_GPU else ["--kernels", "triton"])]
    budget = before * 9 // 10
    with Server(model, *flags, *(["--max-gpu-memory", f"{budget >> 20}MiB"] if ON_GPU else [])) as server:
        started = time.monotonic() - began
        found = speeds(partial(generate_on, server))
        scored = server.complete(SCORED, 0, echo=True)["logprobs"]["token_logprobs"][1:]
        held = before - free_bytes()
        blocks = server.status()["kv_blocks"]["total"]
        tested = server.wait_for_log(r"against the reference in (\S+ s)")[1]
    say(
        f"- The {model.name} server started in {started:.0f} s, with {tested} for its kernels. "
        f"It held {held / 1e9:.1f} GB of the {budget / 1e9:.1f} allowed, with {blocks} blocks of cache."
    )
    assert held <= budget, "the server held more than `--max-gpu-memory`"
    return found, torch.tensor(scored)


def say(*lines: str) -> None:
    print(*lines, sep="\n", flush=True)


def main() -> None:
    if not ON_GPU:
        say("A rehearsal with a tiny model. These figures mean nothing.", "")
    bandwidth, flops = limits()
    say(
        f"The card copies {bandwidth / 1e9:.0f} GB/s and multiplies bfloat16 at {flops / 1e12:.0f} TFLOP/s.",
        "",
    )
    say(
        "| One row, GB/s of weights | torch | Shardline | Shardline, 4 bits |",
        "|---|---|---|---|",
        *matmul_rows(),
        "",
    )
    free_bytes()
    with tempfile.TemporaryDirectory() as folder:
        dense, packed = Path(folder, "bfloat16"), Path(folder, "4-bit")
        transformers_speeds, their_logprobs, exact = with_transformers(dense, packed)
        dense_speeds, our_logprobs = serve(dense)
        packed_speeds, _ = serve(packed)

    columns = f"One stream, tok/s | {PROMPT} tokens to the first, ms | {STREAMS} streams, tok/s"
    say("", f"| | {columns} |", "|---|---|---|---|")
    for name, each in {
        "transformers' `generate()`": transformers_speeds,
        "bfloat16": dense_speeds,
        "4 bits": packed_speeds,
    }.items():
        say(f"| {name} | {each.stream:.1f} | {1000 * each.prefill_seconds:.1f} | {each.large_batch:.0f} |")
    say("", "| On an H100 | Target | Measured | |", "|---|---|---|---|")
    for name, target, measured in (
        ("One stream's share of the copy bandwidth", 0.8, dense_speeds.stream * DENSE_BYTES / bandwidth),
        ("4 bits against bfloat16", 2.5, packed_speeds.stream / dense_speeds.stream),
        ("Prefill's share of the matrix speed", 0.65, PREFILL_FLOPS / dense_speeds.prefill_seconds / flops),
        (f"{STREAMS} streams, output tok/s", 14000, dense_speeds.large_batch),
    ):
        say(f"| {name} | {target} | {measured:.2f} | {'met' if measured >= target else 'missed'} |")
    if exact is not None:
        our_error, their_error = ((each - exact).abs().mean() for each in (our_logprobs, their_logprobs))
        say(
            "",
            f"The mean error of log-probabilities is {our_error:.1e}, and transformers' {their_error:.1e}.",
        )
        assert our_error <= 2 * their_error


if __name__ == "__main__":
    main()
