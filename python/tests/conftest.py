"""Tests of the installed package against the real libraries that it works with."""

import subprocess
import sys
import textwrap

import pytest
from tensorfile import _warnings


@pytest.fixture(autouse=True)
def warnings_not_yet_given():
    _warnings._given.clear()


@pytest.fixture(autouse=True)
def cache_of_its_own(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TENSORFILE_CACHE", str(tmp_path_factory.getbasetemp() / "fetched"))


@pytest.fixture
def python(tmp_path):
    """Runs code in a new interpreter, in the test's folder, and gives what it printed."""

    def run(code, *arguments):
        command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
        result = subprocess.run(
            command, check=False, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, f"status {result.returncode}: {result.stderr}"
        return result.stdout.strip()

    return run
