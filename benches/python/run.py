"""tensorfile beside its Python peers. `scripts/bench` sets this up and names the jobs to run."""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import arrow_rows
import checkpoint_io
import convert
import grow
import into
import load
import merge
import owned
import pack
import quantized
import rows
import save
import scaled
import slow_mount
import startup
import tensorfile
import torch
from race import in_child, section

import remote

# Each heading of the published results, with its jobs.
SECTIONS = {
    "Loading models": {
        "load": load.run,
        "owned": owned.run,
        "into": into.run,
        "mount": slow_mount.run,
        "remote": remote.run,
    },
    "At 10 GiB": {
        "large": load.run_large,
        "large-owned": owned.run_large,
        "large-save": save.run_large,
    },
    "Saving and checkpoints": {
        "save": save.run,
        "async": save.run_async,
        "dcp": checkpoint_io.run,
        "merge": merge.run,
        "ranks": merge.run_open,
        "grow": grow.run,
        "pack": pack.run,
    },
    "Converting": {"convert": convert.run, "gguf": quantized.run, "fp8": scaled.run},
    "Rows and datasets": {"rows": rows.run, "arrow": arrow_rows.run, "import": startup.run},
}
JOBS = {name: (title, job) for title, jobs in SECTIONS.items() for name, job in jobs.items()}


def run(name: str) -> None:
    title, job = JOBS[name]
    section(title)
    torch.set_num_threads(tensorfile.threads())
    with tempfile.TemporaryDirectory(dir=os.environ.get("BENCH_DIR")) as folder:
        job(Path(folder))


if __name__ == "__main__":
    # Each job has a process of its own, so that none finds memory that another has freed.
    for name in sys.argv[1:] or JOBS:
        in_child(partial(run, name))
