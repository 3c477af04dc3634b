"""How long a short prompt waits behind a long one, and how fast streams run under a JSON schema."""

import argparse
import http.client
import json
import os
import random
import re
import statistics
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from serving import SMOL, Server, cpu_name, serving
from tables import spread, table

LONG_PROMPT_TOKENS, SHORT_PROMPTS = 8000, 4
STREAMS, NEW_TOKENS = 16, 96
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
    },
    "required": ["name", "age", "hobbies"],
    "additionalProperties": False,
}
# It cannot be met in `NEW_TOKENS`, so all streams run side by side to their ends.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 20}
UNDER_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}
}


def counter(server: Server, name: str) -> int:
    """Gives the sum over its labels."""
    with urllib.request.urlopen(f"{server.url}/metrics") as response:
        found = re.findall(rf"^{name}(?:{{.*}})? (\d+)$", response.read().decode(), re.MULTILINE)
    return sum(map(int, found))


@contextmanager
def streaming(
    server: Server, prompt: str | list[int], tokens: int, **fields: object
) -> Iterator[Iterator[float]]:
    """Returns once the request is queued, and gives the time of each token. Leaving cancels the request."""
    body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "return_token_ids": True, **fields}
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            assert response.status == 200, response.read()
            events = (json.loads(line[5:]) for line in response if line.startswith(b"data: {"))
            yield (
                time.perf_counter() for event in events for _ in event["choices"][0].get("token_ids") or ()
            )


def short_behind_long(server: Server) -> list[list[str]]:
    """A wait counts each step that ended between the request and its first token, those in flight too."""
    steps, milliseconds = [], []
    long_prompt = random.Random(0).choices(range(100, 250), k=LONG_PROMPT_TOKENS)
    with streaming(server, long_prompt, 1):
        for turn in range(SHORT_PROMPTS):
            before, began = counter(server, "tgi_batch_inference_success"), time.perf_counter()
            with streaming(server, f"{turn} plus {turn} is", 1) as arrivals:
                milliseconds.append(1000 * (next(arrivals) - began))
            steps.append(counter(server, "tgi_batch_inference_success") - before)
        assert counter(server, "shardline_generated_tokens_total") == SHORT_PROMPTS, (
            "the long prompt has ended"
        )
    behind = f"A short prompt's first token behind {LONG_PROMPT_TOKENS:,} tokens"
    return [[f"{behind}, steps", spread(steps)], [f"{behind}, ms", spread(milliseconds)]]


def schema_beside_plain(server: Server, rounds: int) -> list[list[str]]:
    def arrivals_of(seed: int) -> list[float]:
        fields = UNDER_SCHEMA if seed % 2 else {"ignore_eos": True}
        with streaming(
            server, "Some people, as JSON:", NEW_TOKENS, temperature=0.8, seed=seed, **fields
        ) as arrivals:
            return list(arrivals)

    plain: list[float] = []
    guided: list[float] = []
    shares: list[float] = []
    for turn in range(rounds):
        with ThreadPoolExecutor(2 * STREAMS) as pool:
            streams = list(pool.map(arrivals_of, range(2 * STREAMS * turn, 2 * STREAMS * (turn + 1))))
        # Only the time in which all of them ran counts.
        start, end = max(stream[0] for stream in streams), min(stream[-1] for stream in streams)
        assert start < end, "some streams had ended before others began"
        speeds = [sum(start < at <= end for at in stream) / (end - start) for stream in streams]
        plain += speeds[::2]
        guided += speeds[1::2]
        shares.append(100 * min(speeds[1::2]) / statistics.median(speeds[::2]))
    return [
        [f"Each of {STREAMS} streams with no grammar, tok/s", spread(plain)],
        [f"Each of {STREAMS} beside them under a JSON schema, tok/s", spread(guided)],
        ["The slowest under the schema, % of the others' median", spread(shares)],
        ["Masks that missed their step", str(counter(server, "shardline_late_masks_total"))],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=SMOL, help="its context length must be above 8,000 tokens")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    print(f"\n{given.model_id} on {len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    with serving(given.model_id, "--max-total-tokens", str(LONG_PROMPT_TOKENS + 1)) as server:
        rows = short_behind_long(server) + schema_beside_plain(server, given.rounds)
    print(table(["", "median (range)"], rows))


if __name__ == "__main__":
    main()
