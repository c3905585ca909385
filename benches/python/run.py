"""tensorfile beside its Python peers. `scripts/bench` sets this up and names the jobs to run."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import arrow_rows
import checkpoint_io
import convert
import grow
import into
import load
import merge
import pack
import quantized
import rows
import save
import scaled
import slow_mount
import tensorfile
import torch

import remote

JOBS = {
    "load": load.run,
    "into": into.run,
    "large": load.run_large,
    "mount": slow_mount.run,
    "convert": convert.run,
    "gguf": quantized.run,
    "fp8": scaled.run,
    "rows": rows.run,
    "arrow": arrow_rows.run,
    "grow": grow.run,
    "save": save.run,
    "async": save.run_async,
    "dcp": checkpoint_io.run,
    "merge": merge.run,
    "ranks": merge.run_open,
    "pack": pack.run,
    "remote": remote.run,
}

if __name__ == "__main__":
    torch.set_num_threads(tensorfile.threads())
    for name in sys.argv[1:] or JOBS:
        with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder:
            JOBS[name](Path(folder))
            gc.collect()
