"""What this process has done so far. A heartbeat reports it, to tell a frozen shard from a slow one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Progress:
    count: int = 0
    # One entry for each wait under way. On a GPU, one thread queues a step while another awaits the last.
    _waits: list[None] = field(default_factory=list)

    @property
    def in_collective(self) -> bool:
        return bool(self._waits)

    @contextmanager
    def waiting_for_ranks(self) -> Iterator[None]:
        self._waits.append(None)
        try:
            yield
        finally:
            self._waits.pop()


PROGRESS = Progress()
