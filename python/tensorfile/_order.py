"""The order in which rows are visited."""

import dataclasses
from collections.abc import Iterator
from typing import Self, overload

from . import _native  # noqa: F401  It provides the next module.
from ._arguments import natural
from ._native_dataset import order_len, order_rows

WINDOW = 32
_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class Order:
    """The row numbers below `length`: in sequence, or shuffled if there is a `seed`.

    It keeps no table, and finds any position at once. A shuffle depends on the length, the seed
    and the epoch alone, and is the same on every platform and in every release.
    """

    length: int
    seed: int | None = None
    epoch: int = 0
    steps: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(default=(), kw_only=True)
    """The methods that have been applied, with their arguments."""

    def __post_init__(self) -> None:
        for name in ("length", "seed", "epoch"):
            natural(name, getattr(self, name) or 0)
        order_len(self)

    def in_blocks(self, rows: int, window: int = WINDOW, ranks: int = 1) -> Self:
        """Shuffles blocks of so many `rows`, and then the rows within each `window` of blocks.

        It suits remote datasets, which then take a few large requests. After a `split` among
        `ranks`, each rank has blocks of its own. The order depends on that number, so to resume on
        another number of ranks, keep it and change only the split.
        """
        return self._then("in_blocks", rows=rows, window=window, ranks=ranks)

    def resume(self, position: int) -> Self:
        """Passes over `position` rows. Before a `split` they count for all ranks together."""
        return self._then("resume", position=position)

    def split(self, rank: int, ranks: int) -> Self:
        """Keeps every `ranks`th row, starting with the one at `rank`."""
        return self._then("split", rank=rank, ranks=ranks)

    def whole_multiple_of(self, count: int) -> Self:
        """Drops the last few rows, so that a multiple of `count` is left."""
        return self._then("whole_multiple_of", count=count)

    def _then(self, step: str, **arguments: int) -> Self:
        numbers = tuple(natural(name, number) for name, number in arguments.items())
        return dataclasses.replace(self, steps=(*self.steps, (step, numbers)))

    def __len__(self) -> int:
        return order_len(self)

    def __iter__(self) -> Iterator[int]:
        for position in range(0, len(self), _CHUNK):
            yield from order_rows(self, position, _CHUNK)

    @overload
    def __getitem__(self, position: int) -> int: ...
    @overload
    def __getitem__(self, position: slice) -> list[int]: ...
    def __getitem__(self, position: int | slice) -> int | list[int]:
        if not isinstance(position, slice):
            if not -len(self) <= position < len(self):
                raise IndexError(f"position {position} is outside the order, of length {len(self)}")
            return order_rows(self, position % len(self), 1)[0]
        chosen = range(len(self))[position]
        if chosen.step != 1:
            return [self[at] for at in list(chosen)]
        rows = [0] * len(chosen)  # Too many fail here, and not once memory has run out.
        for at in range(0, len(rows), _CHUNK):
            rows[at : at + _CHUNK] = order_rows(self, chosen[at], min(_CHUNK, len(rows) - at))
        return rows


Order.__module__ = "tensorfile"
