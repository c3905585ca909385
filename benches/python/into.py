"""Loading into a module that exists: warm, cold, and the private memory that it takes."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import files
import safetensors.torch
import torch
from files import GIB, MIB
from race import Peer, bound, crc, race
from tensorfile.torch import load_into


def run(folder: Path) -> None:
    for label, size in [("SmolLM2-135M", None), ("1 GiB", GIB)]:
        path = folder / "model.safetensors"
        files.write_model(path, size)
        compare(label, path)


def compare(label: str, path: Path) -> None:
    module = module_like(path)
    state = module.state_dict()

    def load_then_copy() -> None:
        target = module.state_dict()
        for name, tensor in safetensors.torch.load_file(path).items():
            target[name].copy_(tensor)

    def clear(is_cold: bool) -> None:
        for tensor in state.values():
            tensor.zero_()
        if is_cold:
            files.evict(path)

    def contest(work: str, target: float | None, is_cold: bool, **options: Any) -> None:
        race(
            f"{work}, {label}",
            lambda: load_into(module, path, **options),
            Peer({"safetensors, then copy_": load_then_copy}, target),
            rounds=5,
            warm_up=not is_cold,
            before=lambda: clear(is_cold),
            new_memory=path.stat().st_size if is_cold else 0,
            answer=lambda _: [crc(tensor) for tensor in state.values()],
        )

    contest("cold load into a module", 2, is_cold=True)
    files.warm(path)
    contest("warm load into a module", 1.2, is_cold=False)
    contest("warm load into a module, `mmap=False`", None, is_cold=False, mmap=False)
    growth = private_growth(lambda: load_into(module, path))
    bound(f"private memory of a load into a module, {label}", growth / MIB, 64, "MiB")


def module_like(path: Path) -> torch.nn.Module:
    """A tree of modules with a parameter for each of the file's tensors."""
    root = torch.nn.Module()
    for name, tensor in safetensors.torch.load_file(path).items():
        *branches, leaf = name.split(".")
        module = root
        for branch in branches:
            if not hasattr(module, branch):
                module.add_module(branch, torch.nn.Module())
            module = getattr(module, branch)
        module.register_parameter(leaf, torch.nn.Parameter(torch.zeros_like(tensor)))
    return root


def private_growth(call: Callable[[], object]) -> int:
    """The most anonymous memory that `call` adds, sampled every millisecond."""

    def anonymous() -> int:
        fields = dict(
            line.split(":") for line in Path("/proc/self/status").read_text().splitlines()
        )
        return int(fields["RssAnon"].split()[0]) << 10

    samples, done = [anonymous()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(anonymous())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return max(*samples, anonymous()) - samples[0]
