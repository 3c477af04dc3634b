"""Measures our processes, or a peer's, from outside."""

import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

SAMPLE_SECONDS = 0.2


def processes(pid: int) -> list[int]:
    """This one and all its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    return found


def held_bytes(pid: int) -> int:
    """Their summed proportional set size."""
    total = 0
    for each in processes(pid):
        with suppress(OSError):
            rollup = Path(f"/proc/{each}/smaps_rollup").read_text()
            total += 1024 * sum(map(int, re.findall(r"^Pss:\s+(\d+)", rollup, re.MULTILINE)))
    return total


@contextmanager
def repeating(action: Callable[[], object]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(SAMPLE_SECONDS):
            action()

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    stdout: str
    stderr: str


def watch(command: Sequence[object], meanwhile: Callable[[int], object] | None = None) -> Run:
    """Runs it to a successful end. `meanwhile` is given its process id, five times a second."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        began, sizes = time.perf_counter(), [0]
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)

        def look() -> None:
            sizes.append(held_bytes(process.pid))
            if meanwhile:
                meanwhile(process.pid)

        with repeating(look):
            process.wait()
        seconds = time.perf_counter() - began
        stdout.seek(0)
        stderr.seek(0)
        run = Run(seconds, max(sizes), stdout.read(), stderr.read())
    if process.returncode:
        sys.exit(run.stdout[-2000:] + run.stderr[-4000:])
    return run
