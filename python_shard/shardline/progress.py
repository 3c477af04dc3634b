"""What this process has done so far. A heartbeat reports it, to tell a frozen shard from a slow one."""

from dataclasses import dataclass


@dataclass
class Progress:
    count: int = 0
    in_collective: bool = False


PROGRESS = Progress()
