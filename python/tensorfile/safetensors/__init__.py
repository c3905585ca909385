"""The interface of the `safetensors` package, so that switching is a change of one import.

`safe_open` is here, and `load`, `load_file`, `save` and `save_file` are in `.numpy` and `.torch`.
"""

from ._common import SafetensorError, safe_open

__all__ = ["SafetensorError", "safe_open"]
