"""Remembering the types that the values of a plain dict have in a GGUF file."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar


class TypedMetadata:
    """The dicts that came from GGUF files, each with its file's typed values.

    A subclass of `dict` could carry those itself, but YAML, `marshal` and torch's safe unpickler
    take only the real thing. So a dict is known by its identity, and a copy of it by that of its
    keys, which every way of copying shares.
    """

    # Holding an object keeps its `id` from being given to another.
    _known: ClassVar[dict[int, tuple[object, object]]] = {}
    _sweep_at = 0

    @classmethod
    def remember(cls, metadata: dict[str, Any], typed: object) -> None:
        if len(cls._known) >= cls._sweep_at:
            cls._sweep()
        # Python shares shorter texts with the rest of the program.
        keys = [key for key in metadata if len(key) > 1]
        cls._known.update({id(each): (each, typed) for each in (metadata, *keys)})

    @classmethod
    def types_of(cls, metadata: Mapping[str, Any]) -> object | None:
        entries = (cls._known.get(id(each)) for each in (metadata, *metadata))
        return next((entry[1] for entry in entries if entry), None)

    @classmethod
    def _sweep(cls) -> None:
        """Forgets what nothing else refers to, since neither a dict nor a text has weak references.

        A dict comes before its keys, so it has let go of them when their turn comes.
        """
        unused = _references((object(), None))
        for identity in list(cls._known):
            if _references(cls._known.get(identity, (None, None))) <= unused:
                cls._known.pop(identity, None)
        cls._sweep_at = 2 * len(cls._known)


def _references(entry: tuple[object, object]) -> int:
    return sys.getrefcount(entry[0])
