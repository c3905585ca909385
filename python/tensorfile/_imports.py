"""Importing optional packages at their first use.

A child that is forked in the middle of an import would wait for that import forever. So a fork waits
for the imports that are made here.
"""

import logging  # noqa: F401  Its own fork hook locks what torch's import needs, so it must run later.
import os
import sys
import threading

importing = threading.RLock()
"""Hold it around an `import` statement."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=importing.acquire,
        after_in_parent=importing.release,
        after_in_child=importing.release,
    )


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that may not have been imported, or only in part."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
