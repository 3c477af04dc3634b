"""Launches the sampling kernels, and holds what they keep for each slot."""

import numpy as np
import torch
from torch import Tensor

from shardline.arithmetic import ceil_div
from shardline.backends.triton.card import tile_of
from shardline.backends.triton.kernels import sampling
from shardline.backends.triton.queue import Queue
from shardline.weights.quantized import Indexes

# A row's settings, as `kernels.sampling` reads them.
SETTINGS = np.dtype(
    [
        *(
            (name, "f4")
            for name in ("temperature", "top_p", "typical_p", "repetition", "frequency", "presence")
        ),
        *((name, "u4") for name in ("top_k", "first_key", "second_key")),
        *((name, "i4") for name in ("slot", "penalised", "count", "mask")),
    ]
)
SEEN, COUNTED, NO_MASK = 1, 2, -1
TOP_P_COLUMN = sampling.TOP_P.value


class Drawing:
    def __init__(self, queue: Queue, vocabulary: int, last_drawn: Tensor) -> None:
        self._queue = queue
        self._vocabulary = vocabulary
        self._last_drawn = last_drawn
        self._counts = queue.empty(len(last_drawn), vocabulary, dtype=torch.int32)

    def count(self, slot: int, tokens: Indexes, count_from: int) -> None:
        """Starts a slot's counts, which each draw then adds to."""
        seen, places = np.unique(tokens, return_inverse=True)
        counts = SEEN + COUNTED * np.bincount(places[count_from:], minlength=len(seen))
        ids, values = self._queue.send(np.stack([seen, counts]).astype(np.int32))
        self._counts[slot].zero_().index_copy_(0, ids.long(), values)

    def adjust(self, logits: Tensor, settings: Tensor, masks: Indexes) -> None:
        """Applies the penalties, and the masks, which have a bit for each token."""
        _, columns = self._queue.card.row_tile(self._vocabulary)
        grid = (len(logits), ceil_div(self._vocabulary, columns))
        bits = self._queue.send(masks) if len(masks) else settings
        self._queue.launch(
            sampling.adjust, grid, logits, settings, self._counts, bits, self._vocabulary, columns
        )

    def draw(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = self._queue.empty(len(logits), dtype=torch.int32)
        self._queue.launch(
            sampling.draw,
            (len(logits),),
            *(tokens, logits, settings, self._counts, self._last_drawn, self._vocabulary),
            TILE=min(tile_of(self._vocabulary), 4096 * self._queue.card.stretch),
            num_warps=16,
            maxnreg=128,
        )
        return tokens
