"""A distributed checkpoint's plain values as trees that keep their types.

What a saved tree has no node for becomes `{"$type": name, "value": parts}`. Decoding makes only the
types that are listed here or by the caller, so a file cannot have code run or a module imported.
"""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import random
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from . import _dtypes, _native
from ._errors import BadFileError
from ._store import Store
from ._types import Tree
from ._warnings import LossWarning, warn
from .tree import _simplify

TYPE, VALUE = "$type", "value"

# The library allows a tree 100 levels, and the manifest takes some.
_DEEPEST = 90
_BASES: tuple[type[Any], ...] = (tuple, list, dict, int, float, str, bytes)
_TORCH_DTYPES = {str(it): it for it in vars(torch).values() if type(it) is torch.dtype}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}


class Opaque(NamedTuple):
    """What a planner has serialized in a way of its own."""

    data: bytes


class _Codec(NamedTuple):
    name: str
    parts: Callable[[Any], Any]
    make: Callable[[Any], Any]


def _array_parts(value: Any) -> list[Any]:
    array = np.asarray(value)
    name, _, descr = _dtypes.describe(array.dtype)
    little = np.asarray(array, array.dtype.newbyteorder("<"))
    return [name, descr, array.itemsize, little.tobytes(), *array.shape]


def _make_array(parts: list[Any]) -> Any:
    name, descr, itemsize, data, *shape = parts
    dtype = _dtypes.to_numpy(None if descr else _native.DType(name).name, itemsize, descr)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype).reshape(shape)


def _tensor_parts(tensor: torch.Tensor) -> list[Any]:
    ours = _native.on_host(tensor.detach())
    return [ours.dtype.name, bytes(_native.bytes_of(ours)[0]), *ours.shape]


def _make_tensor(parts: list[Any]) -> torch.Tensor:
    dtype, data, *shape = parts
    # `frombuffer` refuses an empty buffer.
    elements = _native.as_tensor(np.frombuffer(data, np.uint8)).view(dtype)
    return elements.reshape(shape).copy().torch()


def _make_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _dict_parts(mapping: dict[Any, Any]) -> list[Any]:
    return [part for entry in mapping.items() for part in entry]


