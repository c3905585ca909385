"""Writers whose target is open for update."""

import fcntl
import os
import signal
import threading

import numpy as np
import pytest
import tensorfile


@pytest.fixture
def path(tmp_path):
    tensorfile.save(tmp_path / "model.safetensors", {"w": np.zeros(2)})
    return tmp_path / "model.safetensors"


def full_writer(path, **options):
    writer = tensorfile.writer(path, {"w": ("f64", (2,))}, **options)
    writer.write("w", np.ones(2))
    return writer


def save(path, wait):
    tensorfile.save(path, {"w": np.ones(2)}, wait=wait)


def write(path, wait):
    with full_writer(path, wait=wait):
        pass


def edit(path, wait):
    source = path.with_name("source.npz")
    tensorfile.save(source, {"w": np.ones(2)})
    with tensorfile.edit(source, output=path, wait=wait):
        pass


@pytest.mark.parametrize("commit", [save, write, edit])
def test_a_commit_waits_gives_up_and_answers_ctrl_c(path, commit):
    store = tensorfile.open(path, "r+")
    with pytest.raises(BlockingIOError):
        commit(path, 0.1)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            commit(path, True)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not list(path.parent.glob(".*"))

    threading.Timer(0.3, store.close).start()
    commit(path, True)
    assert tensorfile.load(path)["w"][0] == 1


def test_repair_answers_ctrl_c_while_it_waits_for_the_folder(path):
    folder = os.open(path.parent, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    # Only a repair that ignored the signal is still there to take the lock, and remove this.
    leftover = path.with_name(".tensorfile-0123456789abcdef.tmp")
    leftover.touch()
    give_up = threading.Timer(10, fcntl.flock, [folder, fcntl.LOCK_UN])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        give_up.start()
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            tensorfile.repair(path)
    finally:
        signal.signal(signal.SIGINT, previous)
        give_up.cancel()
        os.close(folder)
    assert leftover.exists()
    assert len(tensorfile.repair(path)) == 1 and not leftover.exists()
