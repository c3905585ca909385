"""The arguments that rename many tensors, which `convert`, `edit` and `diff` share."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

Prefixes: TypeAlias = str | Iterable[str] | None
Replacements: TypeAlias = tuple[str, str] | Iterable[tuple[str, str]] | Mapping[str, str] | None


class Renaming(NamedTuple):
    strip_prefix: list[str]
    rename_regex: list[tuple[str, str]]


def renaming(strip_prefix: Prefixes, rename_regex: Replacements) -> Renaming:
    prefixes = [strip_prefix] if isinstance(strip_prefix, str) else list(strip_prefix or ())
    given = rename_regex.items() if isinstance(rename_regex, Mapping) else rename_regex
    pairs: list[Any] = [given] if isinstance(given, str) else list(given or ())
    if pairs and isinstance(pairs[0], str):
        pairs = [pairs]
    if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
        raise TypeError(f"rename_regex takes (pattern, replacement) pairs, not {rename_regex!r}")
    return Renaming(prefixes, [(pattern, replacement) for pattern, replacement in pairs])
