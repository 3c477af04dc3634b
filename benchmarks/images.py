"""SmolVLM's time to the first token for a photograph, against transformers, and for a second question."""

import statistics
import time
from collections import defaultdict

import torch
import transformers

from serving import cpu_name, post, serving
from tables import spread, table
from tiny_vision import VisionReference, chat, photograph

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROUNDS = 3
FIRST, SECOND = "Shardline", "Shardline, a second question"


def main() -> None:
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    theirs = {
        f"transformers, {name}": VisionReference(MODEL, processor, getattr(torch, name))
        for name in ("float32", "bfloat16")
    }
    times: dict[str, list[float]] = defaultdict(list)
    with serving(MODEL, "--prefix-caching", "true") as server:
        for quality in range(90, 90 + ROUNDS):
            # Each round has another file, so that nothing is cached.
            file = photograph("china", quality=quality)
            for name, reference in theirs.items():
                began = time.perf_counter()
                reference.answer([file, "What is in this picture?"], 1)
                times[name].append(1000 * (time.perf_counter() - began))
            for name, question in ((FIRST, "What is in this picture?"), (SECOND, "Is it day or night?")):
                began = time.perf_counter()
                reply = post(server, "/v1/chat/completions", chat([file, question], 1))
                times[name].append(1000 * (time.perf_counter() - began))
    best = min(statistics.median(times[name]) for name in theirs)
    rows = [[name, spread(own), f"{best / statistics.median(own):.2f}x"] for name, own in times.items()]
    print(f"{MODEL} on {cpu_name()}, with a prompt of {reply['usage']['prompt_tokens']} tokens")
    print(table(["", "First token, ms", "Sooner than transformers' best"], rows))


if __name__ == "__main__":
    main()
