"""Metadata that remembers the types that its values have in a GGUF file."""

from copy import deepcopy
from typing import Any, Self


class TypedMetadata(dict[str, Any]):
    """A dict of plain values. Saved to a GGUF file, each key gets back its type.

    Copies and `|` keep the types. It is pickled as a plain dict.
    """

    def __init__(self, values: Any = (), typed: object = None) -> None:
        super().__init__(values)
        # The file's own values, which the extension compares ours with.
        self._typed = typed

    def copy(self) -> Self:
        return type(self)(self, self._typed)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(deepcopy(dict(self), memo), self._typed)

    def __or__(self, other: Any) -> Self:  # type: ignore[override]
        return type(self)(dict(self) | other, self._typed)

    def __ror__(self, other: Any) -> Self:  # type: ignore[override]
        return type(self)(other | dict(self), self._typed)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
