"""npz files, to and from NumPy and Python's zipfile."""

import io
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from arrays import NAMES, assert_holds, described, sample

ARRAYS = {name: sample(name, (3, 5)) for name in NAMES} | {
    "dir/naïve 名": sample(">f8", (4, 3)).T,
    "scalar": sample("<i4", ()),
    "empty": sample("<f2", (0, 3)),
    "text": np.array(["csr", "é"]),
    "large": np.arange(300_000, dtype="<u4"),
}


class Pipe(io.BytesIO):
    """With no way back to a member's header, zipfile puts the sizes after its data."""

    def seek(self, *_):
        raise OSError


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("sink", [io.BytesIO, Pipe])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_what_numpy_writes_is_read(cli, tmp_path, save, sink):
    file = sink()
    save(file, ARRAYS["int8"], **ARRAYS)
    (tmp_path / "a.npz").write_bytes(file.getvalue())
    assert_holds(cli, tmp_path / "a.npz", ARRAYS | {"arr_0": ARRAYS["int8"]})


def test_numpy_reads_what_is_written_and_it_is_aligned(cli, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **ARRAYS)
    for target in "b.npz", "c.npz":
        cli("convert", tmp_path / "a.npz", tmp_path / target)
    written = (tmp_path / "b.npz").read_bytes()
    assert written == (tmp_path / "c.npz").read_bytes()

    with np.load(tmp_path / "b.npz") as loaded:
        assert loaded.zip.testzip() is None
        assert loaded.files == list(ARRAYS)
        for member, (name, array) in zip(loaded.zip.infolist(), ARRAYS.items(), strict=True):
            assert described(loaded[name]) == described(array)
            assert written.index(loaded.zip.read(member), member.header_offset) % 64 == 0
        assert loaded["text"].tolist() == ["csr", "é"]


def test_no_members(cli, tmp_path):
    np.savez(tmp_path / "a.npz")
    cli("convert", tmp_path / "a.npz", tmp_path / "b.npz")
    assert (tmp_path / "b.npz").read_bytes() == (tmp_path / "a.npz").read_bytes()


def test_more_members_than_a_plain_zip_counts(cli, tmp_path):
    count, member = 66_000, npy(np.int16(7))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for index in range(count):
            archive.writestr(f"{index}.npy", member)
    cli("convert", tmp_path / "a.npz", tmp_path / "b.npz")
    with np.load(tmp_path / "b.npz") as loaded:
        assert (len(loaded), loaded[str(count - 1)]) == (count, 7)


def test_zip64_sizes_and_offsets(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    np.savez_compressed(tmp_path / "a.npz", **ARRAYS)
    assert b"PK\6\6" in (tmp_path / "a.npz").read_bytes()[-100:]
    assert_holds(cli, tmp_path / "a.npz", ARRAYS)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_a_zip_that_was_put_together_by_other_means(cli, tmp_path):
    old, new = sample("<f4", (2,)), sample("<f4", (3,))
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.comment = b"a comment"
        archive.writestr("folder/", b"")
        archive.writestr("replaced.npy", npy(old))
        archive.writestr("no suffix", npy(old), zipfile.ZIP_DEFLATED)
        archive.writestr("__MACOSX/._replaced.npy", b"\0\5\x16\7 resource fork")
        archive.writestr("replaced.npy", npy(new))
    assert np.array_equal(np.load(tmp_path / "a.npz")["replaced"], new)
    assert_holds(cli, tmp_path / "a.npz", {"replaced": new, "no suffix": old})


def test_members_that_cannot_be_read_spoil_no_others(cli, tmp_path):
    path, good = tmp_path / "a.npz", sample("<f4", (4,))
    np.savez(path, config={"lr": 0.1}, good=good)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.txt", "not an array at all")
        archive.writestr("squeezed.npy", npy(good), zipfile.ZIP_BZIP2)
        archive.writestr("short.npy", npy(good)[:-1])
    assert_holds(cli, path, {"good": good})
    for name, complaint in [
        ("config", "pickle"),
        ("notes.txt", "not a NumPy array"),
        ("squeezed", "BZIP2"),
        ("short", "of the 143 stored"),
    ]:
        assert complaint in cli.error("cat", path, name)


def test_a_flipped_bit_in_a_deflated_member_is_caught(cli, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", noise=sample("u1", (200_000,)))
    file = bytearray((tmp_path / "a.npz").read_bytes())
    file[150_000] ^= 1
    (tmp_path / "a.npz").write_bytes(file)
    assert "damaged" in cli.error("cat", tmp_path / "a.npz", "noise")


def test_a_half_download_is_named(cli, tmp_path):
    np.savez(tmp_path / "a.npz", **ARRAYS)
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:5000])
    assert "cut short" in cli.error("ls", tmp_path / "a.npz")


def test_safetensors_and_back(cli, tmp_path):
    arrays = {name: ARRAYS[name] for name in NAMES if name != "complex128"}
    safetensors.numpy.save_file(arrays, tmp_path / "a.safetensors")
    cli("convert", tmp_path / "a.safetensors", tmp_path / "b.npz")
    cli("convert", tmp_path / "b.npz", tmp_path / "c.safetensors")
    wanted = {name: described(array) for name, array in arrays.items()}
    for found in (
        np.load(tmp_path / "b.npz"),
        safetensors.numpy.load_file(tmp_path / "c.safetensors"),
    ):
        assert {name: described(array) for name, array in found.items()} == wanted


def test_an_update_is_refused_and_changes_nothing(example, tmp_path):
    np.savez(tmp_path / "a.npz", w=sample("<f4", (4,)))
    before = (tmp_path / "a.npz").read_bytes()
    result = example("scale_in_place").run(tmp_path / "a.npz", "w", 2)
    assert result.returncode != 0 and b"convert" in result.stderr
    assert (tmp_path / "a.npz").read_bytes() == before
