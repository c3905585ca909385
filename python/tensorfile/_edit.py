"""Changing a file wholly or not at all."""

import os
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from . import _native
from ._arguments import axes, natural
from ._copies import Copies
from ._io import byte_count
from ._native import Tensor, as_tensor
from ._renaming import Prefixes, Replacements, renaming
from ._store import absolute, wait_seconds
from ._types import Progress, StrPath


class Choices(NamedTuple):
    variant: str | None
    keep_ties: bool
    max_shard_size: int | None
    no_clobber: bool
    weights_only: bool
    drop_unread: bool


class _Metadata(MutableMapping[str, Any]):
    def __init__(self, edit: _native.Edit) -> None:
        self._edit = edit

    def __getitem__(self, key: str) -> Any:
        return self._edit.metadata()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._edit.set_metadata(key, value)

    def __delitem__(self, key: str) -> None:
        self._edit.remove_metadata(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._edit.metadata())

    def __len__(self) -> int:
        return len(self._edit.metadata())

    def __repr__(self) -> str:
        return repr(self._edit.metadata())


class Edit(MutableMapping[str, Any]):
    """A transaction on a file, as a mapping of names to tensors. See `edit`.

    Changes are only noted until the commit, and that is when the arrays given are read.
    """

    def __init__(self, edit: _native.Edit, output: str | None, progress: Progress | None) -> None:
        self._edit, self._output, self._progress = edit, output, progress
        # Where each name's values are to be had: under a name in the file, in an array that was
        # given, or, if only the commit will work them out, nowhere.
        self._sources: dict[str, object] = {name: name for name in edit.names()}
        self._copies = Copies()

    @property
    def metadata(self) -> MutableMapping[str, Any]:
        """The keys and values that the file will have."""
        return _Metadata(self._edit)

    def __getitem__(self, name: str) -> Tensor:
        """The array that was set, or else a writable copy of the file's tensor.

        A change to that copy counts once it is assigned. If it never is, the commit warns.
        """
        source = self._sources[name]
        if source is None:
            raise ValueError(f"{name!r} has changes that are not worked out until the commit")
        if isinstance(source, str):
            return self._copies.watch(name, self._edit.original(source))
        return as_tensor(source)

    def __setitem__(self, name: str, array: Any) -> None:
        """Adds a tensor, or replaces the one of that name whatever its dtype and shape."""
        if isinstance(array, str) or array is None:
            raise TypeError(f"{name!r} must be set to an array; text goes in .metadata")
        self._edit.set(name, array)
        self._sources[name] = array
        self._copies.forget(name)
        self._copies.given(array)

    def __delitem__(self, name: str) -> None:
        self._edit.remove(name)
        self._sources.pop(name, None)
        self._copies.forget(name)

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._sources))

    def __len__(self) -> int:
        return len(self._sources)

    def rename(self, old: str, new: str) -> None:
        """Gives a tensor a name that no other has."""
        self._edit.rename(old, new)
        self._sources[new] = self._sources.pop(old)
        self._copies.rename({old: new})

    def rename_all(
        self, *, strip_prefix: Prefixes = None, rename_regex: Replacements = None
    ) -> None:
        r"""Renames many tensors at once. Ties stay, and a saved tree's keys change to match.

        A rule that matches nothing raises `KeyError`, and two tensors with one name `ValueError`.

        Args:
            strip_prefix: A prefix, or several, to remove from the names that have it.
            rename_regex: A `(pattern, replacement)` pair, several, or a dict of them, with `\1` or
                `$1` for a group. They apply after the prefixes are gone, and may swap names.
        """
        old_names = self._edit.names()
        self._edit.rename_all(renaming(strip_prefix, rename_regex))
        new_names = dict(zip(old_names, self._edit.names(), strict=True))
        self._sources = {new_names[name]: source for name, source in self._sources.items()}
        self._copies.rename(new_names)

    def overwrite(self, name: str, corner: int | Sequence[int], values: Any) -> None:
        """Overwrites the slice that has the shape of `values` and its first element at `corner`.

        Axes that `corner` leaves out start at 0. The values are converted to the tensor's dtype.
        """
        positions = [natural("corner", position) for position in axes(np.atleast_1d(corner))]
        self._edit.overwrite(name, positions, values)
        self._copies.given(values)
        self._sources[name] = None

    def append(self, name: str, rows: Any) -> None:
        """Adds rows, converted to the tensor's dtype, to the end of its first axis."""
        self._edit.append(name, rows)
        self._copies.given(rows)
        self._sources[name] = None

    def map(self, name: str, function: Callable[[int, np.ndarray[Any, Any]], Any]) -> None:
        """Streams a tensor through `function` during the commit, on another thread.

        `function` is given the number of a row and some rows from there on, as a NumPy array of a
        dtype that holds them exactly. It changes them in place, or returns new ones.
        """
        self._edit.map(name, function)
        self._sources[name] = None

    def commit(self) -> None:
        """Makes every change, and blocks until they are durable."""
        try:
            self._copies.warn_of_lost_changes()
        except BaseException:  # The warning may have been made an error.
            self.abort()
            raise
        self._copies.clear()
        self._edit.commit(self._output, self._progress)

    def abort(self) -> None:
        """Gives up every change."""
        self._copies.clear()
        self._edit.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *rest: object) -> None:
        if exception_type is not None:
            self.abort()
        elif not self._edit.closed:
            self.commit()


