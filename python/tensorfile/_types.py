"""Names for the types of arguments."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    import numpy.typing
    import torch

    from ._native import DType

StrPath: TypeAlias = str | os.PathLike[str]
DTypeLike: TypeAlias = "str | DType | numpy.typing.DTypeLike | torch.dtype"
Device: TypeAlias = "str | int | torch.device"
ByteOrder: TypeAlias = Literal["little", "big", "native"]
Framework: TypeAlias = Literal["numpy", "torch", "jax", "tensorfile"]
Limits: TypeAlias = Mapping[str, int]
"""New values for some of the bounds on what a file may cost, as in `{"header_bytes": 1 << 20}`."""
StorageOptions: TypeAlias = Mapping[str, "str | int | float | bool | os.PathLike[str] | None"]
"""Settings for a URL, as in `{"endpoint": "http://localhost:8333", "timeout": 60}`."""
Progress: TypeAlias = Callable[[int, int], object]
"""Called now and then with the bytes done and the bytes in all. If it raises, the work stops and
nothing is changed."""
Tree: TypeAlias = Any
"""Mappings, lists and tuples, nested, around arrays and plain values."""


class Description(NamedTuple):
    """Elements that stay where they are while their array and `owner` live."""

    address: int
    dtype: DTypeLike
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    writable: bool
    cuda_index: int | None = None
    stream: int | None = None
    owner: object = None
