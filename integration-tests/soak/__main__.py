import argparse
import math
import re
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from random import Random

from harness import SMOL, Server, wait_until
from soak import mix
from soak.faults import STEP_TIMEOUT, Faults
from soak.traffic import CLIENTS, FAILURES, MOST_OPEN, Traffic

FULL_SECONDS, FULL_FAULTS = 900, 30
SECONDS_BETWEEN_BURSTS = (20, 50)
MOST_DRIFT = 0.05
REPORT_SECONDS = 30
# An idle launcher or shard gives freed memory back within this time.
REST_SECONDS = 3
# Small enough for the mix to overfill the cache, and for its long prompts to be cut into chunks.
LIMITS = ["--max-total-tokens", 1024, "--max-batch-total-tokens", 1024, "--max-batch-prefill-tokens", 64]


def own_megabytes(pid):
    """Without mapped files, whose share changes with whatever else on the host uses torch."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+)", rollup, re.MULTILINE))) * 1024 / 1e6


def levels(server, traffic, seed):
    """After the same work each time: a restart empties the cache, whose pages count only once used."""
    traffic.burst(Random(seed))
    traffic.replay()
    wait_until(lambda: server.open_generations() == 0)
    time.sleep(REST_SECONDS)
    processes = [server.process.pid, *server.descendants()]
    return {
        "memory in MB": sum(map(own_megabytes, processes)),
        "open files": sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in processes),
    }, own_megabytes(server.process.pid)


def listed(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"


def disturb(server, traffic, faults, seconds, seed):
    def bursts(random, stop):
        while not stop.wait(random.uniform(*SECONDS_BETWEEN_BURSTS)):
            traffic.burst(random)

    stop, began, jobs = (
        threading.Event(),
        time.monotonic(),
        [faults.inflict, bursts, *[traffic.client] * CLIENTS],
    )
    with ThreadPoolExecutor(len(jobs)) as pool:
        running = [pool.submit(job, Random(f"{seed}-{number}"), stop) for number, job in enumerate(jobs)]
        try:
            while running and not traffic.complaints:
                left = began + seconds - time.monotonic()
                if left <= 0:
                    stop.set()
                done, running = wait(
                    running, left if 0 < left < REPORT_SECONDS else REPORT_SECONDS, FIRST_EXCEPTION
                )
                for job in done:
                    job.result()
                traffic.note_hung()
                print(
                    f"{time.monotonic() - began:4.0f} s: {faults.survived} faults; {listed(traffic.counts)}",
                    flush=True,
                )
        finally:
            stop.set()
            if running:
                # Nothing else would release a client that hangs.
                server.process.kill()


def soak(model, seconds, seed):
    """Returns what went wrong."""
    flags = [
        "--num-shard",
        2,
        "--step-timeout",
        STEP_TIMEOUT,
        "--max-concurrent-requests",
        MOST_OPEN,
        *LIMITS,
    ]
    with Server(model, *flags) as server:
        print(f"Seed {seed}: taking the undisturbed answers, and warming up", flush=True)
        traffic, faults = Traffic(server, mix.make(Random(seed))), Faults(server)
        before, launcher_before = levels(server, traffic, seed)
        disturb(server, traffic, faults, seconds, seed)
        if traffic.complaints:
            return [server.log[-4000:], *traffic.complaints[:5]]
        after, launcher_after = levels(server, traffic, seed)
        with suppress(AssertionError):
            wait_until(lambda: not server.status()["kv_blocks"]["in_use"])
        status, preemptions = server.status(), server.metric("shardline_preemptions_total")

    problems, needed = traffic.complaints[:5], math.floor(FULL_FAULTS * seconds / FULL_SECONDS)
    print(f"Shards: {listed(faults.counts)}; {status['restarts']} restarts, {preemptions:.0f} preemptions")
    print(f"Answers: {listed(dict(traffic.counts) | {name: traffic.counts[name] for name in FAILURES})}")
    print(f"Blocks in use: {status['kv_blocks']['in_use']} of {status['kv_blocks']['total']}")
    for name in before:
        drift = after[name] / before[name] - 1
        print(f"All processes' {name}: {before[name]:.0f}, then {after[name]:.0f} ({drift:+.1%})")
        problems += [f"{name} moved by over {MOST_DRIFT:.0%}"] * (abs(drift) > MOST_DRIFT)
    print(f"Of that memory, the launcher's: {launcher_before:.1f}, then {launcher_after:.1f}")
    problems += [f"there were {faults.survived} faults, not {needed}"] * (faults.survived < needed)
    problems += ["blocks are still in use"] * bool(status["kv_blocks"]["in_use"])
    return problems + ["no burst overloaded the server"] * (not traffic.counts["turned away"])


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=")
    parser.add_argument("--model-id", default=SMOL, help="it needs a chat template")
    parser.add_argument("--seconds", type=float, default=FULL_SECONDS, help="how long the faults go on")
    parser.add_argument("--seed", type=int, default=0, help="of the requests, and of the order of everything")
    given = parser.parse_args()
    if problems := soak(given.model_id, given.seconds, given.seed):
        sys.exit("\n".join([*problems, "The soak failed."]))
    print("The soak passed.")


if __name__ == "__main__":
    main()
