"""`python slow_fs.py FOLDER MOUNT` shows a folder's files read-only, adding 2 ms to each read.

Reads are served side by side, as a network file system would serve them. Needs libfuse.
"""

import os
import sys
import time
from typing import Any

import mfusepy

DELAY_SECONDS = 0.002


class SlowFolder(mfusepy.Operations):  # type: ignore[misc]
    use_ns = True

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def getattr(self, path: str, fh: int | None = None) -> dict[str, Any]:
        found = os.lstat(self.folder + path)
        keys = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid")
        return {key: getattr(found, key) for key in keys}

    def open(self, path: str, flags: int) -> int:
        return os.open(self.folder + path, os.O_RDONLY)

    def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
        time.sleep(DELAY_SECONDS)
        return os.pread(fh, size, offset)

    def release(self, path: str, fh: int) -> int:
        os.close(fh)
        return 0


if __name__ == "__main__":
    mfusepy.FUSE(SlowFolder(sys.argv[1]), sys.argv[2], foreground=True, ro=True)
