"""Open the tensor files you already have, without copying them, and change them safely."""

from . import dataset, safetensors, tree
from ._edit import Edit, checksum, edit
from ._files import fromfile
from ._io import Writer, load, save, writer
from ._native import (
    DType,
    SharedTensor,
    Tensor,
    __version__,
    as_tensor,
    frombuffer,
    pack,
    repair,
    set_threads,
    threads,
    unpack,
)
from ._ops import Diff, Verification, convert, diff, verify
from ._pickle import register_torch_reducer
from ._store import Store, open
from ._warnings import CopyWarning, ReadOnlyWarning
from .dataset import *

__all__ = [
    "CopyWarning",
    "DType",
    "Diff",
    "Edit",
    "ReadOnlyWarning",
    "SharedTensor",
    "Store",
    "Tensor",
    "Verification",
    "Writer",
    "__version__",
    "as_tensor",
    "checksum",
    "convert",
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
    "set_threads",
    "threads",
    "tree",
    "unpack",
    "verify",
    "writer",
]
__all__ += dataset.__all__
