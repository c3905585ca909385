"""The kinds of array that `load` and `stream` give."""

from collections.abc import Callable
from typing import Any

from . import _jax, _native
from ._native import DType, Tensor

_AS_FRAMEWORK: dict[str, Callable[[Tensor], Any]] = {
    "numpy": Tensor.numpy,
    "torch": Tensor.torch,
    "jax": _jax.adopt,
    "tensorfile": _native.as_tensor,
}


def as_framework(framework: str) -> Callable[[Tensor], Any]:
    """What makes one of our tensors an array of `framework`."""
    if framework not in _AS_FRAMEWORK:
        raise ValueError(
            f"framework must be 'numpy', 'torch', 'jax' or 'tensorfile', not {framework!r}"
        )
    return _AS_FRAMEWORK[framework]


def loaded_dtype(framework: str, float_dtype: DType | None, stored: DType) -> DType:
    """The dtype that a tensor is given in."""
    if float_dtype is not None and stored.kind in ("float", "quantized"):
        return float_dtype
    has_array_type = stored.itemsize is not None or (framework == "torch" and stored == "f4")
    return stored if has_array_type or framework == "tensorfile" else DType("f32")
