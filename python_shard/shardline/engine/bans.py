"""Tokens that a sequence may not choose next, as a request or a model's generation config can ask."""

from collections import defaultdict
from collections.abc import Iterator
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from shardline.graph.sampling import TokenIndexes, allowed_tokens
from shardline.proto import shard_pb2 as protocol

# A rule is one ban's `after` and `ids`.
Rules = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]


class BanTable:
    """A model can have thousands of bad words, so all slots with the same bans share one table."""

    def __init__(self, rules: Rules) -> None:
        self.ids = [np.array(ids, np.int64) for _, ids in rules]
        # These are the bans' indexes, by the tokens that must come before.
        self.by_prefix: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (after, _) in enumerate(rules):
            self.by_prefix[after].append(index)
        self.prefix_lengths = {len(prefix) for prefix in self.by_prefix}


_TABLES: WeakValueDictionary[Rules, BanTable] = WeakValueDictionary()


class Bans:
    """It keeps no part of `settings`, since that would keep the whole step that they came in."""

    def __init__(self, settings: protocol.Sampling) -> None:
        rules = tuple((tuple(ban.after), tuple(ban.ids)) for ban in settings.bans)
        self._table = _TABLES.get(rules) or _TABLES.setdefault(rules, BanTable(rules))
        self._until = {index: ban.until for index, ban in enumerate(settings.bans) if ban.until}
        self._ngram_size = settings.no_repeat_ngram_size
        # This says whether the tokens' values matter, and not only their count.
        self.reads_tokens = self._ngram_size > 0 or any(self._table.prefix_lengths)

    def __bool__(self) -> bool:
        return bool(self._table.ids or self._ngram_size)

    def after(self, tokens: NDArray[np.int32], mask: bytes, vocabulary: int) -> TokenIndexes:
        """Gives the ids that cannot follow `tokens`. At least one of those that `mask` allows is left."""
        bans = [ids[ids < vocabulary] for ids in self._in_force(tokens)]
        if mask or sum(map(len, bans)) >= vocabulary:
            left = allowed_tokens(mask, vocabulary) if mask else np.ones(vocabulary, np.bool_)
            bans = [ids for ids in bans if _remove_unless_all(left, ids)]
        return np.concatenate(bans) if bans else np.empty(0, np.int64)

    def _in_force(self, tokens: NDArray[np.int32]) -> Iterator[TokenIndexes]:
        position, table = len(tokens), self._table
        endings = (tuple(tokens[position - n :].tolist()) for n in table.prefix_lengths if n <= position)
        for index in sorted(index for ending in endings for index in table.by_prefix.get(ending, ())):
            if index not in self._until or position < self._until[index]:
                yield table.ids[index]
        if 0 < self._ngram_size <= position:
            ngrams = np.lib.stride_tricks.sliding_window_view(tokens, self._ngram_size)
            begin_alike = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            yield np.unique(ngrams[begin_alike, -1]).astype(np.int64)


def _remove_unless_all(left: NDArray[np.bool_], ids: TokenIndexes) -> bool:
    before = left[ids]
    left[ids] = False
    if left.any():
        return True
    left[ids] = before
    return False
