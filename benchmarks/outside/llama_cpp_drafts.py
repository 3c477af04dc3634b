"""Runs in llama.cpp's environment: prints its greedy tokens a second, with a draft model or without.

Its bindings verify draft tokens, and leave the proposing to the caller.
"""

import json
import os
import sys
import time
from itertools import islice
from typing import Any

import numpy as np
from llama_cpp import Llama  # type: ignore[import-not-found]

target_file, draft_file, depth, tokens, prompts = json.loads(sys.argv[1])
threads = len(os.sched_getaffinity(0))
common = {"n_ctx": 512, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
draft = Llama(draft_file, **common)


def propose(known: Any) -> Any:
    return np.fromiter(islice(draft.generate(known.tolist(), temp=0), depth), np.intc)


target = Llama(target_file, draft_model=propose if depth else None, **common)
seconds = 0.0
for prompt in prompts:
    answer = target.generate(target.tokenize(prompt.encode(), special=True), temp=0)
    next(answer)
    began = time.perf_counter()
    list(islice(answer, tokens - 1))
    seconds += time.perf_counter() - began
print(len(prompts) * (tokens - 1) / seconds)
