"""Tensors and datasets on Ray.

Importing this module makes the torch tensors that this process puts into Ray's object store leave
it with no copy. It also has a source and a sink for Ray Data, which need `ray[data]`.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

from ._pickle import register_torch_reducer

if TYPE_CHECKING:
    from ._ray_data import DatasetSink, DatasetSource

__all__ = ["DatasetSink", "DatasetSource", "register"]


def register() -> None:
    """Registers the reducer of torch tensors in this process, if PyTorch is installed.

    Importing this module calls it. Only a process that sends tensors needs it, so a task or an
    actor that returns them imports the module inside its body.
    """
    if importlib.util.find_spec("torch"):
        register_torch_reducer()


# The two classes live elsewhere, so that the reducer needs no Ray Data, and their tasks no PyTorch.
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import _ray_data

    return getattr(_ray_data, name)


register()
