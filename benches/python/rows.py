"""Random 512-byte rows of a 1 GiB table: large gathers, cold ones, batches and single rows."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import files
import numpy as np
import tensorfile
import torch
from race import Peer, crc, race
from tensordict import MemoryMappedTensor, TensorDict

ROWS, WIDTH = 1 << 21, 128
BATCHES, SINGLE_ROWS = 1000, 10_000

Fetch = Callable[[Any], Any]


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
    for size, target in [(32, 1.3), (256, 1.5)]:
        batches(folder_of_dataset, column, bare, order[: BATCHES * size].reshape(-1, size), target)
    single_rows(folder_of_dataset, column, order[:SINGLE_ROWS].tolist())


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
        "warm gather of 262,144 rows, into a new array",
        lambda: ours.gather(rows).numpy(),
        Peer({"numpy.take": lambda: theirs.take(rows, 0)}, 2),
        new_memory=out.nbytes,
        answer=crc,
    )


def batches(folder: Path, column: Path, bare: Path, rows: np.ndarray, target: float) -> None:
    ours, mapped = tensorfile.Dataset(folder), np.load(column, mmap_mode="r")
    stored = MemoryMappedTensor.from_filename(bare, dtype=torch.float32, shape=(ROWS, WIDTH))
    tensordict = TensorDict({"x": stored}, batch_size=[ROWS])
    as_arrays, as_tensors = list(rows), list(torch.from_numpy(rows))
    # A plain array over the same mapping spares the cost of making each result a `memmap`.
    plain = np.asarray(mapped)
    takes = {
        "numpy.take": lambda: last(lambda at: mapped.take(at, 0), as_arrays),
        "numpy.take on a plain array": lambda: last(lambda at: plain.take(at, 0), as_arrays),
    }
    race(
        f"1,000 shuffled batches of {rows.shape[1]} rows in Python",
        lambda: last(lambda indices: ours[indices]["x"], as_arrays),
        Peer({"numpy.memmap indexing": lambda: last(lambda at: mapped[at], as_arrays)}, 2),
        Peer(takes, target),
        Peer({"tensordict": lambda: last(lambda at: tensordict[at]["x"], as_tensors)}, 3),
        answer=crc,
    )


def single_rows(folder: Path, column: Path, rows: list[int]) -> None:
    dataset, tensor = tensorfile.Dataset(folder), tensorfile.open(column)["data"]
    mapped = np.load(column, mmap_mode="c")
    # Ours, and NumPy's for a given array.
    ways: dict[str, tuple[Fetch, Callable[[np.ndarray], Fetch]]] = {
        "t[i].numpy()": (lambda i: tensor[i].numpy(), lambda it: lambda i: it[i]),
        "t[i].torch()": (lambda i: tensor[i].torch(), lambda it: lambda i: torch.from_numpy(it[i])),
        "ds[i]": (lambda i: dataset[i]["x"], lambda it: lambda i: np.array(it[i])),
    }
    for way, (ours, theirs) in ways.items():
        plain = partial(last, theirs(np.asarray(mapped)), rows)
        race(
            f"10,000 single rows in Python, `{way}`",
            partial(last, ours, rows),
            Peer({"numpy.memmap": partial(last, theirs(mapped), rows)}, 1.5),
            Peer({"a plain array over numpy.memmap": plain}, None),
            rounds=15,
            answer=crc,
        )


def last(fetch: Fetch, keys: list[Any]) -> Any:
    for key in keys:
        made = fetch(key)
    return made
