"""Everything that needs JAX, which is imported only when it is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._imports import importing
from ._native import Tensor
from ._warnings import LossWarning, warn

if TYPE_CHECKING:
    import jax


def to_jax(tensor: Tensor) -> jax.Array:
    # JAX may use the memory where it is, and counts on it never changing.
    return adopt(tensor.copy())


def adopt(tensor: Tensor) -> jax.Array:
    """Like `to_jax`, for a tensor that nothing will write."""
    with importing:
        import jax

    array = (tensor if tensor.byte_order == "little" else tensor.copy()).numpy()
    narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrowed != array.dtype:
        warn(f"JAX narrows {array.dtype} to {narrowed}, unless jax_enable_x64 is set", LossWarning)
    result: jax.Array = jax.device_put(array)
    return result
