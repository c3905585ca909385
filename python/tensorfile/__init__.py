"""Open the tensor files you already have, without copying them, and change them safely."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from . import _hooks, _indexing, _native, safetensors, tree
from ._edit import Edit, checksum, edit
from ._errors import (
    BadFileError,
    DamagedError,
    LimitError,
    MismatchError,
    TruncatedError,
    UnknownFormatError,
)
from ._files import fromfile
from ._io import Writer, load, save, save_async, writer
from ._native import (
    DType,
    SharedTensor,
    Tensor,
    WholeRows,
    __version__,
    as_tensor,
    frombuffer,
    pack,
    repair,
    set_threads,
    threads,
    unpack,
)
from ._ops import Diff, Statistics, Verification, convert, diff, statistics, verify
from ._pickle import register_torch_reducer
from ._store import Store, create, open
from ._warnings import CopyWarning, LossWarning, ReadOnlyWarning, ReplaceWarning, TensorfileWarning
from .dataset import Appender, Dataset, Order, Part

_native.set_hooks(_hooks.Hooks())
_indexing.add_in_place_operators()

__all__ = [
    "Appender",
    "BadFileError",
    "CopyWarning",
    "DType",
    "DamagedError",
    "Dataset",
    "Diff",
    "Edit",
    "LimitError",
    "LossWarning",
    "MismatchError",
    "Order",
    "Part",
    "ReadOnlyWarning",
    "ReplaceWarning",
    "SharedTensor",
    "Statistics",
    "Store",
    "Tensor",
    "TensorfileWarning",
    "TruncatedError",
    "UnknownFormatError",
    "Verification",
    "WholeRows",
    "Writer",
    "__version__",
    "as_tensor",
    "checksum",
    "convert",
    "create",
    "diff",
    "edit",
    "frombuffer",
    "fromfile",
    "load",
    "open",
    "pack",
    "register_torch_reducer",
    "repair",
    "safetensors",
    "save",
    "save_async",
    "set_threads",
    "statistics",
    "threads",
    "tree",
    "unpack",
    "verify",
    "writer",
]


def __getattr__(name: str) -> _ModuleType:
    """These modules import torch, so they wait for their first use."""
    if name not in ("distributed", "torch"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _import_module(f"{__name__}.{name}")
