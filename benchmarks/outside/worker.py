"""Lets `engines.py` call a peer in its own environment: a JSON line in, a JSON line out."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def serve(start: Callable[[Path, str, Path, int], Any]) -> None:
    # The libraries print too.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    model, weights, converted, threads = sys.argv[1:]
    peer = start(Path(model), weights, Path(converted), int(threads))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(*arguments)), file=replies, flush=True)


def logprobs(logits: Any, ids: list[int]) -> list[float]:
    shifted = logits[:-1].astype(np.float64) - logits[:-1].max(1, keepdims=True)
    return list(shifted[range(len(shifted)), ids[1:]] - np.log(np.exp(shifted).sum(1)))
