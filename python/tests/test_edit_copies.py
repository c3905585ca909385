"""The warning for a copy that was taken from an edit and changed, but never assigned."""

import gc

import ml_dtypes
import numpy as np
import pytest
import tensorfile
from tensorfile import LossWarning

pytestmark = pytest.mark.filterwarnings("error")

ARRAYS = {
    "w": np.zeros((2, 3), np.float32),
    "bf16": np.zeros(2, ml_dtypes.bfloat16),
    "scalar": np.array(True),
    "empty": np.zeros((0, 2)),
}


@pytest.fixture
def path(tmp_path):
    tensorfile.save(tmp_path / "a.safetensors", ARRAYS)
    return tmp_path / "a.safetensors"


def at_once(edit):
    edit["w"][0] = 1


def through_numpy_after_the_tensor_is_gone(edit):
    row = edit["w"].numpy()[1]
    gc.collect()
    row += 1
    return row


def through_torch(edit):
    edit["w"].torch().add_(1)


def before_an_append(edit):
    at_once(edit)
    edit.append("w", np.ones((1, 3)))


@pytest.mark.parametrize(
    "change", [at_once, through_numpy_after_the_tensor_is_gone, through_torch, before_an_append]
)
def test_a_lost_change_is_a_warning_that_names_the_tensor(path, change):
    edit = tensorfile.edit(path)
    _kept = change(edit)
    edit.rename("w", "v")
    with pytest.warns(LossWarning, match="'v' was changed") as caught:
        edit.commit()
    assert [warning.filename for warning in caught] == [__file__]
    assert not tensorfile.load(path)["v"][:2].any()


@pytest.mark.parametrize(
    "use",
    [
        lambda edit, copy: edit.update(w=copy),
        lambda edit, copy: edit.update(w=copy.numpy().astype("f2")),
        lambda edit, copy: edit.update(other=copy.numpy()[1:, ::2]),
        lambda edit, copy: edit.append("w", copy[:1]),
        lambda edit, copy: edit.overwrite("w", 0, copy.torch()[:1]),
        lambda edit, copy: edit.pop("w"),
        lambda edit, copy: edit.abort(),
    ],
)
def test_a_copy_that_is_used_is_no_warning(path, use):
    with tensorfile.edit(path) as edit:
        copy = edit["w"]
        copy[0] = 1
        use(edit, copy)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.gguf"])
def test_copies_of_every_kind_are_as_they_were(tmp_path, name):
    arrays = {
        "a.safetensors": ARRAYS,
        "a.npz": {"text": np.array(["ab", "c"]), "big": np.ones((2, 3), ">i2").T},
        "a.gguf": {"q": tensorfile.as_tensor(np.ones((2, 34), "u1")).view("q8_0")},
    }[name]
    tensorfile.save(tmp_path / name, arrays)
    with tensorfile.open(tmp_path / name) as store, tensorfile.edit(tmp_path / name) as edit:
        copies = dict(edit)
        assert tensorfile.tree.equal(copies, dict(store))
        assert all(copy.writable for copy in copies.values())
        edit.update({f"{name} again": copy for name, copy in copies.items()})


def test_the_warning_as_an_error_aborts_the_edit(path):
    failed = tensorfile.edit(path, in_place=True)
    failed["bf16"][0] = 1
    del failed["w"]
    with pytest.raises(LossWarning):
        failed.commit()
    with tensorfile.edit(path, in_place=True) as edit:
        assert "w" in edit


def test_dropped_copies_are_not_kept(path):
    with tensorfile.edit(path) as edit:
        assert sum(tensor.nbytes for tensor in edit.values()) == 29
        assert not edit._copies._in_use
