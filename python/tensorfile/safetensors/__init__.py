"""The interface of the `safetensors` package, so that switching is a change of one import.

`safe_open` and the low-level functions are here, and `load`, `load_file`, `save` and `save_file`
are in `.numpy` and `.torch`.
"""

from ._common import _safe_open_handle as _safe_open_handle
from ._common import safe_open
from ._errors import SafetensorError
from ._raw import TensorSpec, deserialize, serialize, serialize_file

# The release of `safetensors` whose interface this is. Programs compare it to find features.
__version__ = "0.8.0"

__all__ = [
    "SafetensorError",
    "TensorSpec",
    "deserialize",
    "safe_open",
    "serialize",
    "serialize_file",
]
