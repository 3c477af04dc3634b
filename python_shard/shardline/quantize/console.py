"""What the command prints: log lines like the launcher's, progress, and a failure's last line."""

import json
import sys
import time
from collections.abc import Callable
from datetime import UTC, timedelta
from typing import TYPE_CHECKING

from loguru import logger

if TYPE_CHECKING:
    from loguru import Message

QUIET_SECONDS = 5


class Console:
    def __init__(self, as_json: bool, level: str) -> None:
        self._as_json = as_json
        logger.remove()
        logger.add(self._print, level=level)

    def begin(self, phase: str) -> None:
        logger.debug(phase)

    def transfer(self, label: str, total: int) -> Callable[[int], None]:
        advance = self.count(label, total / 1e6, "MB")
        return lambda count: advance(count / 1e6)

    def count(self, label: str, total: float, unit: str) -> Callable[[float], None]:
        done, started = 0.0, time.monotonic()
        reported = started

        def advance(count: float) -> None:
            nonlocal done, reported
            done += count
            if done and time.monotonic() - reported > QUIET_SECONDS:
                reported = time.monotonic()
                logger.info(f"{label}: {done:,.0f} of {total:,.0f} {unit}, {time_left(started, done, total)}")

        return advance

    def fail(self, name: str, cause: str, hint: str = "", details: str = "") -> None:
        last_line = f"Error: {name}: {' '.join(cause.split())}"
        if self._as_json:
            error = {"name": name, "cause": cause, "details": details.splitlines(), "hint": hint or None}
            print(json.dumps({"level": "ERROR", "message": last_line, "error": error}), file=sys.stderr)
            return
        above = [*details.splitlines(), *([f"hint: {hint}"] if hint else [])]
        print(*map(_printable, [*above, *[""] * bool(above), last_line]), sep="\n", file=sys.stderr)

    def _print(self, message: "Message") -> None:
        record = message.record
        stamp = record["time"].astimezone(UTC).strftime("%FT%T.%fZ")
        level = record["level"].name.removesuffix("ING")
        fields = {"timestamp": stamp, "level": level, "message": record["message"]}
        line = json.dumps(fields) if self._as_json else f"{stamp} {level:>5} {_printable(record['message'])}"
        print(line, file=sys.stderr, flush=True)


def time_left(started: float, done: float, total: float) -> str:
    return f"{timedelta(seconds=round((time.monotonic() - started) * max(0, total - done) / done))} left"


def _printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
