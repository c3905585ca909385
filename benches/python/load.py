"""Mapping whole models and reading them, cold and warm."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import files
import numpy as np
import safetensors.torch
import tensorfile
import torch
import ztensor
from files import GIB, MIB, scan
from race import Call, Peer, race

DIRECT_READERS = 8
DIRECT_READ_BYTES = 4 * MIB


def run(folder: Path) -> None:
    for label, size in [("SmolLM2-135M", None), ("1 GiB", GIB)]:
        path, checkpoint = write_both(folder, size)
        cold_mapped(label, path, checkpoint, rounds=7)
        files.warm(path)
        warm_mapped(label, path, rounds=15)


def run_large(folder: Path) -> None:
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


def mapping_loaders(path: Path) -> dict[str, Call]:
    return {
        "safetensors": lambda: scan(safetensors.torch.load_file(path).values()),
        "ztensor": lambda: load_with_ztensor(path, prefetch=False),
        "ztensor with prefetch": lambda: load_with_ztensor(path, prefetch=True),
    }


def cold_mapped(label: str, path: Path, checkpoint: Path, rounds: int) -> None:
    libraries = mapping_loaders(path) | {
        "torch.load(mmap=True)": lambda: scan(torch.load(checkpoint, mmap=True).values())
    }
    race(
        f"cold mapped load, {label}",
        lambda: load_mapped(path),
        Peer(libraries, 1.3),
        Peer({f"{DIRECT_READERS} direct readers": lambda: read_directly(path)}, 0.85, ceiling=True),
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
        Peer({"a bare mmap scan": lambda: files.scan_bare_map(path, pieces)}, 0.95, ceiling=True),
        Peer(mapping_loaders(path), None),
        rounds=rounds,
    )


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
