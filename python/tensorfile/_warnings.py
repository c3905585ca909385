"""The package's warnings."""

import os
import sys
import warnings
from types import FrameType


class TensorfileWarning(UserWarning):
    """The base of every warning that this package gives."""


class LossWarning(TensorfileWarning):
    """Something was left out or changed, such as metadata that the target format cannot hold."""


class ReplaceWarning(TensorfileWarning):
    """A conversion or an edit replaced another model, or a save shadowed one."""


class ReadOnlyWarning(TensorfileWarning):
    """A torch tensor lies over memory that must not be written, which torch cannot enforce."""


class CopyWarning(TensorfileWarning):
    """A tensor had to be copied where it would ordinarily be shared."""


_PACKAGE = os.path.dirname(__file__) + os.sep
_BY_TARGET = {"tensorfile::loss": LossWarning, "tensorfile::replace": ReplaceWarning}
_given: set[str] = set()


def warn_once(message: str, category: type[Warning]) -> None:
    if message not in _given:
        _given.add(message)
        warn(message, category)


def category_of(target: str) -> type[Warning]:
    """The class for a warning that the library logs with this target."""
    return _BY_TARGET.get(target, TensorfileWarning)


def warn_for_library(target: str, message: str) -> None:
    warn(message, category_of(target))


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the line that called into the package."""
    warnings.warn(message, category, stacklevel=user_frame()[1])


def user_frame() -> tuple[FrameType, int]:
    """The frame that called into the package, and its `stacklevel` for this function's caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return frame, level


def note_commit(error: BaseException) -> None:
    """Marks an exception that was raised too late to stop a commit."""
    note = "the commit happened before this was raised"
    error.add_note(f"tensorfile: {note}")
    # The argument of `SystemExit` is its status.
    if not isinstance(error, SystemExit) and [type(each) for each in error.args] in ([], [str]):
        error.args = ("; ".join([*error.args, note]),)
