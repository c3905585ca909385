"""The package's exceptions. Each is a `ValueError`, and a bad argument is a plain one."""


class BadFileError(ValueError):
    """The fault is in the bytes that were read, and not in the call."""


class UnknownFormatError(BadFileError):
    """The bytes are in no format that this package reads."""


class DamagedError(BadFileError):
    """The bytes break the rules of their format, or do not match their checksum."""


class TruncatedError(DamagedError):
    """The bytes end before their header says they do, as after an interrupted download."""


class LimitError(ValueError):
    """One of the limits on what a file may cost was passed."""


class MismatchError(ValueError, RuntimeError):
    """A file's tensors do not fit a module's. It is a `RuntimeError` too, as torch's is."""


class NoInterfaceError(RuntimeError, AttributeError):
    """The array interface cannot name a dtype. As an `AttributeError`, it sends NumPy on to
    `__array__`, which can."""


for _class in (
    BadFileError,
    UnknownFormatError,
    DamagedError,
    TruncatedError,
    LimitError,
    MismatchError,
):
    _class.__module__ = "tensorfile"
