"""Silences the log for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

from loguru import logger

# This has an entry for each `quietly` that is open.
_QUIET: list[bool] = []


@contextmanager
def quietly() -> Iterator[None]:
    """Drops the log lines of a model that is built only to be measured."""
    _QUIET.append(True)
    logger.disable("shardline")
    try:
        yield
    finally:
        _QUIET.pop()
        if not _QUIET:
            logger.enable("shardline")