def edit(
    path: StrPath,
    in_place: bool = False,
    *,
    output: StrPath | None = None,
    strip_prefix: Prefixes = None,
    rename_regex: Replacements = None,
    variant: str | None = None,
    keep_ties: bool = False,
    max_shard_size: int | str | None = None,
    no_clobber: bool = False,
    weights_only: bool = False,
    drop_unread: bool = False,
    wait: bool | float = False,
    progress: Progress | None = None,
) -> Edit:
    """Begins a transaction, which commits when the `with` block ends without an exception.

    After a crash the file is wholly old or wholly new. By default a new file replaces it, and
    readers keep the old one; if another writer got there first, the commit raises `OSError`.

    Args:
        in_place: Change one safetensors file itself, at a cost that follows the change. Readers
            that took no lock see their arrays change, and crash if the file shrinks under them.
        output: Save the result here, and leave `path` alone. A name that ends in "/" is a folder.
        strip_prefix, rename_regex: Begin with `Edit.rename_all`.
        variant: As in `open`.
        keep_ties: Make a change to one of some tied tensors change them all. That is so anyway
            for a token embedding whose tie `config.json` declares.
        max_shard_size, no_clobber: As in `save`, for the `output`.
        weights_only, drop_unread: As in `convert`.
        wait: Wait for a lock that someone else holds, forever or for so many seconds, before
            raising `BlockingIOError`.
        progress: Called during the commit with the bytes done and the bytes in all.
    """
    if in_place and output is not None:
        raise ValueError("an edit is either in place or saved to an output, not both")
    if output is None and (no_clobber or max_shard_size is not None):
        raise ValueError("no_clobber and max_shard_size need an output")
    size = byte_count(max_shard_size)
    choices = Choices(variant, keep_ties, size, no_clobber, weights_only, drop_unread)
    target = None if output is None else absolute(_native.local_path(os.fsdecode(output)))
    transaction = Edit(
        _native.Edit(os.fspath(path), in_place, wait_seconds(wait), choices), target, progress
    )
    if strip_prefix is not None or rename_regex is not None:
        try:
            transaction.rename_all(strip_prefix=strip_prefix, rename_regex=rename_regex)
        except BaseException:
            transaction.abort()
            raise
    return transaction


def checksum(path: StrPath, in_place: bool = False, *, progress: Progress | None = None) -> int:
    """Gives a checksum to each tensor of a safetensors model that lacks one; returns how many."""
    with edit(path, in_place, progress=progress) as transaction:
        return transaction._edit.add_checksums()
