"""What a run says of each decoder layer, and of the whole."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

from loguru import logger

from shardline.problems import size_text
from shardline.quantize.folder import Folder
from shardline.shard import start as shard


class Reporter(shard.Reporter, Protocol):
    def count(self, label: str, total: int) -> Callable[[int], None]: ...


def time_left(started: float, done: int, total: int) -> str:
    return f"{timedelta(seconds=round((time.monotonic() - started) * (total - done) / done))} left"


def log_layers(modules: dict[str, dict[str, Any]]) -> None:
    """Experts are many, so only those that fell back get a line of their own."""
    for name, facts in modules.items():
        if "fallback" in facts:
            remark = f"round-to-nearest, since {facts['fallback']}; tokens: {facts['tokens']}"
            logger.info(f"{name}: error {facts['error']:.2%}; {remark}")
        elif ".experts." not in name:
            logger.info(f"{name}: error {facts['error']:.2%}")
    if errors := [facts["error"] for name, facts in modules.items() if ".experts." in name]:
        median = statistics.median(errors)
        logger.info(f"{len(errors)} layers of experts: error {median:.2%}, at most {max(errors):.2%}")


def summarise(folder: Folder, size: int) -> list[str]:
    """Logs the warnings, and returns the lines of the command's result."""
    layers = folder.state["layers"].values()
    perplexity = folder.state["perplexity"]
    for reason, count in Counter(each["fallback"] for each in layers if "fallback" in each).items():
        logger.warning(f"Fallback to round-to-nearest in {count} of {len(layers)} layers, where {reason}")
    if raised := sum(each.get("damping", 0) > folder.state["inputs"]["damping"] for each in layers):
        logger.warning(f"{raised} of {len(layers)} layers were ill-conditioned, and their damping was raised")
    return [
        f"Wrote {size_text(size)} to {folder.path}",
        f"Perplexity on {perplexity['tokens']:,} tokens {perplexity['text']}: "
        f"{perplexity['before']:.2f} before, {perplexity['after']:.2f} after",
    ]
