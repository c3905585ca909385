"""Finding out where other libraries' arrays are, and moving them between devices."""

from typing import Any

import numpy as np

from . import _torch
from ._imports import importing, is_instance
from ._native import Tensor, as_tensor
from ._types import Description, Device

_LEGACY_DEFAULT_STREAM = 1


def describe(array: Any, lasting: bool) -> Description | None:
    """None unless `array` is torch's or has an array interface.

    If the description is `lasting`, the user's code may run while it is in use.
    """
    if isinstance(array, np.ndarray):
        if is_instance(array, "numpy.ma", "MaskedArray"):
            raise TypeError("a masked array would lose its mask; pass .filled() or .data")
        address, read_only = array.__array_interface__["data"]
        return Description(address, array.dtype, array.shape, array.strides, not read_only)
    if is_instance(array, "torch", "Tensor"):
        return _torch.describe(array, lasting)
    if isinstance(array, np.generic):
        return _through_numpy(array)
    if (interface := _interface(array, "__cuda_array_interface__")) is not None:
        return _describe_cuda(array, interface)
    if _interface(array, "__array_interface__") is not None:
        return _through_numpy(array)
    return None


def _interface(array: Any, name: str) -> dict[str, Any] | None:
    try:
        interface: dict[str, Any] | None = getattr(array, name, None)
    except (RuntimeError, TypeError):
        if hasattr(array, "__dlpack__"):
            return None
        raise
    if interface is not None and interface.get("mask") is not None:
        raise TypeError("a masked array would lose its mask")
    return interface


def _through_numpy(source: Any) -> Description:
    array = np.asarray(source)
    address, read_only = array.__array_interface__["data"]
    # If the array's only hold on its memory is `source`, that one reference is enough.
    owner = None if array.base is source else array
    return Description(address, array.dtype, array.shape, array.strides, not read_only, owner=owner)


def _describe_cuda(array: Any, interface: dict[str, Any]) -> Description | None:
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V" and hasattr(array, "__dlpack__"):
        return None  # DLPack can name bfloat16, where this says only "two bytes".
    # The interface itself does not say which device.
    if hasattr(array, "__dlpack_device__"):
        index = array.__dlpack_device__()[1]
    else:
        index = getattr(array, "device_index", 0)
    address, read_only = interface["data"]
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    return Description(
        address, dtype, shape, strides, not read_only, index, interface.get("stream")
    )


def capsule_of(array: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 1))
    except TypeError:
        return array.__dlpack__()


def coerce(value: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(value)
    if array.dtype.hasobject:
        raise TypeError(f"a {type(value).__name__} cannot be made into a tensor")
    return array


def order_streams(producer: Any, index: int, written_on: int | None, read_on: int | None) -> None:
    """Makes the stream `read_on`, by default torch's current one, wait for the producer."""
    if read_on is None:
        with importing:
            import torch

        read_on = torch.cuda.current_stream(index).cuda_stream or _LEGACY_DEFAULT_STREAM
    if hasattr(producer, "__dlpack__"):
        # Asking for a capsule is the one way to have a library order its streams.
        getattr(producer, "detach", lambda: producer)().__dlpack__(stream=read_on)
    elif written_on not in (None, read_on):
        with importing:
            import torch

        torch.cuda.synchronize(index)


def to_device(tensor: Tensor, device: Device, index: int | None) -> Tensor:
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"a tensor can be on 'cpu' or 'cuda', not {name!r}; use .torch().to(...)")
    if index is None and number:
        index = int(number)
    if kind == tensor.device and (kind == "cpu" or index in (None, tensor.device_index)):
        return tensor
    return as_tensor(_torch.moved(tensor, kind if index is None else f"{kind}:{index}"))
