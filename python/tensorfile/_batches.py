"""Batches from NumPy, PyTorch, Arrow and pandas, made fit for an appender."""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._appender import Appender
from ._columns import Column, SchemaLike, cast, parse_schema
from ._native import DType, as_tensor
from ._native_dataset import Writer
from ._types import StrPath


@dataclass
class Ragged:
    """Rows of any lengths: all their items, and how many each row has."""

    items: NDArray[Any]
    lengths: NDArray[Any]

    def __len__(self) -> int:
        return len(self.lengths)


class Strings(list[Any]):
    """Rows of text or bytes, which know their kind even when there are none."""

    kind = "text"


def write(path: StrPath, batches: Any, schema: SchemaLike | None) -> None:
    given = {column.name: column for column in parse_schema(schema or {})}
    is_one = isinstance(batches, Mapping) or _is(batches, "pandas.DataFrame")
    if is_one or _is(batches, "pyarrow.RecordBatch"):
        batches = [batches]
    elif _is(batches, "pyarrow.Table"):
        batches = batches.to_batches(max_chunksize=1 << 16) or [batches]
    elif isinstance(batches, np.ndarray) or _is(batches, "torch.Tensor"):
        batches = [batches]
    elif _is(batches, "datasets.Dataset") or _is(batches, "datasets.IterableDataset"):
        # Iterating gives rows, which could pass for batches.
        batches = batches.with_format("arrow").iter(1000)

    rest = (dict(_columns_of(batch)) for batch in batches)
    first = None
    for first in rest:
        if _has_rows(first):
            break
    if first is None and not given:
        raise ValueError("there are no batches to infer a schema from; give one")
    columns = given
    if first is not None:
        if missing := given.keys() - first.keys():
            raise ValueError(f"the schema has the column {min(missing)!r}, but the batches lack it")
        columns = {name: given.get(name) or _infer(name, rows) for name, rows in first.items()}

    is_new = not os.path.lexists(path)
    was_empty = os.path.isdir(path) and not os.listdir(path)
    units: dict[str, np.dtype[Any]] = {}
    appender = Appender(Writer.create(path, None, list(columns.values())))
    try:
        for batch in filter(_has_rows, itertools.chain([first or {}], rest)):
            _check_units(batch, units)
            appender.append(
                {
                    name: _fit(columns[name], rows) if name in columns else rows
                    for name, rows in batch.items()
                }
            )
    except BaseException:
        appender.abort()
        if is_new:
            shutil.rmtree(path, ignore_errors=True)
        elif was_empty:
            _empty(path)
        raise
    appender.close()


def _empty(folder: StrPath) -> None:
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry)
            else:
                os.unlink(entry)


def _check_units(batch: Mapping[str, Any], units: dict[str, np.dtype[Any]]) -> None:
    """Times are kept as counts, so each column's must all be of the unit that it began with."""
    for name, rows in batch.items():
        items = rows.items if isinstance(rows, Ragged) else rows
        for array in items if type(items) is list else [items]:
            is_time = isinstance(array, np.ndarray) and array.dtype.kind in "Mm"
            if is_time and units.setdefault(name, array.dtype) != array.dtype:
                raise ValueError(f"column {name!r} has both {units[name]} and {array.dtype}")


def _has_rows(batch: Mapping[str, Any]) -> bool:
    return any(map(len, batch.values()))


def _is(value: object, name: str) -> bool:
    """Like `isinstance`, for a class of a library that need not be installed."""
    module, _, kind = name.partition(".")
    return isinstance(value, getattr(sys.modules.get(module), kind, ()))


