"""Stores that are created, grow, and are read beside their writers."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorfile

EITHER_BACKING = pytest.mark.parametrize("mmap", [True, False], ids=["mapped", "unmapped"])
EACH_TARGET = pytest.mark.parametrize("target", ["a.npy", "a.safetensors", "folder"])
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def stock_load(path):
    if path.suffix == ".npy":
        return {"data": np.load(path)}
    if path.is_file():
        return safetensors.numpy.load_file(path)
    shards = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
    return {name: safetensors.numpy.load_file(path / shard)[name] for name, shard in shards.items()}


def python(code, *arguments):
    command = [sys.executable, "-c", f"import sys, tensorfile\n{code}", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@EITHER_BACKING
@EACH_TARGET
def test_arrays_outlast_growth_and_the_stock_libraries_read_it(tmp_path, target, mmap):
    path, arrays = tmp_path / target, []
    with tensorfile.create(path, {"data": ("f32", (0, 5000))}, mmap=mmap) as store:
        reader = tensorfile.open(path, mmap=mmap)
        assert store.mode == "r+"
        for rows in range(1, 61):
            store.resize("data", rows)
            assert reader.refresh() and reader["data"].shape == (rows, 5000)
            arrays.append((store["data"].numpy(), reader["data"].numpy() if mmap else None))
        for number, (array, _) in enumerate(arrays):
            array[0, number] = number
        assert store["data"][0, :60].tolist() == list(range(60))
        if mmap and sys.platform == "linux":
            assert arrays[0][1][0, 59] == 59
            assert Path("/proc/self/maps").read_text().count(str(path)) < 12
    assert not reader.refresh() and not reader.is_replaced()
    expected = np.zeros((60, 5000), np.float32)
    expected[0, :60] = range(60)
    assert np.array_equal(stock_load(path)["data"], expected)
    assert np.array_equal(reader["data"].numpy(), expected)


@EITHER_BACKING
def test_a_file_of_the_stock_library_grows(tmp_path, mmap):
    path = tmp_path / "a.safetensors"
    safetensors.numpy.save_file({"a": np.ones(2, "f4"), "b": np.ones(3, "u1")}, path, {"k": "v"})
    with tensorfile.open(path, "r+", mmap=mmap) as store:
        store.add("c", np.float64, (1,))
        store.resize("a", 3)
        store["c"][0] = 5
        held = store["b"].numpy()
        with pytest.raises(BlockingIOError, match=r'move or cut the bytes of "b"'):
            store.resize("a", 4)
        with pytest.warns(tensorfile.TensorfileWarning, match='"d" is misaligned'):
            store.add("d", "f32", (1,))
        held[0] = 9
    found = {name: array.tolist() for name, array in stock_load(path).items()}
    assert found == {"a": [1, 1, 0], "b": [9, 1, 1], "c": [5], "d": [0]}
    assert tensorfile.open(path).metadata == {"k": "v"}


def traffic():
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return np.array([int(counts["rchar"]), int(counts["wchar"])])


@ON_LINUX
def test_checking_for_overlap_does_not_read_an_unmapped_tensor_in(tmp_path):
    with tensorfile.create(tmp_path / "a.npy", {"data": ("u8", (1024, 4096))}, mmap=False) as store:
        table, out = store["data"], np.empty((2, 4096), np.uint8)
        table[0] = 1
        before = traffic()
        table.gather([0, 9], out=out)
        assert out.sum() == 4096
        assert (traffic() - before)[0] < 100_000
        # A file object reads ahead, but not all 4 MiB.
        assert table.open().read(2) == b"\1\1"
        assert (traffic() - before)[0] < 1 << 20
        with pytest.raises(ValueError, match="shares memory"):
            table.gather([0, 9], out=table.numpy()[8:10])


@ON_LINUX
def test_an_unmapped_flush_costs_what_changed(tmp_path):
    path = tmp_path / "a.npy"
    with tensorfile.create(path, {"data": ("u8", (1024, 4096))}, mmap=False) as store:
        store["data"][0] = 1
        before = traffic()
        store["data"][5] = 1
        assert store["data"].gather([5, 9]).numpy().sum() == 4096
        store.flush()
        assert (traffic() - before < 100_000).all()

        array, before = store["data"].numpy(), traffic()
        array[[7, 900]] = 1
        store.flush("data", rows=slice(-200, None))
        assert np.load(path, mmap_mode="r")[[7, 900], 0].tolist() == [0, 1]
        store.flush("data")
        assert (traffic() - before)[1] < 100_000
        assert np.flatnonzero(np.load(path)[:, 0]).tolist() == [0, 5, 7, 900]


def test_bad_arguments_are_named(tmp_path):
    path = tmp_path / "a.safetensors"
    with tensorfile.create(path, {"k": ("u8", (4,))}) as store:
        for call, error, words in [
            (lambda: store.resize("k", -1), ValueError, "rows"),
            (lambda: store.resize("v", 1), KeyError, "v"),
            (lambda: store.add("k", "u8", (1,)), ValueError, "taken"),
            (lambda: store.add("s", np.dtype("U3"), (1,)), TypeError, "numbers"),
            (lambda: store.flush(rows=slice(1)), ValueError, "name"),
            (lambda: store.flush("k", rows=[1]), TypeError, "slice"),
            (lambda: store.flush("k", rows=4), IndexError, "range"),
            (lambda: store.refresh(), ValueError, "mode 'r'"),
            (lambda: tensorfile.open(path).resize("k", 1), ValueError, r"mode 'r\+'"),
            (lambda: tensorfile.open(path, live=True, lock=True), ValueError, "live"),
            (lambda: tensorfile.open(path.read_bytes()).refresh(), ValueError, "path"),
        ]:
            with pytest.raises(error, match=words):
                call()


def test_a_replaced_file_is_told_from_a_written_one(tmp_path):
    path = tmp_path / "a.safetensors"
    tensorfile.save(path, {"k": np.zeros(1)}, {"version": "1"})
    reader = tensorfile.open(path, live=True)
    with tensorfile.open(path, "r+") as store:
        store.resize("k", 2)
    assert reader.is_stale() and not reader.is_replaced() and reader.metadata == {"version": "1"}
    tensorfile.save(path, {"k": np.ones(2)}, {"version": "2"})
    assert reader.is_replaced() and reader.refresh() and not reader.is_replaced()
    assert (reader["k"].tolist(), reader.metadata) == ([1, 1], {"version": "2"})


GROW = """
store = tensorfile.open(sys.argv[1], "r+")
while True:
    row = len(store["data"])
    store.resize("data", row + 1)
    store["data"][row] = row + 1
    store.flush("data", rows=row)
    print(row, flush=True)
