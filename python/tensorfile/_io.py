"""Loading and saving whole files."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from . import _background, _native
from ._files import Readable
from ._frameworks import as_framework, loaded_dtype
from ._imports import importing
from ._native import DType, Tensor
from ._remote import Url
from ._store import Options, Store, as_source, limit_changes, natural_shape, wait_seconds
from ._types import Device, DTypeLike, Framework, Limits, Progress, StorageOptions, StrPath, Tree
from ._warnings import LossWarning, warn

Format: TypeAlias = Literal["safetensors", "npy", "npz", "gguf"]


def load(
    path: StrPath | bytes | Readable,
    framework: Framework = "numpy",
    dtype: "DTypeLike | None" = None,
    mmap: bool = False,
    *,
    device: "Device | None" = None,
    dequantize: bool = False,
    verify: bool = False,
    lock: bool = False,
    wait: bool | float = False,
    variant: str | None = None,
    limits: Limits | None = None,
    storage_options: StorageOptions | None = None,
) -> Tree:
    """The tree that `save` was given, or for any other file a dict of its tensors.

    Tied tensors come back as one array. Quantized tensors become float32 unless `dtype` is given.

    Args:
        path: Whatever `open` takes.
        framework: The kind of array to give: "numpy", "torch", "jax", or "tensorfile" for `Tensor`.
        dtype: Converts the floating-point and quantized tensors, and leaves others alone.
        mmap: Give arrays over the mapped file, as a store does, in place of writable copies.
            The file is read in the background for as long as any of them lives.
        device: Where PyTorch should put the tensors.
        dequantize: As in `open`.
        verify: Check the tensors against their checksums.
        lock: Keep this library's writers out while the file is read. Without it, a change in
            place meanwhile raises `OSError`, and arrays that are mapped see later changes.
        wait: As in `open`. It implies `lock`.
        variant, limits, storage_options: As in `open`.
    """
    as_array = as_framework(framework)
    if framework == "jax" and device is not None:
        raise ValueError("JAX arrays go to JAX's default device; set it with jax.default_device")
    if framework == "numpy" and device is not None and str(device) != "cpu":
        raise ValueError(f"NumPy arrays cannot be on {device!r}; use framework='torch'")
    float_dtype = None if dtype is None else DType(dtype)

    def copied_as(stored: DType) -> DType | None:
        target = loaded_dtype(framework, float_dtype, stored)
        return None if mmap and target == stored else target

    is_on_host, seconds = device is None or str(device) == "cpu", wait_seconds(wait)
    source = as_source(path, storage_options)
    # Copying from a mapping is faster, and safe if the file is a cache's, which never shrinks.
    is_mapped = mmap or (isinstance(source, Url) and is_on_host)
    # The loader notices a change by itself, but does not read what goes to a device.
    options = Options(
        "r",
        lock or seconds > 0,
        seconds,
        verify,
        is_mapped,
        limits=limit_changes(limits),
        variant=variant,
        detect_changes=not is_on_host,
        dequantize=dequantize,
    )
    with Store(source, options) as store:
        for why in store.unreadable.values():
            warn(f"left out: {why}", LossWarning)
        if device is not None and not is_on_host:
            return _load_to_device(store, framework, float_dtype, device)
        if framework != "tensorfile" and store._has_no_local_copy():
            mmap = False
        if mmap:
            store.prefetch()
        return store._load(copied_as, as_array)


def _load_to_device(store: Store, framework: str, dtype: DType | None, device: Device) -> Tree:
    """Through a few buffers, so that a model on its way to a GPU need not fit in the host's memory."""
    with importing:
        from . import _transfer

    pairs: list[_transfer.Pair] = []

    def allocate(tensor: Tensor) -> Any:
        array = _transfer.empty_like(tensor, loaded_dtype(framework, dtype, tensor.dtype), device)
        pairs.append((tensor, array))
        return array if framework == "torch" else _native.as_tensor(array)

    tree = store._load(lambda _: None, allocate)
    _transfer.copy_checked(pairs, names=store)
    return tree


class Settings(NamedTuple):
    metadata: Mapping[str, Any] | None = None
    format: str | None = None
    checksums: bool = True
    dtype: DType | None = None
    max_shard_size: int | None = None
    duplicate_tied: bool = False
    wait: float = 0.0
    no_clobber: bool = False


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
    no_clobber: bool = False,
    wait: bool | float = False,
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
        no_clobber: Raise `FileExistsError` rather than replace a file, or shards of its name.
        wait: Wait, forever or for so many seconds, while the old file is open for update.
        progress: Called with the bytes done and the bytes in all.
    """
    settings = _settings(
        metadata, format, checksums, dtype, max_shard_size, duplicate_tied, wait, no_clobber
    )
    _background.wait_for_saves_to(os.fspath(path))
    _native.save(os.fspath(path), tree, settings, False, progress)


def save_async(
    path: StrPath,
    tree: Tree,
    metadata: Mapping[str, Any] | None = None,
    *,
    format: Format | None = None,
    dtype: "DTypeLike | None" = None,
    max_shard_size: int | str | None = None,
    checksums: bool = True,
    duplicate_tied: bool = False,
    no_clobber: bool = False,
    wait: bool | float = False,
    progress: Progress | None = None,
) -> Future[None]:
    """Copies the tree, and then does what `save` does, on a thread that never needs the GIL.

    Bad arguments raise at once. Any other failure is raised by the future's `result()`, or else
    given as a warning. Saves to one path commit in order, and the interpreter waits for them at exit.
    While two or more pending snapshots hold 256 MiB, or 64 are pending, this waits for one to end.

    `progress` is called on another thread, and the commit does not wait for it.
    """
    settings = _settings(
        metadata, format, checksums, dtype, max_shard_size, duplicate_tied, wait, no_clobber
    )
    return _background.start(os.fspath(path), tree, settings, progress)


def _settings(
    metadata: Mapping[str, Any] | None,
    format: Format | None,
    checksums: bool,
    dtype: "DTypeLike | None",
    max_shard_size: int | str | None,
    duplicate_tied: bool,
    wait: bool | float,
    no_clobber: bool,
) -> Settings:
    return Settings(
        check_metadata(metadata),
        format,
        checksums,
        None if dtype is None else DType(dtype),
        byte_count(max_shard_size),
        duplicate_tied,
        wait_seconds(wait),
        no_clobber,
    )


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
    max_shard_size: int | str | None = None,
    checksums: bool = True,
    wait: bool | float = False,
) -> Writer:
    """Begins a file of tensors with the given dtypes and shapes, whose elements come later.

    It appears under `path` when the `with` block ends without an exception, or at `finish()`.
    The keywords are as in `save`.
    """
    declared = [
        (name, DType(dtype), natural_shape(shape)) for name, (dtype, shape) in specs.items()
    ]
    settings = Settings(
        check_metadata(metadata),
        format,
        checksums,
        max_shard_size=byte_count(max_shard_size),
        wait=wait_seconds(wait),
    )
    _background.wait_for_saves_to(os.fspath(path))
    return Writer(os.fspath(path), declared, settings)
