"""Pickling tensors by value, as protocol 5's out-of-band buffers where the pickler takes them."""

import copyreg
import sys
from pickle import PickleBuffer, PicklingError
from typing import TYPE_CHECKING, Any

import numpy as np

from ._imports import importing
from ._native import DType, Tensor, as_tensor, bytes_of, frombuffer, to_torch_unwarned
from ._warnings import CopyWarning, ReadOnlyWarning, warn_once

if TYPE_CHECKING:
    import torch


def reduce_tensor(tensor: Tensor, protocol: int) -> tuple[Any, ...]:
    data, _ = bytes_of(tensor.to_device("cpu"))
    payload = PickleBuffer(data) if protocol >= 5 else bytearray(data)
    device = f"{tensor.device}:{tensor.device_index}"
    return _rebuild_tensor, (payload, tensor.dtype, tensor.shape, device)


def _rebuild_tensor(payload: Any, dtype: DType, shape: tuple[int, ...], device: str) -> Tensor:
    if memoryview(payload).nbytes:
        return frombuffer(payload, dtype).reshape(shape).to_device(device)
    if dtype.itemsize == 0:
        return as_tensor(np.empty(shape, dtype))
    return as_tensor(np.empty(0, np.uint8)).view(dtype).reshape(shape).to_device(device)


def register_torch_reducer() -> None:
    """Makes `pickle` hand a `torch.Tensor`'s memory over as an out-of-band buffer, with no copy.

    It holds for the whole process. What is unpickled is detached, has the same dtype, shape and
    device, and lies over the buffer that it was given, so it must not be written to. Subclasses
    such as `Parameter` are pickled as before, and `torch.save` is unaffected.
    """
    with importing:
        import torch

    copyreg.pickle(torch.Tensor, reduce_torch_tensor)


def reduce_torch_tensor(tensor: "torch.Tensor") -> tuple[Any, ...]:
    """The reducer that `register_torch_reducer` installs, for picklers with a table of their own."""
    with importing:
        import torch

    if _is_for_torch_itself():
        return tensor.__reduce_ex__(2)  # type: ignore[no-untyped-call,no-any-return]
    what = f"dtype {tensor.dtype}, shape {tuple(tensor.shape)} and device {tensor.device}"
    try:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            return tensor.detach().__reduce_ex__(4)  # type: ignore[no-untyped-call,no-any-return]
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        # As bytes, so that every dtype will do. An axis of length one may have any stride.
        flat = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8)
        payload = flat.numpy()
    except Exception as error:
        raise PicklingError(f"cannot pickle a torch tensor of {what}: {error}") from error
    warn_once(
        "torch tensors are pickled without a copy: do not write to the unpickled tensors, which "
        "may lie over shared or read-only memory; clone them first",
        ReadOnlyWarning,
    )
    if plain.data_ptr() != tensor.data_ptr():
        warn_once(
            "a torch tensor had to be copied to be pickled, as it is not contiguous, is not on "
            "the CPU, or is a lazy conjugate or negation",
            CopyWarning,
        )
    # A reducer in `copyreg` is not told the protocol. A NumPy array is, and acts on it.
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _rebuild_torch_tensor, (payload, dtype, tuple(tensor.shape), str(tensor.device))


def _is_for_torch_itself() -> bool:
    """`torch.save` and `copy.copy` read `copyreg` too, and `torch.load` would refuse our result."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_globals.get("__name__") in ("pickle", __name__):
        frame = frame.f_back
    caller = frame.f_globals.get("__name__", "") if frame else ""
    return caller in ("torch.serialization", "copy") or caller.startswith("torch.package")


def _rebuild_torch_tensor(
    payload: Any, dtype: str, shape: tuple[int, ...], device: str
) -> "torch.Tensor":
    with importing:
        import torch

    try:
        if not len(payload):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        flat = to_torch_unwarned(as_tensor(payload))
        return flat.view(getattr(torch, dtype)).reshape(shape).to(device)
    except Exception as error:
        raise RuntimeError(
            f"cannot restore a torch tensor of dtype torch.{dtype}, shape {shape} and device "
            f"{device}: {error}"
        ) from error
