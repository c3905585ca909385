"""Checks the CUDA paths on a real GPU, and times them beside safetensors.

    python check_cuda.py [--device cuda:0] [--mib 2048]

It needs tensorfile, torch and safetensors, and writes a model of that size to a temporary folder.
With `--device cpu` it tries itself out, and says nothing about a GPU.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import tensorfile
import torch
from tensorfile.torch import load_into

State = dict[str, torch.Tensor]


def make_model(mib: int) -> State:
    """Large matrices, one of them larger than a staging buffer, between small vectors."""
    torch.manual_seed(0)
    model = {"embedding": torch.randn(5003, 4096, dtype=torch.bfloat16)}
    for layer in range(max(mib // 8 - 5, 1)):
        model[f"{layer}.weight"] = torch.randn(1024, 4096, dtype=torch.bfloat16)
        model[f"{layer}.bias"] = torch.randn(1021, dtype=torch.bfloat16)
    return model


def expect(what: str, found: State, model: State, device: torch.device) -> None:
    for name, tensor in model.items():
        if found[name].device.type != device.type:
            raise SystemExit(f"{what}: {name} is on {found[name].device}")
        if not torch.equal(found[name].cpu(), tensor.to(found[name].dtype)):
            raise SystemExit(f"{what}: {name} is wrong")
    print(f"ok: {what}")


@contextlib.contextmanager
def on_a_busy_stream(device: torch.device) -> Iterator[None]:
    """Delays what is queued next, so that a buffer that is reused too early gives wrong values."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    with torch.cuda.device(device), torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)  # type: ignore[no-untyped-call]
        yield


def check(path: Path, model: State, device: torch.device) -> None:
    expect("load", tensorfile.load(path, "torch", device=device), model, device)
    expect("load as f32", tensorfile.load(path, "torch", "f32", device=device), model, device)
    ours = tensorfile.load(path, "tensorfile", device=device)
    expect("load as Tensor", {name: it.torch() for name, it in ours.items()}, model, device)

    target = {name: torch.empty_like(it, device=device) for name, it in model.items()}
    with on_a_busy_stream(device):
        for tensor in target.values():
            tensor.fill_(7)
        load_into(target, path)
    expect("load_into, after earlier work on the caller's stream", target, model, device)

    target = {
        name: torch.zeros_like(it.t().contiguous(), device=device).t() for name, it in model.items()
    }
    load_into(target, path)
    expect("load_into transposed tensors", target, model, device)

    target = {name: torch.empty_like(it, device="meta") for name, it in model.items()}
    load_into(target, path, device=device)
    expect("load_into meta tensors", target, model, device)

    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    spread = {
        name: torch.zeros_like(tensor, device=devices[number % len(devices)])
        for number, (name, tensor) in enumerate(model.items())
    }
    load_into(spread, path)
    expect(
        f"load_into {devices}", {name: it.to(device) for name, it in spread.items()}, model, device
    )

    tensorfile.save(path.with_name("again.safetensors"), target)
    saved = safetensors.torch.load_file(path.with_name("again.safetensors"))
    expect("save", saved, model, torch.device("cpu"))


def compare(
    what: str, ours: Callable[[], object], theirs: Callable[[], object], device: torch.device
) -> None:
    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    rounds = [(seconds(ours), seconds(theirs)) for _ in range(6)][1:]
    our, their = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{what}: {their / our:.2f}x safetensors, {our * 1e3:.0f} ms against {their * 1e3:.0f} ms"
    )


def measure(path: Path, model: State, device: torch.device) -> None:
    target = {name: torch.empty_like(it, device=device) for name, it in model.items()}

    def load_then_copy() -> None:
        for name, tensor in safetensors.torch.load_file(path).items():
            target[name].copy_(tensor)

    compare(
        "warm load",
        lambda: tensorfile.load(path, "torch", device=device),
        lambda: safetensors.torch.load_file(path, device=str(device)),
        device,
    )
    compare("warm load_into", lambda: load_into(target, path), load_then_copy, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--mib", type=int, default=2048, help="the size of the model")
    arguments = parser.parse_args()
    device, model = arguments.device, make_model(arguments.mib)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"{name}, torch {torch.__version__}, {tensorfile.threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        safetensors.torch.save_file(model, path)
        check(path, model, device)
        measure(path, model, device)


if __name__ == "__main__":
    main()
