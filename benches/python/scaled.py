"""Dequantizing fp8 weights that have a scale for each block of 128 x 128, as DeepSeek's do."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import safetensors.torch
import tensorfile
import torch
from race import Peer, bound, crc, race

BLOCK = 128
# A feed-forward matrix of DeepSeek-V3.
ROWS, COLUMNS = 18432, 7168
MB = 10**6


def run(folder: Path) -> None:
    torch.manual_seed(0)
    weight = (torch.randn(ROWS, COLUMNS) * 100).clamp_(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.rand(ROWS // BLOCK, COLUMNS // BLOCK) / 100
    to_bf16(write_model(folder / "one", 1, weight, scales))
    count = -(-4000 * MB // weight.numel())
    footprint(write_model(folder / "many", count, weight, scales), count * weight.numel())


def write_model(folder: Path, layers: int, weight: torch.Tensor, scales: torch.Tensor) -> Path:
    folder.mkdir()
    scheme = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    tensors = {
        f"{layer}.{name}": tensor
        for layer in range(layers)
        for name, tensor in [("weight", weight), ("weight_scale_inv", scales)]
    }
    tensorfile.save(folder / "model.safetensors", tensors, duplicate_tied=True)
    return folder


def to_bf16(model: Path) -> None:
    ours = tensorfile.open(model, dequantize=True)["0.weight"]
    stored = safetensors.torch.load_file(model / "model.safetensors")
    blocks = stored["0.weight"].view(ROWS // BLOCK, BLOCK, COLUMNS // BLOCK, BLOCK)
    scales = stored["0.weight_scale_inv"][:, None, :, None]
    ways = {
        "torch, as transformers does it": lambda: (blocks.float() * scales).bfloat16(),
        "torch, scaling in place": lambda: blocks.float().mul_(scales).bfloat16(),
    }
    race(
        f"fp8 blocks to bf16, {ROWS} x {COLUMNS}",
        lambda: ours.to("bf16").torch(),
        Peer(ways, 5),
        rounds=7,
        new_memory=10 * ROWS * COLUMNS,
        answer=crc,
    )


def footprint(model: Path, elements: int) -> None:
    """The system keeps no peak of private memory, so this looks every millisecond."""
    target, peak = model.with_name("bf16.safetensors"), 0
    flags = ["--dequantize", "--dtype", "bf16"]
    command = [sys.executable, "-m", "tensorfile", "convert", str(model), str(target), *flags]
    with subprocess.Popen(command) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+) kB", status))])
            time.sleep(0.001)
    assert child.returncode == 0 and peak > 0 and target.stat().st_size > 2 * elements
    bound("peak private memory to dequantize 4 GB of fp8 to bf16", peak * 1024 / MB, 256, "MB")
