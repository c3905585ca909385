"""Schemas as people write them, and values made fit for a column."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._arguments import axes
from ._native import DType
from ._types import DTypeLike

ColumnType: TypeAlias = "tuple[DTypeLike, Sequence[int | None]] | DTypeLike"
"""A dtype with the shape of a row, whose first length may be None; a dtype; "text"; or "bytes"."""
SchemaLike: TypeAlias = Mapping[str, ColumnType]
Schema: TypeAlias = dict[str, tuple[DType, tuple[int | None, ...]] | Literal["text", "bytes"]]


class Column(NamedTuple):
    name: str
    kind: str
    """One of "fixed", "ragged", "text" and "bytes"."""
    dtype: DType
    shape: Sequence[int]
    """The axes that are the same in every row."""


def parse_schema(schema: SchemaLike) -> list[Column]:
    columns = []
    for name, described in schema.items():
        if not isinstance(name, str):
            raise TypeError(f"columns are named by str, and {name!r} is none")
        try:
            columns.append(_parse_column(name, described))
        except (TypeError, ValueError) as error:
            raise type(error)(f"column {name!r}: {error}") from None
    return columns


def _parse_column(name: str, described: Any) -> Column:
    if isinstance(described, str) and described in ("text", "bytes"):
        return Column(name, described, DType("u8"), [])
    if described is str or described is bytes:
        return Column(name, "text" if described is str else "bytes", DType("u8"), [])
    dtype, shape = described if isinstance(described, tuple | list) else (described, ())
    if not isinstance(shape, Iterable):
        raise TypeError(f"the shape must be a tuple, not {shape!r}")
    lengths = axes(shape)
    is_ragged = bool(lengths) and lengths[0] is None
    if any(length is None or length < 0 for length in lengths[is_ragged:]):
        raise ValueError(f"lengths are 0 or more, and only the first may be None, unlike {shape}")
    fixed = [operator.index(length) for length in lengths[is_ragged:]]
    return Column(name, "ragged" if is_ragged else "fixed", DType(dtype), fixed)


def to_schema(columns: Iterable[tuple[str, str, DType, Sequence[int]]]) -> Schema:
    schema: Schema = {}
    for name, kind, dtype, shape in columns:
        if kind in ("text", "bytes"):
            schema[name] = "text" if kind == "text" else "bytes"
        else:
            schema[name] = (dtype, (None, *shape) if kind == "ragged" else tuple(shape))
    return schema


def as_rows(column: Column, rows: Any) -> object:
    """A column's share of a batch as an array, or as a list of arrays, strings or bytes.

    Arrays keep their dtype, for the library to check. Plain numbers get the column's.
    """
    if isinstance(rows, np.ndarray) and rows.ndim and _holds_objects(column, rows):
        rows = rows.tolist()
    if column.kind in ("text", "bytes"):
        return _strings(column, rows)
    if not _is_list(rows):
        return rows
    if column.kind == "fixed" and rows and _is_plain(rows):
        return cast(column, rows)
    return [_plain_row(column, row) if _is_plain(row) else row for row in list(rows)]


def _holds_objects(column: Column, rows: NDArray[Any]) -> bool:
    return rows.dtype.kind == "O" or (column.kind == "text" and rows.dtype.kind in "UT")


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def _is_plain(value: Any) -> bool:
    """Whether `value` is a number or nested lists of them, to judge by the first."""
    for _ in range(64):  # A list may contain itself.
        if not _is_list(value) or not value:
            break
        value = value[0]
    return _is_list(value) or isinstance(value, int | float | complex | np.number | np.bool_)


def _plain_row(column: Column, row: Any) -> NDArray[Any]:
    array = cast(column, row)
    # An empty list cannot show the shape of its items.
    return array.reshape(0, *column.shape) if array.shape == (0,) and column.shape else array


def _strings(column: Column, rows: Any) -> list[Any]:
    wanted = str if column.kind == "text" else bytes | bytearray | memoryview
    what = f"column {column.name!r} holds {column.kind}"
    if isinstance(rows, str | bytes | np.ndarray) or not isinstance(rows, Iterable):
        raise TypeError(f"{what}, so it needs a list of rows, not a {type(rows).__name__}")
    rows = list(rows)
    for number, row in enumerate(rows):
        if not isinstance(row, wanted):
            raise TypeError(f"{what}, but row {number} of the batch is a {type(row).__name__}")
    return rows if column.kind == "text" else [bytes(row) for row in rows]


def cast(column: Column, values: Any) -> NDArray[Any]:
    """Numbers as the column's dtype. Floats are rounded; integers must stay exactly as they are."""
    dtype, what = column.dtype.dtype, f"column {column.name!r} holds {column.dtype.short_name}"
    try:
        given = np.asarray(values)
    except ValueError:
        raise ValueError(f"{what}, but its lists of numbers differ in length") from None
    if given.dtype == dtype:
        return given
    is_exact = column.dtype.kind in ("bool", "signed", "unsigned")
    kinds = (
        "biufO" if is_exact else {"float": "biuf", "complex": "biufc"}.get(column.dtype.kind, "")
    )
    if given.dtype.kind not in kinds:
        raise TypeError(f"{what}, but the batch has values of type {given.dtype}")
    if not is_exact:
        return given.astype(dtype)
    if given.dtype.kind == "f" and not isinstance(values, np.ndarray):
        # NumPy takes a mix of small and very large integers for floats, and would round them.
        given = np.asarray(values, dtype=object)
    try:
        with np.errstate(invalid="ignore"):
            array = given.astype(dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{what}, but a value in the batch does not fit: {error}") from None
    if (changed := given[array != given]).size:
        raise ValueError(f"{what}, but the batch has {changed[0]}")
    return array
