"""What this process has done so far. A heartbeat reports it, to tell a frozen shard from a slow one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Progress:
    count: int = 0
    in_collective: bool = False

    @contextmanager
    def waiting_for_ranks(self) -> Iterator[None]:
        self.in_collective = True
        try:
            yield
        finally:
            self.in_collective = False


PROGRESS = Progress()
