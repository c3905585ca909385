"""Opening files."""

import errno
import functools
import math
import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from . import _native
from ._arguments import axes, natural
from ._files import Readable
from ._frameworks import as_framework, loaded_dtype
from ._imports import importing
from ._native import DType, Tensor
from ._remote import Url, locate, reopening
from ._types import ByteOrder, DTypeLike, Framework, Limits, StorageOptions, StrPath

Spec: TypeAlias = tuple[str, DType, tuple[int, ...]]


class Options(NamedTuple):
    """Pickles hold these by position, so new ones go last and have defaults."""

    mode: str
    lock: bool
    wait: float
    verify: bool
    mmap: bool
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    offset: int = 0
    byte_order: str = "little"
    limits: dict[str, int] = {}  # noqa: RUF012 (never changed)
    detect_changes: bool = False
    variant: str | None = None
    dequantize: bool = False
    live: bool = False
    sparse: bool = False


class Store(_native.Store, Mapping[str, Tensor]):
    """An open file, or a model's worth of files, as a mapping of names to tensors. See `open`."""

    def __init__(
        self, source: str | Url | bytes, options: Options, specs: list[Spec] | None = None
    ) -> None:
        self._options = options
        self._metadata_copy: dict[str, Any] | None = None
        self._source = None if isinstance(source, bytes) else absolute_location(source)

    @property
    def path(self) -> str | None:
        """The absolute path that was opened, or the URL without its password and query."""
        return self._source.name if isinstance(self._source, Url) else self._source

    @property
    def mode(self) -> str:
        """The mode that was given to `open`."""
        return self._options.mode

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the keys and values that the file carries; `edit` changes the file's own."""
        # Python 3.11's `cached_property` has a lock, which a forked child could inherit.
        if self._metadata_copy is None:
            self._metadata_copy = self._read_metadata()
        return self._metadata_copy

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        self._metadata_copy = metadata

    def stream(
        self,
        framework: Framework = "torch",
        dtype: "DTypeLike | None" = None,
        budget: int | str = "1GB",
    ) -> Generator[tuple[str, Any], None, None]:
        """Each name with a copy of its tensor, in file order, read ahead and released behind.

        The arrays are the caller's own, to keep or to write. Dropping the stream stops the reading.

        Args:
            framework, dtype: As in `load`.
            budget: The bytes of memory and page cache to use. Half is for reading ahead, and half
                for the arrays that the loop holds. A larger tensor still comes. Pages that were
                cached before are not evicted.
        """
        as_array = as_framework(framework)
        float_dtype = None if dtype is None else DType(dtype)
        dtype_of = functools.partial(loaded_dtype, framework, float_dtype)
        stream = _native.Stream(self, _native.parse_size(str(budget)) // 2)

        def arrays() -> Generator[tuple[str, Any], None, None]:
            try:
                while named := stream.next(dtype_of):
                    yield named[0], as_array(named[1])
                    del named
            finally:
                stream.close()

        return arrays()

    def _has_no_local_copy(self) -> bool:
        """Whether each read is a request, so that tensors are better read together."""
        return isinstance(self._source, Url) and self.fallback is not None

    def resize(self, name: str, rows: int) -> None:
        """In mode "r+", durably gives a tensor's first axis a new length. New rows are zero.

        Arrays that were taken before keep their shape, and still write to the file. If the bytes of
        one would move or be cut, this raises `BlockingIOError`.
        """
        self._resize(name, natural("rows", rows))

    def add(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> None:
        """In mode "r+", durably adds a tensor of zeros. It is refused as `resize` is."""
        self._add((name, DType(dtype), natural_shape(shape)))

    def flush(self, name: str | None = None, rows: slice | int | None = None) -> None:
        """In mode "r+", makes writes durable: all so far, or those to a tensor or some of its rows."""
        if name is None:
            if rows is not None:
                raise ValueError("rows need the name of their tensor")
            return self._flush()
        shape = self._shape(name)
        if rows is None and not shape:
            return self._flush()
        if not (rows is None or isinstance(rows, slice) or hasattr(rows, "__index__")):
            raise TypeError(f"rows must be a slice or an integer, not {type(rows).__name__}")
        chosen = range(shape[0] if shape else 0)[slice(None) if rows is None else rows]
        ends = [chosen] if isinstance(chosen, int) else [*chosen[:1], *chosen[-1:]]
        self._flush_rows(name, min(ends, default=0), max(ends, default=-1) + 1)

    def refresh(self) -> bool:
        """In mode "r", takes up new rows, new tensors and a replaced file. Says if there were any.

        Tensors and arrays that were taken before stay as they are.
        """
        if self._source is None:
            raise ValueError("only a store that was opened by its path can be refreshed")
        options = self._options._replace(live=not self._options.lock)
        has_changed = self._refresh(self._source, options)
        self._metadata_copy = None
        return has_changed

    def __setitem__(self, name: str, values: object) -> None:
        """Overwrites the elements of a tensor, which keeps its dtype and shape."""
        if self.mode == "r":
            raise TypeError("a store in mode 'r' cannot be assigned to; open it in 'r+' or 'c'")
        self[name][...] = values

    def __iter__(self) -> Iterator[str]:
        return iter(self._names())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        contents = "closed" if self.closed else f"{self.format}, {len(self)} tensors"
        return f"<tensorfile.Store {self.path!r}, mode {self.mode!r}, {contents}>"

    def _repr_html_(self) -> str | None:
        if self.closed:
            return None
        with importing:
            from . import _notebook

        return _notebook.table(repr(self)[1:-1], self._specs(_notebook.MOST_ROWS), len(self))

    def _ipython_key_completions_(self) -> list[str]:
        return [] if self.closed else self._names()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.mode != "r" or self.path is None:
            raise TypeError("only a store opened from a path in mode 'r' can be pickled")
        return _reopen, (self._source, tuple(self._options), self._version())


Store.__module__ = "tensorfile"


def absolute(path: str) -> str:
    """Unlike `abspath`, it does not resolve ".." across symbolic links."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def absolute_location(source: str | Url) -> str | Url:
    return source if isinstance(source, Url) else absolute(source)


def _reopen(source: str | Url, options: tuple[Any, ...], version: str | int) -> Store:
    """The first release gave a fingerprint for `version`, and a bool for `wait`."""
    stored = Options(*options)
    with reopening(source):
        store = Store(source, stored._replace(wait=wait_seconds(stored.wait)))
        if not store._has_version(version):
            why = "the file was replaced or changed after this store was opened"
            raise OSError(errno.ESTALE, why, store.path)
    return store


def open(
    path: StrPath | bytes | Readable,
    mode: Literal["r", "r+", "c"] = "r",
    *,
    lock: bool | None = None,
    wait: bool | float = False,
    verify: bool = False,
    mmap: bool = True,
    detect_changes: bool = False,
    dequantize: bool = False,
    dtype: "DTypeLike | None" = None,
    shape: Sequence[int] | None = None,
    offset: int = 0,
    byte_order: ByteOrder = "little",
    variant: str | None = None,
    limits: Limits | None = None,
    live: bool = False,
    sparse: bool = False,
    storage_options: StorageOptions | None = None,
) -> Store:
    """Opens a file of any format, a shard index or a model's folder. It reads only headers.

    Args:
        path: Or a URL as `str`, a file's contents as `bytes`, or a binary file object, which is
            read to its end.
        mode: "r" reads. In "r+" writes reach the file, and in "c" they stay in memory.
        lock: Whether to lock the file against writers, as by default only "r+" does.
        wait: Wait for a lock that someone else holds, forever or for so many seconds, before
            raising `BlockingIOError`.
        verify: Check each tensor against its checksum when it is first asked for.
        mmap: If false, nothing is mapped, and just the bytes that are needed are read.
        detect_changes: In mode "r" with `mmap=False`, a read raises `OSError` if the file has been
            written since it was opened, as by `cp`. It costs a system call. `verify` implies it.
        dequantize: Give a quantized model's weights as float32 tensors that are decoded as they
            are read, by the scheme in its config.json, and leave out their scales.
        dtype: Takes the file to be bare elements, with `shape`, `offset` and `byte_order`. Its one
            tensor is called "data".
        variant: Chooses among a folder's weights: "fp16" is `model.fp16.safetensors`.
        limits: Changes bounds on what the file may cost, as in `{"header_bytes": 1 << 20}`.
        live: Share the file with a live writer. In "r", writers will neither move nor cut its bytes.
            In "r+", others that are live may write their own rows. See also `Store.whole_rows`.
        sparse: In "r+", reserve no disk blocks; see `create`.
        storage_options: For a URL: credentials, an endpoint, timeouts, the cache and so on.
    """
    if mode not in ("r", "r+", "c"):
        raise ValueError(f"mode must be 'r', 'r+' or 'c', not {mode!r}; `save` makes new files")
    if detect_changes and (mmap or mode != "r"):
        raise ValueError("detect_changes needs mode 'r' and mmap=False; otherwise ask `is_stale`")
    if dtype is None and (shape is not None or offset or byte_order != "little"):
        raise ValueError("shape, offset and byte_order describe bare elements, and need a dtype")
    if live and (lock is not None or mode == "c"):
        raise ValueError("live is for modes 'r' and 'r+', and takes the place of lock")
    options = Options(
        mode,
        lock=(mode == "r+" or wait_seconds(wait) > 0) if lock is None else lock,
        wait=wait_seconds(wait),
        verify=verify,
        mmap=mmap,
        detect_changes=detect_changes,
        dtype=None if dtype is None else DType(dtype),
        shape=None if shape is None else natural_shape(shape),
        offset=natural("offset", offset),
        byte_order="big" if str(dtype).startswith(">") else byte_order,
        limits=limit_changes(limits),
        variant=variant,
        dequantize=dequantize,
        live=live,
        sparse=sparse,
    )
    source = as_source(path, storage_options)
    if mode == "r+" and isinstance(source, Url):
        _native.local_path(source.text)
    return Store(source, options)


def create(
    path: StrPath,
    specs: Mapping[str, tuple[DTypeLike, Sequence[int]]],
    *,
    sparse: bool = False,
    mmap: bool = True,
    live: bool = False,
) -> Store:
    """Makes tensors of zeros with the given dtypes and shapes, and opens them in mode "r+".

    It writes only headers, ties no tensors, and replaces what was at `path`.

    Args:
        path: An .npy or .safetensors file. A folder, or a path with no extension, becomes a model
            in shards with one tensor in each, so that every one can grow cheaply.
        sparse: Reserve no disk blocks. A write through a mapping that finds the disk full then
            kills the process.
        mmap: As in `open`.
        live: As in `open`.
    """
    options = Options("r+", True, 0.0, verify=False, mmap=mmap, live=live, sparse=sparse)
    declared = [
        (name, DType(dtype), natural_shape(shape)) for name, (dtype, shape) in specs.items()
    ]
    return Store(os.fsdecode(path), options, declared)


def wait_seconds(wait: bool | float) -> float:
    """How long to wait for a lock."""
    if isinstance(wait, bool | np.bool_):
        return math.inf if wait else 0.0
    if not wait >= 0:
        raise ValueError(f"wait must be True, False or a number of seconds, not {wait}")
    return float(wait)


def natural_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(natural("the length of an axis", length) for length in axes(shape))


def limit_changes(limits: Limits | None) -> dict[str, int]:
    return {name: natural(name, value) for name, value in (limits or {}).items()}


def as_source(path: Any, storage_options: StorageOptions | None) -> str | Url | bytes:
    if isinstance(path, bytes | bytearray | memoryview):
        return bytes(path)
    if hasattr(path, "read"):
        return bytes(path.read())
    return locate(path, storage_options)
