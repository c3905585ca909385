"""The low-level functions of the `safetensors` package, which take addresses and give bytes."""

import ctypes
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from .._native import DType, Tensor, frombuffer
from .._types import StrPath
from . import _common
from ._errors import SafetensorError, as_safetensor_error


class TensorSpec:
    """Where a tensor's little-endian, contiguous bytes are in memory.

    The caller keeps those bytes alive until they have been serialized. For `float4_e2m1fn_x2`,
    `shape` is torch's, whose last axis counts pairs.
    """

    def __init__(self, *, dtype: str, shape: Sequence[int], data_ptr: int, data_len: int) -> None:
        with as_safetensor_error():
            self._dtype = DType(dtype)
        if self._dtype.short_name not in _common.DTYPE_ORDER:
            raise SafetensorError(f"safetensors cannot hold {dtype}")
        self._shape = [_unsigned(length) for length in shape]
        if self._dtype.short_name == "f4" and self._shape:
            self._shape[-1] *= 2
        self._data_ptr, self._data_len = _unsigned(data_ptr), _unsigned(data_len)

    @property
    def dtype(self) -> str:
        """The name in a file's header, such as "BF16"."""
        return self._dtype.short_name.upper()

    @property
    def shape(self) -> list[int]:
        """The shape in a file's header, which counts single elements."""
        return list(self._shape)

    @property
    def data_ptr(self) -> int:
        return self._data_ptr

    @property
    def data_len(self) -> int:
        return self._data_len

    def __repr__(self) -> str:
        place = f"data_ptr={self.data_ptr}, data_len={self.data_len}"
        return f"TensorSpec(dtype={self.dtype!r}, shape={self.shape}, {place})"

    def _view(self) -> Tensor:
        if self.data_len and not self.data_ptr:
            raise ValueError("data_ptr is null")
        memory = (ctypes.c_ubyte * self.data_len).from_address(self.data_ptr)
        # `frombuffer` refuses an empty buffer.
        data = frombuffer(memoryview(memory) if self.data_len else b"\0", "u8")[: self.data_len]
        return data.view(self._dtype, "little").reshape(self._shape)


def _unsigned(number: int) -> int:
    if operator.index(number) < 0:
        raise OverflowError(f"a length or an address cannot be {number}")
    return operator.index(number)


def _views(specs: Mapping[str, TensorSpec]) -> dict[str, Tensor]:
    if not isinstance(specs, Mapping):
        raise TypeError(f"a dict of names and TensorSpecs is needed, not a {type(specs).__name__}")
    views = {}
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            raise TypeError(f"{name!r} must be a TensorSpec, not a {type(spec).__name__}")
        try:
            views[name] = spec._view()
        except ValueError as error:
            raise SafetensorError(f"tensor {name!r}, {spec}: {error}") from error
    return views


def serialize(tensor_dict: dict[str, TensorSpec], metadata: dict[str, str] | None = None) -> bytes:
    """The contents of a safetensors file of these tensors."""
    return _common.save(_views(tensor_dict), metadata)


def serialize_file(
    tensor_dict: dict[str, TensorSpec], filename: StrPath, metadata: dict[str, str] | None = None
) -> None:
    """Saves tensors. The file appears whole or not at all, and is durable when this returns."""
    _common.save_file(_views(tensor_dict), filename, metadata)


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """The name of each tensor in the contents of a file, with its "shape", "dtype" and "data"."""

    def describe(tensor: Tensor) -> dict[str, Any]:
        data = bytearray(_common.little_endian_bytes(tensor))
        return {"shape": list(tensor.shape), "dtype": tensor.dtype.short_name.upper(), "data": data}

    return list(_common.load(bytes, describe).items())
