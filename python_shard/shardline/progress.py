"""What this process has done so far. A heartbeat reports it, to tell a frozen shard from a slow one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Progress:
    count: int = 0
    # One entry for each wait under way. On a GPU, one thread queues a step while another awaits the last.
    _waits: list[None] = field(default_factory=list)
    # Libraries that work outside the interpreter keep a count and a flag of their own.
    _other_counts: list[Callable[[], int]] = field(default_factory=list)
    _other_waits: list[Callable[[], bool]] = field(default_factory=list)

    def include(self, count: Callable[[], int], is_waiting: Callable[[], bool]) -> None:
        self._other_counts.append(count)
        self._other_waits.append(is_waiting)

    @property
    def total(self) -> int:
        return self.count + sum(count() for count in self._other_counts)

    @property
    def in_collective(self) -> bool:
        return bool(self._waits) or any(is_waiting() for is_waiting in self._other_waits)

    @contextmanager
    def waiting_for_ranks(self) -> Iterator[None]:
        self._waits.append(None)
        try:
            yield
        finally:
            self._waits.pop()


PROGRESS = Progress()
