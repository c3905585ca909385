"""Random 512-byte rows of a 1 GiB table: large gathers, cold ones, and a loader's batches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import files
import numpy as np
import tensorfile
import torch
from race import Peer, crc, race
from tensordict import MemoryMappedTensor, TensorDict

ROWS, WIDTH = 1 << 21, 128
BATCH_ROWS, BATCHES = 256, 1000


def run(folder: Path) -> None:
    table, folder_of_dataset, bare = files.random_floats(ROWS, WIDTH), folder / "ds", folder / "x"
    with tensorfile.Dataset.create(folder_of_dataset, {"x": ("f32", (WIDTH,))}) as writer:
        writer.append({"x": table})
        writer.commit()
    # NumPy reads the dataset's own file. tensordict wants one with no header.
    (column,) = folder_of_dataset.glob("*.npy")
    table.tofile(bare)
    files.sync(bare)
    del table

    order = np.random.default_rng(0).permutation(ROWS)
    cold_gather(column, order[:2048])
    files.warm(column, bare)
    warm_gather(column, order[:262_144])
    batches(folder_of_dataset, column, bare, order[: BATCHES * BATCH_ROWS].reshape(BATCHES, -1))


def cold_gather(path: Path, rows: np.ndarray) -> None:
    race(
        "cold gather of 2,048 rows",
        lambda: tensorfile.open(path)["data"].gather(rows).numpy(),
        Peer({"numpy.memmap indexing": lambda: np.load(path, mmap_mode="r")[rows]}, 20),
        rounds=7,
        before=lambda: files.evict(path),
        answer=crc,
    )


def warm_gather(path: Path, rows: np.ndarray) -> None:
    ours, theirs = tensorfile.open(path)["data"], np.load(path, mmap_mode="r")
    out = np.empty((len(rows), WIDTH), np.float32)
    race(
        "warm gather of 262,144 rows, into a buffer",
        lambda: ours.gather(rows, out=out),
        Peer({"numpy.memmap indexing": lambda: theirs[rows]}, 5),
        # In its default mode, `take` fills a temporary array and then copies that.
        Peer({"numpy.take(out=)": lambda: theirs.take(rows, 0, out, mode="clip")}, None),
        before=lambda: out.fill(0),
        answer=crc,
    )
    race(
        "warm gather of 262,144 rows, into new memory",
        lambda: ours.gather(rows).numpy(),
        Peer({"numpy.memmap indexing": lambda: theirs[rows]}, None),
        new_memory=out.nbytes,
        answer=crc,
    )


def batches(folder: Path, column: Path, bare: Path, rows: np.ndarray) -> None:
    ours, mapped = tensorfile.Dataset(folder), np.load(column, mmap_mode="r")
    stored = MemoryMappedTensor.from_filename(bare, dtype=torch.float32, shape=(ROWS, WIDTH))
    tensordict = TensorDict({"x": stored}, batch_size=[ROWS])
    as_arrays, as_tensors = list(rows), list(torch.from_numpy(rows))

    def last_batch(fetch: Callable[[Any], Any], batches: list[Any]) -> Any:
        for indices in batches:
            batch = fetch(indices)
        return batch

    race(
        "1,000 shuffled batches of 256 rows in Python",
        lambda: last_batch(lambda indices: ours[indices]["x"], as_arrays),
        Peer({"numpy.memmap indexing": lambda: last_batch(lambda at: mapped[at], as_arrays)}, 2),
        Peer({"numpy.take": lambda: last_batch(lambda at: mapped.take(at, 0), as_arrays)}, 2),
        Peer({"tensordict": lambda: last_batch(lambda at: tensordict[at]["x"], as_tensors)}, 3),
        answer=crc,
    )
