"""Noticing that a copy taken from an edit was changed, but never given back to it."""

import weakref
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from ._native import Tensor, frombuffer, on_host
from ._warnings import LossWarning, warn


@dataclass(eq=False)
class _Copy:
    name: str
    memory: memoryview
    address: int
    crc32: int


class Copies:
    """The copies that an edit has handed out. It keeps their memory no longer than the user does."""

    def __init__(self) -> None:
        self._in_use: set[_Copy] = set()
        self._changed: set[str] = set()

    def watch(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor over the same memory, to hand out."""
        if not tensor.nbytes:
            return tensor
        memory = memoryview(tensor.reshape(-1).view("u8"))
        copy = _Copy(name, memory, _address(tensor), zlib.crc32(memory))
        self._in_use.add(copy)
        # Whatever is made from the result keeps this second view alive.
        lent = memory[:]
        weakref.finalize(lent, self._check, copy).atexit = False
        return frombuffer(lent, tensor.dtype).reshape(tensor.shape)

    def given(self, array: object) -> None:
        """Notes that the edit will write `array`, which may be a copy or a part of one."""
        if self._in_use:
            address = _address(on_host(array))
            self._in_use -= {c for c in self._listed() if 0 <= address - c.address < len(c.memory)}

    def forget(self, name: str) -> None:
        """Notes that a tensor was replaced or removed."""
        self._in_use -= {copy for copy in self._listed() if copy.name == name}
        self._changed.discard(name)

    def rename(self, new_names: Mapping[str, str]) -> None:
        self._changed = {new_names.get(name, name) for name in self._changed}
        for copy in self._listed():
            copy.name = new_names.get(copy.name, copy.name)

    def warn_of_lost_changes(self) -> None:
        for copy in self._listed():
            self._check(copy)
        for name in sorted(self._changed):
            message = (
                f"a copy of {name!r} was changed but never assigned, so the change is not "
                f"committed; assign the copy to edit[{name!r}], or use edit.overwrite"
            )
            warn(message, LossWarning)

    def clear(self) -> None:
        self._in_use.clear()
        self._changed.clear()

    def _listed(self) -> list[_Copy]:
        """A finalizer may change the set at any allocation."""
        return list(self._in_use)

    def _check(self, copy: _Copy) -> None:
        if copy in self._in_use and zlib.crc32(copy.memory) != copy.crc32:
            self._changed.add(copy.name)
        self._in_use.discard(copy)


def _address(tensor: Tensor) -> int:
    # The array interface has no type strings for most of our dtypes.
    size = tensor.dtype.itemsize
    address: int = tensor.view(f"opaque{size}" if size else "u8").__array_interface__["data"][0]
    return address
