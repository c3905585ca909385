"""Shuffled batches from the folder that Hugging Face `datasets` saves, against `datasets` itself."""

from pathlib import Path
from typing import Any

import datasets
import files
import numpy as np
import pyarrow as pa
import tensorfile
from race import Peer, crc, race

ROWS, WIDTH = 1 << 20, 128
BATCH_ROWS, BATCHES = 256, 200


def run(folder: Path) -> None:
    datasets.disable_progress_bars()
    random = np.random.default_rng(0)
    order = list(random.permutation(ROWS)[: BATCHES * BATCH_ROWS].reshape(BATCHES, -1))
    labels = random.integers(1000, size=ROWS)

    vectors = pa.FixedSizeListArray.from_arrays(files.random_floats(ROWS, WIDTH).ravel(), WIDTH)
    batches("vectors", folder, pa.table({"x": vectors, "label": labels}), order)
    del vectors

    offsets = np.concatenate([[0], random.integers(1, WIDTH, size=ROWS).cumsum()])
    # In NumPy format `datasets` widens integers, so with these it has nothing to convert.
    tokens = random.integers(50_000, size=offsets[-1], dtype=np.int64)
    ragged = pa.ListArray.from_arrays(offsets.astype(np.int32), tokens)
    batches("ragged tokens", folder, pa.table({"x": ragged, "label": labels}), order)


def batches(what: str, folder: Path, table: Any, order: list[Any]) -> None:
    saved = folder / what
    datasets.Dataset(table).save_to_disk(saved)
    for shard in saved.glob("*.arrow"):
        files.sync(shard)
    files.warm(*saved.glob("*.arrow"))
    ours, theirs = tensorfile.Dataset(saved), datasets.load_from_disk(saved).with_format("numpy")

    def last_batch(dataset: Any) -> Any:
        for indices in order:
            batch = dataset[indices]
        return batch

    race(
        f"{BATCHES} shuffled batches of {BATCH_ROWS} rows from Arrow: {what}",
        lambda: last_batch(ours),
        Peer({"datasets in NumPy format": lambda: last_batch(theirs)}, 8),
        answer=lambda batch: ([crc(row) for row in batch["x"]], crc(batch["label"])),
    )
