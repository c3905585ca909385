"""Errors that an `except` clause written for the `safetensors` package catches."""

import contextlib
import errno
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, Self


class SafetensorError(Exception):
    """A file is not valid, has no such tensor, or is closed."""

    def __new__(cls, *arguments: object) -> Self:
        classes = _with_stock_error((cls,)) if cls is SafetensorError else (cls,)
        chosen: Any = _subclass(classes) if len(classes) > 1 else cls
        error: Self = super().__new__(chosen, *arguments)
        return error


class _FileNotFound(FileNotFoundError):
    """Has the message of that library, and the attributes of any `OSError`."""

    def __str__(self) -> str:
        return f"{os.strerror(errno.ENOENT)}: {self.filename}"


@contextlib.contextmanager
def as_file_not_found() -> Iterator[None]:
    """That library reports every file that it cannot open as missing."""
    try:
        with also_as(FileNotFoundError, PermissionError, NotADirectoryError):
            yield
    except FileNotFoundError as error:
        if error.errno != errno.ENOENT or not error.filename or os.path.exists(error.filename):
            raise
        raise _FileNotFound(error.errno, error.strerror, error.filename) from None


def _with_stock_error(classes: tuple[type, ...]) -> tuple[type, ...]:
    """A program that switches one import may still take its error class from `safetensors`."""
    stock = getattr(sys.modules.get("safetensors"), "SafetensorError", SafetensorError)
    return (*classes, stock) if SafetensorError in classes and stock not in classes else classes


@contextlib.contextmanager
def as_safetensor_error() -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError) as error:
        raise SafetensorError(*error.args) from error


@contextlib.contextmanager
def also_as(stock: type[Exception], *caught: type[Exception]) -> Iterator[None]:
    """Makes the `caught` errors instances of `stock` too."""
    try:
        yield
    except caught as error:
        if isinstance(error, stock):
            raise
        # The `args` of an `OSError` lack its file name.
        filename = getattr(error, "filename", None)
        arguments = error.args if filename is None else (*error.args, filename)
        raise both(type(error), stock, *arguments).with_traceback(error.__traceback__) from None


def both(ours: type[Exception], stock: type[Exception], *arguments: Any) -> Exception:
    """An error of the class that tensorfile raises, and of the one that `safetensors` raises."""
    return _instance((*getattr(ours, "_classes", [ours]), stock), arguments)


def _instance(classes: tuple[type, ...], arguments: tuple[Any, ...]) -> Exception:
    return _subclass(_with_stock_error(classes))(*arguments)


@functools.cache
def _subclass(classes: tuple[type, ...]) -> type[Exception]:
    ours: Any = classes[0]

    def reduce(error: Exception) -> tuple[Any, ...]:
        # Pickle cannot find this class by name, and worker processes pickle their errors.
        return _instance, (classes, ours.__reduce__(error)[1])

    members = {"__module__": ours.__module__, "__reduce__": reduce, "__str__": ours.__str__}
    return type(ours.__name__, classes, members | {"_classes": classes})
