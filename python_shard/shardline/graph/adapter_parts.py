"""How an adapter lies in its slot, which the `Adapt` kernels of every back end read.

`pool[slot - 1]` has its weights. `directory[slot]` begins with an index for each site, and one more. Between
a site's index and the next lie the records of its parts. Slot 0 stands for no adapter, and has no parts.

A part changes `count` outputs of a matmul, from the `first` on:

    out = y + y * gain + (x @ A.T) @ B + offset

`A` is `[rank, inputs]` and `B` is `[rank, count]`. A `WHOLE` part has a matrix of its own instead, and gives
`x @ A.T + offset`. For an embedding, `first` and `count` are tokens, `A` is `[count, rank]` and `B` is
`[rank, width]`. It has no gain and no offset, and a `WHOLE` part has the tokens' rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# This is the rank of a part that replaces the base's weights, and the place of an array that it lacks.
WHOLE = ABSENT = -1


class PartRecord(NamedTuple):
    first: int
    count: int  # type: ignore[assignment]
    rank: int
    # These say where each array starts in the slot.
    a: int
    b: int
    gain: int
    offset: int


RECORD_FIELDS = len(PartRecord._fields)


def directory_row(sites: Sequence[Sequence[PartRecord]]) -> list[int]:
    """Takes each site's parts."""
    indexes = [len(sites) + 1]
    for parts in sites:
        indexes.append(indexes[-1] + RECORD_FIELDS * len(parts))
    return indexes + [field for parts in sites for part in parts for field in part]


def parts_at(row: Sequence[int], site: int) -> Iterator[PartRecord]:
    for start in range(row[site], row[site + 1], RECORD_FIELDS):
        yield PartRecord(*row[start : start + RECORD_FIELDS])
