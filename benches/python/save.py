"""Saving a model so that it survives a power cut."""

import os
from pathlib import Path

import files
import numpy as np
import safetensors.numpy
import safetensors.torch
import tensorfile
from race import Peer, race


def run(folder: Path) -> None:
    path = folder / "model.safetensors"
    files.write_model(path, None)
    save("SmolLM2-135M", safetensors.numpy.load_file(path), path)
    made_up = files.made_up_model(files.GIB)
    save("1 GiB", {name: array.copy() for name, array in made_up.items()}, path)


def save(label: str, model: dict[str, np.ndarray], path: Path) -> None:
    def save_and_sync() -> None:
        safetensors.numpy.save_file(model, path)
        files.sync(path)

    def remove() -> None:
        path.unlink()
        os.sync()

    race(
        f"durable save with checksums, {label}",
        lambda: tensorfile.save(path, model),
        Peer({"safetensors plus fsync": save_and_sync}, 1.15),
        rounds=7,
        before=remove,
        new_memory=sum(array.nbytes for array in model.values()),
        answer=lambda _: files.scan(safetensors.torch.load_file(path).values()),
    )
