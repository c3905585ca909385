"""Loads each rank's slice of a Llama-style model, and runs its first MLP across the ranks.

    python rank_slices.py MODEL --ranks 2            # on this machine, over loopback
    torchrun --nproc-per-node 2 rank_slices.py MODEL

MODEL is a file or a folder that `tensorfile.open` takes. No rank copies more than its own slice.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import tensorfile
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.multiprocessing.spawn import spawn

# Weights are [out, in]. A layer split by its outputs feeds one that is split by its inputs.
SPLIT_AXES = {
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], 0),
    **dict.fromkeys(["o_proj", "down_proj"], 1),
}


def load_slices(path: str, rank: int, ranks: int) -> dict[str, torch.Tensor]:
    slices = {}
    with tensorfile.open(path) as store:
        for name, tensor in store.items():
            layer = name.rpartition(".")[0].rpartition(".")[2]
            if (axis := SPLIT_AXES.get(layer, tensor.ndim)) < tensor.ndim:
                tensor = tensor.split(axis, rank, ranks)  # This reads nothing.
            slices[name] = tensor.to("float32").torch()
    return slices


def run(path: str) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    slices = load_slices(path, rank, ranks)
    gate, up, down = (slices[f"model.layers.0.mlp.{x}_proj.weight"] for x in ("gate", "up", "down"))

    x = torch.linspace(-1, 1, gate.shape[1])
    y = F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
    dist.all_reduce(y)

    held = torch.zeros(ranks, dtype=torch.int64)
    held[rank] = sum(tensor.numel() for tensor in slices.values())
    dist.all_reduce(held)
    if rank == 0:
        print("parameters held by each rank:", held.tolist())
        print("the first outputs:", y[:8].tolist())
    dist.destroy_process_group()


def run_locally(rank: int, ranks: int, rendezvous: str, path: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
    run(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs a model's first MLP across ranks.")
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, default=2, help="how many to start, without torchrun")
    arguments = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        run(arguments.model)
        return
    with tempfile.TemporaryDirectory() as folder:
        shared = (arguments.ranks, Path(folder, "rendezvous").as_uri(), arguments.model)
        spawn(run_locally, shared, nprocs=arguments.ranks)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
