"""Stands in for `safetensors.numpy`."""

from typing import Any

from numpy.typing import NDArray

from .._types import StrPath
from . import _common
from ._common import safe_open  # noqa: F401 (programs import it from here too)

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensor_dict: dict[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> bytes:
    """The contents of a safetensors file of these arrays."""
    return _common.save(tensor_dict, metadata)


def save_file(
    tensor_dict: dict[str, NDArray[Any]], filename: StrPath, metadata: dict[str, str] | None = None
) -> None:
    """Saves arrays. The file appears whole or not at all, and is durable when this returns."""
    _common.save_file(tensor_dict, filename, metadata)


def load(data: bytes) -> dict[str, NDArray[Any]]:
    """Writable copies of the arrays in the contents of a file."""
    return _common.load(data, lambda tensor: tensor.copy().numpy())


def load_file(filename: StrPath, *, backend: str = "mmap") -> dict[str, NDArray[Any]]:
    """Writable copies of the arrays in a file."""
    with _common.safe_open(filename, "numpy", backend=backend) as file:
        return file.get_tensors()
