"""Checking numbers before the extension is given them."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

_MOST_AXES = 1 << 16


def natural(name: str, number: int, least: int = 0) -> int:
    """`number` as an `int`, if the library can take it."""
    if not least <= operator.index(number) < 2**64:
        raise ValueError(f"{name} must be from {least} to 2**64 - 1, not {number}")
    return operator.index(number)


def axes(values: Iterable[Any]) -> list[Any]:
    """A value for each axis, from an iterable that may be endless."""
    listed = list(itertools.islice(values, _MOST_AXES + 1))
    if len(listed) > _MOST_AXES:
        raise ValueError(f"no tensor has more than {_MOST_AXES} axes")
    return listed
