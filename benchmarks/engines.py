"""Shardline and its peers behind one interface. The peers run in process, which spares them HTTP."""

import json
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import outside_tools
from serving import Server, post, serving
from shardline.bench.client import Stream
from workloads import Complete, over_http

SCRIPTS = Path(__file__).with_name("outside")
TEXT = Path("/usr/share/common-licenses/GPL-3")
WINDOWS, WINDOW_TOKENS = 4, 512

# A score gives each token's log-probability, from the second on.
Score = Callable[[list[int]], list[float]]


@dataclass(frozen=True)
class Engine:
    complete: Complete
    weight_bytes: int
    score: Score | None = None


def perplexity(score: Score, ids: list[int]) -> float:
    windows = (
        ids[first : first + WINDOW_TOKENS] for first in range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS)
    )
    return math.exp(-statistics.fmean(logprob for window in windows for logprob in score(window)))


def score_over_http(server: Server, ids: list[int]) -> list[float]:
    body = {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0}
    return list(post(server, "/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:])


def gguf_file(model: Path, ggml_type: str, converted: Path) -> Path:
    """llama.cpp's own converter and quantizer write it, without an importance matrix."""
    path, draft = converted / f"{ggml_type}.gguf", converted / f"{ggml_type}.draft"
    if path.exists():
        return path
    converted.mkdir(parents=True, exist_ok=True)
    if ggml_type == "BF16":
        outside_tools.convert_to_gguf(model, draft, "bf16")
    else:
        quantizer = outside_tools.conda_program("llama-quantize", "llama.cpp")
        outside_tools.succeed(quantizer, gguf_file(model, "BF16", converted), draft, ggml_type)
    return draft.replace(path)


@contextmanager
def shardline(model: Path, bits: int = 16, shards: int = 1) -> Iterator[Engine]:
    """Below 16 `bits`, it quantizes the model as it loads."""
    flags = ["--num-shard", str(shards), *(["--quantize", f"int{bits}"] if bits < 16 else [])]
    with serving(str(model), *flags) as server:
        weight_bytes = sum(shard["weight_bytes"] for shard in server.status()["shards"])
        yield Engine(over_http(server.url), weight_bytes, partial(score_over_http, server))


def llama_cpp(model: Path, ggml_type: str, converted: Path) -> Any:
    path = gguf_file(model, ggml_type, converted)
    return _worker(outside_tools.llama_cpp_python(), "llama_cpp_worker.py", model, path.name, converted)


def openvino(model: Path, bits: int, converted: Path) -> Any:
    return _worker(outside_tools.openvino_python(), "openvino_worker.py", model, str(bits), converted)


@contextmanager
def _worker(python: Path, script: str, model: Path, weights: str, converted: Path) -> Iterator[Engine]:
    """`outside/worker.py` is the other side. `converted` keeps the peer's own files between runs."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    converted.mkdir(parents=True, exist_ok=True)
    threads = len(os.sched_getaffinity(0))
    command = list(map(str, (python, SCRIPTS / script, model, weights, converted, threads)))
    log = converted / f"{script}.log"
    pipe = subprocess.PIPE
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True) as process,
    ):

        def call(method: str, *arguments: object) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps([method, *arguments]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            assert reply, log.read_text()[-4000:]
            return json.loads(reply)

        def complete(prompts: Sequence[str], tokens: int) -> list[Stream]:
            ids = [tokenizer.encode(prompt) for prompt in prompts]
            start, arrivals = call("complete", ids, tokens)
            assert all(len(own) == tokens for own in arrivals)
            return [
                Stream(start, own, own[-1], len(prompt), tokens)
                for prompt, own in zip(ids, arrivals, strict=True)
            ]

        yield Engine(complete, call("weight_bytes"), partial(call, "score"))


@contextmanager
def generate(model: Path) -> Iterator[Engine]:
    """Without bf16 instructions, torch is several times faster in float32."""
    flags = Path("/proc/cpuinfo").read_text()
    dtype = (
        torch.bfloat16
        if "avx512_bf16" in flags and os.environ.get("SHARDLINE_CPU") != "avx2"
        else torch.float32
    )
    peer = Generate(str(model), dtype)
    yield Engine(peer.complete, peer.weight_bytes)


class Generate:
    def __init__(self, model: str, dtype: torch.dtype) -> None:
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._arrivals: list[float] = []
        self.weight_bytes: int = self._model.get_memory_footprint()

    def complete(self, prompts: Sequence[str], tokens: int) -> list[Stream]:
        start, self._arrivals = time.perf_counter(), []
        inputs = self._tokenizer(list(prompts), return_tensors="pt", padding=True)
        with torch.inference_mode():
            self._model.generate(
                **inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, streamer=self
            )
        # The streamer's first call brings the prompt.
        stream = Stream(start, self._arrivals[1:], time.perf_counter(), inputs.input_ids.shape[1], tokens)
        return [stream] * len(prompts)

    def put(self, tokens: torch.Tensor) -> None:
        self._arrivals.append(time.perf_counter())

    def end(self) -> None:
        pass
