"""Saves checkpoints with `torch.distributed.checkpoint` on four gloo ranks, into the folder given."""

import collections
import datetime
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

RANKS = 4

# By name: a shape, a dtype, and placements on a line or a square of ranks, if it is distributed.
TENSORS = {
    "rows": ((10, 6), torch.float32, [Shard(0)]),
    "few_rows": ((2, 5), torch.bfloat16, [Shard(0)]),
    "columns": ((6, 301), torch.float16, [Shard(1)]),
    "middle": ((3, 7, 2), torch.int64, [Shard(1)]),
    "grid": ((9, 7), torch.float64, [Shard(0), Shard(1)]),
    "nested": ((11, 3), torch.int8, [Shard(0), Shard(0)]),
    "hybrid": ((5, 4), torch.float32, [Replicate(), Shard(1)]),
    "replicated": ((4, 3), torch.float8_e4m3fn, [Replicate()]),
    "mask": ((9,), torch.uint8, [Shard(0)]),
    "scalar": ((), torch.float32, None),
    "empty": ((0, 3), torch.float32, None),
    "transposed": ((4, 5), torch.int32, None),
}

# Torch's consolidation refuses integers, and makes a scalar zero.
CONSOLIDATED = [
    name for name, (shape, dtype, _) in TENSORS.items() if shape and dtype.is_floating_point
]


def whole(name):
    shape, dtype, _ = TENSORS[name]
    values = torch.randint(0, 100, shape, generator=torch.Generator().manual_seed(len(name)))
    return (values.T.contiguous().T if name == "transposed" else values).to(dtype)


def training_state(model):
    return {
        "model": model,
        "optimizer": {
            "state": {"rows": {"step": torch.tensor(3.0), "seen": whole("mask") > 50}},
            "param_groups": [
                {"lr": 0.01, "betas": (0.9, 0.99), "foreach": None, "params": ["rows", "mask"]}
            ],
        },
        "scheduler": {"_last_lr": [0.5, 0.25], "milestones": collections.Counter([30])},
        "step": 7,
        "loader": b"\x80\xff",
        "rng": ("MT19937", np.arange(3, dtype="u4")),
    }


def save_all(rank, root):
    dist.init_process_group(
        "gloo",
        init_method=(root / "rendezvous").absolute().as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=datetime.timedelta(seconds=120),
    )
    meshes = {1: init_device_mesh("cpu", (RANKS,)), 2: init_device_mesh("cpu", (2, 2))}
    model = {
        name: distribute_tensor(whole(name), meshes[len(how)], how, src_data_rank=None)
        if how
        else whole(name)
        for name, (_, _, how) in TENSORS.items()
    }
    dcp.save(model, checkpoint_id=root / "native")
    dcp.save(model, checkpoint_id=root / "per_rank", use_collectives=False)
    writer = dcp.FileSystemWriter(root / "training", thread_count=2)
    dcp.save(training_state(model), storage_writer=writer)
    files = {name: 1 + number % 2 for number, name in enumerate(model)}
    writer = dcp.HuggingFaceStorageWriter(str(root / "sharded"), files, save_distributed=True)
    dcp.save(model, storage_writer=writer)
    floats = {name: model[name] for name in CONSOLIDATED}
    writer = dcp.HuggingFaceStorageWriter(str(root / "floats"), save_distributed=True)
    dcp.save(floats, storage_writer=writer)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.multiprocessing.start_processes(
        save_all, (Path(sys.argv[1]),), RANKS, start_method="fork"
    )
