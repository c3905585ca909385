"""Times packing and unpacking a small tree beside portal. Use a release build."""

import timeit
from collections.abc import Callable

import numpy as np
import portal
import tensorfile

TREE = {
    "image": np.zeros((64, 64, 3), np.uint8),
    "state": {"position": np.zeros(3, np.float32), "velocity": np.zeros(3, np.float32)},
    "reward": 0.5,
    "done": False,
    "task": "walk",
}


def microseconds(function: Callable[[object], object], argument: object) -> float:
    return min(timeit.repeat(lambda: function(argument), number=2000, repeat=15)) / 2000 * 1e6


def main() -> None:
    message = b"".join(portal.pack(TREE))
    assert b"".join(tensorfile.pack(TREE)) == message
    for job, argument in [("pack", TREE), ("unpack", message)]:
        ours, theirs = (microseconds(getattr(side, job), argument) for side in (tensorfile, portal))
        print(f"{job:6}  tensorfile {ours:6.2f} us  portal {theirs:6.2f} us  {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
