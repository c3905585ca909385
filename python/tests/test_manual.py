"""The examples in the manual run, in order."""

import re
from pathlib import Path


def test_the_examples_run(tmp_path, monkeypatch):
    manual = Path(__file__).resolve().parents[2] / "docs" / "python.md"
    examples = re.findall(r"```python\n(.*?)```", manual.read_text(), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(examples), manual.name, "exec"), {})  # noqa: S102
