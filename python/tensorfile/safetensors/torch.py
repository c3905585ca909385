"""Stands in for `safetensors.torch`."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from .._types import StrPath
from . import _common
from ._common import safe_open  # noqa: F401 (programs import it from here too)
from ._errors import SafetensorError, also_as
from ._sharing import (  # noqa: F401 (the private ones are for scripts that import them)
    _end_ptr,
    _find_shared_tensors,
    _is_complete,
    _remove_duplicate_names,
    redundant_names,
    storage_ptr,
    storage_size,
)

__all__ = [
    "load",
    "load_file",
    "load_model",
    "save",
    "save_file",
    "save_model",
    "storage_ptr",
    "storage_size",
]


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The contents of a safetensors file of these tensors."""
    with _stock_errors(tensors):
        return _common.save(tensors, metadata)


def save_file(
    tensors: dict[str, torch.Tensor], filename: StrPath, metadata: dict[str, str] | None = None
) -> None:
    """Saves tensors. The file appears whole or not at all, and is durable when this returns."""
    with _stock_errors(tensors):
        _common.save_file(tensors, filename, metadata)


def load(data: bytes) -> dict[str, torch.Tensor]:
    """Copies of the tensors in the contents of a file."""
    return _common.load(data, lambda tensor: tensor.copy().torch())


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
    """Saves a model's state, without the tensors that repeat another or lie within it.

    Tensors are always saved contiguous.
    """
    state = model.state_dict()
    repeats = redundant_names(state)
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
    missing = set(absent).difference(redundant_names(model.state_dict(), preferred=state.keys()))
    if strict and (missing or unexpected):
        # In the words of torch's `load_state_dict`, which programs look for.
        lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
        for kind, names in [("Missing", sorted(missing)), ("Unexpected", sorted(unexpected))]:
            if quoted := ", ".join(f'"{name}"' for name in names):
                lines.append(f"    {kind} key(s) in state_dict: {quoted}")
        raise RuntimeError("\n".join(lines))
    return missing, unexpected


@contextlib.contextmanager
def _stock_errors(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Gives a refusal to save `tensors` the class that `safetensors.torch` raises for them too.

    Where that has a short message, which programs may look for, it gets that as well.
    """
    try:
        yield
    except (TypeError, ValueError, SafetensorError) as error:
        if message := _stock_message(tensors):
            error.args = (message,)
        values = tensors.values() if isinstance(tensors, Mapping) else ()
        stock = next(filter(None, map(_stock_error, values)), Exception)
        with also_as(stock, Exception):
            raise


def _stock_message(tensors: object) -> str | None:
    if not isinstance(tensors, Mapping):
        return f"Expected a dict of [str, torch.Tensor] but received {type(tensors)}"
    for name, tensor in tensors.items():
        if not hasattr(tensor, "dtype"):
            return f"Key `{name}` is invalid, expected torch.Tensor but received {type(tensor)}"
        if getattr(tensor, "is_meta", False):
            return f"Cannot copy out of meta tensor {name!r}, which has no data"
    return None


def _stock_error(tensor: object) -> type[Exception] | None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
        return ValueError
    if tensor.is_meta:
        return NotImplementedError
    if tensor.is_quantized or tensor.dtype in (torch.complex32, torch.complex128):
        return KeyError
    return None
