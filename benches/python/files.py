"""Files to measure on, their place in the page cache, and what it means to have read one."""

import json
import mmap
import os
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors.numpy
import torch

MIB = 1 << 20
GIB = 1 << 30

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER_SHAPE = (2048, 4096)


def random_floats(*shape: int) -> np.ndarray:
    values = np.random.default_rng(0).random(shape, dtype=np.float32)
    values -= 0.5
    return values


def made_up_model(size: int) -> dict[str, np.ndarray]:
    """bf16 matrices of `size` bytes in all. They overlap in memory, but no two are alike."""
    elements = LAYER_SHAPE[0] * LAYER_SHAPE[1]
    layers = size // (2 * elements)
    values = random_floats(elements + layers).astype(ml_dtypes.bfloat16)
    return {
        f"model.layers.{layer}.weight": values[layer : layer + elements].reshape(LAYER_SHAPE)
        for layer in range(layers)
    }


def real_model() -> str:
    return huggingface_hub.hf_hub_download(REAL_MODEL, "model.safetensors")


def write_model(path: Path, size: int | None) -> None:
    """Writes a made-up model of `size` bytes, or with None a copy of the real one."""
    if size is None:
        shutil.copyfile(real_model(), path)
    else:
        safetensors.numpy.save_file(made_up_model(size), path)
    sync(path)


def sync(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def evict(*paths: Path) -> None:
    """Makes synced files cold. Nothing may have them mapped."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(*paths: Path) -> None:
    """Caches files as `cat` would, since how a file got into the cache affects how fast it maps."""
    evict(*paths)
    buffer = bytearray(MIB)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def data_start(path: Path) -> int:
    """Where the tensors of a safetensors file begin."""
    with open(path, "rb") as file:
        return 8 + int.from_bytes(file.read(8), "little")


def scan(tensors: Iterable[torch.Tensor]) -> int:
    """Reads every byte, on torch's threads. The sum is the same however the words are divided."""
    return sum(int(tensor.view(-1).view(torch.int64).sum()) for tensor in tensors) % 2**64


def tensor_words(path: Path) -> list[int]:
    """How many 64-bit words each tensor of a safetensors file has, in the order stored."""
    with open(path, "rb") as file:
        header = json.loads(file.read(data_start(path))[8:])
    header.pop("__metadata__", None)
    spans = sorted(entry["data_offsets"] for entry in header.values())
    return [(end - begin) // 8 for begin, end in spans]


def scan_bare_map(path: Path, pieces: list[int]) -> int:
    """Maps a file, parsing nothing, and sums it in the pieces that a loader would give."""
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors.
        words = torch.frombuffer(mapped, dtype=torch.int64, offset=data_start(path))
    return scan(torch.split(words, pieces))