def _make_dict(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _make_defaultdict(parts: list[Any]) -> Any:
    factory, *entries = parts
    return collections.defaultdict(factory and _FACTORIES[factory], _make_dict(entries))


def _defaultdict_parts(mapping: collections.defaultdict[Any, Any]) -> list[Any]:
    factory = mapping.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise TypeError(f"a defaultdict of {factory!r} cannot be stored without its code")
    return [getattr(factory, "__name__", None), *_dict_parts(mapping)]


_CODECS: dict[type, _Codec] = {
    int: _Codec("int", hex, lambda text: int(text, 16)),
    complex: _Codec("complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    str: _Codec(
        "str",
        lambda text: text.encode(errors="surrogatepass"),
        lambda data: data.decode(errors="surrogatepass"),
    ),
    bytearray: _Codec("bytearray", bytes, lambda data: bytearray(memoryview(data))),
    dict: _Codec("dict", _dict_parts, _make_dict),
    set: _Codec("set", list, set),
    frozenset: _Codec("frozenset", list, frozenset),
    range: _Codec("range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    slice: _Codec("slice", lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)),
    collections.Counter: _Codec("Counter", dict, collections.Counter),
    collections.OrderedDict: _Codec(
        "OrderedDict", dict, lambda entries: collections.OrderedDict(entries.items())
    ),
    collections.defaultdict: _Codec("defaultdict", _defaultdict_parts, _make_defaultdict),
    collections.deque: _Codec(
        "deque",
        lambda items: [items.maxlen, *items],
        lambda parts: collections.deque(parts[1:], parts[0]),
    ),
    argparse.Namespace: _Codec("Namespace", vars, lambda fields: argparse.Namespace(**fields)),
    types.SimpleNamespace: _Codec(
        "SimpleNamespace", vars, lambda fields: types.SimpleNamespace(**fields)
    ),
    type(pathlib.Path()): _Codec("Path", str, pathlib.Path),
    pathlib.PurePosixPath: _Codec("PurePosixPath", str, pathlib.PurePosixPath),
    pathlib.PureWindowsPath: _Codec("PureWindowsPath", str, pathlib.PureWindowsPath),
    datetime.date: _Codec("date", str, datetime.date.fromisoformat),
    datetime.datetime: _Codec("datetime", str, datetime.datetime.fromisoformat),
    datetime.timedelta: _Codec(
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    decimal.Decimal: _Codec("Decimal", str, decimal.Decimal),
    fractions.Fraction: _Codec(
        "Fraction",
        lambda number: [number.numerator, number.denominator],
        lambda parts: fractions.Fraction(parts[0], parts[1] or 0),
    ),
    random.Random: _Codec("Random", random.Random.getstate, _make_generator),
    io.BytesIO: _Codec("BytesIO", io.BytesIO.getvalue, io.BytesIO),
    Opaque: _Codec("opaque", lambda opaque: opaque.data, Opaque),
    np.ndarray: _Codec("numpy.ndarray", _array_parts, _make_array),
    np.generic: _Codec("numpy.generic", _array_parts, lambda parts: _make_array(parts)[()]),
    np.dtype: _Codec(
        "numpy.dtype",
        lambda dtype: _array_parts(np.empty(0, dtype)),
        lambda parts: _make_array(parts).dtype,
    ),
    torch.Tensor: _Codec("torch.Tensor", _tensor_parts, _make_tensor),
    torch.Size: _Codec("torch.Size", list, torch.Size),
    torch.device: _Codec("torch.device", str, torch.device),
    torch.dtype: _Codec("torch.dtype", str, _TORCH_DTYPES.__getitem__),
}
_NUMBERS: list[type[np.generic]] = [np.bool_, np.float16, np.float32, np.float64]
_NUMBERS += [np.dtype(f"{kind}{size}").type for kind in "iu" for size in (1, 2, 4, 8)]
_CODECS |= {kind: _Codec(f"numpy.{np.dtype(kind).name}", kind.item, kind) for kind in _NUMBERS}

# The last two come only from torch's native layout.
_MAKERS: dict[str, Callable[[Any], Any]] = {codec.name: codec.make for codec in _CODECS.values()}
_MAKERS |= {"decimal int": int, "numpy.dtype name": np.dtype}


def encode(value: Any, depth: int = 0) -> Tree:
    """Raises `TypeError` for what only code could make again, such as a function."""
    if depth > _DEEPEST:
        raise TypeError(f"it has over {_DEEPEST} levels; does it contain itself?")
    kind = type(value)
    # A store's own tensor is only ever in a value that is on its way to `decode`.
    if _is_leaf(value) or kind is _native.Tensor:
        return value
    if kind in (list, tuple):
        return kind(encode(item, depth + 1) for item in value)
    if kind is dict and TYPE not in value and all(map(_is_leaf, value)):
        return {key: encode(item, depth + 1) for key, item in value.items()}
    families = (it for it in (np.generic, np.dtype, torch.Tensor) if isinstance(value, it))
    if codec := _CODECS.get(kind) or _CODECS.get(next(families, kind)):
        return {TYPE: codec.name, VALUE: encode(codec.parts(value), depth + 1)}
    return {TYPE: "object", "class": kind.__qualname__, VALUE: encode(_plain(value), depth + 1)}


def _is_leaf(value: Any) -> bool:
    if type(value) is int:
        return -(1 << 127) <= value < 1 << 127
    if type(value) is str:
        return value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value)
    return value is None or type(value) in (bool, float, bytes)


def _plain(value: Any) -> Any:
    """What an object of the user's own class holds."""
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for base in _BASES:
        if isinstance(value, base):
            return str.__str__(value) if base is str else base(value)
    plain = _simplify(value)
    if plain is value:
        raise TypeError(f"a {type(value).__name__} cannot be stored without its code")
    return plain


def decode(name: str, tree: Tree, store: Store, classes: Iterable[type] = ()) -> Any:
    """Undoes `encode`, for the value called `name` in `store`.

    An object whose class is not among `classes` is given as its plain value, with a warning.
    """
    decoder = _Decoder(name, store, {kind.__qualname__: kind for kind in classes}, set())
    try:
        value = decoder.decode(tree)
    except (
        TypeError,
        ValueError,
        LookupError,
        ArithmeticError,
        AttributeError,
        RuntimeError,
    ) as why:
        raise BadFileError(f"the value of {name!r} cannot be loaded: {why!r}") from why
    if decoder.lost:
        warn(
            f"{name!r} is loaded with plain values in place of {', '.join(sorted(decoder.lost))}; "
            "to get the classes back, give them to the Reader as `classes`",
            LossWarning,
        )
    return value


class _Decoder(NamedTuple):
    name: str
    store: Store
    classes: dict[str, type]
    lost: set[str]

    def decode(self, node: Tree) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(map(self.decode, node))
        if isinstance(node, _native.Tensor):
            return node.copy().torch()
        if not isinstance(node, dict):
            return node
        if TYPE not in node:
            return {key: self.decode(item) for key, item in node.items()}
        kind, value = node[TYPE], self.decode(node[VALUE])
        # Nothing iterates over a part either: a range in its place could fill the memory.
        if type(value) not in (bool, *_BASES) and kind != "object":
            raise TypeError(f"a {kind} is not made of a {type(value).__name__}")
        if kind in ("stored tensor", "stored array"):
            stored = self.store[self.name + value].copy()
            return stored.torch() if kind == "stored tensor" else stored.numpy()
        if kind not in ("object", "call"):
            return _MAKERS[kind](value)
        if own := self.classes.get(node["class"]):
            return own(*value) if kind == "call" else _instance(own, value)
        if kind == "call":
            raise TypeError(f"it needs the class {node['class']}; give the Reader `classes`")
        self.lost.add(str(node["class"]))
        return value


def _instance(kind: Any, value: Any) -> Any:
    """Undoes `_plain`."""
    if issubclass(kind, (enum.Enum, Mapping, *_BASES)):
        return getattr(kind, "_make", kind)(value)
    # As unpickling would, this leaves `__init__` out, and can fill a frozen class.
    made = object.__new__(kind)
    for field, item in value.items():
        object.__setattr__(made, field, item)
    return made
