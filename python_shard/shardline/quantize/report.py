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

METHODS = {"gptq": "GPTQ", "awq": "AWQ", "rtn": "round-to-nearest"}


class Reporter(shard.Reporter, Protocol):
    def count(self, label: str, total: int) -> Callable[[int], None]: ...


def time_left(started: float, done: int, total: int) -> str:
    return f"{timedelta(seconds=round((time.monotonic() - started) * (total - done) / done))} left"


def describe_settings(inputs: dict[str, Any]) -> str:
    """`inputs` are those of the folder's state."""
    group = "one group for all inputs" if inputs["group size"] < 0 else f"groups of {inputs['group size']}"
    parts = [METHODS[inputs["method"]], f"{inputs['bits']} bits", group]
    parts.append("symmetric" if inputs["symmetry"] else "asymmetric")
    if inputs["act-order"]:
        parts.append("act-order")
    if inputs["method"] == "gptq":
        parts.append(f"damping {inputs['damping']:g}")
    if inputs["sample count"]:
        text = "the model's own text" if inputs["calibration text"] == "the model's own" else "a text file"
        parts.append(
            f"calibrated on {inputs['sample count']} samples of {inputs['sample length']} tokens of {text}"
        )
    return ", ".join(parts)


def log_layers(modules: dict[str, dict[str, Any]]) -> None:
    """Only those that fell back get a line of their own, unless the log is at `debug`."""
    for name, facts in modules.items():
        if "fallback" in facts:
            remark = f"round-to-nearest, since {facts['fallback']}; tokens: {facts['tokens']}"
            logger.info(f"{name}: error {facts['error']:.2%}; {remark}")
        else:
            logger.debug(f"{name}: error {facts['error']:.2%}")


def describe_errors(modules: dict[str, dict[str, Any]]) -> str:
    if not modules:
        return "no linear layer"
    worst = max(modules, key=lambda name: modules[name]["error"])
    median = statistics.median(facts["error"] for facts in modules.values())
    return (
        f"{len(modules)} linear layers, with an error of {median:.2%} at the median "
        f"and {modules[worst]['error']:.2%} in {worst}"
    )


def describe_perplexity(perplexity: dict[str, Any]) -> str:
    return (
        f"Perplexity on {perplexity['tokens']:,} tokens {perplexity['text']}: "
        f"{perplexity['before']:.2f} before, {perplexity['after']:.2f} after"
    )


def summarise(folder: Folder, size: int) -> list[str]:
    """Logs the warnings, and returns the lines of the command's result."""
    layers = folder.state["layers"].values()
    for reason, count in Counter(each["fallback"] for each in layers if "fallback" in each).items():
        logger.warning(f"Fallback to round-to-nearest in {count} of {len(layers)} layers, where {reason}")
    if raised := sum(each.get("damping", 0) > folder.state["inputs"]["damping"] for each in layers):
        logger.warning(f"{raised} of {len(layers)} layers were ill-conditioned, and their damping was raised")
    return [
        f"Wrote {size_text(size)} to {folder.path}",
        describe_perplexity(folder.state["perplexity"]),
        f"Settings: {describe_settings(folder.state['inputs'])}",
        f"Quantized {describe_errors(folder.state['layers'])}",
    ]
