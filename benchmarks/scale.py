"""SmolLM2 at ten times the usual size: 160 streams, and a context of 8,000 tokens."""

import random
import statistics

from random_models import Arithmetic
from serving import serving, smol_folder
from shardline.bench.client import words
from tables import spread, table
from watching import held_bytes
from workloads import batch, first_token, over_http

ROUNDS = 3
SHORT, LONG = 800, 8000


def main() -> None:
    model = smol_folder()
    with serving(str(model), "--max-concurrent-requests", "160") as server:
        complete, rng = over_http(server.url), random.Random(0)
        first_token(complete([words(rng, SHORT)], 1)[0])
        times: dict[int, list[float]] = {SHORT: [], LONG: []}
        held: dict[int, int] = {}
        for length in (SHORT, LONG) * ROUNDS:
            times[length].append(first_token(complete([words(rng, length)], 1)[0])["ttft_ms"])
            held.setdefault(length, held_bytes(server.pid))
        few, many = (
            [batch(complete, rng, count)["output_tok_s"] for _ in range(rounds)]
            for count, rounds in ((16, ROUNDS), (160, 1))
        )
    work = Arithmetic.of(model)
    short, long = (work.matmuls(length) + work.attention(0, length) for length in (SHORT, LONG))
    slower = statistics.median(times[LONG]) / statistics.median(times[SHORT])
    grown, cached = (held[LONG] - held[SHORT]) / 1e6, (LONG - SHORT) * work.cache_bytes / 1e6
    rows = [
        ["16 and 160 streams, tok/s", spread(few), spread(many), f"{many[0] / statistics.median(few):.2f}x"],
        [
            "Prefill of 800 and 8,000 tokens, ms",
            *map(spread, times.values()),
            f"{slower:.1f}x, for {long / short:.1f}x the arithmetic",
        ],
        [
            "Memory after each, MB",
            *(f"{each / 1e6:,.0f}" for each in held.values()),
            f"{grown:.0f} more, for {cached:.0f} of cache",
        ],
    ]
    print(table(["", "Usual", "Ten times", ""], rows))


if __name__ == "__main__":
    main()
