import argparse
import math
import sys
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from harness import wait_until
from soak import heavy, mix, models
from soak.faults import WEIGHTS, Faults, schedule
from soak.memory import Watch, own_megabytes
from soak.traffic import CLIENTS, FAILURES, HEAVY_CLIENTS, Traffic

SECONDS_BETWEEN_BURSTS = (40, 80)
MAX_DRIFT, MAX_LAUNCHER_GROWTH_MB = 0.05, 5
REPORT_SECONDS = 30
# An idle launcher or shard gives freed memory back within this time.
REST_SECONDS = 3
LAUNCHER = "the idle launcher's memory in MB"


def levels(server, traffic, seed):
    """After the same work each time: a restart empties the cache, whose pages count only once used."""
    traffic.burst(Random(seed))
    traffic.replay()
    wait_until(lambda: server.open_generations() == 0)
    time.sleep(REST_SECONDS)
    processes = [server.process.pid, *server.descendants()]
    return {
        LAUNCHER: own_megabytes(server.process.pid),
        "all processes' memory in MB": sum(map(own_megabytes, processes)),
        "all processes' open files": sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in processes),
    }


def listed(counts):
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()) or "none"


def disturb(server, traffic, faults, kinds, watch, seconds, seed):
    def bursts(random, stop):
        while not stop.wait(random.uniform(*SECONDS_BETWEEN_BURSTS)):
            traffic.burst(random)

    stop, began = threading.Event(), time.monotonic()
    clients = [bursts, *[traffic.client] * CLIENTS, *[traffic.heavy_client] * HEAVY_CLIENTS]
    with ThreadPoolExecutor(len(clients) + 2) as pool:
        inflicting, reported = pool.submit(faults.inflict, kinds, stop), began
        running = [pool.submit(job, Random(f"{seed}-{number}"), stop) for number, job in enumerate(clients)]
        running += [inflicting, pool.submit(watch.run, stop)]
        try:
            while running and not traffic.complaints:
                done, running = wait(running, 1, FIRST_COMPLETED)
                for job in done:
                    job.result()
                if inflicting.done() or time.monotonic() - began > seconds:
                    stop.set()
                traffic.note_hung()
                if time.monotonic() - reported > REPORT_SECONDS:
                    reported = time.monotonic()
                    print(
                        f"{reported - began:4.0f} s: {faults.counts.total()} faults; {listed(traffic.counts)}"
                    )
        finally:
            stop.set()
            if running:
                # Nothing else would release a client that hangs.
                server.process.kill()


def soak(model, kinds, seed, seconds=math.inf, offloaded=False):
    """Inflicts these faults on one server. Returns the counts of those it survived, and what went wrong."""
    with models.serving(model, offloaded) as (server, budget, temporary):
        fresh = own_megabytes(server.process.pid)
        traffic = Traffic(server, mix.make(Random(seed)), heavy.make(Random(seed)))
        faults, watch = Faults(server, traffic, temporary, Random(seed)), Watch(server)
        before = levels(server, traffic, seed)
        disturb(server, traffic, faults, kinds, watch, seconds, seed)
        if traffic.complaints:
            return faults.counts, [server.log[-4000:], *traffic.complaints[:5]]
        after = levels(server, traffic, seed)
        with suppress(AssertionError):
            wait_until(lambda: not server.status()["kv_blocks"]["in_use"])
        status, preemptions = server.status(), server.metric("shardline_preemptions_total")

    problems = traffic.complaints[:5]
    for kind, count in faults.counts.most_common():
        print(f"{count:5} {kind.replace('_', ' ')}, {faults.seconds[kind] / count:.1f} s each")
    print(f"Restarts: {status['restarts']}; preemptions: {preemptions:.0f}")
    print(f"Answers: {listed(dict(traffic.counts) | {name: traffic.counts[name] for name in FAILURES})}")
    print(f"Blocks in use: {status['kv_blocks']['in_use']} of {status['kv_blocks']['total']}")
    print(f"Summed PSS: at most {watch.peak / 1e6:.0f} MB, of a budget of {budget / 1e6:.0f} MB")
    print(f"The launcher's memory in MB before its first request: {fresh:.1f}")
    for name in before:
        print(f"After the warm-up and at the end, {name}: {before[name]:.1f} and {after[name]:.1f}")
        allowed = MAX_LAUNCHER_GROWTH_MB if name == LAUNCHER else MAX_DRIFT * before[name]
        problems += [f"{name} grew by over {allowed:.1f}"] * (after[name] - before[name] > allowed)
    problems += ["the summed PSS passed the budget"] * (watch.peak > budget)
    problems += ["blocks are still in use"] * bool(status["kv_blocks"]["in_use"])
    return faults.counts, problems + ["no burst overloaded the server"] * (not traffic.counts["turned away"])


def deal(kinds, names):
    """The faults for each model."""
    ends = list(accumulate(models.OFFLOADED_SHARE if name == "offloaded" else 1 for name in names))
    cuts = [0, *(round(len(kinds) * end / ends[-1]) for end in ends)]
    return [kinds[start:stop] for start, stop in pairwise(cuts)]


def main():
    parser = argparse.ArgumentParser(prog="make soak ARGS=")
    tiny = ", ".join(models.TINY)
    parser.add_argument(
        "--model-id", nargs="+", default=models.TINY, help=f"tiny ones ({tiny}), or any with a chat template"
    )
    parser.add_argument("--faults", type=int, default=1000, help="in all, shared among the models")
    parser.add_argument(
        "--kinds", nargs="+", choices=WEIGHTS, default=list(WEIGHTS), metavar="KIND", help="only these faults"
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop a model's faults after so long")
    parser.add_argument("--seed", type=int, default=0, help="of the requests, and of the order of everything")
    given, survived, began = parser.parse_args(), Counter(), time.monotonic()
    sys.stdout.reconfigure(line_buffering=True)
    kinds = schedule(Random(given.seed), given.faults, given.kinds)
    with TemporaryDirectory() as folder:
        models.make(folder, set(given.model_id) & set(models.TINY))
        for name, own in zip(given.model_id, deal(kinds, given.model_id), strict=True):
            print(f"\n{name}, seed {given.seed}: taking the undisturbed answers, and warming up")
            model = Path(folder, name) if name in models.TINY else name
            counts, problems = soak(model, own, given.seed, given.seconds, offloaded=name == "offloaded")
            survived += counts
            if problems:
                sys.exit("\n".join([*problems, f"The soak failed after {survived.total()} faults."]))
    print(f"\nFaults: {listed(dict(survived.most_common()))}")
    print(f"The soak passed: {survived.total()} faults in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
