"""What earlier starts found out about each candidate, kept beside Triton's compiled kernels.

A file holds for one card, driver, set of versions, dtype and model shape. It is a cache: one that is
missing, damaged or of another format only costs the trials again.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import triton
from loguru import logger

from shardline.graph.graph import Graph

FORMAT_VERSION = 1


class Verdict(NamedTuple):
    outcome: Literal["failed", "slower", "faster"]
    reason: str


class Verdicts:
    def __init__(self, folder: Path | None, device: torch.device, dtype: torch.dtype, graph: Graph) -> None:
        """Without a `folder`, nothing is read or kept."""
        self._known: dict[str, Verdict] = {}
        self.path: Path | None = None
        if folder is None:
            return
        self._subject = _host(device) | {"dtype": str(dtype), "model": _shape_of(graph, dtype)}
        self.path = folder / f"{_digest(json.dumps(self._subject).encode())}.json"
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(self.path.read_bytes())
            if stored["version"] == FORMAT_VERSION:
                self._known = {trial: Verdict(**verdict) for trial, verdict in stored["verdicts"].items()}

    def of(self, trial: str) -> Verdict | None:
        return self._known.get(trial)

    def keep(self, trial: str, verdict: Verdict) -> None:
        """Ranks that share the file write the same verdicts, and each replaces it whole."""
        self._known[trial] = verdict
        if self.path is None:
            return
        verdicts = {name: each._asdict() for name, each in self._known.items()}
        text = json.dumps({"version": FORMAT_VERSION, **self._subject, "verdicts": verdicts}, indent=2)
        unfinished = self.path.with_suffix(f".{os.getpid()}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(text)
            unfinished.replace(self.path)
        except OSError as error:
            logger.warning(
                f"The verdict on `{trial}` cannot be kept in `{self.path.parent}`: {error.strerror}"
            )


def _host(device: torch.device) -> dict[str, str]:
    """The back end's own source stands for its version, so that a mended kernel gets a new trial."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return {
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter",
        "driver": driver_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "kernels": _digest(sources),
    }


def driver_version() -> str:
    path = Path("/sys/module/nvidia/version")
    return path.read_text().strip() if path.exists() else "unknown"


def _shape_of(graph: Graph, dtype: torch.dtype) -> str:
    """A kernel that fails on one model's shapes and formats says nothing of another's."""
    shapes = {
        (
            node.op,
            node.out.width,
            *(matrix.bytes(dtype) for matrix in node.matrices[:2]),
            *(cache.block_bytes(1, dtype) for cache in node.caches),
        )
        for node in graph.nodes
    }
    return _digest(repr((graph.ranks, sorted(shapes))).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
