"""The loads that the figures come from. The first of each one's figures is its headline."""

import random
import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

from shardline.bench import load
from shardline.bench.client import Client, Stream, words

Figures = dict[str, float]
# This answers all prompts at once, each with exactly so many tokens.
Complete = Callable[[Sequence[str], int], list[Stream]]


def over_http(url: str, **fields: object) -> Complete:
    def complete(prompts: Sequence[str], tokens: int) -> list[Stream]:
        # Without ids, a token that has no text would come unseen.
        client = Client(url, extra={"return_token_ids": True, **fields})
        results = load.send(client, prompts, tokens, len(prompts))
        streams = [each for each in results if isinstance(each, Stream) and each.output_tokens == tokens]
        assert streams == results, results
        return streams

    return complete


def first_token(stream: Stream) -> Figures:
    return {"ttft_ms": 1000 * (stream.arrivals[0] - stream.start)}


def single(complete: Complete, rng: random.Random, tokens: int = 128, context: int = 32) -> Figures:
    (stream,) = complete([words(rng, context)], tokens)
    assert len(stream.arrivals) == tokens
    return {"decode_tok_s": (tokens - 1) / (stream.end - stream.arrivals[0])}


def long(complete: Complete, rng: random.Random) -> Figures:
    """Decodes one stream after 4,096 tokens."""
    return single(complete, rng, 64, context=4096)


def batch(complete: Complete, rng: random.Random, count: int = 16) -> Figures:
    """Runs streams of 128 tokens in and 64 out, prefill included."""
    streams = complete([words(rng, 128) for _ in range(count)], 64)
    wall = max(stream.end for stream in streams) - min(stream.start for stream in streams)
    gaps = [after - before for stream in streams for before, after in pairwise(stream.arrivals)]
    return {"output_tok_s": 64 * count / wall, "gap_p50_ms": 1000 * statistics.median(gaps)}


def prefill(complete: Complete, rng: random.Random) -> Figures:
    """Gives the time to the first token after 1,024."""
    return first_token(complete([words(rng, 1024)], 1)[0])


WORKLOADS: dict[str, Callable[[Complete, random.Random], Figures]] = {
    workload.__name__: workload for workload in (single, batch, prefill, long)
}
