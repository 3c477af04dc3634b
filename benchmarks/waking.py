"""Waking against recovering from a kill, and a long prefix from `--kv-cache-dir` against computing it."""

import argparse
import os
import random
import signal
import statistics
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from random_models import save
from serving import SMOL, Server, cpu_name, post, serving
from tables import spread, table

ROUNDS, PREFIX_TOKENS, QUESTION_TOKENS = 5, 8000, 12
# Three layers in four are recurrent, as in the published Qwen3.5.
RECURRENT = {
    "vocab_size": 49_152,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "max_position_embeddings": 8192,
}


def answer(server: Server, prompt: list[int], new_tokens: int = 1) -> Any:
    fields = {"max_tokens": new_tokens, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    return post(server, "/v1/completions", {"prompt": prompt} | fields)["choices"]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return 1000 * (time.perf_counter() - began), result


def waking_row() -> list[str]:
    """Each time is from the moment that there is no shard until a short answer is whole."""
    woken, recovered = [], []
    with serving(SMOL) as server:
        expected = answer(server, [1, 2, 3], 4)
        for _ in range(ROUNDS):
            urllib.request.urlopen(f"{server.url}/sleep", b"").close()
            woken.append(timed(lambda: answer(server, [1, 2, 3], 4)))
            os.kill(server.status()["shards"][0]["pid"], signal.SIGKILL)
            recovered.append(timed(lambda: answer(server, [1, 2, 3], 4)))
    assert all(result == expected for _, result in woken + recovered)
    return [spread([took for took, _ in each]) for each in (woken, recovered)]


def evict(folder: Path) -> None:
    os.sync()
    for path in folder.rglob("*.block"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prefix_row(name: str, model: str, folder: Path) -> list[str]:
    """Each round has a new server, and finds the files on the disk and not in the page cache."""
    prompt = random.Random(0).choices(range(100, 49_000), k=PREFIX_TOKENS + QUESTION_TOKENS)
    flags = ("--prefix-caching", "true", "--kv-cache-dir", str(folder))
    with serving(model, *flags) as server:
        computed, expected = timed(lambda: answer(server, prompt))
    loaded = []
    for _ in range(3):
        evict(folder)
        with serving(model, *flags) as server:
            loaded.append(timed(lambda: answer(server, prompt)))
    assert all(result == expected for _, result in loaded)
    times, size = [took for took, _ in loaded], sum(path.stat().st_size for path in folder.rglob("*.block"))
    ratio = computed / statistics.median(times)
    return [name, f"{computed:,.0f}", spread(times), f"{ratio:.0f}×", f"{size / 1e6:.0f}"]  # noqa: RUF001


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    transformers.logging.disable_progress_bar()
    print(f"\nOn {cpu_name()}. Every answer has the same bits.\n")
    print(table(["Waking, ms", "Recovering from a kill, ms"], [waking_row()]), flush=True)
    with TemporaryDirectory(dir="/var/tmp") as temporary:
        root = Path(temporary)
        recurrent = save(transformers.AutoConfig.for_model("qwen3_5_text", **RECURRENT), root / "model")
        models = {"SmolLM2-135M": SMOL, "Qwen3.5's layers, with random weights": str(recurrent)}
        rows = [prefix_row(name, model, root / str(at)) for at, (name, model) in enumerate(models.items())]
    print(
        table([f"{PREFIX_TOKENS:,} tokens", "Computed, ms", "From the disk, ms", "Gain", "Files, MB"], rows)
    )


if __name__ == "__main__":
    main()
