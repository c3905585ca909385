"""Packing and unpacking a small tree, as a worker does with each sample."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorfile
from portal import packlib
from race import Peer, race

CALLS = 1000


def run(folder: Path) -> None:
    tree = {
        "observation": {"image": np.ones((64, 64, 3), np.uint8), "state": np.ones(24, np.float32)},
        "action": np.arange(6, dtype=np.float32),
        "reward": np.array(0.5, np.float32),
        "is_last": np.array(False),
        "task": "walker_run",
    }
    race(
        "pack a small tree 1,000 times",
        lambda: repeat(tensorfile.pack, tree),
        Peer({"portal": lambda: repeat(packlib.pack, tree)}, 5),
        rounds=15,
        answer=b"".join,
    )
    packed = b"".join(packlib.pack(tree))
    race(
        "unpack a small tree 1,000 times",
        lambda: repeat(tensorfile.unpack, packed),
        Peer({"portal": lambda: repeat(packlib.unpack, packed)}, 5),
        rounds=15,
        answer=lambda unpacked: b"".join(packlib.pack(unpacked)),
    )


def repeat(function: Callable[[Any], Any], argument: Any) -> Any:
    for _ in range(CALLS):
        made = function(argument)
    return made
