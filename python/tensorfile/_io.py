"""Loading and saving whole files."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from . import _native
from ._files import Readable
from ._native import DType, Tensor
from ._store import natural_shape, open
from ._types import Device, DTypeLike, Framework, Limits, Progress, StrPath, Tree
from ._warnings import LossWarning, warn

Format: TypeAlias = Literal["safetensors", "npy", "npz", "gguf"]


def load(
    path: StrPath | bytes | Readable,
    framework: Framework = "numpy",
    dtype: "DTypeLike | None" = None,
    mmap: bool = False,
    *,
    device: "Device | None" = None,
    verify: bool = False,
    limits: Limits | None = None,
) -> Tree:
    """The tree that `save` was given, or for any other file a dict of its tensors.

    Tied tensors come back as one array. Quantized tensors become float32 unless `dtype` is given.

    Args:
        path: Whatever `open` takes.
        framework: The kind of array to give: "numpy", "torch", or "tensorfile" for `Tensor`.
        dtype: Converts the floating-point and quantized tensors, and leaves others alone.
        mmap: Give arrays over the mapped file, as a store does, in place of writable copies.
            The file is read in the background for as long as any of them lives.
        device: Where PyTorch should put the tensors.
        verify: Check the tensors against their checksums.
        limits: As in `open`.
    """
    if framework not in ("numpy", "torch", "tensorfile"):
        raise ValueError(f"framework must be 'numpy', 'torch' or 'tensorfile', not {framework!r}")
    if framework == "numpy" and device is not None and str(device) != "cpu":
        raise ValueError(f"NumPy arrays cannot be on {device!r}; use framework='torch'")
    float_dtype = None if dtype is None else DType(dtype)
    with open(path, mmap=mmap, verify=verify, limits=limits) as store:
        for why in store.unreadable.values():
            warn(f"left out: {why}", LossWarning)
        is_on_host = device is None or str(device) == "cpu"
        outlives_store = mmap and is_on_host and framework != "tensorfile"
        if outlives_store or _native.threads() > 1:
            store.prefetch()

        def load_together(tensors: list[Tensor]) -> list[Any]:
            wanted = {}
            for position, tensor in enumerate(tensors):
                stored = tensor.dtype
                target = _target_dtype(stored, float_dtype, framework)
                if not mmap or target != stored:
                    wanted[position] = (tensor, target)
            for position, copy in zip(wanted, _native.copies(list(wanted.values())), strict=True):
                tensors[position] = copy
            return [_as_framework(tensor, framework, device) for tensor in tensors]

        def load_singly(tensors: list[Tensor]) -> list[Any]:
            """A model on its way to a GPU need not fit in the host's memory."""
            return [load_together([tensor])[0] for tensor in tensors]

        return store._converted_tree(load_together if is_on_host else load_singly)


def _target_dtype(stored: DType, float_dtype: DType | None, framework: Framework) -> DType:
    if float_dtype is not None and stored.kind in ("float", "quantized"):
        return float_dtype
    has_array_type = stored.itemsize is not None or (framework, stored.short_name) == (
        "torch",
        "f4",
    )
    return stored if has_array_type or framework == "tensorfile" else DType("f32")


def _as_framework(tensor: Tensor, framework: Framework, device: "Device | None") -> Any:
    if framework == "numpy":
        return tensor.numpy()
    if framework == "tensorfile":
        return tensor if device is None else tensor.to_device(device)
    return tensor.torch() if device is None else tensor.torch().to(device)


class Settings(NamedTuple):
    metadata: Mapping[str, Any] | None = None
    format: str | None = None
    checksums: bool = True
    dtype: DType | None = None
    max_shard_size: int | None = None
    duplicate_tied: bool = False


def save(
    path: StrPath,
    tree: Tree,
    metadata: Mapping[str, Any] | None = None,
    *,
    format: Format | None = None,
    dtype: "DTypeLike | None" = None,
    max_shard_size: int | str | None = None,
    checksums: bool = True,
    duplicate_tied: bool = False,
    progress: Progress | None = None,
) -> None:
    """Saves arrays, and any mappings, lists, tuples and plain values around them, with no pickle.

    The file is written beside `path`, synced and renamed, so an error, a crash or Ctrl-C leaves
    the old one whole. Other readers find the tensors under their keys joined with dots.

    Args:
        tree: Only safetensors holds more than one array or a flat mapping of them.
        metadata: Text, numbers and flat lists. safetensors holds them all as text.
        format: By default the one that the extension names, or else safetensors.
        dtype: Converts the floating-point and quantized tensors, and leaves others alone.
        max_shard_size: Saves safetensors in shards of at most this size, such as "5GB".
        checksums: Whether a safetensors file records each tensor's CRC-32.
        duplicate_tied: Write the same memory once for each name, for readers other than this one.
        progress: Called with the bytes done and the bytes in all.
    """
    element = None if dtype is None else DType(dtype)
    size = byte_count(max_shard_size)
    settings = Settings(check_metadata(metadata), format, checksums, element, size, duplicate_tied)
    _native.save(os.fspath(path), tree, settings, False, progress)


def check_metadata(metadata: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a mapping, not a {type(metadata).__name__}")
    return metadata


def byte_count(size: int | str | None) -> int | None:
    """Reads a size such as 4096, "5GB" or "500MiB"."""
    return None if size is None else _native.parse_size(str(size))


class Writer(_native.Writer):
    """Writes a file that need not fit in memory, a part at a time. See `writer`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *rest: object) -> None:
        if exception_type is not None:
            self.abort()
        elif not self.closed:
            self.finish()


def writer(
    path: StrPath,
    specs: Mapping[str, tuple[DTypeLike, Sequence[int]]],
    metadata: Mapping[str, Any] | None = None,
    *,
    format: Format | None = None,
    checksums: bool = True,
) -> Writer:
    """Begins a file of tensors with the given dtypes and shapes, whose elements come later.

    It appears under `path` when the `with` block ends without an exception, or at `finish()`.
    """
    declared = [
        (name, DType(dtype), natural_shape(shape)) for name, (dtype, shape) in specs.items()
    ]
    return Writer(os.fspath(path), declared, Settings(check_metadata(metadata), format, checksums))
