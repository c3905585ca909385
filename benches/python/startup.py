"""What importing the package costs a new interpreter."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from race import bound

PROGRAM = """
import time, numpy
start = time.perf_counter()
import tensorfile
print(time.perf_counter() - start)
"""


def run(folder: Path) -> None:
    """The first run compiles the modules, as installing them would."""
    command = [sys.executable, "-X", f"pycache_prefix={folder}", "-c", PROGRAM]
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    seconds = [float(subprocess.check_output(command, env=variables)) for _ in range(12)]
    bound("time to import tensorfile, after NumPy", statistics.median(seconds[1:]) * 1e3, 20, "ms")