def _columns_of(batch: Any) -> Iterator[tuple[str, Any]]:
    """Each column's rows as an array, a torch tensor, `Ragged`, `Strings` or a list of arrays."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(batch, Mapping) or _is(batch, "pandas.DataFrame"):
        pairs = batch.items()
    elif isinstance(batch, np.ndarray) and batch.dtype.names:
        pairs = ((name, batch[name]) for name in batch.dtype.names)
    elif isinstance(batch, np.ndarray) or _is(batch, "torch.Tensor"):
        pairs = [("data", batch)]
    elif _is(batch, "pyarrow.RecordBatch") or _is(batch, "pyarrow.Table"):
        pairs = zip(batch.schema.names, batch.columns, strict=True)
    else:
        raise TypeError(
            "a batch is a mapping of columns, an array, an Arrow batch or table, or a DataFrame, "
            f"unlike a {type(batch).__name__}"
        )
    seen = set()
    for outer, values in pairs:
        for name, rows in _flatten(str(outer), values):
            if name in seen:
                raise ValueError(f"the batch has two columns called {name!r}")
            seen.add(name)
            yield name, rows


def _flatten(name: str, rows: Any) -> Iterator[tuple[str, Any]]:
    if _is(rows, "pyarrow.ChunkedArray"):
        rows = rows.combine_chunks()
    if _is(rows, "pyarrow.Array"):
        yield from _from_arrow(name, rows)
        return
    if _is(rows, "pandas.Series"):
        # NaN is a number in a NumPy column of floats, and stands for a null anywhere else.
        if not (isinstance(rows.dtype, np.dtype) and rows.dtype.kind in "fc") and rows.isna().any():
            raise _nulls(name)
        rows = rows.to_numpy()
    if isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype.kind in "OUST":
        rows = rows.tolist()
    if isinstance(rows, list | tuple) and rows and all(isinstance(row, Mapping) for row in rows):
        keys = dict.fromkeys(key for row in rows for key in row)
        rows = {key: [row.get(key) for row in rows] for key in keys}
    if isinstance(rows, Mapping):
        for key, field in rows.items():
            yield from _flatten(f"{name}.{key}", field)
    elif isinstance(rows, list | tuple | range):
        yield name, _from_list(name, list(rows))
    elif (array := _array(name, rows)).ndim:
        yield name, array
    else:
        raise TypeError(f"column {name!r} needs rows, unlike a single {type(rows).__name__}")


def _from_list(name: str, rows: list[Any]) -> Any:
    if not rows or not any(hasattr(row, "__len__") for row in rows):
        return _array(name, rows)
    if isinstance(rows[0], str | bytes | bytearray | memoryview):
        if any(row is None for row in rows):
            raise _nulls(name)
        return _strings(rows, "text" if isinstance(rows[0], str) else "bytes")
    arrays = [_array(name, row) for row in rows]
    if not any(array.ndim for array in arrays):
        return np.stack([_numpy(array) for array in arrays])
    return arrays


def _array(name: str, values: Any) -> Any:
    if _is(values, "torch.Tensor"):
        return values.detach().cpu()
    if np.ma.is_masked(values):
        raise _nulls(name)
    try:
        if isinstance(values, np.ndarray) and values.dtype.hasobject:
            values = values.tolist()
        array = np.asarray(values)
    except ValueError:
        raise ValueError(f"column {name!r} has nested lists that differ in length") from None
    if array.dtype.hasobject and any(value is None for value in array.flat):
        raise _nulls(name)
    if array.dtype.kind == "f" and array.size and isinstance(values, list):
        # NumPy takes a mix of small and very large integers for floats, and would round them.
        exact = np.asarray(values, object)
        return exact if all(isinstance(value, int) for value in exact.flat) else array
    return array


def _from_arrow(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    pa = sys.modules["pyarrow"]
    kind, types = array.type, pa.types
    if types.is_dictionary(kind):
        yield from _from_arrow(name, array.dictionary_decode())
    elif array.null_count:
        raise _nulls(name)
    elif isinstance(array, pa.ExtensionArray):
        if isinstance(kind, pa.FixedShapeTensorType) and len(array):
            yield name, array.to_numpy_ndarray()
            return
        shape = getattr(kind, "shape", None) or [None]
        for field, rows in _from_arrow(name, array.storage):
            yield field, rows if shape[0] is None else _stacked(field, rows)
    elif types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            yield from _from_arrow(f"{name}.{field.name}", child)
    elif hasattr(array, "value_lengths") and not types.is_map(kind):
        for field, inner in _from_arrow(name, array.flatten()):
            if isinstance(inner, Strings):
                raise TypeError(f"column {field!r} has lists of strings, which cannot be stored")
            items = _stacked(field, inner)
            if types.is_fixed_size_list(kind):
                yield field, items.reshape(len(array), kind.list_size, *items.shape[1:])
            else:
                yield field, Ragged(items, array.value_lengths().to_numpy())
    elif types.is_null(kind):
        # The items of lists that are all empty.
        yield name, np.empty(0, object)
    elif types.is_primitive(kind):
        yield name, array.to_numpy(zero_copy_only=False)
    elif "string" in (word := str(kind).partition("<")[0]) or "binary" in word:
        yield name, _strings(array.to_pylist(), "text" if "string" in word else "bytes")
    else:
        raise TypeError(f"column {name!r} holds {kind}, which cannot be stored; cast or drop it")


def _strings(rows: list[Any], kind: str) -> Strings:
    strings = Strings(rows)
    strings.kind = kind
    return strings


def _nulls(name: str) -> ValueError:
    return ValueError(f"column {name!r} has nulls, which a dataset cannot hold; fill or drop them")


def _stacked(name: str, rows: Any) -> Any:
    """Rows that are all of one length, as one array."""
    if not isinstance(rows, Ragged):
        return rows
    length = rows.lengths[0] if len(rows) else 0
    if (rows.lengths != length).any():
        raise ValueError(f"column {name!r} has lists that differ in length where they may not")
    return rows.items.reshape(len(rows), length, *rows.items.shape[1:])


def _infer(name: str, rows: Any) -> Column:
    if isinstance(rows, Strings):
        return Column(name, rows.kind, DType("u8"), [])
    kind, items = "ragged", rows
    if isinstance(rows, Ragged):
        items = rows.items
    elif isinstance(rows, list):
        filled = [row for row in rows if not row.ndim or len(row)]
        if not filled and rows[0].dtype == np.float64 and rows[0].ndim == 1:
            raise ValueError(f"column {name!r} starts with only empty rows; give it in the schema")
        items = (filled or rows)[0]
        if filled and all(isinstance(row, np.ndarray) for row in filled):
            with contextlib.suppress(TypeError):
                items = items.astype(np.result_type(*{row.dtype for row in filled}))
    else:
        kind = "fixed"
    if isinstance(items, np.ndarray) and items.dtype.kind in "OUSTMm":
        advice = "; name it as 'i64' in the schema to keep the count of its unit"
        raise TypeError(
            f"column {name!r} holds {items.dtype}, for which no type can be inferred"
            + (advice if items.dtype.kind in "Mm" else "")
        )
    return Column(name, kind, as_tensor(items).dtype, list(items.shape[1:]))


def _fit(column: Column, rows: Any) -> Any:
    if column.kind in ("text", "bytes"):
        return rows
    if isinstance(rows, Strings):
        raise TypeError(f"column {column.name!r} holds numbers, but the batch has {rows.kind}")
    if column.kind == "fixed":
        rows = _stacked(column.name, rows)
    if isinstance(rows, Ragged):
        items, ends = _cast(column, rows.items), np.cumsum(rows.lengths).tolist()
        return [items[start:end] for start, end in itertools.pairwise([0, *ends])]
    return [_cast(column, row) for row in rows] if isinstance(rows, list) else _cast(column, rows)


def _cast(column: Column, values: Any) -> Any:
    """Like `cast`, and a float column must keep integers exact, and finite floats finite."""
    if column.kind == "ragged" and values.ndim and not len(values):
        # An empty list cannot show the type of its items.
        return np.empty((0, *column.shape), column.dtype.dtype)
    if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
        if np.isnat(values).any():
            raise _nulls(column.name)
        values = values.astype(np.int64)
    is_object = isinstance(values, np.ndarray) and values.dtype.kind in "OUST"
    if not is_object and as_tensor(values).dtype == column.dtype:
        return values
    given = values if is_object else _numpy(values)
    with np.errstate(over="ignore", invalid="ignore"):
        array = cast(column, given)
    if column.dtype.kind not in ("float", "complex"):
        return array
    is_lost = np.isfinite(given) & ~np.isfinite(array)
    if given.dtype.kind in "iu":
        with np.errstate(invalid="ignore"):
            is_lost |= _numpy(array).real.astype(given.dtype) != given
    if (lost := given[is_lost]).size:
        what = f"column {column.name!r} holds {column.dtype.short_name}"
        raise ValueError(f"{what}, but the batch has {lost[0]}")
    return array


def _numpy(values: Any) -> NDArray[Any]:
    """An array of one of NumPy's own dtypes, which holds the values exactly."""
    tensor = as_tensor(values)
    is_small = tensor.dtype.kind == "float" and tensor.dtype.short_name not in ("f16", "f32", "f64")
    return (tensor.to("f32") if is_small else tensor).numpy()
