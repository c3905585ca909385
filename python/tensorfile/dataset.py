"""Append-only datasets, and one reader for rows from anywhere."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from . import _batches
from ._appender import Appender, decode_state, part_name
from ._arguments import natural
from ._columns import Schema, SchemaLike, parse_schema, to_schema
from ._native import Tensor, as_tensor
from ._native_dataset import Pass, Reader, Writer, from_store, join, reopen
from ._native_dataset import open as open_reader
from ._order import Order
from ._remote import Url, locate, reopening
from ._store import Store
from ._types import DTypeLike, StorageOptions, StrPath

if TYPE_CHECKING:
    import torch

__all__ = ["Appender", "Dataset", "Order", "Part"]

Rows: TypeAlias = "slice | Sequence[int] | NDArray[Any] | Tensor | torch.Tensor"
Source: TypeAlias = "StrPath | Store | Dataset | Iterable[Source]"
_Out = TypeVar("_Out")


class Part(NamedTuple):
    """One run of a dataset's rows: a part, or all of a plain folder or a store."""

    name: str | None
    rows: range
    state: Any


class Dataset:
    """Rows to read: those that were committed when it was opened or last refreshed.

    `dataset[3]` is a dict with each column's value. `dataset[[5, 1, 9]]` and `dataset[2:8]` are
    dicts with one array for each fixed column, and a list for each ragged, text or bytes column.
    All are copies, and writable. A dataset pickles as a reference to the same rows.

    Args:
        source: A dataset's folder; a path that `tensorfile.open` takes, or an open store, whose
            tensors share their first axis; Megatron's files; an Arrow file, or a folder of Hugging
            Face `datasets`; the URL of any of these; or a list of these, or of datasets, to join
            end to end.
        mmap: If false, nothing is mapped, and just the bytes that are needed are read.
        verify: Check each column's file against its checksum when it is first read.
        lock: Lock the files against being opened for update. Appending goes on regardless.
        storage_options: For a URL, as in `tensorfile.open`.
    """

    def __init__(
        self,
        source: Source,
        *,
        mmap: bool = True,
        verify: bool = False,
        lock: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        self._reader = _open(source, (bool(mmap), bool(verify), bool(lock)), storage_options)

    @staticmethod
    def create(path: StrPath, schema: SchemaLike, part: str | int | None = None) -> Appender:
        """Creates an empty dataset, or with `part` a new part of one that others write to as well.

        Args:
            schema: For each column, a dtype and the shape of a row, as in `("f32", (128,))`. A
                first length of None makes the column ragged. A dtype alone means one number a row,
                and "text" and "bytes" a string.
            part: A number, or a name of ASCII letters, digits, "-" and "_". Readers join parts in
                the order of their names, in which numbers go by value.
        """
        name = None if part is None else part_name(part)
        return Appender(Writer.create(path, name, parse_schema(schema)))

    @staticmethod
    def from_batches(
        path: StrPath, batches: Iterable[Any], schema: SchemaLike | None = None
    ) -> "Dataset":
        """Writes a new dataset, a batch at a time and in one commit, and opens it.

        The first batch with rows gives the schema, and later ones are cast to it. A value that
        does not fit is an error, and so is a null. After an error, a folder that this made is gone.

        Args:
            batches: Mappings of names to NumPy arrays, torch tensors or lists; Arrow batches or
                tables; DataFrames; or bare arrays, which make one column, "data". Arrays make fixed
                columns, and lists of arrays ragged ones. Structs give dotted names.
            schema: The types of any columns that should not be inferred, as `create` takes them.
        """
        _batches.write(path, batches, schema)
        return Dataset(path)

    @staticmethod
    def appender(
        path: StrPath, part: str | int | None = None, *, schema: SchemaLike | None = None
    ) -> Appender:
        """Opens a dataset, or one of its parts, to add more rows.

        With a `schema` it is created if it is not there, and must match if it is. A job that may
        be run again starts so, and skips the work that the appender's `state` shows done.
        """
        name = None if part is None else part_name(part)
        if schema is None:
            return Appender(Writer.open(path, name))
        columns = parse_schema(schema)
        if name is not None:
            return Appender(Writer.resume_part(path, name, columns))
        try:
            return Appender(Writer.create(path, None, columns))
        except FileExistsError:
            appender = Appender(Writer.open(path, None))
        if (found := appender.schema) != (wanted := to_schema(columns)):
            appender.abort()
            raise ValueError(f"{os.fspath(path)} should have the columns {wanted}, but has {found}")
        return appender

    @property
    def schema(self) -> Schema:
        """The columns, in the form that `create` takes."""
        return to_schema(self._reader.columns())

    @property
    def unreadable(self) -> dict[str, str]:
        """The columns that are left out, such as Arrow columns with nulls, each with the reason."""
        return dict(self._reader.unreadable())

    @property
    def parts(self) -> list[Part]:
        """The runs of rows that the dataset is made of, before any windows are cut."""
        parts = self._reader.parts()
        return [
            Part(name, range(start, end), decode_state(text)) for name, start, end, text in parts
        ]

    @property
    def path(self) -> str | None:
        """The absolute path of the folder or file, or of the first of several."""
        return self._reader.path()

    @property
    def is_remote(self) -> bool:
        """Whether any of the rows are read from a URL."""
        return self._reader.is_remote()

    @property
    def block_rows(self) -> int:
        """A size for `Order.in_blocks`: so many rows as take up to 2 MiB."""
        return self._reader.block_rows()

    def shuffled(self, seed: int = 0, epoch: int = 0, *, ranks: int = 1) -> Order:
        """A shuffle of the rows that suits where they are, to be split among so many `ranks`.

        It is in blocks if they are remote, and is otherwise `Order(len(self), seed, epoch)`.
        """
        order = Order(len(self), natural("seed", seed), epoch)
        ranks = natural("ranks", ranks, 1)
        return order.in_blocks(self.block_rows, ranks=ranks) if self.is_remote else order

    def refresh(self) -> int:
        """Takes in the rows and parts committed since, and says how many rows it gained.

        Rows keep their numbers, unless a part or a joined folder before theirs has grown.
        """
        before = self._reader
        self._reader = after = before.refreshed()
        return len(after) - len(before)

    def select(self, *columns: str | Iterable[str]) -> "Dataset":
        """The same rows with just these columns, in this order. It reads nothing."""
        groups = ([group] if isinstance(group, str) else group for group in columns)
        return _over(self._reader.select([name for group in groups for name in list(group)]))

    def windows(self, column: str, length: int, stride: int | None = None) -> "Dataset":
        """Takes `column` as one stream: row `i` of the result is `length` items from `i * stride`.

        By default the windows do not overlap. They run across rows and parts, and what is too
        short for another at the end is left out. It reads nothing.
        """
        length = natural("length", length, 1)
        stride = length if stride is None else natural("stride", stride, 1)
        return _over(self._reader.windows(column, length, stride))

    def view(self, row: SupportsIndex) -> dict[str, Any]:
        """One row as read-only arrays over the mapped files. They outlive the dataset."""
        return self._reader.view(row)

    @overload
    def gather(
        self, column: str, rows: Rows, out: None = None, *, dtype: "DTypeLike | None" = None
    ) -> NDArray[Any]: ...
    @overload
    def gather(self, column: str, rows: Rows, out: _Out) -> _Out: ...
    def gather(
        self, column: str, rows: Rows, out: Any = None, *, dtype: "DTypeLike | None" = None
    ) -> Any:
        """Copies rows of one column into a new array of `dtype`, or into `out`, and returns that.

        They are converted on the way. `out` is any writable, contiguous array on the CPU. A ragged
        column's rows come end to end, and `lengths` says which items are whose.
        """
        if out is None:
            return self._reader.gather(column, rows, dtype)
        if dtype is not None:
            raise ValueError("give out or dtype, not both: rows are converted to the dtype of out")
        self._reader.gather_into(column, rows, out)
        return out

    def lengths(self, column: str, rows: Rows = slice(None)) -> NDArray[np.int64]:
        """How many items each row has in a ragged column. It reads only offsets."""
        return np.array(self._reader.lengths(column, rows), np.int64)

    def prefetch(self, rows: Rows) -> None:
        """Starts reading rows from the disk, and does not wait for them."""
        self._reader.prefetch(rows)

    def batches(
        self, size: int, order: Order | None = None, *, worker: int = 0, workers: int = 1
    ) -> Pass:
        """Yields copies of the rows of `order`, `size` at a time, while the disk reads ahead.

        Each of several `workers` gets every so many batches. Taking from them in turn gives the
        batches that one alone would. Remote rows are fetched a window at a time, in sequence or in
        the order that `shuffled` gives.
        """
        if order is None:
            order = Order(len(self))
        elif not isinstance(order, Order):
            raise TypeError(f"order must be a tensorfile.Order, not a {type(order).__name__}")
        share = natural("worker", worker), natural("workers", workers, 1)
        return self._reader.batches(order, natural("size", size, 1), *share)

    def scan(self, size: int) -> Pass:
        """Yields all the rows in order, `size` at a time, as read-only arrays over the files.

        It releases pages once it has moved on, so the process does not grow. Batches that are kept
        stay valid.
        """
        return self._reader.scan(natural("size", size, 1))

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, key: "SupportsIndex | Rows") -> dict[str, Any]:
        return self._reader[key]

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """The batched fetch of PyTorch's `DataLoader`: one gather, handed out as a dict a row."""
        if type(self).__getitem__ is not Dataset.__getitem__:
            return [self[row] for row in rows]
        batch = self._reader[list(rows)]
        columns = [_collatable(values) for values in batch.values()]
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<tensorfile.Dataset {self.path!r}, {len(self)} rows of {list(self.schema)}>"


