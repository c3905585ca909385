"""The `StorageWriter` of `tensorfile.distributed`. It imports torch."""

import collections
import copy
import io
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import WriteItem, WriteItemType
from torch.distributed.checkpoint.staging import AsyncStager, BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from . import _native, _torch, _values
from ._native import DType
from ._types import StrPath, Tree


class _Chunk(NamedTuple):
    item: WriteItem
    dtype: torch.dtype
    shape: torch.Size
    offsets: torch.Size


class _Written(NamedTuple):
    """What a rank tells the coordinator of one item."""

    shard: str | None = None
    dtype: torch.dtype | None = None
    value: Tree = None


class _OtherDType(Exception):
    """A planner gave a tensor in another dtype than it had planned."""


class Writer(dcp.StorageWriter, AsyncStager):
    """Saves a checkpoint as torch's sharded safetensors, with checksums and a manifest.

    The checkpoint appears whole or not at all, and replaces an older one in the folder. Other files
    stay. A writer may be used for any number of saves.

    Args:
        path: A folder that all ranks share. `checkpoint_id` may give it instead.
    """

    _synchronize_after_execute = False

    def __init__(self, path: StrPath | None = None) -> None:
        self.path = None if path is None else os.fsdecode(path)
        # A save stays on one thread, and the next may begin on another before it ends.
        self._save = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_save"}
        return _new_writer, (type(self),), state

    @property
    def checkpoint_id(self) -> str | None:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: StrPath) -> bool:
        return "://" not in os.fsdecode(checkpoint_id)

    def reset(self, checkpoint_id: StrPath | None = None) -> None:
        if checkpoint_id:
            self.path = self._save.asked = os.fsdecode(checkpoint_id)

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(checkpoint_id=self.path)

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """For `dcp.async_save`: a copy of the state in the host's memory."""
        return _snapshot(state_dict)

    def synchronize_staging(self) -> None:
        pass

    def close(self) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        path = vars(self._save).pop("asked", self.path)
        if not kwargs.get("use_collectives", True):
            raise ValueError(
                "tensorfile's Writer needs use_collectives=True: a checkpoint can appear whole "
                "only if one rank learns that all have written"
            )
        if path is None:
            raise ValueError("give the Writer a path, or pass checkpoint_id")
        if not self.validate_checkpoint_id(path):
            raise ValueError("a checkpoint is saved to a folder, and not to a URL")
        # This cancels a save that failed on another rank, of which `finish` never heard.
        self._save.commit = None
        self._save.folder = path

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        # Nothing is sent in the plans, since a planner that caches them would repeat an old one.
        self._save.commit = _native.Commit(self._save.folder)
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[WriteResult]]:
        try:
            # Values go first: one that cannot be stored should not cost the writing of the tensors.
            results = [
                WriteResult(item.index, 0, _Written(value=_plain_value(item, planner)))
                for item in plan.items
                if item.type == WriteItemType.BYTE_IO
            ]
            for chunks in _divide(plan.items):
                results += _write_file(self._save.folder, chunks, planner)
        except BaseException:
            self._save.commit = None
            raise
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        commit, self._save.commit = self._save.commit, None
        written = {result.index.fqn: result.storage_data for rank in results for result in rank}
        shapes, values = [], {}
        for name, described in metadata.state_dict_metadata.items():
            if name not in written:
                raise ValueError(f"{name!r} is in the global plan, but no rank wrote it")
            if isinstance(described, dcp.TensorStorageMetadata):
                shapes.append((name, _in_elements(written[name].dtype, described.size)))
            else:
                values[name] = written[name].value
        shards = [[result.storage_data.shard for result in rank] for rank in results]
        ranks = [list(dict.fromkeys(filter(None, ids))) for ids in shards]
        planner_data = _encode("the planner's data", metadata.planner_data)
        commit.finish(ranks, shapes, values, planner_data)
        metadata.storage_meta = StorageMeta(checkpoint_id=self._save.folder)


def _new_writer(kind: type[Writer]) -> Writer:
    writer = object.__new__(kind)
    Writer.__init__(writer)
    return writer


def _in_elements(dtype: torch.dtype, axes: Sequence[int]) -> tuple[int, ...]:
    """Torch counts the last axis of 4-bit floats in pairs."""
    return (*axes[:-1], 2 * axes[-1]) if axes and DType(dtype) == "f4" else tuple(axes)


def _divide(items: list[WriteItem]) -> list[list[_Chunk]]:
    """The chunks of each file. A file has room for one chunk of a name."""
    files: dict[int, list[_Chunk]] = collections.defaultdict(list)
    counts: collections.Counter[str] = collections.Counter()
    for item in items:
        if (data := item.tensor_data) is None:
            continue
        shape, offsets = data.chunk.sizes, data.chunk.offsets
        # Torch's reader could take an empty chunk for another at its corner. So there are none,
        # but for an empty tensor, which is written whole.
        if 0 in data.size and not any(offsets) and not counts[item.index.fqn]:
            shape = data.size
        elif 0 in shape:
            continue
        files[counts[item.index.fqn]].append(_Chunk(item, data.properties.dtype, shape, offsets))
        counts[item.index.fqn] += 1
    return list(files.values())


