"""What the NumPy and the PyTorch fronts share."""

import os
import sys
from collections.abc import Callable, Mapping
from types import EllipsisType, NoneType
from typing import IO, Any, Self, TypeVar

from .. import _native
from .._background import wait_for_saves_to
from .._io import Settings
from .._native import Tensor, copies, threads
from .._store import Store, open
from .._types import Device, StrPath
from ._errors import SafetensorError, also_as, as_file_not_found, as_safetensor_error, both

_T = TypeVar("_T")

_FRAMEWORKS = {"np": "numpy", "numpy": "numpy", "pt": "torch", "torch": "torch", "pytorch": "torch"}

# That library writes tensors in this order of dtypes, and then by name.
DTYPE_ORDER = [
    "u64",
    "i64",
    "f64",
    "c64",
    "f32",
    "u32",
    "i32",
    "bf16",
    "f16",
    "u16",
    "i16",
    "f8_e5m2fnuz",
    "f8_e4m3fnuz",
    "f8_e8m0",
    "f8_e4m3",
    "f8_e5m2",
    "i8",
    "u8",
    "f6_e3m2",
    "f6_e2m3",
    "f4",
    "bool",
]


class safe_open:
    """Opens a file, and gives its tensors as they are asked for."""

    def __init__(
        self, filename: StrPath, framework: str, device: Device = "cpu", *, backend: str = "mmap"
    ) -> None:
        if framework not in _FRAMEWORKS:
            raise SafetensorError(f"framework {framework} is invalid; use 'pt' or 'numpy'")
        if backend not in ("mmap", "pread"):
            raise SafetensorError(f"backend {backend} is invalid; use 'mmap' or 'pread'")
        self._is_torch = _FRAMEWORKS[framework] == "torch"
        self._device = "cpu" if device is None else device
        if not self._is_torch and self._device != "cpu":
            raise SafetensorError(f"device {device} is not supported for framework numpy")
        with as_file_not_found(), as_safetensor_error():
            self._store = open(_path(filename), mmap=backend == "mmap")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._store.close()

    def keys(self) -> list[str]:
        """The names of the tensors, sorted."""
        with as_safetensor_error():
            return sorted(self._store)

    def offset_keys(self) -> list[str]:
        """The names of the tensors, in the order of their bytes."""
        with as_safetensor_error():
            return _in_file_order(self._store)

    def metadata(self) -> dict[str, str] | None:
        """The file's own keys and values, or None if it has none."""
        with as_safetensor_error():
            return self._store._read_metadata() or None

    def get_tensor(self, name: str) -> Any:
        """A tensor, which can be written with no effect on the file."""
        return self._hand_out(self._find(name))

    def get_tensors(self) -> dict[str, Any]:
        """Every tensor, in the order of their bytes."""
        tensors = {name: self._find(name) for name in self.offset_keys()}
        if self._is_torch and not self._store._has_no_local_copy():
            self._store.prefetch()
            return {name: self._hand_out(tensor) for name, tensor in tensors.items()}
        if threads() > 1:
            self._store.prefetch()
        copied = copies([(tensor, tensor.dtype) for tensor in tensors.values()])
        hand_out = self._hand_out if self._is_torch else Tensor.numpy
        return {name: hand_out(copy) for name, copy in zip(tensors, copied, strict=True)}

    def get_slice(self, name: str) -> "PySafeSlice":
        """An object to index, which reads only the part that is asked for."""
        return PySafeSlice(self, self._find(name))

    def _find(self, name: str) -> Tensor:
        with as_safetensor_error():
            return self._store[name]

    def _hand_out(self, tensor: Tensor) -> Any:
        if not self._is_torch:
            return tensor.copy().numpy()
        on_host = tensor.torch()
        with also_as(SafetensorError, RuntimeError, TypeError):
            return on_host.to(self._device)


def _path(filename: StrPath) -> StrPath:
    """Refuses a file object, and leaves a `Path` one, so that it is never taken for a URL."""
    path = os.fspath(filename)
    return filename if isinstance(path, str) else path


