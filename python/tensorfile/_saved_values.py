"""The plain values of a source, for `load_into`. It imports torch."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import _native, _values
from ._errors import BadFileError
from ._frameworks import loaded_dtype
from ._native import Tensor
from ._store import Store


class SavedValues:
    """Every branch and plain value of the tree that was saved, by its name in the target."""

    def __init__(self, store: Store, rename: Callable[[str], str | None]) -> None:
        self._store = store
        # A PyTorch file has no tree, and its plain values are its metadata.
        found = dict(store.metadata) if store.format == "torch" else {}
        # A distributed checkpoint keeps their types, and has no tree if it is flat.
        self._encoded: dict[str, Any] = {}
        self._unreadable: dict[str, str] = {}

        def add(node: Any, prefix: str) -> None:
            for key, child in children(node):
                if not isinstance(child, Tensor):
                    found[f"{prefix}{key}"] = child
                    add(child, f"{prefix}{key}.")

        if store.mode == "r":
            _, self._encoded, self._unreadable, _ = _native.checkpoint_state(store)
            found |= dict.fromkeys([*self._encoded, *self._unreadable])
            add(store.tree(), "")
        self._stored_names = {new: name for name in found if (new := rename(name))}
        self.plain = {new: found[name] for new, name in self._stored_names.items()}

    def restore(self, name: str, like: Any = None) -> Any:
        """The value to put in place of `like`. Raises `BadFileError` if it cannot be made."""
        return self._restore(self._stored_names[name], self.plain[name], like)

    def _restore(self, name: str, value: Any, like: Any) -> Any:
        if name in self._unreadable:
            raise BadFileError(f"the value of {name!r} cannot be loaded: {self._unreadable[name]}")
        if name in self._encoded:
            return _values.decode(name, self._encoded[name], self._store, _own_class(like))
        old = dict(children(like))
        if isinstance(value, dict):
            # So that a `Counter` stays one.
            new = copy.copy(like) if isinstance(like, dict) else {}
            new.clear()
            # Torch's flattening makes text of all keys, such as a scheduler's milestones.
            is_numbered = bool(old) and all(type(key) is int for key in old)
            for key, item in value.items():
                own = int(key) if is_numbered and str(key).removeprefix("-").isdecimal() else key
                new[own] = self._restore(f"{name}.{key}", item, old.get(own))
            return new
        if isinstance(value, list | tuple):
            items = [self._restore(f"{name}.{at}", it, old.get(at)) for at, it in children(value)]
            return tuple(items) if isinstance(value, tuple) or type(like) is tuple else items
        return read(value) if isinstance(value, Tensor) else value


def children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def read(tensor: Tensor) -> torch.Tensor:
    return tensor.to(loaded_dtype("torch", None, tensor.dtype)).torch()


def _own_class(value: Any) -> list[type]:
    """The class of a dataclass, a named tuple or an enum, which a file cannot make by itself."""
    is_own = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    return [type(value)] if is_own or isinstance(value, enum.Enum) else []
