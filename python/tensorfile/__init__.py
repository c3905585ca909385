"""Open the tensor files you already have, without copying them, and change them safely."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from . import _hooks, _imports, _indexing, _native, tree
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


# These wait for their first use, to keep the import quick.
_LAZY_MODULES = ("dataset", "safetensors")
_TORCH_MODULES = ("distributed", "torch")
_DATASET_NAMES = ("Appender", "Dataset", "Order", "Part")

_imports.import_before_forks([f"{__name__}.{name}" for name in _LAZY_MODULES])

if TYPE_CHECKING:
    from . import safetensors
    from .dataset import Appender, Dataset, Order, Part
else:

    def __getattr__(name: str) -> object:
        if name in _DATASET_NAMES:
            globals()[name] = found = getattr(__getattr__("dataset"), name)
            return found
        if name not in _LAZY_MODULES + _TORCH_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return _import_module(f"{__name__}.{name}")
        except ModuleNotFoundError as error:
            raise AttributeError(f"{__name__}.{name} cannot be imported: {error}") from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_LAZY_MODULES})
