"""Embeds 1,000 sentences of mixed lengths, against sentence-transformers at its best batch size and dtype."""

import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics

import openai
import torch
from sentence_transformers import SentenceTransformer

from serving import cpu_name, serving
from tables import spread, table

MODEL = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, ROUNDS = 1000, 3


def sentences() -> list[str]:
    """They come from Python's own manual, and have from 3 to 100 words."""
    found = {" ".join(each.split()) for text in topics.values() for each in text.split(". ")}
    return random.Random(0).sample(sorted(each for each in found if 3 <= len(each.split()) <= 100), SENTENCES)


def main() -> None:
    texts = sentences()
    theirs = {
        name: SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": getattr(torch, name)})
        for name in ("float32", "bfloat16")
    }
    with serving(MODEL) as as_stored, serving(MODEL, "--dtype", "bfloat16") as halved:
        runs: dict[str, Callable[[], object]] = {
            f"sentence-transformers, {name}, batches of {size}": partial(model.encode, texts, batch_size=size)
            for name, model in theirs.items()
            for size in (16, 32)
        }
        for name, server in (("float32", as_stored), ("bfloat16", halved)):
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
            runs[f"Shardline, {name}, through the `openai` client"] = partial(
                client.embeddings.create, model=MODEL, input=texts, extra_body={"truncate": True}
            )
        speeds: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                began = time.perf_counter()
                run()
                speeds[name].append(SENTENCES / (time.perf_counter() - began))

    def against_their_best(name: str) -> str:
        dtype = name.split(", ")[1]
        rivals = [own for other, own in speeds.items() if other.startswith(f"sentence-transformers, {dtype}")]
        return f"{statistics.median(speeds[name]) / max(map(statistics.median, rivals)):.2f}x"

    print(f"{MODEL} on {cpu_name()}")
    rows = [[name, spread(own), against_their_best(name)] for name, own in speeds.items()]
    print(table(["", "Sentences a second", "Against their best in that dtype"], rows))


if __name__ == "__main__":
    main()
