"""The `StorageReader` of `tensorfile.distributed`. It imports torch."""

import dataclasses
import errno
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem
from torch.futures import Future

from . import _native, _store, _transfer, _values
from ._errors import BadFileError
from ._frameworks import loaded_dtype
from ._native import Tensor
from ._remote import Url, locate
from ._store import Store
from ._types import StrPath, Tree


class Reader(dcp.StorageReader):
    """Loads from whatever `tensorfile.open` takes, be it a checkpoint or a plain model.

    Each rank reads only its own boxes, straight into the destination and as its dtype. Nothing in
    the files is unpickled.

    Args:
        path: `checkpoint_id` may give it instead.
        classes: The dataclasses, named tuples and enums that plain values may be instances of.
        opaque: Pass on the bytes that a planner serialized in a way of its own. Set it only if the
            planner's `load_bytes` is safe on any bytes, or the checkpoint is trusted.
        options: For `open`, such as `verify=True`. Nothing is mapped unless `mmap=True`.
    """

    def __init__(
        self,
        path: StrPath | None = None,
        *,
        classes: Iterable[type] = (),
        opaque: bool = False,
        **options: Any,
    ) -> None:
        self._storage_options = options.pop("storage_options", None)
        self._source = None if path is None else locate(path, self._storage_options)
        self._classes, self._opaque, self._options = tuple(classes), opaque, options
        self._opened: _Checkpoint | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A `Url` has its options, and pickles them with no secret.
        return self.__dict__ | {"_storage_options": None}

    @property
    def path(self) -> str | None:
        """The path, or the URL without its password and query."""
        return self._source.name if isinstance(self._source, Url) else self._source

    @property
    def checkpoint_id(self) -> str | None:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        self._opened = None
        if checkpoint_id:
            self._source = locate(checkpoint_id, self._storage_options)

    # With `**kwargs`, torch would answer any error by looking for a rank's own metadata.
    def read_metadata(self) -> dcp.Metadata:
        if self._source is None:
            raise ValueError("give the Reader a path, or pass checkpoint_id")
        self._opened = _Checkpoint(_open(self._source, self._options))
        return self._opened.metadata()

    def set_up_storage_reader(
        self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return dataclasses.replace(plan, storage_data=self._checkpoint().id)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        if len({plan.storage_data for plan in plans}) > 1:
            raise self._replaced()
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        checkpoint, self._opened = self._checkpoint(), None
        with checkpoint.store as store:
            # Every rank has opened it by now, so one that has an older version finds out here.
            if checkpoint.id is None and store.is_stale():
                raise self._replaced()
            # Values are decoded first, so that a bad one leaves the state as it was.
            values = [
                (item, checkpoint.serialized(item.storage_index.fqn, self._classes, self._opaque))
                for item in plan.items
                if item.type == LoadItemType.BYTE_IO
            ]
            _read_tensors(
                store, [it for it in plan.items if it.type == LoadItemType.TENSOR], planner
            )
        for item, stream in values:
            planner.load_bytes(item, stream)
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def _checkpoint(self) -> "_Checkpoint":
        if self._opened is None:
            self.read_metadata()
        assert self._opened is not None
        return self._opened

    def _replaced(self) -> OSError:
        message = "the checkpoint was replaced while the ranks opened it; load it again"
        return OSError(errno.ESTALE, message, self.path)


def _open(path: str | Url, options: dict[str, Any]) -> Store:
    if not options.get("mmap"):
        options = {"mmap": False, "detect_changes": True} | options
    # A model that lies beside torch's checkpoint would come first.
    native = os.path.join(path, ".metadata") if isinstance(path, str) else None
    if native is not None and os.path.isfile(native) and "variant" not in options:
        try:
            return _store.open(native, **options)
        except FileNotFoundError:
            # Unless our writer has just replaced it.
            if os.path.exists(native):
                raise
    # `open` takes a `Url` too, but that class is private and so not in its signature.
    return _store.open(path, **options)  # type: ignore[arg-type]


class _Checkpoint:
    """A store, as torch's planners see it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.id, self._values, self._unreadable, planner_data = _native.checkpoint_state(store)
        self._planner_data = _values.decode("planner_data", planner_data, store)
        if self._planner_data is None:
            self._adopt_tree()

    def _adopt_tree(self) -> None:
        """Takes the plain values of a file of `tensorfile.save` or `torch.save`."""
        self._planner_data = {}
        for path, value in _flatten(self.store.tree(), ()):
            name = ".".join(map(str, path))
            self._planner_data[name] = path
            if not isinstance(value, Tensor):
                self._values[name] = _values.encode(value)
        if self.store.format == "torch":
            self._values = self.store.metadata | self._values

    def metadata(self) -> dcp.Metadata:
        values = [*self._values, *self._unreadable]
        described: dict[str, Any] = dict.fromkeys(values, dcp.BytesStorageMetadata())
        paths = self._planner_data if isinstance(self._planner_data, dict) else {}
        for name, dtype, shape in self.store._specs(len(self.store)):
            # The store also lists the arrays that are inside a plain value.
            outer = itertools.accumulate(name.split("."), lambda start, step: f"{start}.{step}")
            if name in described or (name not in paths and any(it in self._values for it in outer)):
                continue
            element = getattr(torch, loaded_dtype("torch", None, dtype).name, None)
            if dtype == "f4":
                element, shape = torch.float4_e2m1fn_x2, [*shape[:-1], shape[-1] // 2]
            if isinstance(element, torch.dtype):
                # The store finds the chunks of any box, so torch need not know of them.
                size = torch.Size(shape)
                whole = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
                described[name] = dcp.TensorStorageMetadata(
                    TensorProperties(element), size, [whole]
                )
        # So that `allow_partial_load` does not pass over them in silence.
        for name, why in self.store.unreadable.items():
            if name not in described:
                described[name], self._unreadable[name] = dcp.BytesStorageMetadata(), why
        meta = StorageMeta(checkpoint_id=self.store.path, save_id=self.id)
        return dcp.Metadata(described, self._planner_data, storage_meta=meta)

    def serialized(self, name: str, classes: Iterable[type], opaque: bool) -> io.BytesIO:
        """A plain value as planners take it: a pickle, which is ours and not the file's."""
        if name in self._unreadable:
            raise BadFileError(f"the value of {name!r} cannot be loaded: {self._unreadable[name]}")
        value = _values.decode(name, self._values[name], self.store, classes)
        if not isinstance(value, _values.Opaque):
            torch.save(value, stream := io.BytesIO())
            stream.seek(0)
            return stream
        if not opaque:
            raise BadFileError(
                f"{name!r} is in a planner's own format, and torch's planner would unpickle it; "
                "to pass it on all the same, give the Reader opaque=True"
            )
        return io.BytesIO(value.data)


def _flatten(
    node: Tree, path: tuple[str | int, ...]
) -> Iterator[tuple[tuple[str | int, ...], Tree]]:
    """As torch does, this takes apart every dict, and each list that holds a dict or a tensor."""
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _flatten(child, (*path, str(key)))
    elif isinstance(node, list) and _has_parts(node):
        for position, child in enumerate(node):
            yield from _flatten(child, (*path, position))
    elif path:
        yield path, node


def _has_parts(node: Tree) -> bool:
    return any(map(_has_parts, node)) if isinstance(node, list) else isinstance(node, dict | Tensor)


def _read_tensors(store: Store, items: list[ReadItem], planner: dcp.LoadPlanner) -> None:
    # Another planner may lend the same buffer for each item, or make a new one.
    is_batched = getattr(planner, "supports_batched_resolve", False)
    for batch in [items] if is_batched else [[item] for item in items]:
        targets = [planner.resolve_tensor(item).detach() for item in batch]
        pairs = zip([_box(store, item) for item in batch], targets, strict=True)
        _transfer.copy_all(pairs, names=store if is_batched else None)
        for item, target in zip(batch, targets, strict=True):
            planner.commit_tensor(item, target)


def _box(store: Store, item: ReadItem) -> Tensor:
    whole = store[item.storage_index.fqn]
    box = [
        slice(at, at + count) for at, count in zip(item.storage_offsets, item.lengths, strict=True)
    ]
    if whole.dtype == "f4":
        box[-1] = slice(2 * box[-1].start, 2 * box[-1].stop)
    return whole[tuple(box)] if box else whole
