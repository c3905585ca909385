"""Runs the real command, and the examples, against files that the reference libraries make."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"


class Program:
    def __init__(self, path):
        assert path.exists(), f"{path} is missing; run `cargo build --bins --examples`"
        self.path = path

    def run(self, *arguments, **options):
        """The finished process, whatever its exit status."""
        command = [self.path, *map(str, arguments)]
        return subprocess.run(command, check=False, capture_output=True, timeout=300, **options)

    def __call__(self, *arguments, **options):
        """Standard output, as bytes, of a run that must succeed."""
        result = self.run(*arguments, **options)
        assert result.returncode == 0, result.stderr.decode(errors="replace")
        return result.stdout

    def error(self, *arguments, **options):
        """The message of a run that must fail with status 2."""
        result = self.run(*arguments, **options)
        assert result.returncode == 2, (result.returncode, result.stderr)
        return result.stderr.decode(errors="replace")


class Command(Program):
    def listing(self, path, *flags):
        """The output of `ls --json`, with its tensors keyed by name."""
        listing = json.loads(self("ls", path, "--json", *flags))
        return listing | {"tensors": {tensor["name"]: tensor for tensor in listing["tensors"]}}


@pytest.fixture(scope="session")
def cli():
    return Command(BINARIES / "tensorfile")


@pytest.fixture(scope="session")
def example():
    """Gives the example of a name: `example("scale_in_place")(path, "w", 2)`."""
    return lambda name: Program(BINARIES / "examples" / name)
