"""Sends many requests, and sums up how they went."""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from shardline.bench.client import Client, RequestFailed, Stream

PERCENTILES = (50, 90, 99, 100)


def arrival_times(rng: random.Random, count: int, rate: float) -> list[float]:
    """Independent arrivals, scaled so that even a short run has exactly this rate."""
    return [0.0, *sorted(rng.uniform(0, count / rate) for _ in range(count - 1))]


def send(
    client: Client, prompts: Sequence[str], tokens: int, concurrency: int, arrivals: Sequence[float] = ()
) -> list[Stream | RequestFailed]:
    """`arrivals` are in seconds from now. Without them, a request starts whenever another ends."""

    def attempt(prompt: str) -> Stream | RequestFailed:
        try:
            return client.stream(prompt, tokens)
        except RequestFailed as failure:
            return failure

    with ThreadPoolExecutor(concurrency) as pool:
        began, sent = time.perf_counter(), []
        for prompt, due in zip(prompts, arrivals or [0] * len(prompts), strict=True):
            time.sleep(max(0, began + due - time.perf_counter()))
            sent.append(pool.submit(attempt, prompt))
        return [each.result() for each in sent]


def percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    """In milliseconds, by nearest rank."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    ranked = {f"p{share}": ordered[math.ceil(share * len(ordered) / 100) - 1] for share in PERCENTILES}
    return {
        name: round(1000 * each, 2) for name, each in ({"mean": sum(ordered) / len(ordered)} | ranked).items()
    }


def summary(results: Sequence[Stream | RequestFailed], seconds: float) -> dict[str, Any]:
    streams = [each for each in results if isinstance(each, Stream)]
    output_tokens = sum(each.output_tokens for each in streams)
    return {
        "requests": len(results),
        "completed": len(streams),
        "failures": dict(Counter(str(each) for each in results if isinstance(each, RequestFailed))),
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(each.prompt_tokens for each in streams),
        "output_tokens": output_tokens,
        "requests_per_second": round(len(streams) / seconds, 2),
        "output_tokens_per_second": round(output_tokens / seconds, 2),
        "first_token_ms": percentiles([each.arrivals[0] - each.start for each in streams]),
        "between_tokens_ms": percentiles([b - a for each in streams for a, b in pairwise(each.arrivals)]),
        "request_ms": percentiles([each.end - each.start for each in streams]),
    }
