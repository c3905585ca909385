"""Loading a model from a file system that is slow to answer."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import files
import owned
import tensorfile
from load import mapping_loaders
from race import Call, Peer, race


def run(folder: Path) -> None:
    (folder / "fast").mkdir()
    files.write_model(folder / "fast/model.safetensors", None)
    with mounted(folder / "fast", folder / "slow"):
        load(folder / "slow/model.safetensors", mmap=False)
        load(folder / "slow/model.safetensors", mmap=True)


def load(path: Path, mmap: bool) -> None:
    pieces = files.tensor_words(path)
    copying = {name: partial(scanned, it) for name, it in owned.loaders(path).items()}
    race(
        f"cold {'mapped' if mmap else 'owned'} load from a mount with 2 ms a read, SmolLM2-135M",
        lambda: scanned(lambda: tensorfile.load(path, framework="torch", mmap=mmap)),
        Peer(mapping_loaders(path) if mmap else copying, None),
        Peer({"a bare mmap scan": lambda: files.scan_bare_map(path, pieces)}, 4),
        rounds=5,
        warm_up=False,
        before=lambda: files.evict(path),
        new_memory=2 * path.stat().st_size,
    )


def scanned(load: Call) -> int:
    return owned.scan(load())


@contextlib.contextmanager
def mounted(folder: Path, mount: Path) -> Iterator[None]:
    mount.mkdir()
    command = [sys.executable, str(Path(__file__).with_name("slow_fs.py")), str(folder), str(mount)]
    with subprocess.Popen(command) as server:
        try:
            while not mount.is_mount():
                if server.poll() is not None:
                    raise RuntimeError("the slow mount needs libfuse and access to /dev/fuse")
                time.sleep(0.05)
            yield
        finally:
            server.terminate()  # libfuse unmounts on its way out.
