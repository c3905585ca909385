"""Open the tensor files you already have, without copying them, and change them safely."""

from . import dataset
from ._files import fromfile
from ._native import (
    DType,
    Tensor,
    __version__,
    as_tensor,
    frombuffer,
    set_threads,
    threads,
)
from ._pickle import register_torch_reducer
from ._store import Store, open
from ._warnings import CopyWarning, ReadOnlyWarning
from .dataset import *  # noqa: F403

__all__ = [
    "CopyWarning",
    "DType",
    "ReadOnlyWarning",
    "Store",
    "Tensor",
    "__version__",
    "as_tensor",
    "frombuffer",
    "fromfile",
    "open",
    "register_torch_reducer",
    "set_threads",
    "threads",
]
__all__ += dataset.__all__
