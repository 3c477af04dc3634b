"""Integer arithmetic that Python has no operator for."""

from typing import Any, TypeVar

from numpy.typing import NDArray

Count = TypeVar("Count", int, NDArray[Any])


def ceil_div(count: Count, size: int) -> Count:
    rounded_up: Count = -(-count // size)
    return rounded_up
