"""Writes through views and saves, as NumPy sees them, on ordinary, unmappable and full disks."""

import contextlib
import errno
import mmap
import os
import shutil
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)
SMALL_DISK_BYTES = 1 << 20


def unavailable(reason):
    (pytest.fail if "CI" in os.environ else pytest.skip)(reason)


@contextlib.contextmanager
def mounted(command, folder):
    if shutil.which(command[0]) is None:
        unavailable(f"{command[0]} is not installed")
    if os.geteuid() != 0:
        unavailable("mounting needs root")
    folder.mkdir()
    result = subprocess.run([*command, folder], check=False, capture_output=True, timeout=60)
    if result.returncode != 0:
        unavailable(f"cannot mount: {result.stderr.decode()}")
    try:
        yield folder
    finally:
        # Lazily, since the traceback of a failed test may still hold a file open.
        subprocess.run(["umount", "--lazy", folder], check=True, timeout=60)


@pytest.fixture
def unmappable(tmp_path):
    """A view of `tmp_path / "disk"` that refuses shared maps."""
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk" / "probe").write_bytes(b"x")
    with mounted(["bindfs", "-o", "direct_io", tmp_path / "disk"], tmp_path / "mount") as folder:
        with open(folder / "probe", "r+b") as probe, pytest.raises(OSError) as refusal:
            mmap.mmap(probe.fileno(), 1)
        assert refusal.value.errno == errno.ENODEV
        yield folder


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", f"size={SMALL_DISK_BYTES}", "tmpfs"]
    with mounted(command, tmp_path / "small") as folder:
        yield folder


LAYOUTS = pytest.mark.parametrize(
    "array",
    [WEIGHTS, np.asfortranarray(WEIGHTS), WEIGHTS.astype(">f4")],
    ids=["row-major", "fortran", "big-endian"],
)


@LAYOUTS
def test_a_numpy_map_sees_a_write_through_a_view(example, tmp_path, array):
    np.save(tmp_path / "w.npy", array)
    live = np.load(tmp_path / "w.npy", mmap_mode="r")
    assert example("scale_in_place")(tmp_path / "w.npy", "data", 2) == b"mapped\n"
    np.testing.assert_array_equal(live, WEIGHTS * 2)


@LAYOUTS
def test_a_write_is_seen_on_a_mount_that_refuses_shared_maps(example, tmp_path, unmappable, array):
    np.save(unmappable / "w.npy", array)
    live = np.load(tmp_path / "disk" / "w.npy", mmap_mode="r")
    assert b"cannot be mapped" in example("scale_in_place")(unmappable / "w.npy", "data", 2)
    np.testing.assert_array_equal(np.load(unmappable / "w.npy"), WEIGHTS * 2)
    np.testing.assert_array_equal(live, WEIGHTS * 2)


def test_a_write_changes_one_tensor_of_a_safetensors_file(example, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": WEIGHTS, "b": WEIGHTS, "c": WEIGHTS}, path)
    example("scale_in_place")(path, "b", -1)
    np.testing.assert_equal(load_file(path), {"a": WEIGHTS, "b": -WEIGHTS, "c": WEIGHTS})


def test_saving_and_reading_need_no_map(example, tmp_path, unmappable):
    example("stream_write")(unmappable / "table.safetensors", 3)
    assert load_file(tmp_path / "disk" / "table.safetensors")["data"][2, 5] == -3
    assert b"[2.0, 1.0, 0.0, " in example("rank_slice")(unmappable / "table.safetensors", 2, 3)


def test_a_full_disk_fails_a_save_and_the_old_file_survives(example, small_disk):
    path = small_disk / "table.npy"
    np.save(path, WEIGHTS)
    result = example("stream_write").run(path, SMALL_DISK_BYTES // 256)
    assert result.returncode == 1
    assert b"table.npy" in result.stderr and b"No space left" in result.stderr
    assert os.listdir(small_disk) == ["table.npy"]
    np.testing.assert_array_equal(np.load(path), WEIGHTS)


def write_sparse(path):
    """An array far larger than the small disk, of which only `WEIGHTS` at the start is stored."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (SMALL_DISK_BYTES,)}
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        end = file.tell() + 4 * SMALL_DISK_BYTES
        file.write(WEIGHTS.tobytes())
        file.truncate(end)


def test_a_full_disk_fails_a_view_of_a_sparse_file_without_a_signal(example, small_disk):
    path = small_disk / "sparse.npy"
    write_sparse(path)
    before = path.read_bytes()
    result = example("scale_in_place").run(path, "data", 2)
    assert result.returncode == 1
    assert b"sparse.npy" in result.stderr and b"No space left" in result.stderr
    assert path.read_bytes() == before


def test_a_full_disk_that_cannot_reserve_blocks_is_an_error_too(example, tmp_path, small_disk):
    write_sparse(small_disk / "sparse.npy")
    with mounted(["bindfs", small_disk], tmp_path / "mount") as folder:
        result = example("scale_in_place").run(folder / "sparse.npy", "data", 2)
    assert result.returncode == 1
    assert b"No space left" in result.stderr


@pytest.mark.parametrize("name", ["table.npy", "table.safetensors"])
def test_a_streamed_table_is_read_by_the_reference(example, tmp_path, name):
    path = tmp_path / name
    example("stream_write")(path, 1500)
    table = np.load(path) if path.suffix == ".npy" else load_file(path)["data"]
    expected = (np.arange(1500)[:, None] % 1000 - np.arange(256)).astype(np.float16)
    np.testing.assert_array_equal(table, expected, strict=True)


def test_a_rank_takes_its_rows_or_columns(example, tmp_path):
    save_file({"q_proj.weight": WEIGHTS, "o_proj.weight": WEIGHTS}, tmp_path / "model.safetensors")
    output = example("rank_slice")(tmp_path, 1, 2).decode()
    for name, axis in [("q_proj.weight", 0), ("o_proj.weight", 1)]:
        share = np.array_split(WEIGHTS, 2, axis)[1]
        values, shape = share.ravel().tolist(), list(share.shape)
        assert f"{name}: tensor({values}, dtype=f32, shape={shape})" in output


def test_the_quickstart_runs_to_its_end(example):
    output = example("quickstart")().decode()
    assert "viewed in place: [10.0, 10.25, " in output
    assert output.endswith("tensor([1.0, 1.0, 1.0, 1.0], dtype=f32, shape=[4])\n")