"""


@EACH_TARGET
def test_flushed_rows_survive_a_kill(tmp_path, target):
    path, flushed = tmp_path / target, []
    tensorfile.create(path, {"data": ("i64", (0, 700))}).close()
    for life in range(3):
        with python(GROW, path) as writer:
            flushed.append(int(writer.stdout.readline()))
            time.sleep(life / 300)
            writer.kill()
            flushed.extend(map(int, writer.stdout))
        ours = tensorfile.load(path)["data"]
        tensorfile.repair(path)
        assert np.array_equal(stock_load(path)["data"], ours)
        assert (ours[flushed] == np.array(flushed)[:, None] + 1).all()


WRITE_ROWS = """
rows = tensorfile.open(sys.argv[1], "r+", live=True).whole_rows("data")
own = slice(int(sys.argv[2]), None, 2)
for value in range(1, 1 << 60):
    rows[own] = value
    if value == 1:
        print(flush=True)
"""


@ON_LINUX
def test_rows_are_whole_beside_writers_that_run_stop_and_die(tmp_path):
    path = tmp_path / "a.npy"
    tensorfile.create(path, {"data": ("i64", (4, 20_000))}).close()
    rows = tensorfile.open(path, live=True).whole_rows("data")

    def check():
        found = rows[[0, 1, 2, 3]].numpy()
        assert (found == found[:, :1]).all() and found.all()

    with python(WRITE_ROWS, path, 0) as first, python(WRITE_ROWS, path, 1) as second:
        try:
            assert first.stdout.readline() and second.stdout.readline()
            for _ in range(50):
                check()
                os.kill(first.pid, signal.SIGSTOP)
                check()
                os.kill(first.pid, signal.SIGCONT)
                time.sleep(0.001)
        finally:
            first.kill()
            second.kill()
    check()
    assert (rows.shape, rows[-1].shape, rows[::2].shape) == ((4, 20_000), (20_000,), (2, 20_000))
    with pytest.raises(ValueError, match="read-only"):
        rows[0] = 1
    with tensorfile.open(path, "r+") as store:
        store.whole_rows("data")
    assert np.array_equal(np.load(path), rows[:].numpy())
    rows = None
    assert os.listdir(tmp_path) == ["a.npy"]
