"""Whole jobs. All of them stream, so a model may be larger than memory.

A path is a file, a shard index, a model's folder or a dataset's. A dataset has a tensor for each
column, and for a ragged column `x` also `x.offsets`. What is only read may be a URL, with
`storage_options` as in `open`.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from . import _native
from ._io import byte_count
from ._native import DType
from ._remote import locate
from ._renaming import Prefixes, Renaming, Replacements, renaming
from ._store import limit_changes, wait_seconds
from ._types import DTypeLike, Limits, Progress, StorageOptions, StrPath


class Conversion(NamedTuple):
    dtype: DType | None
    only: list[str]
    exclude: list[str]
    renaming: Renaming
    max_shard_size: int | None
    duplicate_tied: bool
    variant: str | None
    no_clobber: bool
    weights_only: bool
    drop_unread: bool
    verify: bool
    wait: float
    dequantize: bool


def convert(
    source: StrPath,
    target: StrPath,
    *,
    dtype: "DTypeLike | None" = None,
    dequantize: bool = False,
    only: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    strip_prefix: Prefixes = None,
    rename_regex: Replacements = None,
    max_shard_size: int | str | None = None,
    duplicate_tied: bool = False,
    variant: str | None = None,
    no_clobber: bool = False,
    weights_only: bool = False,
    drop_unread: bool = False,
    verify: bool = True,
    wait: bool | float = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> None:
    """Saves a model or a dataset in the format that `target`'s extension names.

    `only` and `exclude` are patterns such as "model.layers.[0-3].*". `verify` checks the source
    against its checksums. The rest are as in `save`. Whatever is lost is a `LossWarning`.

    `strip_prefix` and `rename_regex` rename the tensors that are kept, as in `Edit.rename_all`.
    `dequantize` is as in `open`.

    A `target` that is a folder, or ends in "/", takes a safetensors model or a diffusers pipeline.
    If `source` is a folder, its side files are copied there, and the dtype in `config.json` follows
    `dtype`; `weights_only` does neither. `variant` is as in `open`. `drop_unread` allows `source`
    itself to be replaced although it has bytes that were not read.
    """
    asked = Conversion(
        None if dtype is None else DType(dtype),
        [only] if isinstance(only, str) else list(only),
        [exclude] if isinstance(exclude, str) else list(exclude),
        renaming(strip_prefix, rename_regex),
        byte_count(max_shard_size),
        duplicate_tied,
        variant,
        no_clobber,
        weights_only,
        drop_unread,
        verify,
        wait_seconds(wait),
        dequantize,
    )
    paths = locate(source, storage_options), os.fspath(target)
    _native.convert(*paths, asked, limit_changes(limits), progress)


@dataclass(frozen=True)
class TensorCheck:
    integrity: str
    """One of "sound", "no_checksum", "damaged" and "unreadable"."""
    error: str | None
    nan: int | None
    infinite: int | None


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It is true if that is nothing."""

    ok: bool
    tensors: dict[str, TensorCheck]
    faults: list[str]
    """What is wrong with the files as a whole."""
    notes: list[str]
    """Oddities that are no damage, such as what a dataset's killed appender left."""

    @property
    def damaged(self) -> list[str]:
        """The names of the tensors whose bytes are not those that were written."""
        return [name for name, check in self.tensors.items() if check.integrity == "damaged"]

    def __bool__(self) -> bool:
        return self.ok


def verify(
    path: StrPath,
    *,
    finite: bool = False,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> Verification:
    """Checks a model or a dataset against its checksums, and shards against their index.

    With `finite`, it also counts NaN and infinite values, and passes only if there are none.
    """
    ok, checks, faults, notes = _native.verify(
        locate(path, storage_options), finite, limit_changes(limits), progress
    )
    tensors = {
        name: TensorCheck(integrity, error, *(counts or (None, None)))
        for name, integrity, error, counts in checks
    }
    return Verification(ok, tensors, faults, notes)


@dataclass(frozen=True)
class TensorDiff:
    verdict: str
    """Either "equal" or "close", which pass, or else the first way in which the tensors differ:
    "only_in_a", "only_in_b", "unreadable", "shape", "dtype", "values" or "bytes"."""
    passes: bool
    differing: int | None
    """How many elements are beyond the tolerance."""
    max_absolute: float | None
    max_relative: float | None
    rmse: float | None = None
    cosine: float | None = None
    """It is 1 for equal tensors, and otherwise None if either is all zeros."""


@dataclass(frozen=True)
class Diff:
    """What `diff` found."""

    same: bool
    tensors: dict[str, TensorDiff]
    metadata: list[str]
    """The keys whose values differ, if metadata was compared."""

    @property
    def different(self) -> list[str]:
        """The names of the tensors that do not pass."""
        return [name for name, tensor in self.tensors.items() if not tensor.passes]

    def __bool__(self) -> bool:
        raise TypeError("it is unclear whether a true diff has differences; use .same")


class Comparison(NamedTuple):
    atol: float
    rtol: float
    ignore_dtype: bool
    metadata: bool
    renaming: Renaming


def diff(
    a: StrPath,
    b: StrPath,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    ignore_dtype: bool = False,
    metadata: bool = False,
    strip_prefix: Prefixes = None,
    rename_regex: Replacements = None,
    limits: Limits | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions | None = None,
) -> Diff:
    """Compares two models or datasets, of any formats, with `numpy.allclose`'s tolerances.

    `strip_prefix` and `rename_regex` rename the tensors of `a` first, as in `Edit.rename_all`.
    """
    asked = Comparison(atol, rtol, ignore_dtype, metadata, renaming(strip_prefix, rename_regex))
    paths = locate(a, storage_options), locate(b, storage_options)
    same, compared, keys = _native.diff(paths, asked, limit_changes(limits), progress)
    tensors = {
        name: TensorDiff(verdict, passes, *(deviation or (None, None, None)))
        for name, verdict, passes, deviation in compared
    }
    return Diff(same, tensors, keys)


@dataclass(frozen=True)
class Statistics:
    """What `statistics` found. Only finite elements count in the last four, which may be None."""

    finite: int
    nan: int
    infinite: int
    zeros: int
    min: int | float | None
    max: int | float | None
    mean: float | None
    std: float | None


def statistics(array: object, *, progress: Progress | None = None) -> Statistics:
    """Summarizes a tensor or an array in one pass, as the `show` command does.

    Quantized tensors count by their values, and complex numbers by their magnitudes.
    """
    return Statistics(**_native.statistics(array, progress))
