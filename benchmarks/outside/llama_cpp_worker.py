"""llama.cpp through `llama_decode`, set up as its server would be for one stream and for 16."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama  # type: ignore[import-not-found]
import numpy as np
from worker import logprobs, serve

BATCH = 2048
# These are the sequences of each context, and the tokens that each may have.
CONTEXTS = {1: 4608, 16: 256}


class LlamaCpp:
    def __init__(self, model: Path, file: str, converted: Path, threads: int) -> None:
        llama.llama_backend_init()
        path = bytes(converted / file)
        self._model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        self._contexts = {}
        for sequences, tokens in CONTEXTS.items():
            settings = llama.llama_context_default_params()
            settings.n_ctx, settings.n_batch, settings.n_seq_max = sequences * tokens, BATCH, sequences
            settings.n_threads = settings.n_threads_batch = threads
            settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            self._contexts[sequences] = llama.llama_init_from_model(self._model, settings)
        self._batch = llama.llama_batch_init(BATCH, 0, 1)
        self._vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]

    def weight_bytes(self) -> int:
        return int(llama.llama_model_size(self._model))

    def complete(self, prompts: list[list[int]], tokens: int) -> tuple[float, list[list[float]]]:
        self._begin(len(prompts))
        start, arrivals = time.perf_counter(), list[float]()
        rows = [
            (own, at, token, at == len(ids) - 1)
            for own, ids in enumerate(prompts)
            for at, token in enumerate(ids)
        ]
        while len(arrivals) < tokens:
            chosen = [int(logits.argmax()) for logits in self._decode(rows)]
            rows = [(own, len(prompts[own]) + len(arrivals), token, True) for own, token in enumerate(chosen)]
            arrivals.append(time.perf_counter())
        return start, [arrivals] * len(prompts)

    def score(self, ids: list[int]) -> list[float]:
        self._begin(1)
        return logprobs(np.stack(self._decode([(0, at, token, True) for at, token in enumerate(ids)])), ids)

    def _begin(self, sequences: int) -> None:
        self._context = self._contexts[sequences]
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def _decode(self, rows: Sequence[tuple[int, int, int, bool]]) -> list[Any]:
        """A row is a sequence, a position, a token, and whether its logits are wanted."""
        batch, found = self._batch, []
        for some in (rows[first : first + BATCH] for first in range(0, len(rows), BATCH)):
            batch.n_tokens = len(some)
            for row, (sequence, position, token, wanted) in enumerate(some):
                batch.seq_id[row][0], batch.n_seq_id[row] = sequence, 1
                batch.pos[row], batch.token[row], batch.logits[row] = position, token, wanted
            assert llama.llama_decode(self._context, batch) == 0
            pointers = (
                llama.llama_get_logits_ith(self._context, row) for row, each in enumerate(some) if each[3]
            )
            found += [np.ctypeslib.as_array(pointer, (self._vocabulary,)) for pointer in pointers]
        return found


serve(LlamaCpp)
