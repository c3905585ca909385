"""What the tests of the command and of the Python package share."""

import subprocess
import sys
import textwrap
import time

import numpy as np
import servers

COMMAND = servers.TARGET / "debug/tensorfile"
MIB = 1 << 20


def run(*arguments):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(command, check=False, capture_output=True, timeout=120)


def cli(*arguments, status=0):
    """Standard output, or with a status of 2 the error, as text."""
    result = run(*arguments)
    assert result.returncode == status, result.stderr.decode()
    return (result.stderr if status == 2 else result.stdout).decode()


def python(code, *arguments):
    """Starts a new interpreter."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def matrices(count, rows, seed=0):
    """Each row is 4 KiB."""
    random = np.random.default_rng(seed)
    return {f"w{at}": random.random((rows, 1024), np.float32) for at in range(count)}


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(np.asarray(found[name]), array, name, strict=True)


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
