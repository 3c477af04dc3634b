"""A model of torch's CUDA caching allocator, with its default settings and one stream."""

from dataclasses import dataclass, field

KIB, MIB = 1 << 10, 1 << 20


def rounded_up(size, unit):
    return -(-size // unit) * unit


@dataclass(eq=False)
class Segment:
    """One `cudaMalloc`."""

    size: int
    is_small: bool
    # These are the blocks in use, as sizes by offset.
    used: dict = field(default_factory=dict)

    def gaps(self):
        end = 0
        for offset, size in [*sorted(self.used.items()), (self.size, 0)]:
            if offset > end:
                yield offset - end, end
            end = offset + size


class Allocator:
    def __init__(self, limit):
        self.limit = limit
        self._segments = []
        # Only these have a gap, which saves looking through thousands that are full.
        self._open = {}

    @property
    def reserved(self):
        return sum(segment.size for segment in self._segments)

    def allocate(self, size):
        """Takes the smallest free block of its pool that fits, or else a new segment. Gives what frees it."""
        size = rounded_up(max(size, 1), 512)
        is_small = size <= MIB
        pool = (segment for segment in self._open if segment.is_small == is_small)
        fitting = [
            (gap, offset, segment) for segment in pool for gap, offset in segment.gaps() if gap >= size
        ]
        if fitting:
            gap, offset, segment = min(fitting, key=lambda each: each[0])
        else:
            gap, offset = (
                2 * MIB if is_small else 20 * MIB if size < 10 * MIB else rounded_up(size, 2 * MIB),
                0,
            )
            segment = self._reserve(gap, is_small)
        # A large block is not split if that would leave a megabyte or less.
        segment.used[offset] = size if is_small or gap - size > MIB else gap
        if sum(segment.used.values()) == segment.size:
            del self._open[segment]

        def free():
            del segment.used[offset]
            self._open[segment] = None

        return free

    def empty_cache(self):
        self._segments = [segment for segment in self._segments if segment.used]
        self._open = {segment: None for segment in self._open if segment.used}

    def _reserve(self, size, is_small):
        if self.reserved + size > self.limit:
            self.empty_cache()
        if self.reserved + size > self.limit:
            raise MemoryError(f"the card has no {size // MIB} MiB left")
        self._segments.append(segment := Segment(size, is_small))
        self._open[segment] = None
        return segment
