"""Stores that grow: bytes written, a durable update of one row, and rows that are read whole."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorfile
from race import Peer, bound, crc, race

MIB, WIDTH = 1 << 20, 1024
ROWS = 256 * MIB // (4 * WIDTH)
UPDATES, BATCHES, BATCH_ROWS, HOT_ROWS = 100, 2000, 64, 4

HOT_WRITER = f"""
import sys, numpy as np, tensorfile
rows = tensorfile.open(sys.argv[1], "r+", live=True).whole_rows("data")
print(flush=True)
for value in range(1 << 60):
    rows[:{HOT_ROWS}] = value % 1000
"""


def run(folder: Path) -> None:
    for rows in (ROWS, 10 * ROWS):
        bytes_written(folder / "cache", rows)
    path = folder / "table.npy"
    np.save(path, np.ones((ROWS, WIDTH), np.float32))
    durable_update(path)
    whole_rows(path)


def written_by(work: Callable[[], None]) -> float:
    """MiB, by the larger of two counts: what was passed to `write`, and the pages made dirty."""

    def so_far() -> np.ndarray:
        counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        return np.array([int(counts["wchar"]), int(counts["write_bytes"])])

    before = so_far()
    work()
    return float((so_far() - before).max()) / MIB


def bytes_written(path: Path, rows: int) -> None:
    size = f"{rows * WIDTH * 4 // MIB:,} MiB"
    with tensorfile.create(path, dict.fromkeys("kv", ("f32", (rows, WIDTH))), mmap=False) as store:

        def grow() -> None:
            for name in store:
                store.resize(name, rows + MIB // (4 * WIDTH))
                store[name][rows:] = 1
            store.flush()

        def update() -> None:
            store["k"][5] = 2
            store.flush()

        bound(f"growing two tensors of {size} by 1 MiB each: written", written_by(grow), 4, "MiB")
        bound(f"an unmapped flush of one row of {size}: written", written_by(update), 1, "MiB")


def durable_update(path: Path) -> None:
    rows = np.random.default_rng(0).integers(ROWS, size=UPDATES).tolist()
    values = np.arange(WIDTH, dtype=np.float32)
    mapped = np.load(path, mmap_mode="r+")
    with tensorfile.open(path, "r+") as store:
        array = store["data"].numpy()

        def ours() -> np.ndarray:
            for row in rows:
                array[row] = values
                store.flush("data", rows=slice(row, row + 1))
            return np.asarray(array[rows])

        def theirs() -> np.ndarray:
            for row in rows:
                mapped[row] = values
                mapped.flush()
            return np.asarray(mapped[rows])

        def reset() -> None:
            mapped[rows] = 0
            mapped.flush()

        peer = Peer({"numpy.memmap with flush": theirs}, 1)
        race("100 durable updates of one row", ours, peer, before=reset, answer=crc)


def whole_rows(path: Path) -> None:
    batches = np.random.default_rng(0).integers(HOT_ROWS, ROWS, size=(BATCHES, BATCH_ROWS))
    batches[:, :HOT_ROWS] = range(HOT_ROWS)
    store = tensorfile.open(path, live=True)
    whole, plain = store.whole_rows("data"), store["data"]

    def read(rows: tensorfile.WholeRows | tensorfile.Tensor) -> np.ndarray:
        for batch in batches:
            last = rows[batch]
        return last.numpy()[HOT_ROWS:]

    def compare(work: str) -> None:
        race(work, lambda: read(whole), Peer({"plain reads": lambda: read(plain)}, 0.5), answer=crc)

    compare("2,000 batches of 64 whole rows")
    with subprocess.Popen([sys.executable, "-c", HOT_WRITER, path], stdout=subprocess.PIPE) as hot:
        try:
            assert hot.stdout and hot.stdout.readline(), "the writer did not start"
            compare("2,000 batches of 64 whole rows, four of them being written")
        finally:
            hot.kill()
