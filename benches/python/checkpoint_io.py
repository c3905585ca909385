"""`tensorfile.distributed` beside torch's file system writer and reader, in one process."""

import os
import shutil
import warnings
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import files
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from race import Peer, crc, race
from tensorfile.distributed import Reader, Writer


def run(folder: Path, size: int = files.GIB) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    model = {
        name: torch.tensor(array.view(np.int16)).view(torch.bfloat16)
        for name, array in files.made_up_model(size).items()
    }
    target = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
    ours, theirs, label = folder / "ours", folder / "theirs", f"{size / files.GIB:g} GiB"
    pending: list[Future[Any]] = []

    def save(writer: type[Writer | dcp.FileSystemWriter], path: Path) -> Path:
        dcp.save(model, storage_writer=writer(path))
        return path

    def start(writer: type[Writer | dcp.FileSystemWriter], path: Path) -> Path:
        future = dcp.async_save(model, storage_writer=writer(path))
        assert isinstance(future, Future)
        pending.append(future)
        return path

    def load(path: Path) -> None:
        dcp.load(target, storage_reader=Reader(path))

    def finish() -> None:
        while pending:
            pending.pop().result()

    def remove() -> None:
        finish()
        for path in (ours, theirs):
            shutil.rmtree(path, ignore_errors=True)
        os.sync()

    def clear() -> None:
        for tensor in target.values():
            tensor.zero_()

    def loaded(_: object) -> list[int]:
        return [crc(tensor) for tensor in target.values()]

    def saved(path: Path) -> list[int]:
        """Torch reads both."""
        finish()
        clear()
        reader = dcp.HuggingFaceStorageReader if path == ours else dcp.FileSystemReader
        return loaded(dcp.load(target, storage_reader=reader(str(path))))

    for work, call, aim in [("dcp.save", save, 1.4), ("stall of dcp.async_save", start, 1.0)]:
        race(
            f"{work}, {label}",
            partial(call, Writer, ours),
            Peer({"FileSystemWriter": partial(call, dcp.FileSystemWriter, theirs)}, aim),
            rounds=5,
            before=remove,
            new_memory=size,
            answer=saved,
        )

    remove()
    save(Writer, ours)
    save(dcp.FileSystemWriter, theirs)
    files.warm(*ours.iterdir(), *theirs.iterdir())
    for layout, path in [("our checkpoint", ours), ("torch's checkpoint", theirs)]:
        race(
            f"dcp.load of {layout}, warm, {label}",
            partial(load, path),
            Peer({"FileSystemReader": lambda: dcp.load(target, checkpoint_id=theirs)}, 2.0),
            rounds=5,
            before=clear,
            answer=loaded,
        )
