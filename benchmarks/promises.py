"""Measures the pause after a crash, the memory plan's error, sampling's cost, and idling."""

import json
import os
import random
import signal
import statistics
import subprocess
import threading
import time
from itertools import pairwise
from pathlib import Path

from serving import BINARY, GPT2, SMOL, Server, cpu_name, serving
from shardline.bench.client import words
from watching import held_bytes, processes
from workloads import batch, over_http, single

EVERY_FILTER = {"temperature": 0.8, "top_k": 200, "top_p": 0.9, "typical_p": 0.95}
EVERY_PENALTY = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1}
SAMPLERS: dict[str, dict[str, object]] = {
    "greedy": {},
    "temperature and top-p": {"temperature": 0.8, "top_p": 0.9},
    "every filter and penalty, a bias and 5 log-probabilities": {
        **EVERY_FILTER,
        **EVERY_PENALTY,
        "logit_bias": {"0": -100, "1": -100, "2": -100},
        "logprobs": 5,
    },
}


def cpu_seconds(server: Server) -> float:
    stats = (
        Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in processes(server.pid)
    )
    return sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")


def pause_after_kill(server: Server) -> float:
    victim = server.status()["shards"][-1]["pid"]
    killer = threading.Timer(0.5, os.kill, (victim, signal.SIGKILL))
    killer.start()
    (stream,) = over_http(server.url)([words(random.Random(0), 32)], 256)
    killer.join()
    return max(after - before for before, after in pairwise(stream.arrivals))


def memory_against_plan(model: str, shards: str) -> str:
    command = [BINARY, "check", "--json", "--model-id", model, "--device", "cpu", "--port", "0"]
    command += ["--num-shard", shards]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["plan"]
    cache = sum(rank["cache_bytes"] for rank in plan["ranks"])
    with serving(model, "--num-shard", shards) as server:
        (stream,) = over_http(server.url)([words(random.Random(0), 600)], 8)
        measured = held_bytes(server.pid)
    planned = plan["total_bytes"] - cache + cache * (stream.prompt_tokens + 8) / plan["cache_tokens"]
    error = planned / measured - 1
    return f"| {model} | {shards} | {planned / 1e6:,.0f} | {measured / 1e6:,.0f} | {error:+.1%} |"


def sampling_costs(server: Server) -> None:
    print("| sampling | one stream, ms a token | 16 streams, ms a step |\n| --- | --- | --- |")
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in SAMPLERS}
    for turn in range(3):
        for name, settings in SAMPLERS.items():
            complete, rng = over_http(server.url, seed=turn, **settings), random.Random(turn)
            times[name].append(
                (1000 / single(complete, rng)["decode_tok_s"], batch(complete, rng)["gap_p50_ms"])
            )
    for name, pairs in times.items():
        print(
            f"| {name} |",
            " | ".join(f"{statistics.median(column):.1f}" for column in zip(*pairs, strict=True)),
            "|",
        )


def main() -> None:
    print(f"\nOn {len(os.sched_getaffinity(0))} cores of {cpu_name()}\n")
    print("| model | shards | planned, MB | measured PSS, MB | error |\n| --- | --- | --- | --- | --- |")
    for model in (SMOL, GPT2):
        for shards in "12":
            print(memory_against_plan(model, shards), flush=True)
    print()
    with serving(SMOL) as server:
        sampling_costs(server)
    with serving(SMOL, "--num-shard", "2") as server:
        pauses = [pause_after_kill(server) for _ in range(5)]
        assert server.status()["restarts"] == len(pauses)
        print(
            f"\nAfter SIGKILL to one of 2 shards, a stream pauses {min(pauses):.2f} to {max(pauses):.2f} s."
        )
        before = cpu_seconds(server)
        time.sleep(10)
        print(f"Idle, that server uses {(cpu_seconds(server) - before) / 10:.2%} of one core.")
    with serving(SMOL, "--num-shard", "6") as server:
        speeds = [single(over_http(server.url), random.Random(turn))["decode_tok_s"] for turn in range(3)]
        print(f"On 6 shards, one stream runs at {statistics.median(speeds):.1f} tok/s.")


if __name__ == "__main__":
    main()