class _safe_open_handle(safe_open):
    """As `safe_open`, for the local file that `f` has open. It is opened again by name."""

    def __init__(
        self, f: IO[Any], framework: str, device: Device = "cpu", *, backend: str = "mmap"
    ) -> None:
        super().__init__(f.name, framework, device, backend=backend)


class PySafeSlice:
    """A tensor that has not been read."""

    def __init__(self, file: safe_open, tensor: Tensor) -> None:
        self._file, self._tensor = file, tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return self._tensor.dtype.short_name.upper()

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        is_basic = all(type(part) in (int, slice, NoneType, EllipsisType) for part in parts)
        # That library raises torch's errors for a mapped torch tensor, and otherwise its own.
        with also_as(SafetensorError, IndexError, TypeError, ValueError):
            if is_basic and self._tensor.dtype.itemsize is not None:
                return self._file._hand_out(self._tensor[key])
            return self._file._hand_out(self._tensor)[key]


def _in_file_order(store: Store) -> list[str]:
    def extent(placement: tuple[str, int | None, str | None]) -> tuple[int, int]:
        name, offset, _ = placement
        return offset or 0, store[name].nbytes

    return [name for name, _, _ in sorted(store._placements(), key=extent)]


def load(data: bytes, convert: Callable[[Tensor], _T]) -> dict[str, _T]:
    with as_safetensor_error(), open(bytes(data)) as store:
        tensors = {name: store[name] for name in _in_file_order(store)}
    return {name: convert(tensor) for name, tensor in tensors.items()}


def save_file(
    arrays: Mapping[str, Any],
    filename: StrPath,
    metadata: Mapping[str, str] | None,
    duplicate_tied: bool = True,
) -> None:
    _check(arrays, metadata)
    # With no checksums and no tree, other readers see just the metadata that was given.
    settings = Settings(
        _own(metadata), "safetensors", checksums=False, duplicate_tied=duplicate_tied
    )
    path = os.fspath(filename)
    with also_as(SafetensorError, OSError, TypeError), as_safetensor_error():
        wait_for_saves_to(path)
        _native.save(path, arrays, settings, True, None)


def save(arrays: Mapping[str, Any], metadata: Mapping[str, str] | None) -> bytes:
    """Laid out as that library does it, where our own files pad the header to a page."""
    _check(arrays, metadata)
    with also_as(SafetensorError, TypeError):
        tensors = sorted(
            ((name, _native.on_host(array)) for name, array in arrays.items()), key=_place
        )
    with as_safetensor_error():
        header = _native.safetensors_header(tensors, _own(metadata))
    return b"".join([header, *(little_endian_bytes(tensor) for _, tensor in tensors)])


def _place(named: tuple[str, Tensor]) -> tuple[int, str]:
    name, tensor = named
    dtype = tensor.dtype.short_name
    return DTYPE_ORDER.index(dtype) if dtype in DTYPE_ORDER else -1, name


def little_endian_bytes(tensor: Tensor) -> "bytes | _native.Bytes":
    return _native.bytes_of(tensor)[0] if sys.byteorder == "little" else tensor.open().read()


def _own(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """Without our extras, which another reader may have handed on from the file that they describe."""
    items = (metadata or {}).items()
    own = {key: value for key, value in items if not key.startswith("tensorfile.")}
    # The format that we added beside the user's keys is one of those extras.
    if "tensorfile.added_format" in (metadata or {}) and len(own) > 1:
        own.pop("format", None)
    return own


def _check(arrays: Mapping[str, Any], metadata: Mapping[str, str] | None) -> None:
    # That library raises `ValueError` for torch, and fails to find an attribute for NumPy.
    if not isinstance(arrays, Mapping):
        message = f"a dict of names and tensors is needed, not a {type(arrays).__name__}"
        raise both(ValueError, AttributeError, message)
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise both(ValueError, TypeError, f"a tensor's name must be text, unlike {name!r}")
        if not hasattr(array, "dtype"):
            message = f"{name!r} must be a tensor, not a {type(array).__name__}"
            raise both(ValueError, AttributeError, message)
    if metadata and not hasattr(metadata, "items"):
        message = f"metadata must be a dict, not a {type(metadata).__name__}"
        raise both(AttributeError, TypeError, message)
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata must be text, unlike {key!r}: {value!r}")
