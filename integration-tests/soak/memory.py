"""The server's memory, as the kernel counts it."""

import re
from contextlib import suppress
from pathlib import Path

SAMPLE_SECONDS = 0.2


def _bytes(pid, kinds):
    with suppress(OSError):
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        return 1024 * sum(map(int, re.findall(rf"^(?:{kinds}):\s+(\d+)", rollup, re.MULTILINE)))
    return 0


def own_megabytes(pid):
    """Without mapped files, whose share changes with whatever else on the host uses torch."""
    return _bytes(pid, "Pss_Anon|Pss_Shmem") / 1e6


class Watch:
    """Samples the summed PSS of all the server's processes."""

    def __init__(self, server):
        self.server, self.peak = server, 0

    def sample(self):
        return sum(_bytes(pid, "Pss") for pid in [self.server.process.pid, *self.server.descendants()])

    def run(self, stop):
        while not stop.wait(SAMPLE_SECONDS):
            # The pages that a process shared are counted twice if it ends in the middle of a sample.
            if (held := self.sample()) > self.peak:
                self.peak = max(self.peak, min(held, self.sample()))