def _write_file(folder: str, chunks: list[_Chunk], planner: dcp.SavePlanner) -> list[WriteResult]:
    def resolve(chunk: _Chunk) -> torch.Tensor:
        tensor = planner.resolve_data(chunk.item)
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the planner gave no tensor for {chunk.item.index.fqn!r}")
        if 0 in chunk.shape:
            return torch.empty(chunk.shape, dtype=tensor.dtype, device="cpu")
        if tensor.shape != chunk.shape:
            raise ValueError(
                f"the chunk of {chunk.item.index.fqn!r} has the shape {tuple(tensor.shape)}, but "
                f"was planned as {tuple(chunk.shape)}"
            )
        return tensor.detach()

    def write() -> str:
        # In the order of the file, which is the fastest to write.
        ordered = sorted(chunks, key=lambda chunk: (-chunk.dtype.itemsize, chunk.item.index.fqn))
        by_name = {chunk.item.index.fqn: chunk for chunk in ordered}

        def elements(name: str) -> _native.Tensor:
            tensor = resolve(by_name[name])
            if tensor.dtype != by_name[name].dtype:
                raise _OtherDType(f"the planner keeps changing the dtype of {name!r}")
            try:
                return _native.on_host(_torch.on_host(tensor))
            except (TypeError, ValueError) as cause:
                raise type(cause)(f"{name!r} cannot be saved: {cause}") from cause

        return _native.write_shard(folder, [_declare(chunk) for chunk in ordered], elements)

    try:
        shard = write()
    except _OtherDType:
        # The header comes first, and keeping what the planner gives could fill the memory.
        chunks = [chunk._replace(dtype=resolve(chunk).dtype) for chunk in chunks]
        shard = write()
    return [
        WriteResult(item.index, shape.numel() * dtype.itemsize, _Written(shard, dtype))
        for item, dtype, shape, _ in chunks
    ]


def _declare(chunk: _Chunk) -> tuple[tuple[str, DType, tuple[int, ...]], tuple[int, ...]]:
    name = chunk.item.index.fqn
    try:
        dtype = DType(chunk.dtype)
    except (TypeError, ValueError) as cause:
        raise TypeError(f"{name!r} cannot be saved: {cause}") from cause
    return (name, dtype, _in_elements(chunk.dtype, chunk.shape)), tuple(chunk.offsets)


def _plain_value(item: WriteItem, planner: dcp.SavePlanner) -> Tree:
    default = dcp.DefaultSavePlanner
    if isinstance(planner, default) and _inherits(
        planner, default, "resolve_data", "transform_object"
    ):
        return _encode(repr(item.index.fqn), planner.lookup_object(item.index))
    stream = planner.resolve_data(item)
    if not isinstance(stream, io.BytesIO):
        raise TypeError(f"the planner gave no bytes for {item.index.fqn!r}")
    value: Any = _values.Opaque(stream.getvalue())
    if _is_from_torch_save(value.data):
        # This process has just pickled it.
        value = torch.load(io.BytesIO(value.data), weights_only=False)
    return _encode(repr(item.index.fqn), value)


def _is_from_torch_save(data: bytes) -> bool:
    """It writes a zip archive whose first member is the pickle."""
    return data.startswith(b"PK\3\4") and b"/data.pkl" in data[:100]


def _inherits(planner: object, base: type, *methods: str) -> bool:
    found = ((getattr(planner, name), getattr(base, name)) for name in methods)
    return all(getattr(own, "__func__", None) is inherited for own, inherited in found)


def _encode(what: str, value: Any) -> Tree:
    try:
        return _values.encode(value)
    except (TypeError, ValueError) as cause:
        raise TypeError(f"{what} cannot be saved: {cause}") from cause


def _snapshot(state: dict[str, Any]) -> dict[str, Any]:
    """A deep copy. We copy what is in the host's memory, on all threads and into huge pages."""
    tensors = {id(tensor): tensor for tensor in _tensors_in(state)}
    ours = {key: local for key, it in tensors.items() if (local := _on_cpu(it)) is not None}
    copies = _native.copies([(local, local.dtype) for local in ours.values()])
    memo: dict[int, Any] = {}
    for key, copied in zip(ours, copies, strict=True):
        memo[key], original = copied.torch(), tensors.pop(key)
        if isinstance(original, DTensor):
            mesh, placements = original.device_mesh, original.placements
            memo[key] = DTensor.from_local(
                memo[key], mesh, placements, shape=original.shape, stride=original.stride()
            )
    # The rest, such as what is on a GPU, is copied as torch's own writer would.
    rest = BlockingAsyncStager().stage({str(key): tensor for key, tensor in tensors.items()})
    memo |= {int(key): tensor for key, tensor in rest.items()}
    return copy.deepcopy(state, memo)


def _tensors_in(node: Any) -> Iterator[torch.Tensor]:
    if isinstance(node, torch.Tensor):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _tensors_in(child)


def _on_cpu(tensor: torch.Tensor) -> _native.Tensor | None:
    """The local elements of `tensor`, if it is no more than plain elements on the CPU."""
    if type(tensor) is DTensor and tensor.device_mesh.device_type == "cpu":
        if tensor.device_mesh.get_coordinate() is None:
            return None
        with torch.no_grad():
            tensor = tensor.to_local()
    # Attributes can make a tensor a chunk of a larger one.
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu or vars(tensor):
        return None
    try:
        return _native.on_host(_torch.on_host(tensor))
    except (TypeError, ValueError):
        return None
