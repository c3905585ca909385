"""The library's warnings are raised as the package's own classes, at the caller's line."""

import subprocess
import sys

import numpy as np
import pytest
import tensorfile
from safetensors.numpy import save_file


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"w": np.ones(3)}, path, {"by": "me"})
    return path


def test_a_loss_is_one_warning_at_the_callers_line(path):
    np.savez(path.with_name("objects.npz"), w=np.ones(3), objects=np.array([{}]))
    for call in [
        lambda: tensorfile.convert(path, path.with_suffix(".npz")),
        lambda: tensorfile.load(path.with_name("objects.npz")),
    ]:
        with pytest.warns(tensorfile.LossWarning) as caught:
            call()
        assert [(w.filename, w.lineno) for w in caught] == [
            (__file__, call.__code__.co_firstlineno)
        ]


def test_every_class_has_the_same_base():
    classes = [getattr(tensorfile, name) for name in tensorfile.__all__ if name.endswith("Warning")]
    assert len(classes) == 5 and issubclass(tensorfile.TensorfileWarning, UserWarning)
    assert all(issubclass(each, tensorfile.TensorfileWarning) for each in classes)


def test_the_command_prints_its_warnings(path):
    command = [sys.executable, "-m", "tensorfile", "convert", path, path.with_suffix(".npz")]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert printed.startswith("warning: ") and printed.count("warning") == 1
