"""Opening files."""

import errno
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from . import _native
from ._files import Readable
from ._native import DType, Tensor
from ._order import axes, natural
from ._types import ByteOrder, DTypeLike, Limits, StrPath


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


class Store(_native.Store, Mapping[str, Tensor]):
    """An open file, or a model's worth of files, as a mapping of names to tensors. See `open`."""

    def __init__(self, source: str | bytes, options: Options) -> None:
        self._options = options
        self._metadata_copy: dict[str, Any] | None = None
        self._path = absolute(source) if isinstance(source, str) else None

    @property
    def path(self) -> str | None:
        """The absolute path that was opened, if it was a path."""
        return self._path

    @property
    def mode(self) -> str:
        """The mode that was given to `open`."""
        return self._options.mode

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the keys and values that the file carries; `edit` changes the file's own."""
        # Python 3.11's `cached_property` has a lock, which a forked child could inherit.
        if self._metadata_copy is None:
            self._metadata_copy = self._metadata()
        return self._metadata_copy

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        self._metadata_copy = metadata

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

    def __reduce__(self) -> tuple[Any, ...]:
        if self.mode != "r" or self.path is None:
            raise TypeError("only a store opened from a path in mode 'r' can be pickled")
        return _reopen, (self.path, tuple(self._options), self._version())


Store.__module__ = "tensorfile"


def absolute(path: str) -> str:
    """Unlike `abspath`, it does not resolve ".." across symbolic links."""
    return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)


def _reopen(path: str, options: tuple[Any, ...], version: str | int) -> Store:
    """The first release gave a fingerprint for `version`, and a bool for `wait`."""
    stored = Options(*options)
    store = Store(path, stored._replace(wait=wait_seconds(stored.wait)))
    if not store._has_version(version):
        raise OSError(
            errno.ESTALE, "the file was replaced or changed after this store was opened", path
        )
    return store


def open(
    path: StrPath | bytes | Readable,
    mode: Literal["r", "r+", "c"] = "r",
    *,
    lock: bool | None = None,
    wait: bool | float = False,
    verify: bool = False,
    mmap: bool = True,
    dequantize: bool = False,
    dtype: "DTypeLike | None" = None,
    shape: Sequence[int] | None = None,
    offset: int = 0,
    byte_order: ByteOrder = "little",
    variant: str | None = None,
    limits: Limits | None = None,
) -> Store:
    """Opens a file of any format, a shard index or a model's folder. It reads only headers.

    Args:
        path: Or a file's contents as `bytes`, or a binary file object, which is read to its end.
        mode: "r" reads. In "r+" writes reach the file, and in "c" they stay in memory.
        lock: Whether to lock the file against writers, as by default only "r+" does.
        wait: Wait for a lock that someone else holds, forever or for so many seconds, before
            raising `BlockingIOError`.
        verify: Check each tensor against its checksum when it is first asked for.
        mmap: If false, nothing is mapped, and just the bytes that are needed are read.
        dequantize: Give a quantized model's weights as float32 tensors that are decoded as they
            are read, by the scheme in its config.json, and leave out their scales.
        dtype: Takes the file to be bare elements, with `shape`, `offset` and `byte_order`. Its one
            tensor is called "data".
        variant: Chooses among a folder's weights: "fp16" is `model.fp16.safetensors`.
        limits: Changes bounds on what the file may cost, as in `{"header_bytes": 1 << 20}`.
    """
    if mode not in ("r", "r+", "c"):
        raise ValueError(f"mode must be 'r', 'r+' or 'c', not {mode!r}; `save` makes new files")
    if dtype is None and (shape is not None or offset or byte_order != "little"):
        raise ValueError("shape, offset and byte_order describe bare elements, and need a dtype")
    options = Options(
        mode,
        lock=(mode == "r+" or wait_seconds(wait) > 0) if lock is None else lock,
        wait=wait_seconds(wait),
        verify=verify,
        mmap=mmap,
        dtype=None if dtype is None else DType(dtype),
        shape=None if shape is None else natural_shape(shape),
        offset=natural("offset", offset),
        byte_order="big" if str(dtype).startswith(">") else byte_order,
        limits=limit_changes(limits),
        variant=variant,
        dequantize=dequantize,
    )
    return Store(as_source(path), options)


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


def as_source(path: Any) -> str | bytes:
    if isinstance(path, bytes | bytearray | memoryview):
        return bytes(path)
    if hasattr(path, "read"):
        return bytes(path.read())
    return os.fsdecode(path)
