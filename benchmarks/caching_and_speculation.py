"""What prefix caching and speculative decoding gain or cost on SmolLM2, and how long a start takes."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from engines import TEXT
from serving import SMOL, Server, cpu_name, serving
from shardline.bench.client import words
from tables import spread
from workloads import first_token, over_http

NEW_TOKENS = 128


def after_a_cached_prefix(server: Server, turn: int) -> float:
    rng, complete = random.Random(turn), over_http(server.url)
    shared = words(rng, 1024)
    complete([f"{shared} {words(rng, 16)}"], 1)
    return first_token(complete([f"{shared} {words(rng, 16)}"], 1)[0])["ttft_ms"]


def ms_per_token(server: Server, prompt: str, **fields: object) -> float:
    (stream,) = over_http(server.url, **fields)([prompt], NEW_TOKENS)
    return 1000 * (stream.end - stream.arrivals[0]) / (NEW_TOKENS - 1)


def copying(server: Server, turn: int) -> float:
    excerpt = TEXT.read_text().split()[200 * turn + 50 :][:150]
    return ms_per_token(server, f"Text: {' '.join(excerpt)}\n\nThe same text again: {' '.join(excerpt[:6])}")


def inventing(server: Server, turn: int) -> float:
    return ms_per_token(server, "Once upon a time", temperature=0.8, seed=turn)


def launch(turn: int) -> float:
    began = time.perf_counter()
    with serving(SMOL) as server:
        return 1000 * (over_http(server.url)(["Hello"], 1)[0].arrivals[0] - began)


def import_torch(turn: int) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return 1000 * (time.perf_counter() - began)


def compare(name: str, rounds: int, *sides: Callable[[int], float]) -> None:
    one, other = zip(*([side(turn) for side in sides] for turn in range(rounds)), strict=True)
    ratio = statistics.median(one) / statistics.median(other)
    print(f"| {name} | {spread(one)} | {spread(other)} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(f"\nSmolLM2 on {len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    print("| ms, median (range) | without | with | ratio |\n| --- | --- | --- | --- |")
    tasks = {
        "The first token after a known prefix": after_a_cached_prefix,
        "A token, copying from the prompt": copying,
        "A token, inventing a story": inventing,
    }
    with serving(SMOL) as plain, serving(SMOL, "--prefix-caching", "true", "--speculate", "4") as quick:
        for name, task in tasks.items():
            compare(name, rounds, partial(task, plain), partial(task, quick))
    compare("From launch to the first token, and `import torch` alone", rounds, launch, import_torch)


if __name__ == "__main__":
    main()
