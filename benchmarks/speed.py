"""Shardline through HTTP, interleaved with transformers' `generate()` and the machine's limits."""

import argparse
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import transformers

from serving import SMOL, cpu_name, serving
from shardline.bench.client import Stream, words
from shardline.ops.native import isa
from shardline.ops.native.library import Machine
from shardline.ops.native.store import zero_pages
from workloads import WORKLOADS, Complete, over_http

HEADINGS = {"single": "one stream, tok/s", "batch": "16 streams, tok/s", "prefill": "1,024-token prefill, ms"}
ONE_SHARD, TWO_SHARDS = "Shardline, 1 shard", "Shardline, 2 shards"
# A dtype of `generate()` that is this much slower than the other after one round sits the rest out.
HOPELESS = 1.5
READ_BYTES = 1 << 30


class Generate:
    """`generate()` in this process, which spares it HTTP and streaming."""

    def __init__(self, model: str, dtype: torch.dtype) -> None:
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self._arrivals: list[float] = []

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


class Limits:
    """Measured with native loops, since torch reaches neither limit on every CPU."""

    def __init__(self) -> None:
        self.machine = Machine(isa.candidates()[0], len(os.sched_getaffinity(0)))
        self._memory = zero_pages(READ_BYTES // 4, torch.float32, huge=True).view(256, -1).fill_(1)

    def gigabytes_a_second(self) -> float:
        def read() -> int:
            self.machine.run_once("read", [self._memory], rows=len(self._memory))
            return READ_BYTES

        return _best_rate(read)

    def gigaflops(self) -> float:
        return _best_rate(self.machine.spend_flops)


def _best_rate(work: Callable[[], int]) -> float:
    rates = []
    for _ in range(8):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start) / 1e9)
    return max(rates)


def speed(workload: str, figures: Sequence[float]) -> float:
    """Higher is better, whatever the workload's unit."""
    return 1 / statistics.median(figures) if workload == "prefill" else statistics.median(figures)


def spread(figures: Sequence[float]) -> str:
    digits = 1 if statistics.median(figures) < 100 else 0
    middle, low, high = (f"{pick(figures):,.{digits}f}" for pick in (statistics.median, min, max))
    return middle if len(figures) == 1 else f"{middle} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    limits, bandwidths, peaks = Limits(), [], []
    figures: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(arguments.model, "--num-shard", count)) for count in "12"]
        weight_bytes = servers[0].status()["shards"][0]["weight_bytes"]
        peers: dict[str, Complete] = {
            f"`generate()`, {name}": Generate(arguments.model, getattr(torch, name)).complete
            for name in ("bfloat16", "float32")
        }
        engines = {
            ONE_SHARD: over_http(servers[0].url),
            TWO_SHARDS: over_http(servers[1].url),
            **peers,
        }
        for complete in engines.values():
            complete([words(random.Random(0), 8)], 4)

        def best_peer(workload: str) -> float:
            return max(speed(workload, figures[peer][workload]) for peer in peers)

        for turn in range(arguments.rounds):
            print(f"Round {turn + 1} of {arguments.rounds}", flush=True)
            bandwidths.append(limits.gigabytes_a_second())
            peaks.append(limits.gigaflops())
            for workload in HEADINGS:
                for name, complete in engines.items():
                    so_far = figures[name][workload]
                    if turn and name in peers and HOPELESS * speed(workload, so_far) < best_peer(workload):
                        continue
                    measured = WORKLOADS[workload](complete, random.Random(f"{turn}/{workload}"))
                    so_far.append(next(iter(measured.values())))

    ours = {workload: speed(workload, figures[ONE_SHARD][workload]) for workload in HEADINGS}
    rows = [[name, *(spread(figures[name][workload]) for workload in HEADINGS)] for name in engines]
    rows.append(
        ["1 shard against the faster `generate()`", *(f"{ours[w] / best_peer(w):.1f}x" for w in HEADINGS)]
    )
    rows.append(
        ["2 shards against 1", *(f"{speed(w, figures[TWO_SHARDS][w]) / ours[w]:.0%}" for w in HEADINGS)]
    )
    print(
        f"\n{arguments.model} on {len(os.sched_getaffinity(0))} cores of {cpu_name()}, {limits.machine.isa}\n"
    )
    for row in [["median (range)", *HEADINGS.values()], ["---"] * 4, *rows]:
        print("|", " | ".join(row), "|")
    read = ours["single"] * weight_bytes / 1e9
    print(f"\nMemory reads at {spread(bandwidths)} GB/s, and the peak is {spread(peaks)} GFLOP/s.")
    share = read / statistics.median(bandwidths)
    print(f"One stream reads its weights at {read:.1f} GB/s: {share:.0%} of that.")


if __name__ == "__main__":
    main()
