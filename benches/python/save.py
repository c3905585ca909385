"""Saving a model so that it survives a power cut."""

import os
import shutil
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import files
import numpy as np
import safetensors.numpy
import safetensors.torch
import tensorfile
import torch
import torch.distributed.checkpoint as dcp
from race import Peer, crc, race


def run(folder: Path) -> None:
    path = folder / "model.safetensors"
    files.write_model(path, None)
    save("SmolLM2-135M", safetensors.numpy.load_file(path), path)
    made_up = files.made_up_model(files.GIB)
    save("1 GiB", {name: array.copy() for name, array in made_up.items()}, path)


def run_large(folder: Path) -> None:
    path = folder / "model.safetensors"
    path.touch()
    made_up = files.made_up_model(10 * files.GIB)
    save("10 GiB", {name: array.copy() for name, array in made_up.items()}, path, rounds=3)


def save(label: str, model: dict[str, np.ndarray], path: Path, rounds: int = 7) -> None:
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
        rounds=rounds,
        warm_up=False,
        before=remove,
        new_memory=sum(array.nbytes for array in model.values()),
        answer=lambda _: files.scan(safetensors.torch.load_file(path).values()),
    )


def run_async(folder: Path, size: int = files.GIB) -> None:
    """Times how long training stands still. The writing that follows is waited for, untimed."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    made_up = files.made_up_model(size)
    model = {
        name: torch.tensor(array.view(np.int16)).view(torch.bfloat16)
        for name, array in made_up.items()
    }
    ours, theirs = folder / "state.safetensors", folder / "checkpoint"
    pending: list[Future[Any]] = []

    def save_async() -> Path:
        pending.append(tensorfile.save_async(ours, model))
        return ours

    def async_save() -> Path:
        future = dcp.async_save(model, checkpoint_id=theirs, no_dist=True)
        assert isinstance(future, Future)
        pending.append(future)
        return theirs

    def finish() -> None:
        while pending:
            pending.pop().result()

    def remove() -> None:
        finish()
        ours.unlink(missing_ok=True)
        shutil.rmtree(theirs, ignore_errors=True)
        os.sync()

    def saved(path: Path) -> dict[str, int]:
        finish()
        if path == ours:
            loaded = safetensors.torch.load_file(path)
        else:
            loaded = {name: torch.empty_like(tensor) for name, tensor in model.items()}
            dcp.load(loaded, checkpoint_id=path, no_dist=True)
        return {name: crc(tensor) for name, tensor in loaded.items()}

    race(
        f"stall of a background save, {size / files.GIB:g} GiB",
        save_async,
        Peer({"dcp.async_save": async_save}, 1.0),
        rounds=7,
        before=remove,
        new_memory=size,
        answer=saved,
    )
    remove()
