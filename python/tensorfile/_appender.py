"""Adding rows to a dataset."""

import json
import operator
from collections.abc import Mapping
from typing import Any, NoReturn, Self

from ._columns import Column, Schema, as_rows, to_schema
from ._native_dataset import Writer


class Appender:
    """The one writer of a dataset, or of one of its parts. See `Dataset.create`.

    Rows exist for readers once they are committed. The end of a `with` block commits; an exception,
    a crash or garbage collection discards the rows since the last commit.
    """

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._columns = {column[0]: Column(*column) for column in writer.columns()}

    @property
    def schema(self) -> Schema:
        """The columns that each batch must give."""
        return to_schema(self._columns.values())

    @property
    def committed(self) -> int:
        """The number of committed rows. `len` counts the others too."""
        return self._writer.status()[1]

    @property
    def state(self) -> Any:
        """The state that was last committed, or None."""
        return decode_state(self._writer.status()[2])

    def append(self, batch: Mapping[str, Any]) -> None:
        """Copies in the same number of rows for every column. After an error none have been added.

        A column's rows are one array, or a list with an array, a `str` or `bytes` for each. Arrays
        must have the column's dtype. Lists of plain numbers are converted to it.
        """
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch maps column names to rows, unlike a {type(batch).__name__}")
        columns = self._columns
        self._writer.append(
            [
                (name, as_rows(columns[name], rows) if name in columns else rows)
                for name, rows in batch.items()
            ]
        )

    def commit(self, state: Any = None) -> None:
        """Makes the appended rows durable and visible, all at once.

        `state` is recorded in the same step, to tell a later writer where to resume. It is anything
        that JSON can hold, and should be small. None keeps the earlier state.
        """
        self._writer.commit(None if state is None else json.dumps(state))

    def close(self) -> None:
        """Commits, and lets another appender in."""
        self._writer.close(commit=True)

    def abort(self) -> None:
        """Discards the rows since the last commit, and lets another appender in."""
        self._writer.close(commit=False)

    def __len__(self) -> int:
        return self._writer.status()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception: type[BaseException] | None, *details: object) -> None:
        self._writer.close(commit=exception is None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("an appender cannot be pickled; give each process a part of its own")


Appender.__module__ = "tensorfile"


def part_name(part: str | int) -> str:
    return part if isinstance(part, str) else str(operator.index(part))


def decode_state(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return text  # A writer in Rust may record any text.
