"""Importing optional packages at their first use.

A child that is forked in the middle of an import would wait for that import forever. So a fork waits
for the imports that are made here.
"""

import contextlib
import importlib
import logging  # noqa: F401  Its own fork hook locks what torch's import needs, so it must run later.
import os
import sys
import threading

importing = threading.RLock()
"""Hold it around an `import` statement, unless that module takes it too."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing.release,
    )


def import_before_forks(modules: list[str]) -> None:
    """For modules that users import by name, which they do without holding `importing`."""

    def import_all() -> None:
        with contextlib.suppress(ImportError, OSError):  # Their first use reports it.
            for name in modules:
                importlib.import_module(name)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=import_all)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that may not have been imported, or only in part."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
