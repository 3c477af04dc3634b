"""What an integer KV cache gains after 4,096 tokens, on SmolLM2-1.7B as Q4_K_M."""

import random
import statistics
from contextlib import ExitStack

import engines
from random_models import CONVERTED
from serving import SMOL_LARGE, serving, smol_folder
from tables import spread, table
from workloads import long, over_http

ROUNDS = 7
CACHES = {"16 bits": [], "int8": ["--kv-cache-dtype", "int8"], "int4": ["--kv-cache-dtype", "int4"]}


def main() -> None:
    model = smol_folder(SMOL_LARGE)
    file = engines.gguf_file(model, "Q4_K_M", CONVERTED / f"{model.name}-converted")
    speeds: dict[str, list[float]] = {name: [] for name in CACHES}
    with ExitStack() as stack:
        # Every round has the same prompt, which the prefix cache spares computing again.
        servers = {
            name: stack.enter_context(serving(str(file), *flags, "--prefix-caching", "true"))
            for name, flags in CACHES.items()
        }
        for _ in range(ROUNDS):
            for name, server in servers.items():
                speeds[name].append(long(over_http(server.url), random.Random(0))["decode_tok_s"])
    usual = statistics.median(speeds["16 bits"])
    rows = [[name, spread(own), f"{statistics.median(own) / usual:.2f}x"] for name, own in speeds.items()]
    print(table(["KV cache", "After 4,096 tokens, tok/s", "Against 16 bits"], rows))


if __name__ == "__main__":
    main()
