"""Tensors from file objects, and tensors as file objects."""

import io
import os
import stat
import sys
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ._native import Cursor, DType, Tensor, from_descriptor, frombuffer
from ._types import ByteOrder, DTypeLike

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_READ_BYTES = 16 << 20


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | None: ...


def fromfile(
    file: Readable, dtype: DTypeLike, count: int = -1, byte_order: ByteOrder = "little"
) -> Tensor:
    """Takes `count` elements, or all that remain, from a binary file, and moves its cursor on.

    The tensor is writable and in native byte order. If the file is open for reading and writing
    and is in that order already, the tensor is the file's own bytes. Otherwise it is a copy.
    """
    if isinstance(file, io.TextIOBase) or not hasattr(file, "read"):
        raise TypeError(f"a file opened in binary mode is needed, not a {type(file).__name__}")
    if byte_order not in ("little", "big", "native"):
        raise ValueError(f"byte_order must be 'little', 'big' or 'native', not {byte_order!r}")
    element = DType(dtype)
    if isinstance(dtype, np.dtype | str) and str(dtype).startswith(">"):
        byte_order = "big"
    if (descriptor := _descriptor(file)) is not None:
        return _from_regular_file(file, descriptor, element, count, byte_order)
    return _from_stream(file, element, count, byte_order)


def _descriptor(file: Any) -> int | None:
    """Only if `file` reads the bytes of a regular file as they are; gzip's `fileno` does not."""
    if type(file).__module__ == "tempfile":
        file = getattr(file, "file", file)
    raw = file.raw if isinstance(file, io.BufferedReader | io.BufferedRandom) else file
    if type(raw) is io.FileIO and raw.readable():
        status = os.fstat(raw.fileno())
        # Files under /proc claim to be empty.
        if stat.S_ISREG(status.st_mode) and (status.st_size or raw.writable()):
            return raw.fileno()
    return None


def _from_regular_file(
    file: Any, descriptor: int, dtype: DType, count: int, byte_order: ByteOrder
) -> Tensor:
    file.flush()
    start = file.tell()
    handle = descriptor
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.get_osfhandle(descriptor)
    # A buffered file has read ahead, and counts on finding the system's cursor where it left it.
    left_at = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, start, os.SEEK_SET)
    try:
        tensor = from_descriptor(handle, dtype, count, byte_order)
    finally:
        os.lseek(descriptor, left_at, os.SEEK_SET)
    file.seek(start + tensor.nbytes)
    return tensor


def _from_stream(file: Any, dtype: DType, count: int, byte_order: ByteOrder) -> Tensor:
    wanted = -(-count // dtype.block_elements) * dtype.block_bytes if count >= 0 else sys.maxsize
    data = bytearray()
    while len(data) < wanted and (chunk := file.read(min(wanted - len(data), _READ_BYTES))) != b"":
        if chunk is None:
            raise BlockingIOError("the file is non-blocking and has no data yet")
        data += chunk
    try:
        tensor = frombuffer(data, dtype, count).view(dtype, byte_order)
    except ValueError:
        if data and hasattr(file, "seekable") and file.seekable():
            file.seek(file.tell() - len(data))
        raise
    return tensor if tensor.byte_order == sys.byteorder else tensor.copy()


class _TensorIO(io.RawIOBase):
    def __init__(self, tensor: Tensor) -> None:
        self._cursor: Cursor | None = Cursor(tensor)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        return self._open_cursor().readinto(buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return self._open_cursor().seek(offset, whence)

    def close(self) -> None:
        self._cursor = None
        super().close()

    def _open_cursor(self) -> Cursor:
        if self._cursor is None:
            raise ValueError("I/O operation on closed file")
        return self._cursor


def open_tensor(tensor: Tensor) -> io.BufferedReader:
    return io.BufferedReader(_TensorIO(tensor))
