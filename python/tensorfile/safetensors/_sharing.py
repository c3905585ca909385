"""Which tensors of a state dict share memory, and which of them `save_model` leaves out.

The functions with a leading underscore have the names and results of those in `safetensors.torch`,
because conversion scripts import them from there.
"""

from collections.abc import Collection, Mapping

import torch

State = Mapping[str, torch.Tensor]


def storage_ptr(tensor: torch.Tensor) -> int:
    """The address of the storage that a tensor is a view of, or 0 if it has no memory."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse tensors and wrapper subclasses.
        return 0


def storage_size(tensor: torch.Tensor) -> int:
    """The bytes in the storage that a tensor is a view of."""
    return tensor.untyped_storage().nbytes()


def _end_ptr(tensor: torch.Tensor) -> int:
    """The address just past a tensor's last element."""
    last = sum((length - 1) * tensor.stride(axis) for axis, length in enumerate(tensor.shape))
    return tensor.data_ptr() + ((last + 1) * tensor.element_size() if tensor.numel() else 0)


def _is_complete(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds every byte of its storage."""
    span = _end_ptr(tensor) - tensor.data_ptr()
    return span == tensor.nbytes == storage_size(tensor)


def _find_shared_tensors(state_dict: State) -> list[set[str]]:
    """The names of the tensors that have memory, grouped where they overlap in one storage."""
    storages: dict[object, list[tuple[int, int, str]]] = {}
    for name, tensor in state_dict.items():
        if storage_ptr(tensor) and storage_size(tensor):
            storage = tensor.device, storage_ptr(tensor), storage_size(tensor)
            storages.setdefault(storage, []).append((tensor.data_ptr(), _end_ptr(tensor), name))
    groups: list[set[str]] = []
    for spans in storages.values():
        group_end = 0
        for start, end, name in sorted(spans):
            if start >= group_end:
                groups.append(set())
            groups[-1].add(name)
            group_end = max(group_end, end)
    return groups


def _remove_duplicate_names(
    state_dict: State,
    *,
    preferred_names: Collection[str] | None = None,
    discard_names: Collection[str] | None = None,
) -> dict[str, list[str]]:
    """For each group of overlapping tensors, the name to keep and those that it makes redundant."""
    preferred, discarded = set(preferred_names or ()), set(discard_names or ())
    redundant = {}
    for group in _find_shared_tensors(state_dict):
        complete = {name for name in group if _is_complete(state_dict[name])}
        if not complete:
            raise RuntimeError(f"none of {sorted(group)} covers the whole of its storage")
        kept = min(complete & preferred or complete - discarded or complete)
        if len(group) > 1:
            redundant[kept] = sorted(group - {kept})
    return redundant


def redundant_names(state: State, preferred: Collection[str] = ()) -> dict[str, str]:
    """Maps each name that need not be stored to the one that holds its values.

    Views of a storage that no tensor covers are all kept, apart from exact repeats.
    """
    first_names: dict[object, str] = {}
    repeats = {}
    for name in sorted(state, key=lambda name: (name not in preferred, name)):
        if storage_ptr(tensor := state[name]) and tensor.numel():
            view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if (first := first_names.setdefault(view, name)) != name:
                repeats[name] = first

    covered: dict[str, str] = {}
    for names in _find_shared_tensors({name: state[name] for name in first_names.values()}):
        group = {name: state[name] for name in names}
        if any(map(_is_complete, group.values())):
            for kept, others in _remove_duplicate_names(group, preferred_names=preferred).items():
                covered |= dict.fromkeys(others, kept)
    return covered | {name: covered.get(first, first) for name, first in repeats.items()}
