"""Everything that needs PyTorch, which is imported only when it is asked for or met."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ._imports import importing
from ._native import DType, Tensor, to_torch_unwarned
from ._types import Description, Device
from ._warnings import ReadOnlyWarning, warn_once

if TYPE_CHECKING:
    import torch


def describe(tensor: torch.Tensor, lasting: bool) -> Description:
    if str(tensor.layout) != "torch.strided" or tensor.is_nested or tensor.is_quantized:
        raise TypeError("a sparse, nested or quantized torch tensor must be made dense first")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"the tensor is on {tensor.device}, but must be on the CPU or on CUDA")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(
            "the tensor's memory does not hold its values; use .resolve_conj().resolve_neg()"
        )
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise TypeError(
            f"this {type(tensor).__name__} has no memory of its own; pass a plain tensor, "
            "such as a DTensor's .full_tensor()"
        )
    storage = tensor.untyped_storage()
    return Description(
        address,
        tensor.dtype,
        tuple(tensor.shape),
        tuple(stride * tensor.element_size() for stride in tensor.stride()),
        writable=True,
        cuda_index=tensor.device.index if tensor.is_cuda else None,
        # The tensor may be given another storage later, as `module.to(...)` and `set_` do.
        owner=_pinned(storage) if lasting and tensor.is_cpu and address else storage,
    )


class _Allocation:
    """Memory that was taken over from a storage, which refers to it through NumPy."""

    __array_interface__: dict[str, Any]
    storage: torch.UntypedStorage


def _pinned(storage: torch.UntypedStorage) -> object:
    """What keeps the memory that `storage` has now, even if the storage would free or move it."""
    with importing:
        import torch

    def as_bytes() -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    owner = getattr(storage, "_tensorfile_owner", lambda: None)()
    if owner is not None and owner.storage.data_ptr() == storage.data_ptr():
        return owner
    # As a side effect, this makes `resize_` raise where it would have freed the memory.
    interface = as_bytes().numpy().__array_interface__
    if not hasattr(storage, "_swap_data_ptr_") or storage.is_shared() or as_bytes().is_pinned():
        return storage
    # `share_memory_` frees it all the same. So take the allocation over, and leave the storage a
    # reference to it. Sending a tensor through a `multiprocessing` queue calls that.
    owner = _Allocation()
    owner.__array_interface__ = interface
    owner.storage = torch.from_numpy(np.asarray(owner)).untyped_storage()
    storage._swap_data_ptr_(owner.storage)  # type: ignore[attr-defined,unused-ignore]
    storage._tensorfile_owner = weakref.ref(owner)  # type: ignore[attr-defined]
    return owner


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in plain memory on the CPU: `tensor` itself if they are already."""
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    return tensor.cpu().resolve_conj().resolve_neg()


def warn_of_read_only() -> None:
    warn_once(
        "the tensor is read-only, but torch treats every tensor as writable: do not write to "
        "the result, or use .copy().torch()",
        ReadOnlyWarning,
    )


def find_from_dlpack() -> Callable[[Any], torch.Tensor]:
    with importing:
        import torch

    return torch.utils.dlpack.from_dlpack


def call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Calls one of torch's functions with torch tensors in place of ours."""

    def convert(value: Any) -> Any:
        if isinstance(value, Tensor):
            return (value.to("f32") if value.dtype.kind == "quantized" else value).torch()
        if isinstance(value, list | tuple):
            items = [convert(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    keywords = {key: convert(value) for key, value in (kwargs or {}).items()}
    return function(*convert(args), **keywords)


def moved(tensor: Tensor, device: Device) -> torch.Tensor:
    if tensor.device == "cuda":
        return tensor.torch().to(device)
    if not tensor.contiguous or tensor.byte_order != "little":
        tensor = tensor.copy()
    return to_torch_unwarned(tensor).to(device)


def converted(tensor: Tensor, dtype: DType) -> torch.Tensor:
    with importing:
        import torch

    target = getattr(torch, dtype.name, None)
    if not isinstance(target, torch.dtype):
        raise TypeError(f"torch has no dtype for {dtype}, so it cannot be made on a GPU")
    return tensor.torch().to(target, memory_format=torch.contiguous_format, copy=True)
