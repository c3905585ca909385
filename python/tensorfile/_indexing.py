"""The parts of a tensor's indexing and assignment that are left to NumPy."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ._native import Tensor, as_tensor, on_host

_IN_PLACE = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)


def masked(tensor: Tensor, key: Any) -> Tensor | None:
    """A copy of the elements that `key` selects, or None unless it has a boolean mask."""
    parts = key if isinstance(key, tuple) else (key,)
    masks = [_as_mask(part) for part in parts]
    match masks:
        case _ if all(mask is None for mask in masks):
            return None
        # `gather` takes any dtype, and reads only the chosen rows.
        case [np.ndarray() as rows] if rows.shape == tensor.shape[:1]:
            return tensor.gather(np.flatnonzero(rows))
    index = tuple(part if mask is None else mask for part, mask in zip(parts, masks, strict=True))
    return as_tensor(tensor.numpy()[index])


def _as_mask(part: Any) -> np.ndarray[Any, Any] | None:
    if not isinstance(part, list) and not hasattr(part, "dtype"):
        return None
    mask = on_host(part)
    return mask.numpy() if mask.dtype.kind == "bool" and mask.ndim else None


def add_in_place_operators() -> None:
    """PyO3's in-place operators cannot return `NotImplemented`, so these are added from here."""
    for name in _IN_PLACE:
        setattr(Tensor, f"__i{name}__", _in_place(getattr(operator, f"i{name}")))


def _in_place(operate: Callable[[Any, Any], Any]) -> Callable[[Tensor, Any], Any]:
    def method(tensor: Tensor, other: Any, /) -> Any:
        is_array = hasattr(other, "dtype")
        if tensor.writable and tensor.device == "cpu":
            # NumPy lets Python's own numbers take the tensor's dtype, so it gets them as they are.
            operate(tensor.numpy(), on_host(other).numpy() if is_array else other)
            return tensor
        if tensor.writable or (is_array and not isinstance(other, Tensor)):
            # Python then tries the other array's own operator, which makes a new array.
            return NotImplemented
        raise ValueError("the tensor is read-only")

    return method
