"""Converting, transposing, byte-swapping and plain copying, into memory that exists."""

from pathlib import Path

import files
import numpy as np
import safetensors.torch
import tensorfile
import torch
from files import MIB, random_floats
from race import Peer, crc, race

ELEMENTS = 64 * MIB
SIDE = 8192


def run(folder: Path) -> None:
    values = torch.from_numpy(random_floats(ELEMENTS))
    for name, narrow in [("bf16", torch.bfloat16), ("f16", torch.float16)]:
        against_torch(f"{name} to f32", values.to(narrow), torch.float32, 1.1)
        against_torch(f"f32 to {name}", values, narrow, 1.1)
    for name, narrow in [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]:
        against_torch(f"fp8 {name} to f32", values.to(narrow), torch.float32, 8)
    against_torch("transposed copy of f32", values.view(SIDE, SIDE).T, torch.float32, 1.5)
    big_endian(values.numpy().astype(">f4"))
    from_a_file(folder / "model.safetensors")


def from_a_file(path: Path) -> None:
    files.write_model(path, files.GIB)
    files.warm(path)
    ours, theirs = tensorfile.open(path), safetensors.torch.load_file(path)
    outs = {name: torch.empty_like(tensor) for name, tensor in theirs.items()}
    race(
        "read_into tensors that exist, 1 GiB",
        lambda: [ours[name].read_into(out) for name, out in outs.items()],
        Peer(
            {"torch's copy_": lambda: [out.copy_(theirs[name]) for name, out in outs.items()]}, 1.2
        ),
        before=lambda: [out.zero_() for out in outs.values()],
        answer=lambda _: [crc(out) for out in outs.values()],
    )


def against_torch(work: str, source: torch.Tensor, dtype: torch.dtype, target: float) -> None:
    out, tensor = torch.empty(source.shape, dtype=dtype), tensorfile.as_tensor(source)
    race(
        f"{work}, 64 Mi elements",
        lambda: tensor.read_into(out),
        Peer({"torch's copy_": lambda: out.copy_(source)}, target),
        rounds=7,
        before=out.zero_,
        answer=lambda _: crc(out),
    )


def big_endian(source: np.ndarray) -> None:
    out, tensor = np.empty(source.shape, np.float32), tensorfile.as_tensor(source)
    race(
        "big-endian read of f32, 64 Mi elements",
        lambda: tensor.read_into(out),
        Peer({"numpy.copyto": lambda: np.copyto(out, source)}, 1.5),
        before=lambda: out.fill(0),
        answer=lambda _: crc(out),
    )
