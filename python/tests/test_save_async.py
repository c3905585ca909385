"""Saving in the background."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import fcntl
import inspect
import os
import signal
import threading
import warnings

import numpy as np
import pytest
import tensorfile
import torch
from tensorfile import _background, load, save, save_async


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "model.safetensors", {"step": 0})
    return tmp_path / "model.safetensors"


@contextlib.contextmanager
def held(path):
    """Locks the file as an update does, so that a save with `wait=True` stays pending."""
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield lambda: fcntl.flock(file, fcntl.LOCK_UN)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def test_it_takes_the_arguments_of_save():
    assert inspect.signature(save_async).parameters == inspect.signature(save).parameters


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.safetensors", {"metadata": {"by": "me"}}),
        ("m.safetensors", {"dtype": "bf16", "checksums": False, "duplicate_tied": True}),
        ("m", {"max_shard_size": 100}),
        ("m.npz", {}),
    ],
)
def test_it_writes_the_bytes_that_save_does(tmp_path, path, name, options):
    weight = torch.arange(24.0).reshape(4, 6)
    save(path, {"stored": np.arange(5)})
    tree = {"a": weight, "tied": weight.detach(), "t": weight.T, "none": np.zeros((0, 2))}
    tree |= {"big": np.arange(3, dtype=">i4"), "stored": tensorfile.open(path)["stored"]}
    if name == "m.npz":
        tree |= {"text": np.array(["ab", "c"]), "records": np.ones(2, "u1,>f4")}
    for folder in ("now", "later"):
        (tmp_path / folder).mkdir()
    save(tmp_path / "now" / name, tree, **options)
    assert save_async(tmp_path / "later" / name, tree, **options).result() is None

    def files(folder):
        return {it.name: it.read_bytes() for it in (tmp_path / folder).rglob("*.*")}

    assert files("later") == files("now") != {}


def test_later_changes_do_not_matter(path, monkeypatch):
    weight, blob, metadata = torch.ones(100), bytearray(b"old"), {"by": "me"}
    tree = {"a": weight, "b": weight, "blob": blob, "losses": [1]}
    monkeypatch.chdir(path.parent)
    with held(path):
        save_async(path, {}, wait=True)  # So that the next has not begun to write.
        future = save_async(path.name, tree, metadata)
        weight.zero_(), blob.clear(), tree["losses"].append(2), metadata.clear(), os.chdir("..")
    future.result()
    loaded = load(path, verify=True)
    assert loaded["a"] is loaded["b"] and loaded["a"].sum() == 100
    assert (loaded["blob"], loaded["losses"]) == (b"old", [1])
    assert tensorfile.open(path).metadata["by"] == "me"


def test_it_commits_while_python_holds_the_gil(path):
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        tree = {"w": np.ones(9), "t": torch.ones(9), "b": bytearray(9)}
        futures = [save_async(path, tree, wait=True, progress=max) for _ in range(2)]
        futures.append(save_async(path, {"mark": "the last"}))
        # Calls through `PyDLL` keep the GIL. The shell unlocks the file, and waits for the last save.
        os.set_inheritable(file.fileno(), True)
        until = f"for _ in $(seq 600); do grep -q 'the last' '{path}' && exit 0; sleep .05; done"
        script = f"flock -u {file.fileno()}; {until}; exit 1"
        assert ctypes.PyDLL(None).system(script.encode()) == 0
    assert [future.result() for future in futures] == [None] * 3


@pytest.mark.parametrize(
    ("name", "tree", "options", "error"),
    [
        ("a.safetensors", {"a": object()}, {}, TypeError),
        ("a.safetensors", {"a.b": np.ones(1), "a": {"b": np.ones(1)}}, {}, ValueError),
        ("a.safetensors", {}, {"metadata": {"tensorfile.tree": ""}}, ValueError),
        ("a.safetensors", {}, {"format": "zip"}, ValueError),
        ("a.safetensors", {}, {"progress": 5}, TypeError),
        ("a.npz", {"step": 1}, {}, ValueError),
        ("a.npy", np.ones(1), {"max_shard_size": 1}, ValueError),
    ],
)
def test_bad_arguments_raise_at_once(tmp_path, name, tree, options, error):
    with pytest.raises(error):
        save_async(tmp_path / name, tree, **options)
    assert not os.listdir(tmp_path)


def test_saves_to_one_path_commit_in_order_and_others_do_not_wait(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.symlink(".", "here"), os.symlink(path.name, "link.safetensors")
    with held(path) as release:
        # Only the first would wait for the lock: one that did not wait for it would fail.
        futures = [save_async(path, {"step": 1}, wait=True)]
        for spelling in (path.name, "here/./model.safetensors", "link.safetensors"):
            futures.append(save_async(spelling, {"step": 2}))
        futures.append(save_async(".", {"step": 2}, max_shard_size="1GB"))
        save_async("other.safetensors", {}).result(60)
        save("other.safetensors", {})
        threading.Timer(0.2, release).start()
        save(path, {"step": 3})
    assert [future.result() for future in futures] == [None] * 5
    assert load(path) == {"step": 3}


def test_an_index_and_its_plain_file_are_one_path(path):
    with held(path):
        first = save_async(path, {"w": np.zeros(1)}, wait=True)
        second = save_async(f"{path}.index.json", {"w": np.ones(1)})
        assert not concurrent.futures.wait([first, second], 0.2).done
    first.result(), second.result()
    assert load(path.parent)["w"] == 1


def test_it_is_a_future(path):
    called, reports = threading.Event(), []
    with held(path):
        future = save_async(path, np.ones(4), wait=True, progress=lambda *it: reports.append(it))
        future.add_done_callback(lambda _: called.set())
        assert future.running() and not future.cancel()
        with pytest.raises(TimeoutError):
            future.result(0.01)
    assert list(concurrent.futures.as_completed([future], 60)) == [future]
    assert called.wait(60) and reports[-1] == (32, 32)

    async def awaited():
        await asyncio.wrap_future(save_async(path, {}, no_clobber=True))

    with pytest.raises(FileExistsError):
        asyncio.run(awaited())


def test_progress_can_cancel(path):
    with held(path):
        future = save_async(path, np.ones(4), wait=True, progress=lambda *_: 1 / 0)
        assert isinstance(future.exception(60), ZeroDivisionError)
    assert load(path) == {"step": 0}


def test_a_failure_is_raised_or_else_warned_of(path):
    def finish():
        for watcher in list(_background._watchers):
            watcher.join()

    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        with pytest.raises(FileNotFoundError):
            save_async(path.parent / "missing" / "a", {}).result()
        finish()
        assert not given
        save_async(path, {}, no_clobber=True)
        finish()
        assert [(it.category, it.filename) for it in given] == [
            (tensorfile.TensorfileWarning, __file__)
        ]
    assert "FileExistsError" in str(given[0].message)


def test_the_saves_own_warnings_are_given_once(path):
    huge = {"w": np.array([1e30])}
    with pytest.warns(tensorfile.LossWarning) as given:
        save_async(path, huge, dtype="f16").result()
    assert [it.filename for it in given] == [__file__]
    with warnings.catch_warnings(action="error"), pytest.raises(Warning, match="commit happened"):
        save_async(path, huge, dtype="f16").result()


@pytest.mark.parametrize("wait", ["result", "save", "room"])
def test_waits_answer_ctrl_c(path, monkeypatch, wait):
    monkeypatch.setattr(_background, "_MOST_BYTES", 1000)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with held(path):
        futures = [save_async(path, np.full(100, step), wait=True) for step in (1, 2)]
        waits = {
            "result": futures[0].result,
            "save": lambda: save(path, {}),
            "room": lambda: save_async(path.with_name("other"), {}),
        }
        try:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                waits[wait]()
        finally:
            signal.signal(signal.SIGINT, previous)
    futures[1].result()
    assert load(path)[0] == 2 and os.listdir(path.parent) == [path.name]


def test_a_forked_child_leaves_the_saves_to_its_parent(path, python):
    printed = python("""
        import fcntl, os, sys, tensorfile
        file = open("model.safetensors")
        fcntl.flock(file, fcntl.LOCK_EX)
        future = tensorfile.save_async("model.safetensors", [1], wait=True)
        future.add_done_callback(lambda _: print("done", flush=True))
        tensorfile.save_async("other", []).result()
        told, tell = os.pipe()
        if os.fork() == 0:
            os.read(told, 1)
            assert isinstance(future.exception(), RuntimeError)
            tensorfile.save_async("model.safetensors", [2])
            sys.exit()
        fcntl.flock(file, fcntl.LOCK_UN)
        future.result()
        try:
            tensorfile.open("model.safetensors", "r+").close()  # The child holds no lock on it.
        finally:
            os.write(tell, b".")
        assert os.wait()[1] == 0
    """)
    assert printed == "done" and load(path) == [2]


@pytest.mark.parametrize(
    "ending",
    [
        "begin()",
        "import warnings; warnings.simplefilter('error', UserWarning); begin()",
        "begin(); raise SystemError",
        "atexit.register(begin)",
        "multiprocessing.get_context('fork').Process(target=begin).start()",
    ],
)
def test_exit_waits_and_warns(path, python, ending):
    code = f"""if True:
        import atexit, fcntl, multiprocessing, subprocess, tensorfile
        def begin():
            global kept
            with open("model.safetensors") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                subprocess.Popen(["sleep", "0.5"], stdin=file)
            tensorfile.save_async("model.safetensors", [1], wait=True)
            kept = tensorfile.save_async("missing/a", [])
        {ending}
    """
    run = "import subprocess, sys; subprocess.run([sys.executable, '-c', sys.argv[1]], stderr=1)"
    printed = python(run, code)
    assert printed.count("'missing/a' failed with FileNotFoundError") == 1
    assert "Exception ignored" not in printed
    assert load(path) == [1]
