"""Stands in for `safetensors.torch`."""

import torch

from .._types import StrPath
from . import _common

__all__ = ["load", "load_file", "load_model", "save", "save_file", "save_model"]


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The contents of a safetensors file of these tensors."""
    return _common.save(tensors, metadata)


def save_file(
    tensors: dict[str, torch.Tensor], filename: StrPath, metadata: dict[str, str] | None = None
) -> None:
    """Saves tensors. The file appears whole or not at all, and is durable when this returns."""
    _common.save_file(tensors, filename, metadata)


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Copies of the tensors in the contents of a file."""
    return {name: tensor.torch() for name, tensor in _common.load(data).items()}


def load_file(
    filename: StrPath, device: str | int = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """The tensors in a file, which can be written with no effect on it."""
    with _common.safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()


def save_model(
    model: torch.nn.Module,
    filename: str,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Saves a model's state, with tied weights once. Tensors are always saved contiguous."""
    state = model.state_dict()
    repeats = {name: names[0] for names in _tied(state) for name in names[1:]}
    kept = {name: tensor for name, tensor in state.items() if name not in repeats}
    save_file(kept, filename, (repeats | (metadata or {})) or None)


def load_model(
    model: torch.nn.Module,
    filename: StrPath,
    strict: bool = True,
    device: str | int = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Loads a model's state, and returns the names that were missing and those not expected."""
    state = load_file(filename, device, backend=backend)
    absent, unexpected = model.load_state_dict(state, strict=False)
    missing = set(absent)
    for names in _tied(model.state_dict()):
        if not missing.issuperset(names):
            missing.difference_update(names)
    if strict and (missing or unexpected):
        raise RuntimeError(
            f"the file does not fit {type(model).__name__}: it lacks {sorted(missing)}, and has "
            f"{sorted(unexpected)} besides"
        )
    return missing, unexpected


def _tied(state: dict[str, torch.Tensor]) -> list[list[str]]:
    """The names, sorted, of each set of tensors that are the very same elements."""
    groups: dict[object, list[str]] = {}
    for name, tensor in sorted(state.items()):
        if tensor.numel():
            key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            groups.setdefault(key, []).append(name)
    return list(groups.values())
