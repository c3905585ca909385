"""Open the tensor files you already have, without copying them, and change them safely."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from . import _hooks, _imports, _indexing, _native, tree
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
from ._pickle import register_torch_reducer
from ._store import Store, create, open
from ._warnings import CopyWarning, LossWarning, ReadOnlyWarning, ReplaceWarning, TensorfileWarning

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


# These wait for their first use, to keep the import quick. Two of the modules import torch.
_LAZY_MODULES = ("dataset", "distributed", "safetensors", "torch")
_LAZY_NAMES = {
    **dict.fromkeys(["Edit", "checksum", "edit"], "_edit"),
    **dict.fromkeys(["Diff", "Statistics", "Verification"], "_ops"),
    **dict.fromkeys(["convert", "diff", "statistics", "verify"], "_ops"),
    **dict.fromkeys(["Appender", "Dataset", "Order", "Part"], "dataset"),
}

if TYPE_CHECKING:
    from . import safetensors
    from ._edit import Edit, checksum, edit
    from ._ops import Diff, Statistics, Verification, convert, diff, statistics, verify
    from .dataset import Appender, Dataset, Order, Part
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_NAMES and name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _imports.importing:
            module = _import_module(f"{__name__}.{_LAZY_NAMES.get(name, name)}")
        globals()[name] = found = getattr(module, name) if name in _LAZY_NAMES else module
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
