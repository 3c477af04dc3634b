"""A 4 GB model in 1536 MiB: its tokens, the memory that it takes, and its speed beside Accelerate's."""

import argparse
import json
import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from outside_tools import peer_python
from random_models import save_4gb_falcon
from serving import BINARY, cpu_name, post, serving
from watching import Run, held_bytes, processes, repeating, watch

BUDGET = 1536 << 20
OFFLOAD = ("--offload", "--max-cpu-memory", f"{BUDGET >> 20}MiB")
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 64, 32, 32
# Accelerate's `max_memory` counts only the weights that stay in RAM.
ACCELERATE_WEIGHTS = "400MiB"


def request(seed: int, length: int, count: int) -> dict[str, object]:
    prompt = random.Random(seed).choices(range(100, 49_000), k=length)
    return {
        "prompt": prompt,
        "max_tokens": count,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def compare_with_resident(model: Path) -> None:
    bodies = [request(0, 700, 4) | {"logprobs": 1}, request(1, 8, 12) | {"logprobs": 1}]
    with serving(str(model)) as server:
        expected = [post(server, "/v1/completions", body)["choices"] for body in bodies]
    sizes = [0]
    # This process's own share is not the server's.
    with (
        repeating(lambda: sizes.append(sum(map(held_bytes, processes(os.getpid())[1:2])))),
        serving(str(model), *OFFLOAD) as server,
    ):
        found = [post(server, "/v1/completions", bodies[0])["choices"]]
        began = time.perf_counter()
        found.append(post(server, "/v1/completions", bodies[1])["choices"])
        speed = 12 / (time.perf_counter() - began)
    print(f"Tokens and log-probabilities are the same as when resident: {found == expected}.")
    print(f"The peak is {max(sizes) >> 20:,} MiB of {BUDGET >> 20:,}. One stream gives {speed:.1f} tok/s.")


def evictor(model: Path) -> Callable[[int], None]:
    """Keeps the page cache from holding weights, as on a host that really has no more memory."""

    def evict(pid: int) -> None:
        opened = (path for each in processes(pid) for path in Path(f"/proc/{each}/fd").glob("*"))
        with suppress(OSError):
            for path in [*model.glob("*.safetensors"), *opened]:
                if path.is_file() and path.stat().st_size > 10_000_000:
                    with path.open("rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    return evict


def print_row(cache: str, name: str, speed: float, seconds: float, run: Run) -> None:
    cells = [cache, name, f"{speed:.1f}", f"{run.seconds - seconds:.0f}", f"{run.peak_bytes >> 20:,}"]
    print("|", " | ".join(cells), "|", flush=True)


def compare_with_accelerate(model: Path, folder: Path, evicted: bool, batches: list[int]) -> None:
    bodies = [request(seed, PROMPT_TOKENS, NEW_TOKENS) for seed in range(PROMPTS)]
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, bodies)))
    files = ("--input", folder / "in.jsonl", "--output", folder / f"out-{evicted}.jsonl")
    meanwhile, cache = evictor(model) if evicted else None, "evicted" if evicted else "warm"
    shardline = watch(
        [BINARY, "generate", "--model-id", model, "--device", "cpu", *OFFLOAD, *files], meanwhile
    )
    stamps = re.findall(r"^(\S+) +INFO (.*)$", shardline.stderr, re.MULTILINE)
    ready = next(stamp for stamp, message in stamps if message.startswith("Finished warming up"))
    seconds = (datetime.fromisoformat(stamps[-1][0]) - datetime.fromisoformat(ready)).total_seconds()
    print_row(cache, "Shardline", PROMPTS * NEW_TOKENS / seconds, seconds, shardline)
    script = Path(__file__).with_name("outside") / "accelerate_offload.py"
    for batch in batches:
        prompts = json.dumps([body["prompt"] for body in bodies[:batch]])
        accelerate = watch([peer_python(), script, model, ACCELERATE_WEIGHTS, prompts, NEW_TOKENS], meanwhile)
        seconds = float(accelerate.stdout)
        print_row(cache, f"Accelerate, batches of {batch}", batch * NEW_TOKENS / seconds, seconds, accelerate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page-cache", nargs="*", choices=["warm", "evicted"], default=["warm", "evicted"])
    parser.add_argument("--batches", nargs="*", type=int, default=[16, 32, 64], help="Accelerate's")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"\nA 4 GB Falcon on {len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    with TemporaryDirectory(dir="/var/tmp") as name:
        model = save_4gb_falcon(Path(name, "model"))
        # Pages that are not yet on the disk cannot be evicted.
        os.sync()
        compare_with_resident(model)
        print(
            "\n| page cache | | tok/s | start, s | peak, MiB |",
            "| --- " * 5 + "|",
            sep="\n",
        )
        for treatment in arguments.page_cache:
            compare_with_accelerate(model, Path(name), treatment == "evicted", arguments.batches)


if __name__ == "__main__":
    main()
