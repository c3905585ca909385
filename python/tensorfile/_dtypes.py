"""NumPy's and PyTorch's dtype objects, to and from the names that the native module knows."""

import ast
import functools
from typing import Any

import numpy as np
from numpy.lib import format as npy

from ._imports import importing

_PLAIN = {"b": (1,), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8), "f": (2, 4, 8), "c": (8, 16)}
_USER_DEFINED = 2


def describe(dtype: Any) -> tuple[str, bool, str | None]:
    """A dtype's name, whether it is in native order, and for an opaque one its `descr`."""
    if type(dtype).__module__ == "torch":
        return str(dtype), True, None
    if dtype is None:
        raise TypeError("None is not a dtype")
    return _describe(np.dtype(dtype))


@functools.lru_cache(maxsize=256)
def _describe(dtype: np.dtype[Any]) -> tuple[str, bool, str | None]:
    if dtype.type.__module__.startswith("ml_dtypes"):
        if dtype.name.startswith(("float4", "float6")):
            raise TypeError(f"ml_dtypes gives each {dtype.name} a byte, where files pack them")
        return dtype.name, dtype.isnative, None
    if dtype.hasobject or dtype.isbuiltin == _USER_DEFINED or dtype.subdtype:
        raise TypeError(f"elements of NumPy's dtype {dtype} cannot be stored in a tensor")
    if dtype.itemsize in _PLAIN.get(dtype.kind, ()):
        return f"{dtype.kind}{dtype.itemsize * 8}".replace("b8", "bool"), dtype.isnative, None
    return f"opaque{dtype.itemsize}", True, repr(npy.dtype_to_descr(dtype))


def to_numpy(name: str | None, itemsize: int, descr: str | None) -> np.dtype[Any]:
    if descr is not None:
        dtype: np.dtype[Any] = npy.descr_to_dtype(ast.literal_eval(descr))
        # It may come from a file, and objects would be pointers.
        if dtype.hasobject or dtype.itemsize != itemsize:
            raise TypeError(f"{descr} does not describe plain elements of {itemsize} bytes here")
        return dtype
    if name is None:
        return np.dtype((np.void, itemsize))
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        with importing:
            import ml_dtypes
    except ImportError:
        raise TypeError(
            f"NumPy has no {name}: install ml_dtypes, or convert the tensor to float32"
        ) from None
    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)
