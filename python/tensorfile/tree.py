"""Functions over trees: mappings of any type, lists and tuples, nested, around leaves of any type.

None is a leaf. So is a branch for which `is_leaf`, where it is given, returns true.
"""

import collections
import enum
import os
import struct
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ._imports import is_instance
from ._native import DType, SharedTensor, Store, bytes_of, on_host
from ._types import Tree

__all__ = ["equal", "flatten", "leaves", "map", "unflatten"]

_IsLeaf: TypeAlias = Callable[[Any], object] | None
_Path: TypeAlias = tuple[Any, ...]


def map(function: Callable[..., Any], tree: Tree, *others: Tree, is_leaf: _IsLeaf = None) -> Tree:
    """A tree like `tree`, whose leaves are `function` of its own and those of `others`.

    Branches keep their types, but a mapping that cannot be made from a dict becomes a dict. If the
    trees differ in structure, a `ValueError` says where.
    """
    return _map(function, (tree, *others), is_leaf, ())


def leaves(tree: Tree, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves, depth first, with each mapping in its own order."""
    keys = _keys(tree, is_leaf)
    if keys is None:
        return [tree]
    return [leaf for key in keys for leaf in leaves(tree[key], is_leaf)]


def flatten(tree: Tree, is_leaf: _IsLeaf = None) -> tuple[list[Any], Tree]:
    """The leaves, and the structure: the same tree with None for each of them."""
    found: list[Any] = []
    return found, map(found.append, tree, is_leaf=is_leaf)


def unflatten(leaves: Iterable[Any], structure: Tree) -> Tree:
    """Undoes `flatten`."""
    given, wanted = list(leaves), len(flatten(structure)[0])
    if len(given) != wanted:
        raise ValueError(f"the structure has {wanted} leaves, but {len(given)} were given")
    remaining = iter(given)
    return map(lambda _: next(remaining), structure)


def equal(a: Tree, b: Tree, is_leaf: _IsLeaf = None) -> bool:
    """Whether two trees have the same structure and the same leaves.

    Arrays of any library are equal when their dtypes, shapes and bits are, and floats when their
    bits are. Neither the type of a mapping nor the order of its keys counts.
    """
    keys, other_keys = _keys(a, is_leaf), _keys(b, is_leaf)
    if keys is None or other_keys is None:
        return keys is other_keys and _equal_leaves(a, b)
    if _mismatch(a, b) is not None:
        return False
    return all(equal(a[key], b[key], is_leaf) for key in keys)


def _is_mapping(node: Any) -> bool:
    return isinstance(node, Mapping) or (
        hasattr(node, "keys") and hasattr(node, "get") and hasattr(node, "__getitem__")
    )


def _keys(node: Any, is_leaf: _IsLeaf) -> list[Any] | range | None:
    """None for a leaf."""
    if is_leaf is not None and is_leaf(node):
        return None
    if isinstance(node, list | tuple):
        return range(len(node))
    return list(node.keys()) if _is_mapping(node) else None


def _describe(node: Any) -> str:
    if isinstance(node, list | tuple):
        return f"a {'list' if isinstance(node, list) else 'tuple'} of {len(node)}"
    return "a mapping" if _is_mapping(node) else "a leaf"


def _mismatch(a: Any, b: Any) -> str | None:
    if _describe(a) != _describe(b):
        return f"one has {_describe(a)} and another {_describe(b)}"
    if _is_mapping(a) and (odd := set(a.keys()) ^ set(b.keys())):
        return f"only one has the key {min(odd, key=repr)!r}"
    return None


def _map(function: Callable[..., Any], nodes: _Path, is_leaf: _IsLeaf, path: _Path) -> Tree:
    first, *others = nodes
    keys = _keys(first, is_leaf)
    for other in others:
        both_leaves = keys is None and _keys(other, is_leaf) is None
        if not both_leaves and (why := _mismatch(first, other)):
            where = "".join(f"[{step!r}]" for step in path)
            raise ValueError(f"the trees differ at tree{where}: {why}")
    if keys is None:
        return function(*nodes)
    children = [
        _map(function, tuple(node[key] for node in nodes), is_leaf, (*path, key)) for key in keys
    ]
    return _rebuild(first, keys, children)


def _rebuild(model: Any, keys: Iterable[Any], children: list[Any]) -> Tree:
    kind = type(model)
    if isinstance(model, list | tuple):
        if hasattr(kind, "_make"):
            return kind._make(children)
        # It holds only integers.
        return tuple(children) if kind.__module__ == "torch" else kind(children)
    entries = dict(zip(keys, children, strict=True))
    if isinstance(model, collections.defaultdict):
        return kind(model.default_factory, entries)
    if kind is dict or isinstance(model, Store):
        return entries
    try:
        return kind(entries)
    except TypeError:
        return entries  # A mapping over something else, such as NumPy's over an npz file.


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _equal_leaves(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return struct.pack("d", a) == struct.pack("d", b)
    if not (_is_array(a) or _is_array(b)):
        return bool(a == b)
    if not (_is_array(a) and _is_array(b)):
        return False
    a, b = on_host(a), on_host(b)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return memoryview(bytes_of(a)[0]) == memoryview(bytes_of(b)[0])


def _simplify(node: Any) -> Any:
    """For saving and packing: `node` as a type that the native module knows, or else itself."""
    if _is_mapping(node):
        return dict(node)
    if is_instance(node, "portal", "SharedArray"):
        return SharedTensor.attach(node.name, node.array.dtype, node.array.shape)
    if isinstance(node, range | collections.deque):
        return list(node)
    if isinstance(node, np.dtype | DType) or _is_torch_constant(node):
        return str(node)
    if isinstance(node, type):
        return node.__name__ if issubclass(node, np.generic) else node
    plain = _plain_value(node)
    return node if plain is node or _converts_to_array(node) else plain


def _is_torch_constant(node: Any) -> bool:
    kind = type(node)
    names = "dtype", "device", "layout", "memory_format"
    return kind.__module__ == "torch" and kind.__name__ in names


def _plain_value(node: Any) -> Any:
    if isinstance(node, os.PathLike):
        return os.fspath(node)
    if isinstance(node, enum.Enum):
        return node.value
    if hasattr(node, "__dataclass_fields__"):
        import dataclasses  # It made the class, so this loads nothing.

        names = [field.name for field in dataclasses.fields(node)]
        fields = {name: getattr(node, name) for name in names if hasattr(node, name)}
    elif isinstance(node, types.SimpleNamespace) or is_instance(node, "argparse", "Namespace"):
        fields = vars(node)
    else:
        return node
    # A set elsewhere is refused, but the fields of another library's class are not the user's choice.
    return {
        name: _sorted(it) if isinstance(it, set | frozenset) else it for name, it in fields.items()
    }


def _sorted(items: Iterable[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _converts_to_array(node: Any) -> bool:
    """Whether `node` is stored as a tensor, though it is a dataclass or the like."""
    kind = type(node)
    protocols = "__array_interface__", "__cuda_array_interface__", "__dlpack__"
    if any(hasattr(node, name) for name in protocols):
        return True
    if not any(hasattr(kind, name) for name in ("__array__", "__getitem__")):
        return False
    try:
        return not np.asarray(node).dtype.hasobject
    except (TypeError, ValueError, LookupError, RuntimeError):
        return False
