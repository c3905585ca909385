"""Loading whole models into memory of the process's own, as they are and converted."""

import ctypes
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import files
import load
import safetensors.numpy
import safetensors.torch
import tensorfile
import torch
import ztensor
from fastsafetensors import fastsafe_open
from files import GIB
from race import Call, Peer, crc, in_child, race
from runai_model_streamer import SafetensorsStreamer

# A virtual machine's host has taken free memory back by then.
IDLE_SECONDS = 3

# The races with long turns have only these. Run:ai would also need memory for two copies.
FASTEST = ("safetensors.torch and clone", "ztensor and clone", "fastsafetensors")

Model = Mapping[str, Any]


def run(folder: Path) -> None:
    """This process loads nothing itself, so that each child's first load is a first."""
    for label, size in [("SmolLM2-135M", None), ("1 GiB", GIB)]:
        path, checkpoint = in_child(partial(load.write_both, folder, size))
        peers = loaders(path) | checkpoint_loaders(checkpoint)
        files.warm(path, checkpoint)
        first(label, path, peers, rounds=7)
        if size:
            unprepared(label, path, {name: peers[name] for name in FASTEST})
        in_child(partial(repeated, label, path, peers))
        converted(label, path, torch.float32, rounds=7)
        cold(label, path, peers, partial(files.evict, path, checkpoint), rounds=7)


def run_large(folder: Path) -> None:
    path = folder / "model.safetensors"
    files.write_model(path, 10 * GIB)
    peers = {name: loaders(path)[name] for name in FASTEST}
    cold("10 GiB", path, peers, partial(files.evict, path), rounds=3)
    files.warm(path)
    first("10 GiB", path, peers, rounds=3)
    converted("10 GiB", path, torch.float16, rounds=3)


def ours(path: Path) -> Call:
    return partial(tensorfile.load, path, framework="torch")


def loaders(path: Path) -> dict[str, Call]:
    """Each ordinary way to a model that no longer depends on its file."""

    def with_runai() -> Model:
        with SafetensorsStreamer() as streamer:
            streamer.stream_file(str(path))
            return {name: tensor.clone() for name, tensor in streamer.get_tensors()}

    def with_fastsafetensors() -> Model:
        with fastsafe_open(str(path), device="cpu", nogds=True) as file:
            return {name: file.get_tensor(name) for name in list(file.keys())}

    return {
        "safetensors.torch and clone": lambda: cloned(safetensors.torch.load_file(path)),
        "safetensors.torch (pread)": lambda: safetensors.torch.load_file(path, backend="pread"),
        "safetensors.numpy": lambda: safetensors.numpy.load_file(path),
        "safetensors.numpy (pread)": lambda: safetensors.numpy.load_file(path, backend="pread"),
        "ztensor and clone": lambda: cloned(mapped_by_ztensor(path)),
        "Run:ai Model Streamer and clone": with_runai,
        "fastsafetensors": with_fastsafetensors,
    }


def mapped_by_ztensor(path: Path) -> Model:
    return {name: torch.from_dlpack(it) for name, it in ztensor.open(str(path)).items()}  # type: ignore[attr-defined]


def checkpoint_loaders(checkpoint: Path) -> dict[str, Call]:
    return {
        "torch.load": lambda: torch.load(checkpoint),
        "torch.load(mmap=True) and clone": lambda: cloned(torch.load(checkpoint, mmap=True)),
    }


def first(label: str, path: Path, peers: dict[str, Call], rounds: int) -> None:
    race(
        f"owned load, first in its process, {label}",
        ours(path),
        Peer(peers, 4),
        rounds=rounds,
        warm_up=False,
        new_memory=path.stat().st_size,
        new_process=True,
        answer=checksums,
    )


def unprepared(label: str, path: Path, peers: dict[str, Call]) -> None:
    race(
        f"owned load, first in its process, no memory prepared, {label}",
        ours(path),
        Peer(peers, None),
        rounds=5,
        warm_up=False,
        before=lambda: time.sleep(IDLE_SECONDS),
        new_process=True,
        answer=checksums,
    )


def repeated(label: str, path: Path, peers: dict[str, Call]) -> None:
    """glibc is told to keep all that is freed, as it may by chance, and as other allocators do."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    assert libc.mallopt(trim_threshold, -1) and libc.mallopt(most_mappings, 0)
    race(
        f"owned load, repeated with an allocator that keeps freed memory, {label}",
        ours(path),
        Peer(peers, 1.3),
        answer=checksums,
    )


def cold(label: str, path: Path, peers: dict[str, Call], evict: Call, rounds: int) -> None:
    direct = {f"{load.DIRECT_READERS} direct readers": lambda: load.read_directly(path)}
    race(
        f"cold owned load, {label}",
        ours(path),
        Peer(peers, 2),
        Peer(direct, 0.9, ceiling=True),
        rounds=rounds,
        warm_up=False,
        before=evict,
        new_memory=min(2 * path.stat().st_size, 12 * GIB),
        new_process=True,
        answer=lambda made: made if isinstance(made, int) else scan(made),
    )


def converted(label: str, path: Path, dtype: torch.dtype, rounds: int) -> None:
    def convert(model: Model) -> Model:
        return {name: it.to(dtype) for name, it in model.items()}

    peers = {
        "safetensors.torch and .to()": lambda: convert(safetensors.torch.load_file(path)),
        "ztensor and .to()": lambda: convert(mapped_by_ztensor(path)),
    }
    race(
        f"owned load of bf16 as {tensorfile.DType(dtype).short_name}, {label}",
        lambda: tensorfile.load(path, framework="torch", dtype=dtype),
        Peer(peers, 1.3),
        rounds=rounds,
        warm_up=False,
        new_memory=path.stat().st_size * dtype.itemsize // 2,
        new_process=True,
        answer=checksums,
    )


def cloned(model: Model) -> Model:
    return {name: tensor.clone() for name, tensor in model.items()}


def scan(model: Model) -> int:
    return files.scan(
        it if isinstance(it, torch.Tensor) else torch.from_numpy(it.reshape(-1).view("int64"))
        for it in model.values()
    )


def checksums(model: Model) -> dict[str, int]:
    return {name: crc(array) for name, array in model.items()}
