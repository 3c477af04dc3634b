"""The sizes at which steps are recorded (the token buckets). More of them pad less, and start slower."""

from collections.abc import Sequence
from typing import NamedTuple

from shardline.backends.triton.card import tile_of
from shardline.backends.triton.inputs import StepShape
from shardline.graph.inputs import Capacity


class StepSizes(NamedTuple):
    """Each is in rising order."""

    # The sequences of a decode step.
    decode: Sequence[int] = ()
    # The tokens of a mixed step.
    mixed: Sequence[int] = ()
    # The rows of logits.
    logits: Sequence[int] = ()

    @staticmethod
    def of(batches: Sequence[int], capacity: Capacity) -> "StepSizes":
        """`batches` is `--cuda-graphs`. If it has none, nothing is recorded."""
        if not batches:
            return StepSizes()
        decode = sorted({min(batch, capacity.sequences, capacity.tokens) for batch in batches})
        return StepSizes(decode, buckets(capacity.tokens, first=4), buckets(capacity.logits_rows, first=1))

    def shapes(self) -> list[StepShape]:
        """The largest comes first, so that the others fit into its memory."""
        shapes = [StepShape(tokens, False) for tokens in self.decode]
        shapes += [StepShape(tokens, True) for tokens in self.mixed]
        return sorted(shapes, reverse=True)


def buckets(largest: int, first: int) -> list[int]:
    """Up to 256 rows a matmul is bound by its weights, so padding is cheap. Beyond, it adds at most 1/8."""
    sizes = [first]
    while (size := sizes[-1]) < largest:
        doubling = tile_of(size + 1) // 2
        if size < 16:
            gap = size
        elif size < 256:
            gap = max(16, doubling // 4)
        else:
            gap = max(min(128, doubling // 8), doubling // 16)
        sizes.append(size + gap)
    return [*sizes[:-1], largest]
