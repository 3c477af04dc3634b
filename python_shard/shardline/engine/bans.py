"""Tokens that a sequence may not choose next, as a model's generation config can ask."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardline.proto import shard_pb2 as protocol

Ids = NDArray[np.int64]


def allowed_tokens(mask: bytes, vocabulary: int) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=vocabulary, bitorder="little").view(np.bool_)


class Bans:
    def __init__(self, settings: protocol.Sampling) -> None:
        self._bans, self._ngram_size = settings.bans, settings.no_repeat_ngram_size
        # The bans' indexes, by the tokens that must come before. A model can have thousands of bad words.
        self._by_prefix: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, ban in enumerate(self._bans):
            self._by_prefix[tuple(ban.after)].append(index)
        self._prefix_lengths = {len(prefix) for prefix in self._by_prefix}
        self._ids = {index: np.array(self._bans[index].ids, np.int64) for index in self._by_prefix[()]}
        # Whether the tokens' values matter, and not only their count.
        self.reads_tokens = self._ngram_size > 0 or any(self._prefix_lengths)

    def __bool__(self) -> bool:
        return bool(self._bans or self._ngram_size)

    def after(self, tokens: NDArray[np.int32], mask: bytes, vocabulary: int) -> Ids:
        """The ids that cannot follow `tokens`. At least one of those that `mask` allows is left."""
        bans = [ids[ids < vocabulary] for ids in self._in_force(tokens)]
        if mask or sum(map(len, bans)) >= vocabulary:
            left = allowed_tokens(mask, vocabulary) if mask else np.ones(vocabulary, np.bool_)
            bans = [ids for ids in bans if _remove_unless_all(left, ids)]
        return np.concatenate(bans) if bans else np.empty(0, np.int64)

    def _in_force(self, tokens: NDArray[np.int32]) -> Iterator[Ids]:
        position = len(tokens)
        endings = (tuple(tokens[position - n :].tolist()) for n in self._prefix_lengths if n <= position)
        for index in sorted(index for ending in endings for index in self._by_prefix.get(ending, ())):
            ban = self._bans[index]
            if not ban.until or position < ban.until:
                yield np.array(ban.ids, np.int64) if ban.after else self._ids[index]
        if 0 < self._ngram_size <= position:
            ngrams = np.lib.stride_tricks.sliding_window_view(tokens, self._ngram_size)
            begin_alike = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            yield np.unique(ngrams[begin_alike, -1]).astype(np.int64)


def _remove_unless_all(left: NDArray[np.bool_], ids: Ids) -> bool:
    before = left[ids]
    left[ids] = False
    if left.any():
        return True
    left[ids] = before
    return False
