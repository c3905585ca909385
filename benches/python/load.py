"""Loading whole models: mapped and owned, cold and warm, as they are and as f32."""

import mmap
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import files
import numpy as np
import safetensors.numpy
import safetensors.torch
import tensorfile
import torch
import ztensor
from files import GIB, MIB, scan
from race import Peer, crc, race

DIRECT_READERS = 8
DIRECT_READ_BYTES = 4 * MIB


def run(folder: Path) -> None:
    for label, size in [("SmolLM2-135M", None), ("1 GiB", GIB)]:
        path, checkpoint = write_both(folder, size)
        cold_mapped(label, path, checkpoint, rounds=7)
        files.warm(path, checkpoint)
        warm_mapped(label, path, rounds=15)
        warm_owned(label, path, checkpoint)
        warm_as_f32(label, path)


def run_large(folder: Path) -> None:
    """Only mapped loads: the cached files and an owned copy would need 30 GiB of memory."""
    path, checkpoint = write_both(folder, 10 * GIB)
    cold_mapped("10 GiB", path, checkpoint, rounds=3)
    files.evict(checkpoint)
    files.warm(path)
    warm_mapped("10 GiB", path, rounds=5)


def write_both(folder: Path, size: int | None) -> tuple[Path, Path]:
    path, checkpoint = folder / "model.safetensors", folder / "model.pt"
    files.write_model(path, size)
    # torch.load checks no checksums, and making them takes long.
    torch.serialization.set_crc32_options(False)
    torch.save(safetensors.torch.load_file(path), checkpoint)
    files.sync(checkpoint)
    return path, checkpoint


def load_mapped(path: Path) -> int:
    return scan(tensorfile.load(path, framework="torch", mmap=True).values())


def cold_mapped(label: str, path: Path, checkpoint: Path, rounds: int) -> None:
    libraries = {
        "safetensors": lambda: scan(safetensors.torch.load_file(path).values()),
        "torch.load(mmap=True)": lambda: scan(torch.load(checkpoint, mmap=True).values()),
        "ztensor": lambda: load_with_ztensor(path, prefetch=False),
        "ztensor with prefetch": lambda: load_with_ztensor(path, prefetch=True),
    }
    race(
        f"cold mapped load, {label}",
        lambda: load_mapped(path),
        Peer(libraries, 1.3),
        Peer({f"{DIRECT_READERS} direct readers": lambda: read_directly(path)}, 0.85),
        rounds=rounds,
        warm_up=False,
        before=lambda: files.evict(path, checkpoint),
        new_memory=path.stat().st_size,
    )


def warm_mapped(label: str, path: Path, rounds: int) -> None:
    pieces = files.tensor_words(path)
    race(
        f"warm mapped load, {label}",
        lambda: load_mapped(path),
        Peer({"a bare mmap scan": lambda: files.scan_bare_map(path, pieces)}, 0.95),
        Peer({"safetensors": lambda: scan(safetensors.torch.load_file(path).values())}, None),
        rounds=rounds,
    )


def warm_owned(label: str, path: Path, checkpoint: Path) -> None:
    by_backend = {
        f"safetensors.numpy ({backend})": partial(
            safetensors.numpy.load_file, path, backend=backend
        )
        for backend in ("mmap", "pread")
    }
    race(
        f"warm load into owned memory, {label}",
        lambda: tensorfile.load(path),
        Peer(by_backend, 3),
        Peer({"torch.load": lambda: torch.load(checkpoint)}, 1.5),
        rounds=5,
        new_memory=path.stat().st_size,
        answer=checksums,
    )


def warm_as_f32(label: str, path: Path) -> None:
    def load_then_float() -> dict[str, torch.Tensor]:
        return {name: tensor.float() for name, tensor in safetensors.torch.load_file(path).items()}

    race(
        f"warm load of bf16 as f32, {label}",
        lambda: tensorfile.load(path, framework="torch", dtype="f32"),
        Peer({"safetensors, then .float()": load_then_float}, 1.3),
        rounds=5,
        new_memory=2 * path.stat().st_size,
        answer=checksums,
    )


def checksums(model: Mapping[str, Any]) -> dict[str, int]:
    return {name: crc(array) for name, array in model.items()}


def load_with_ztensor(path: Path, prefetch: bool) -> int:
    tensors = ztensor.open(str(path)).values()
    if prefetch:
        for tensor in tensors:
            tensor.prefetch()
    return scan([torch.from_dlpack(tensor) for tensor in tensors])  # type: ignore[attr-defined]


def read_directly(path: Path) -> int:
    """The disk's limit: large reads, several at once, that bypass the page cache."""
    start, size = files.data_start(path), path.stat().st_size

    def read_share(reader: int) -> int:
        buffer, total = mmap.mmap(-1, DIRECT_READ_BYTES, flags=mmap.MAP_PRIVATE), 0
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, size, DIRECT_READ_BYTES)[reader::DIRECT_READERS]:
            read = os.preadv(descriptor, [buffer], offset)
            words = np.frombuffer(buffer, np.uint64)[max(start - offset, 0) // 8 : read // 8]
            total += int(words.sum())
        return total

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    try:
        with ThreadPoolExecutor(DIRECT_READERS) as threads:
            return sum(threads.map(read_share, range(DIRECT_READERS))) % 2**64
    finally:
        os.close(descriptor)
