"""Lookahead: an entry reserves N positions past its known tokens, and gets back from 1 to N + 1 tokens.

Under speculative decoding those positions hold draft tokens (`Entry.guesses`), which one forward pass
verifies. Under multi-step decoding (`Entry.further`), the shard runs N more passes by itself. Either way, a
position is sampled exactly as a plain decode step would sample it, so no answer changes.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from shardline.engine.slot import Placed


def draft_rows(placed: Placed) -> range:
    """The step's rows that hold this entry's draft tokens."""
    first = placed.last_known_row + 1
    return range(first, first + len(placed.drafts))


def verify_drafts(
    logits: Tensor, drafting: Sequence[Placed], sample_now: Callable[[Tensor, Sequence[Placed]], None]
) -> None:
    """Samples one more token for each draft token that equals the token just sampled.

    `logits` has a row for each draft token, entry after entry. Each entry's first token must have been read.
    """
    pending = []
    first_row = 0
    for placed in drafting:
        pending.append((placed, first_row))
        first_row += len(placed.drafts)
    for accepted in itertools.count():
        pending = [(placed, row) for placed, row in pending if _has_accepted(placed, accepted + 1)]
        if not pending:
            return
        sample_now(logits[[row + accepted for _, row in pending]], [placed for placed, _ in pending])


def _has_accepted(placed: Placed, count: int) -> bool:
    """Whether the entry has sampled so many tokens, and they are its first draft tokens."""
    sampled = [token.id for token in placed.outcome.tokens]
    return len(sampled) == count and sampled == placed.drafts[:count]


def further_passes(batch: Sequence[Placed]) -> Iterator[list[Placed]]:
    """Gives the batch of each further pass, in which every entry computes the token that it just sampled."""
    while batch := [placed for placed in batch if placed.further]:
        for row, placed in enumerate(batch):
            placed.first_row = row
            placed.start += placed.count
            placed.count = 1
            placed.further -= 1
        yield batch
