"""A relative path means what it did when it was given."""

import os

import numpy as np
import pytest
import tensorfile


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """An empty folder in the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    return tmp_path / "elsewhere"


def test_the_output_of_an_edit_does_not_follow_chdir(elsewhere):
    tensorfile.save("a.npz", {"w": np.ones(2)})
    with tensorfile.edit("a.npz", output="b.npz"):
        os.chdir(elsewhere)
    assert (os.listdir(elsewhere), list(tensorfile.load("../b.npz"))) == ([], ["w"])


def test_shards_do_not_follow_chdir(elsewhere):
    def move(done, total):
        os.chdir(elsewhere)

    arrays = {"a": np.ones(2), "b": np.ones(2)}
    tensorfile.save("model", arrays, max_shard_size=16, progress=move)
    assert (os.listdir(elsewhere), list(tensorfile.load("../model"))) == ([], ["a", "b"])
