"""Everything that needs PyTorch, which is imported only when it is asked for or met."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._imports import importing
from ._native import DType, Tensor, torch_capsule
from ._types import Description, Device
from ._warnings import ReadOnlyWarning, warn_once

if TYPE_CHECKING:
    import torch


def describe(tensor: torch.Tensor) -> Description:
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
    return Description(
        address,
        tensor.dtype,
        tuple(tensor.shape),
        tuple(stride * tensor.element_size() for stride in tensor.stride()),
        writable=True,
        cuda_index=tensor.device.index if tensor.is_cuda else None,
        # The tensor may be given other memory later, as `module.to(...)` does.
        owner=tensor.untyped_storage(),
    )


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in plain memory on the CPU: `tensor` itself if they are already."""
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values")
    return tensor.cpu().resolve_conj().resolve_neg()


def to_torch(tensor: Tensor, requires_grad: bool = False) -> torch.Tensor:
    result, is_read_only = _share(tensor)
    if is_read_only:
        warn_once(
            "the tensor is read-only, but torch treats every tensor as writable: do not write to "
            "the result, or use .copy().torch()",
            ReadOnlyWarning,
        )
    return result.requires_grad_() if requires_grad else result


def to_torch_unwarned(tensor: Tensor) -> torch.Tensor:
    """For callers that only read the result, or that give a warning of their own."""
    return _share(tensor)[0]


def _share(tensor: Tensor) -> tuple[torch.Tensor, bool]:
    with importing:
        import torch

    capsule, is_read_only = torch_capsule(tensor)
    return torch.from_dlpack(capsule), is_read_only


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
