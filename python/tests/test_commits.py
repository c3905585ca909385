"""An error from a write means that nothing changed, or else it says that the commit happened."""

import itertools
import os
import signal
import sys
import warnings

import numpy as np
import pytest
import tensorfile

ROWS = np.ones((5, 4), np.float32)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorfile.save(path, {"w": ROWS}, {"by": "me"})
    return path


def append(path, in_place, progress=None):
    with tensorfile.edit(path, in_place, progress=progress) as edit:
        edit.append("w", ROWS)


@pytest.mark.parametrize("only_at_the_end", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda path, progress: tensorfile.save(path, {"w": ROWS + 1}, progress=progress),
        lambda path, progress: tensorfile.convert(path, path, dtype="f16", progress=progress),
        lambda path, progress: append(path, False, progress),
        lambda path, progress: append(path, True, progress),
    ],
    ids=["save", "convert", "edit", "in_place"],
)
def test_a_progress_callback_that_raises_changes_nothing(path, write, only_at_the_end):
    def progress(done, total):
        if done == total or not only_at_the_end:
            raise ZeroDivisionError

    before = path.read_bytes()
    with pytest.raises(ZeroDivisionError):
        write(path, progress)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGUSR1")
def test_a_signal_that_comes_too_late_says_that_the_commit_happened(path):
    def handler(*_):
        raise TimeoutError("too slow")

    def signal_from_the_worker(first, rows):
        os.kill(os.getpid(), signal.SIGUSR1)
        return rows + 1

    previous, commits = signal.signal(signal.SIGUSR1, handler), 0
    try:
        for in_place in itertools.islice(itertools.cycle([False, True]), 6):
            with pytest.raises(TimeoutError) as caught, tensorfile.edit(path, in_place) as edit:
                edit.map("w", signal_from_the_worker)
            commits += "the commit happened" in str(caught.value)
            assert tensorfile.load(path)["w"][0, 0] == 1 + commits
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_warning_that_a_filter_raises_says_that_the_commit_happened(path):
    target = path.with_suffix(".npz")
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises(tensorfile.LossWarning, match="the commit happened"),
    ):
        tensorfile.convert(path, target)
    assert target.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts threads as processes")
def test_writing_needs_no_thread(python):
    code = """
        import os, resource, tempfile, threading
        import numpy as np, tensorfile

        if os.getuid() == 0:  # The limit does not bind root.
            os.setuid(54321)
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        try:
            threading.Thread().start()
        except RuntimeError:
            print("refused")
        with tempfile.TemporaryDirectory() as folder:
            path, ones, reports = f"{folder}/a.safetensors", np.ones(5 << 20, np.uint8), []
            tensorfile.save(path, {"w": ones}, progress=lambda *report: reports.append(report))
            with tensorfile.edit(path) as edit:
                edit.append("w", ones[:1])
            print(reports[-1] == (ones.size,) * 2, tensorfile.load(path)["w"].sum() - ones.size)
            with tensorfile.writer(path, {"w": ("u8", ones.shape)}) as writer:
                writer.write("w", ones)
            try:
                tensorfile.save(path, {"x": ones}, progress=lambda *_: 1 / 0)
            except ZeroDivisionError:
                print(tensorfile.verify(path).ok, *tensorfile.load(path))
    """
    assert python(code).split() == ["refused", "True", "1", "True", "w"]