Dataset.__module__ = Part.__module__ = "tensorfile"


def _open(
    source: Source, options: tuple[bool, bool, bool], storage_options: StorageOptions | None
) -> Reader:
    if isinstance(source, str | bytes | os.PathLike):
        return open_reader(locate(source, storage_options), options)
    if isinstance(source, Store):
        own = source._options
        return from_store(source, (own.mmap, own.verify, own.lock))
    if isinstance(source, Dataset):
        return source._reader
    if not isinstance(source, Iterable):
        raise TypeError(f"a dataset cannot be read from a {type(source).__name__}")
    return join([_open(each, options, storage_options) for each in source])


def _reopen_remote(reference: bytes, options: tuple[bool, bool, bool], urls: list[Url]) -> Reader:
    with reopening(next((url for url in urls if url.left_out), urls[0])):
        return reopen(reference, options, urls)


def _over(reader: Reader) -> Dataset:
    dataset = Dataset.__new__(Dataset)
    dataset._reader = reader
    return dataset


def _collatable(values: Any) -> Any:
    """PyTorch's default collate takes neither arrays of ml_dtypes nor scalars of uint64."""
    if isinstance(values, list):
        return values
    if values.dtype.type.__module__.startswith("ml_dtypes") and sys.modules.get("torch"):
        return as_tensor(values).torch()
    if values.ndim == 1 and values.dtype == np.uint64:
        return [np.asarray(value) for value in values]
    return values
