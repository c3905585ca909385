"""Transactions, whole jobs and the command."""

import errno
import json
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import safetensors
import tensorfile
import torch
from safetensors.numpy import load_file, save_file
from sample_dataset import write

W = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorfile.save(path, {name: W.copy() for name in "abcde"}, {"old": "1", "kept": "2"})
    return path


@pytest.mark.parametrize("in_place", [False, True])
def test_every_kind_of_change_is_read_by_the_stock_library(path, in_place):
    inode = path.stat().st_ino
    with tensorfile.edit(path, in_place) as edit:
        edit["new"] = torch.ones(2, dtype=torch.int8)
        edit.rename("a", "z")
        edit["z"] = edit["z"].numpy() * 2
        del edit["b"]
        edit.overwrite("c", (1, 2), [[-1, -2]])
        edit.append("d", W[:1])
        edit.map("e", lambda first, rows: rows + first + 1)
        edit.metadata["step"] = 5
        del edit.metadata["old"]
        assert set(edit) == {"new", "z", "c", "d", "e"}
    changed = W.copy()
    changed[1, 2:] = -1, -2
    expected = {"new": np.ones(2, np.int8), "z": W * 2, "c": changed, "e": W + 1}
    np.testing.assert_equal(load_file(path), expected | {"d": np.vstack([W, W[:1]])})
    assert tensorfile.open(path).metadata == {"kept": "2", "step": "5"}
    assert (path.stat().st_ino == inode) == in_place
    assert {check.integrity for check in tensorfile.verify(path).tensors.values()} == {"sound"}


@pytest.mark.parametrize("in_place", [False, True])
def test_an_exception_aborts_and_frees_the_file(path, in_place):
    before = path.read_bytes()
    with pytest.raises(KeyError, match="choices"), tensorfile.edit(path, in_place) as edit:
        edit["a"] = W + 1
        del edit["absent"]
    with pytest.raises(ValueError, match="committed or aborted"):
        edit["a"] = W
    with pytest.raises(ZeroDivisionError), tensorfile.edit(path, in_place) as edit:
        edit.map("a", lambda first, rows: 1 / 0)
    tensorfile.open(path, "r+").close()
    assert path.read_bytes() == before


def test_an_edit_in_place_may_take_its_values_from_the_file_itself(tmp_path):
    path = tmp_path / "a.safetensors"
    tensorfile.save(path, {"a": W, "b": W + 1})
    store = tensorfile.open(path)
    with tensorfile.edit(path, in_place=True) as edit:
        edit["a"], edit["b"] = store["b"], store["a"].numpy()
    np.testing.assert_equal(load_file(path), {"a": W + 1, "b": W})


def test_the_later_of_two_edits_reports_a_conflict(path, tmp_path):
    with pytest.raises(OSError) as caught, tensorfile.edit(path) as slow:
        slow["a"] = W + 1
        with tensorfile.edit(path) as quick:
            quick["a"] = W + 2
    assert caught.value.errno == errno.ESTALE
    with tensorfile.edit(path, output=tmp_path / "copy.safetensors") as edit:
        edit["b"] = W + 3
    assert [load_file(path)[name][0, 0] for name in "ab"] == [2, 0]
    assert load_file(tmp_path / "copy.safetensors")["b"][0, 0] == 3


def test_checksum_then_verify_finds_a_flipped_bit(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"a": W, "b": np.float32([np.nan, np.inf, np.inf])}, path)
    assert (tensorfile.checksum(path), tensorfile.checksum(path)) == (2, 0)
    assert tensorfile.verify(path)
    found = tensorfile.verify(path, finite=True)
    assert not found and (found.tensors["b"].nan, found.tensors["b"].infinite) == (1, 2)
    data = bytearray(path.read_bytes())
    data[data.index(W.tobytes())] ^= 1
    path.write_bytes(data)
    assert tensorfile.verify(path).damaged == ["a"]
    with pytest.raises(ValueError, match="damaged"):
        tensorfile.load(path, verify=True)
    path.write_bytes(data[:-1])
    assert "cut short" in tensorfile.verify(path).faults[0]


def test_convert_and_diff(path, tmp_path):
    target = tmp_path / "a.npz"
    with pytest.warns(UserWarning, match="dropped|metadata"):
        tensorfile.convert(path, target, dtype=np.float16, only="[abc]", exclude=["c"])
    np.testing.assert_array_equal(np.load(target)["b"], W.astype(np.float16), strict=True)
    assert tensorfile.diff(path, target).tensors["a"].verdict == "dtype"
    assert tensorfile.diff(path, target, ignore_dtype=True).different == ["c", "d", "e"]
    np.savez(target, **{name: W + 0.5 for name in "abcde"})
    found = tensorfile.diff(path, target)
    assert (found.same, found.tensors["a"].differing) == (False, 12)
    assert found.tensors["a"].max_absolute == 0.5 and tensorfile.diff(path, target, atol=1).same


def test_repair_cuts_a_tail_of_zeros(path):
    path.write_bytes(path.read_bytes() + bytes(512))
    with pytest.raises(safetensors.SafetensorError):
        load_file(path)
    (done,) = tensorfile.repair(path)
    assert "512" in done and len(load_file(path)) == 5


@pytest.mark.parametrize("parts", [[None], [0, 1]])
def test_whole_jobs_take_a_dataset(tmp_path, parts):
    folder, other, joined = tmp_path / "rows", tmp_path / "other", tmp_path / "rows.safetensors"
    for part, numbers in zip(parts, np.split(np.arange(6), len(parts)), strict=True):
        write(folder, numbers, part)
    write(other, [0, 1, 2, 3, 4, 65])
    assert tensorfile.verify(folder).tensors["tokens"].integrity == "sound"
    tensorfile.convert(folder, joined)
    assert load_file(joined)["tokens.offsets"].tolist() == [0, 0, 1, 3, 6, 10, 10]
    assert tensorfile.diff(folder, joined).same
    assert tensorfile.diff(folder, other).different == ["id", "x", "boxes", "blob"]

    column = max(folder.rglob("tokens.offsets.npy"))
    whole = column.read_bytes()
    column.write_bytes(whole + bytes(16))
    found = tensorfile.verify(folder)
    assert found and "tokens.offsets.npy" in found.notes[0]
    assert len(tensorfile.repair(folder)) == 1 and column.read_bytes() == whole

    column.write_bytes(whole[:-24] + bytes([whole[-24] ^ 1]) + whole[-23:])
    assert not tensorfile.verify(folder)
    with pytest.raises(ValueError, match="damaged|checksum"):
        tensorfile.convert(folder, joined)


def test_statistics_are_numpys(path):
    found = tensorfile.statistics(tensorfile.open(path)["a"])
    assert (found.min, found.max, found.zeros, found.finite) == (0, 11, 1, 12)
    assert (found.mean, found.std) == pytest.approx((W.mean(), W.std()))
    found = tensorfile.statistics(torch.tensor([np.nan, np.inf, -np.inf], dtype=torch.bfloat16))
    assert found == tensorfile.Statistics(0, 1, 2, 0, None, None, None, None)
    assert tensorfile.statistics(np.uint64([2**64 - 1, 1])).max == 2**64 - 1


def test_the_package_installs_the_command(path):
    command = Path(sysconfig.get_path("scripts")) / "tensorfile"
    listing = json.loads(subprocess.check_output([command, "ls", path, "--json"]))
    assert [tensor["name"] for tensor in listing["tensors"]] == list("abcde")
    failed = subprocess.run([command, "ls", path / "absent"], capture_output=True, check=False)
    assert failed.returncode == 2 and b"absent" in failed.stderr
