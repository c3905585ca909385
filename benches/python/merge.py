"""Distributed checkpoints: merging one into a single file, and opening one of many ranks."""

import functools
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import files
import numpy as np
import safetensors.torch
import tensorfile
import torch
from race import Call, Peer, bound, crc, race
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

Model = dict[str, torch.Tensor]

# A rank's chunks: for each name, its corner and its elements.
Rank = dict[str, tuple[list[int], torch.Tensor]]

Write = Callable[[Path, Model, Iterable[Rank]], None]

# Prints how far opening a checkpoint raised the peak of resident memory, in KiB.
PEAK = """
import re, sys, tensorfile
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
store = tensorfile.open(sys.argv[1])
print(peak() - before)
"""


def run(folder: Path, size: int = files.GIB, ranks: int = 8) -> None:
    model = {
        name: torch.tensor(array.view(np.int16)).view(torch.bfloat16)
        for name, array in files.made_up_model(size).items()
    }
    source, out = folder / "checkpoint", folder / "out"

    def ours() -> Path:
        tensorfile.convert(source, out / "model.safetensors")
        return out / "model.safetensors"

    def to_torch_save() -> Path:
        dcp_to_torch_save(source, out / "model.pt")
        files.sync(out / "model.pt")
        return out / "model.pt"

    def consolidate(threads: int) -> Path:
        consolidate_safetensors_files(str(source), str(out), dict.fromkeys(model, 1), threads)
        files.sync(merged := out / "model-00001-of-00001.safetensors")
        return merged

    def answer(path: Path) -> dict[str, int]:
        load = torch.load if path.suffix == ".pt" else safetensors.torch.load_file
        return {name: crc(tensor) for name, tensor in load(path).items()}

    native: dict[str, Call] = {"dcp_to_torch_save plus fsync": to_torch_save}
    sharded: dict[str, Call] = {
        f"consolidate_safetensors_files(num_threads={count}) plus fsync": functools.partial(
            consolidate, count
        )
        for count in {1, tensorfile.threads()}
    }
    layouts: list[tuple[str, int, Write, dict[str, Call]]] = [
        ("native, by rows", 0, write_native, native),
        ("native, by columns", -1, write_native, native),
        ("sharded safetensors, by rows", 0, write_sharded, sharded),
    ]
    for layout, axis, write, peers in layouts:
        empty(source)
        write(source, model, cut(model, ranks, axis))
        race(
            f"merging {size / files.GIB:g} GiB of {ranks} ranks, {layout}",
            ours,
            Peer(peers, 2),
            rounds=3,
            before=lambda: empty(out),
            new_memory=size,
            answer=answer,
        )


def run_open(folder: Path, ranks: int = 256, tensors: int = 1000) -> None:
    blob = saved(torch.zeros(4, 2))
    for count in [tensors // 10, tensors]:
        model = {f"model.layers.{n}.mlp.weight": torch.zeros(4 * ranks, 2) for n in range(count)}
        work, chunks = f"opening {ranks} ranks of {count:,} tensors", ranks * count
        empty(folder)
        write_native(folder, model, cut(model, ranks, 0), lambda _: blob)
        reader = FileSystemReader(folder)
        race(
            work,
            lambda: len(tensorfile.open(folder)),
            Peer({"torch's read_metadata": functools.partial(count_tensors, reader)}, None),
            rounds=3,
        )
        peak = int(subprocess.check_output([sys.executable, "-c", PEAK, folder]))
        bound(f"{work}: peak memory for each chunk", peak * 1024 / chunks, 2000, "bytes")


def count_tensors(reader: FileSystemReader) -> int:
    return len(reader.read_metadata().state_dict_metadata)


def cut(model: Model, ranks: int, axis: int) -> Iterator[Rank]:
    """Cuts each tensor evenly, as a DTensor is."""
    for rank in range(ranks):
        chunks = {}
        for name, tensor in model.items():
            corner, step = [0] * tensor.ndim, -(-tensor.shape[axis] // ranks)
            corner[axis] = start = min(rank * step, tensor.shape[axis])
            part = tensor.narrow(axis, start, min(step, tensor.shape[axis] - start))
            chunks[name] = (corner, part.clone(memory_format=torch.contiguous_format))
        yield chunks


def saved(tensor: torch.Tensor) -> bytes:
    torch.save(tensor, file := io.BytesIO())
    return file.getvalue()


def write_native(
    folder: Path,
    model: Model,
    ranks: Iterable[Rank],
    save: Callable[[torch.Tensor], bytes] = saved,
) -> None:
    """Writes what `dcp.save` would, without a process for each rank."""
    tensors = {
        name: dcp.TensorStorageMetadata(dcp.TensorProperties(tensor.dtype), tensor.shape, [])
        for name, tensor in model.items()
    }
    storage = {}
    for rank, chunks in enumerate(ranks):
        with open(folder / (file := f"__{rank}_0.distcp"), "wb") as out:
            for name, (corner, part) in chunks.items():
                tensors[name].chunks.append(
                    dcp.ChunkStorageMetadata(torch.Size(corner), part.shape)
                )
                place = _StorageInfo(file, out.tell(), out.write(save(part)))
                storage[dcp.MetadataIndex(name, corner, rank)] = place
    metadata = dcp.Metadata(dict(tensors), storage_data=storage)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def write_sharded(folder: Path, _: Model, ranks: Iterable[Rank]) -> None:
    for rank, chunks in enumerate(ranks, 1):
        corners = {name: {"saved_offsets": corner} for name, (corner, _) in chunks.items()}
        safetensors.torch.save_file(
            {name: part for name, (_, part) in chunks.items()},
            folder / f"shard-{rank:05}-model-00001-of-00001.safetensors",
            {"DCP_SHARDING_INFO": json.dumps(corners), "DCP_VERSION": "1.0", "format": "pt"},
        )


def empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
