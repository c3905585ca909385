"""The package's warnings. Each message is given once in a process."""

import os
import sys
import warnings
from types import FrameType


class ReadOnlyWarning(UserWarning):
    """A torch tensor lies over memory that must not be written, which torch cannot enforce."""


class CopyWarning(UserWarning):
    """A tensor had to be copied where it would ordinarily be shared."""


_PACKAGE = os.path.dirname(__file__) + os.sep
_given: set[str] = set()


def warn_once(message: str, category: type[Warning]) -> None:
    if message in _given:
        return
    _given.add(message)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
