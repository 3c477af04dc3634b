"""Load-tests the /v1/completions route of any OpenAI-compatible server."""

import argparse
import json
import random
import signal
import sys
import time
from dataclasses import replace
from typing import Any, NoReturn

from shardline.bench import load
from shardline.bench.client import Client, RequestFailed, words

# Each open request takes a thread.
MAX_AT_ONCE = 4096
RANGES = {
    "concurrency": (1, MAX_AT_ONCE),
    "rate": (0.001, 10_000),
    "requests": (1, 100_000),
    "input_tokens": (1, 1_000_000),
    "output_tokens": (1, 1_000_000),
    "timeout": (0.1, 86_400),
}
MAX_WORDS = 100_000_000
TOTALS = """\
{completed:,} of {requests:,} requests in {seconds:.1f} s: {prompt_tokens:,} tokens in, {output_tokens:,} out
{requests_per_second:,} requests and {output_tokens_per_second:,} output tokens a second
"""
LATENCIES = {"first_token_ms": "first token", "between_tokens_ms": "between tokens", "request_ms": "request"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.format_usage()}\nError: ArgumentValidation: {message}\n")


def parse_arguments() -> argparse.Namespace:
    parser = Parser("shardline bench", None, __doc__, "A bearer key is read from SHARDLINE_BENCH_API_KEY.")
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:3000")
    parser.add_argument("--model", help="default: the first that the server lists")
    pace = parser.add_mutually_exclusive_group()
    pace.add_argument("--concurrency", type=int, help="requests open at any time (default: 1)")
    pace.add_argument(
        "--rate", type=float, help="requests a second, at random moments, however many are open"
    )
    parser.add_argument("--requests", type=int, help="default: 4 times the concurrency, or at least 16")
    parser.add_argument("--input-tokens", type=int, default=128, help="words in a prompt (default: 128)")
    parser.add_argument("--output-tokens", type=int, default=64, help="default: 64")
    parser.add_argument("--seed", type=int, help="repeats the prompts, which a server may then have cached")
    parser.add_argument(
        "--timeout", type=float, default=300, help="seconds to wait for a read (default: 300)"
    )
    parser.add_argument(
        "--extra", type=json.loads, default={}, help="JSON for each request; null drops a field"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args()
    if not arguments.url.startswith(("http://", "https://")):
        parser.error("`--url` must start with http:// or https://")
    if not isinstance(arguments.extra, dict):
        parser.error("`--extra` must be a JSON object")
    for name, (minimum, maximum) in RANGES.items():
        if (value := getattr(arguments, name)) is not None and not minimum <= value <= maximum:
            parser.error(f"`--{name.replace('_', '-')}` is {value}, but must be from {minimum} to {maximum}")
    arguments.requests = arguments.requests or max(16, 4 * (arguments.concurrency or 1))
    if arguments.requests * arguments.input_tokens > MAX_WORDS:
        parser.error(f"`--requests` times `--input-tokens` must be at most {MAX_WORDS:,}")
    return arguments


def table(figures: dict[str, Any]) -> str:
    lines = [
        TOTALS.format_map(figures),
        f"{'ms':16}" + "".join(f"{name:>11}" for name in ("mean", "median", "p90", "p99", "longest")),
    ]
    for key, name in LATENCIES.items():
        if figures[key]:
            lines.append(f"{name:16}" + "".join(f"{each:11,.1f}" for each in figures[key].values()))
    return "\n".join(lines)


def run(arguments: argparse.Namespace) -> None:
    client = Client(arguments.url, timeout=arguments.timeout, extra=arguments.extra)
    client = replace(client, model=arguments.model or client.first_model())
    rng = random.Random(arguments.seed)
    # This warms the server up, and finds what every request would be refused for.
    client.stream(words(rng, arguments.input_tokens), min(4, arguments.output_tokens))
    prompts = [words(rng, arguments.input_tokens) for _ in range(arguments.requests)]
    arrivals = load.arrival_times(rng, len(prompts), arguments.rate) if arguments.rate else []
    began = time.perf_counter()
    concurrency = MAX_AT_ONCE if arrivals else arguments.concurrency or 1
    results = load.send(client, prompts, arguments.output_tokens, concurrency, arrivals)
    figures = load.summary(results, time.perf_counter() - began)
    print(json.dumps(figures) if arguments.json else table(figures), flush=True)
    if failures := figures["failures"]:
        raise RequestFailed(
            f"{sum(failures.values())} requests failed, most with: {max(failures, key=failures.get)}"
        )


def main() -> None:
    # Python would first wait for every open request.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = parse_arguments()
    try:
        run(arguments)
    except RequestFailed as failure:
        sys.exit(f"Error: BenchmarkFailed: {arguments.url}: {failure}")


if __name__ == "__main__":
    main()
