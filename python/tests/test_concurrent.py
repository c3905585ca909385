"""Loading, waiting and pickling while others use, change or copy the file."""

import errno
import os
import pickle
import shutil
import threading

import numpy as np
import pytest
import tensorfile


def model(version):
    return {f"w{number}": np.full((64, 256), version) for number in range(40)}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorfile.save(path, model(0))
    return path


@pytest.mark.parametrize("wait", [False, True])
def test_a_load_during_edits_in_place_gives_one_version_or_an_error(path, wait):
    def edit():
        for version in range(1, 12):
            with tensorfile.edit(path, in_place=True, wait=True) as transaction:
                transaction.update(model(version))

    editor = threading.Thread(target=edit)
    editor.start()
    while editor.is_alive():
        try:
            loaded = tensorfile.load(path, wait=wait)
        except (OSError, ValueError):
            assert not wait
        else:
            assert len({int(end) for w in loaded.values() for end in (w[0, 0], w[-1, -1])}) == 1
    assert tensorfile.load(path)["w0"][0, 0] == 11


@pytest.mark.parametrize("device", [None, "meta"])
def test_a_load_notices_a_change_in_place_but_not_a_replacement(path, monkeypatch, device):
    def load_with(change):
        # `load` asks for this once the file is open, and before it reads a tensor.
        monkeypatch.setattr(tensorfile.Store, "unreadable", property(lambda _: change() or {}))
        os.utime(path, (1, 1))
        return tensorfile.load(path, "torch", device=device)

    def edit():
        with tensorfile.edit(path, in_place=True) as transaction:
            transaction["w9"] = model(2)["w9"]

    assert len(load_with(lambda: tensorfile.save(path, model(1) | {"more": np.ones(1)}))) == 40
    for change in edit, lambda: os.truncate(path, 100):
        with pytest.raises(OSError) as caught:
            load_with(change)
        assert caught.value.errno == errno.ESTALE


@pytest.mark.parametrize(
    "call",
    [
        tensorfile.open,
        tensorfile.load,
        lambda path, wait: tensorfile.edit(path, in_place=True, wait=wait).abort(),
        lambda path, wait: tensorfile.save(path, model(1), wait=wait),
        lambda path, wait: tensorfile.writer(path, {}, wait=wait).finish(),
        lambda path, wait: tensorfile.convert(path, path, wait=wait),
    ],
)
def test_a_wait_can_have_a_timeout(path, call):
    holder = tensorfile.open(path, "r+")
    with pytest.raises(BlockingIOError):
        call(path, wait=0.06)
    with pytest.raises(ValueError, match="seconds"):
        call(path, wait=-1)
    threading.Timer(0.06, holder.close).start()
    call(path, wait=60)


def test_a_writer_can_try_again(path):
    writer = tensorfile.writer(path, {"w": ("u8", (1,))})
    writer.write("w", [7])
    with tensorfile.open(path, "r+"), pytest.raises(BlockingIOError):
        writer.try_finish()
    writer.try_finish()
    assert writer.closed and os.listdir(path.parent) == [path.name]
    assert tensorfile.load(path)["w"].tolist() == [7]


def test_an_edit_waits_for_its_output(path):
    output = shutil.copy(path, path.with_name("output.safetensors"))
    edit, holder = tensorfile.edit(path, output=output, wait=60), tensorfile.open(output, "r+")
    edit.rename("w0", "x")
    threading.Timer(0.1, holder.close).start()
    edit.commit()
    assert "x" in tensorfile.load(output)


def test_an_unmapped_store_can_notice_a_copy_over_its_file(path):
    tensorfile.save(other := path.with_name("other.safetensors"), model(1))
    os.utime(path, (1, 1))
    careless = tensorfile.open(path, mmap=False)
    careful = tensorfile.open(path, mmap=False, detect_changes=True)
    assert careful["w0"].numpy()[0, 0] == 0
    shutil.copy(other, path)
    careless["w1"].numpy()
    with pytest.raises(OSError) as caught:
        careful["w1"].numpy()
    assert caught.value.errno == errno.ESTALE
    with pytest.raises(ValueError, match="mmap=False"):
        tensorfile.open(path, detect_changes=True)


def test_load_takes_a_lock_if_asked(path):
    with tensorfile.open(path, "r+"), pytest.raises(BlockingIOError):
        tensorfile.load(path, lock=True)


def test_relative_paths_do_not_follow_a_later_chdir(path, monkeypatch):
    (below := path.parent / "below").mkdir()
    monkeypatch.chdir(path.parent)
    with (
        tensorfile.edit(path.name, output="copy.safetensors") as copy,
        tensorfile.edit(path.name) as edit,
        tensorfile.writer("new.npy", {"data": ("u8", (1,))}) as writer,
    ):
        os.chdir(below)
        copy["w0"] = edit["w0"] = np.ones(1)
        writer.write("data", [1])
    assert not os.listdir(below)
    assert sorted(os.listdir(path.parent)) == ["below", "copy.safetensors", path.name, "new.npy"]


def replace_with_a_copy(path):
    """What another machine has under the same path."""
    other = path.with_name("other")
    (shutil.copytree if path.is_dir() else shutil.copy)(path, other)
    path.rename(path.with_name("original"))
    other.rename(path)


@pytest.mark.parametrize("opener", [tensorfile.open, tensorfile.Dataset])
def test_a_pickle_opens_a_copy_of_its_file_and_refuses_a_changed_one(path, opener):
    source = opener(path)
    stream = pickle.dumps(source)
    replace_with_a_copy(path)
    assert len(pickle.loads(pickle.dumps(pickle.loads(stream)))) == len(source)
    changed = model(0)
    changed["w20"][30, 100] = 1
    tensorfile.save(path, changed)
    with pytest.raises(OSError, match="replaced"):
        pickle.loads(stream)


def test_a_pickle_opens_a_copy_of_a_datasets_folder(tmp_path):
    with tensorfile.Dataset.create(tmp_path / "rows", {"x": "i64"}) as appender:
        appender.append({"x": [4, 5]})
    stream = pickle.dumps(tensorfile.Dataset(tmp_path / "rows"))
    replace_with_a_copy(tmp_path / "rows")
    assert pickle.loads(stream)[1] == {"x": 5}


def test_a_store_that_the_first_release_pickled_still_opens(path):
    class Pickled:
        def __reduce__(self):
            # The fingerprint is the third field of a version.
            fingerprint = int(tensorfile.open(path)._version().split("-")[2], 16)
            options = ("r", False, False, False, True, None, None, 0, "little", {})
            return tensorfile._store._reopen, (str(path), options, fingerprint)

    stream = pickle.dumps(Pickled())
    assert len(pickle.loads(stream)) == 40
    tensorfile.save(path, model(1))
    with pytest.raises(OSError, match="replaced"):
        pickle.loads(stream)
