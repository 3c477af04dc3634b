"""Load-tests the /v1/completions route of any OpenAI-compatible server. Each figure is a median."""

import argparse
import http.client
import json
import math
import os
import random
import statistics
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NoReturn

# Common words, so that one word is about one token.
TEXT = """time year people way day man thing woman life child world school state family student group
country problem hand part place case week company system program question work number night point home
water room mother area money story fact month book eye job word business side kind head house service
friend father power hour game line end law car city name team minute idea body back face level office
door health person art war history good new first last long great little old big high small large young"""
WORDS = TEXT.split()

Figures = dict[str, float]


class LoadError(Exception):
    """The server did not do what the request asked."""


@dataclass(frozen=True)
class Stream:
    start: float
    # When each chunk with text, or an early finish, arrived.
    arrivals: list[float]
    end: float
    prompt_tokens: int

    def first_token(self) -> Figures:
        return {"ttft_ms": 1000 * (self.arrivals[0] - self.start), "prompt_tokens": self.prompt_tokens}


Complete = Callable[[Sequence[str], int], list[Stream]]


@dataclass(frozen=True)
class Client:
    url: str
    model: str = "default"
    timeout: float = 300
    extra: dict[str, Any] = field(default_factory=dict)

    def complete(self, prompts: Sequence[str], tokens: int) -> list[Stream]:
        """Streams all prompts at once, and checks that each answer is exactly `tokens` long."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self._stream(prompt, tokens), prompts))

    def _request(self, prompt: str, tokens: int) -> urllib.request.Request:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}} | self.extra
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("SHARDLINE_BENCH_API_KEY"):
            headers["Authorization"] = f"Bearer {key}"
        base = self.url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        payload = json.dumps({key: value for key, value in body.items() if value is not None})
        return urllib.request.Request(f"{base}/v1/completions", payload.encode(), headers)

    def _stream(self, prompt: str, tokens: int) -> Stream:
        arrivals: list[float] = []
        usage: dict[str, int] = {}
        start = time.perf_counter()
        try:
            response = urllib.request.urlopen(self._request(prompt, tokens), timeout=self.timeout)
        except urllib.error.HTTPError as error:
            raise LoadError(f"status {error.code}: {error.read(500)!r}") from error
        with response:
            for line in response:
                now = time.perf_counter()
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:])
                if "error" in event:
                    raise LoadError(f"the stream ended in an error: {event['error']!r}")
                usage = event.get("usage") or usage
                for choice in event.get("choices") or []:
                    if choice.get("text") or (choice.get("finish_reason") and not arrivals):
                        arrivals.append(now)
        if usage.get("completion_tokens") != tokens:
            raise LoadError(f"{tokens} tokens were asked for, and `usage` says {usage or 'nothing'}")
        if len(arrivals) < min(tokens, 2):
            raise LoadError(f"{tokens} tokens came in {len(arrivals)} chunks, so they were not streamed")
        return Stream(start, arrivals, time.perf_counter(), usage["prompt_tokens"])


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def single(complete: Complete, rng: random.Random) -> Figures:
    """One stream of 128 tokens."""
    (stream,) = complete([words(rng, 32)], 128)
    return {"decode_tok_s": 127 / (stream.end - stream.arrivals[0])} | stream.first_token()


def batch(complete: Complete, rng: random.Random) -> Figures:
    """16 streams, 128 tokens in and 64 out, prefill included."""
    streams = complete([words(rng, 128) for _ in range(16)], 64)
    wall = max(stream.end for stream in streams) - min(stream.start for stream in streams)
    gaps = sorted(after - before for stream in streams for before, after in pairwise(stream.arrivals))
    return {
        "output_tok_s": 64 * len(streams) / wall,
        "gap_p50_ms": 1000 * statistics.median(gaps),
        "gap_p99_ms": 1000 * gaps[math.ceil(0.99 * len(gaps)) - 1],
        "ttft_p50_ms": statistics.median(stream.first_token()["ttft_ms"] for stream in streams),
    }


def prefill(complete: Complete, rng: random.Random) -> Figures:
    """The time to the first token after 1,024."""
    return complete([words(rng, 1024)], 1)[0].first_token()


def prefix(complete: Complete, rng: random.Random) -> Figures:
    """The same, when the server has just seen those 1,024."""
    shared = words(rng, 1024)
    complete([f"{shared} {words(rng, 16)}"], 1)
    return complete([f"{shared} {words(rng, 16)}"], 1)[0].first_token()


# The first of each workload's figures is its headline.
WORKLOADS = {workload.__name__: workload for workload in (single, batch, prefill, prefix)}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.format_usage()}\nError: ArgumentValidation: {message}\n")


def parse_arguments() -> argparse.Namespace:
    epilog = "\n".join(f"{name}: {workload.__doc__}" for name, workload in WORKLOADS.items())
    epilog += "\n\nA bearer key is read from SHARDLINE_BENCH_API_KEY."
    parser = Parser(
        "shardline bench", None, __doc__, epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:3000")
    parser.add_argument("--model", default="default")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, choices=range(1, 21), default=3, metavar="1..20")
    parser.add_argument(
        "--seed", type=int, default=0, help="change it to rerun on a server that caches prompts"
    )
    parser.add_argument("--timeout", type=float, default=300, help="seconds to wait for a read")
    parser.add_argument(
        "--extra", type=json.loads, default={}, help="JSON merged into requests; null drops a field"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON line for each workload")
    arguments = parser.parse_args()
    if not arguments.url.startswith(("http://", "https://")):
        parser.error("`--url` must start with http:// or https://")
    if not isinstance(arguments.extra, dict):
        parser.error("`--extra` must be a JSON object")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    client = Client(arguments.url, arguments.model, arguments.timeout, arguments.extra)
    try:
        client.complete([words(random.Random(f"{arguments.seed}/warm-up"), 8)], 4)
        for name in arguments.workloads:
            rng = random.Random(f"{arguments.seed}/{name}")
            runs = [WORKLOADS[name](client.complete, rng) for _ in range(arguments.repeats)]
            medians = {key: round(statistics.median(run[key] for run in runs), 2) for key in runs[0]}
            if arguments.json:
                headlines = [round(next(iter(run.values())), 2) for run in runs]
                print(json.dumps({"workload": name, **medians, "runs": headlines}), flush=True)
            else:
                print(f"{name:8}", *(f"{key} {value:<9g}" for key, value in medians.items()), flush=True)
    except (LoadError, OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(f"Error: BenchmarkFailed: {arguments.url}: {error}")


if __name__ == "__main__":
    main()
