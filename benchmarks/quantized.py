"""What `--quantize` gains in speed and memory on a 1B shape, and what it costs in SmolLM2's perplexity."""

import argparse
import math
import os
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from random_models import save_1b_shape
from serving import SMOL, cpu_name, post, serving
from speed import HEADINGS, Limits, speed, spread
from workloads import WORKLOADS, over_http

METHODS = {"bf16": [], "int8": ["--quantize", "int8"], "int4": ["--quantize", "int4"]}
TEXT = Path("/usr/share/common-licenses/GPL-3")
WINDOWS, WINDOW_TOKENS = 4, 512


def perplexities(texts: list[list[int]], model: str, *flags: str) -> list[float]:
    def logprobs(ids: list[int]) -> Iterator[float]:
        for first in range(0, WINDOWS * WINDOW_TOKENS, WINDOW_TOKENS):
            body = {
                "prompt": ids[first : first + WINDOW_TOKENS],
                "max_tokens": 0,
                "echo": True,
                "logprobs": 0,
            }
            yield from post(server, "/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:]

    with serving(model, *flags) as server:
        return [math.exp(-statistics.fmean(logprobs(ids))) for ids in texts]


def print_perplexities(text: Path) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(SMOL).encode(text.read_text())
    print(f"\n| SmolLM2 on `{text.name}` | perplexity | with `--dtype float32` |\n| --- | --- | --- |")
    for name, flags in METHODS.items():
        (usual,), (unrounded,) = (
            perplexities([ids], SMOL, *flags, *more) for more in ([], ["--dtype", "float32"])
        )
        print(f"| {name} | {usual:.2f} | {unrounded:.2f} |", flush=True)


def print_speeds(rounds: int) -> None:
    limits, bandwidths = Limits(), []
    figures: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        save_1b_shape(Path(folder := stack.enter_context(TemporaryDirectory())))
        servers = {name: stack.enter_context(serving(folder, *flags)) for name, flags in METHODS.items()}
        sizes = {name: server.status()["shards"][0]["weight_bytes"] for name, server in servers.items()}
        for turn in range(rounds):
            bandwidths.append(limits.gigabytes_a_second())
            # The other workloads take minutes on this shape.
            for workload in HEADINGS if turn == 0 else ["single"]:
                for name, server in servers.items():
                    measured = WORKLOADS[workload](over_http(server.url), random.Random(f"{turn}/{workload}"))
                    figures[name, workload].append(next(iter(measured.values())))

    print(f"\nThe 1B shape on {len(os.sched_getaffinity(0))} cores of {cpu_name()}, {limits.machine.isa}\n")
    headings = ["", "weights, MB", *HEADINGS.values(), "one stream against bf16", "share of the bandwidth"]
    rows = [headings, ["---"] * len(headings)]
    for name, size in sizes.items():
        single = speed("single", figures[name, "single"])
        rows.append([name, f"{size / 1e6:,.0f} ({size / sizes['bf16']:.1%})"])
        rows[-1] += [spread(figures[name, workload]) for workload in HEADINGS]
        rows[-1].append(f"{single / speed('single', figures['bf16', 'single']):.2f}x")
        rows[-1].append(f"{single * size / 1e9 / statistics.median(bandwidths):.0%}")
    for row in rows:
        print("|", " | ".join(row), "|")
    print(f"\nMemory reads at {spread(bandwidths)} GB/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="0 leaves out the speeds")
    parser.add_argument("--text", type=Path, default=TEXT, help="for the perplexity")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_perplexities(arguments.text)
    if arguments.rounds:
        print_speeds(arguments.rounds)


if __name__ == "__main__":
    main()
