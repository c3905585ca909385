"""The dataset formats, written with NumPy as their own tools write them."""

import gzip
import struct

import numpy as np
import pytest
from arrays import assert_holds, sample

IDX_CODES = {"u1": 0x08, "i1": 0x09, "i2": 0x0B, "i4": 0x0C, "f4": 0x0D, "f8": 0x0E}
MEGATRON_CODES = {"u1": 1, "i1": 2, "i2": 3, "i4": 4, "i8": 5, "f8": 6, "f4": 7, "u2": 8}


def idx(array):
    header = struct.pack(
        f">2xBB{array.ndim}I", IDX_CODES[array.dtype.str[1:]], array.ndim, *array.shape
    )
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def vecs(array):
    return b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in array)


def fbin(array):
    return struct.pack("<II", *array.shape) + array.tobytes()


def megatron(prefix, dtype, lengths, code=None, **after_offsets):
    """Writes both files and returns their tensors. An index with no documents is fairseq's."""
    lengths = np.array(lengths, "<i4")
    tokens = sample(dtype, (int(lengths.sum()),))
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * tokens.itemsize
    index = {"lengths": lengths, "offsets": offsets} | after_offsets
    header = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code or MEGATRON_CODES[dtype], len(lengths))
    if "documents" in index:
        header += struct.pack("<Q", len(index["documents"]))
    prefix.with_suffix(".idx").write_bytes(header + b"".join(a.tobytes() for a in index.values()))
    tokens.tofile(prefix.with_suffix(".bin"))
    return index | {"tokens": tokens}


@pytest.mark.parametrize("shape", [(7,), (3, 4, 5), (0, 28, 28)])
@pytest.mark.parametrize("dtype", IDX_CODES)
def test_idx(cli, tmp_path, dtype, shape):
    array = sample(dtype, shape)
    for name, file in [
        ("images-idx3-ubyte", idx(array)),
        ("images-idx3-ubyte.gz", gzip.compress(idx(array))),
        ("inflated-by-a-browser.gz", idx(array)),
    ]:
        (tmp_path / name).write_bytes(file)
        assert_holds(cli, tmp_path / name, {"data": array})


@pytest.mark.parametrize("shape", [(1, 1), (1000, 7), (3, 960)])
@pytest.mark.parametrize(
    ("name", "encode", "dtype"),
    [
        ("a.fvecs", vecs, "f4"),
        ("a.ivecs", vecs, "i4"),
        ("A.BVECS", vecs, "u1"),
        ("a.fvecs.gz", lambda array: gzip.compress(vecs(array)), "f4"),
        ("a.fbin", fbin, "f4"),
        ("a.f16bin", fbin, "f2"),
        ("a.ibin", fbin, "i4"),
        ("a.u8bin", fbin, "u1"),
        ("a.I8bin", fbin, "i1"),
    ],
)
def test_vectors(cli, tmp_path, name, encode, dtype, shape):
    array = sample(dtype, shape)
    (tmp_path / name).write_bytes(encode(array))
    assert_holds(cli, tmp_path / name, {"data": array})
    assert cli("cat", tmp_path / name, "--slice", "::2,-1") == array[::2, -1].tobytes()


def test_ground_truth(cli, tmp_path):
    ids, distances = sample("i4", (10, 100)), sample("f4", (10, 100))
    (tmp_path / "gt.ibin").write_bytes(fbin(ids) + distances.tobytes())
    assert_holds(cli, tmp_path / "gt.ibin", {"ids": ids, "distances": distances})


def test_a_billion_rows(cli, tmp_path):
    with open(tmp_path / "a.u8bin", "wb") as file:
        file.write(struct.pack("<II", 10**9, 8))
        file.seek(8 * 10**9)
        file.write(b"last row")
    assert cli("cat", tmp_path / "a.u8bin", "--slice", "999999999") == b"last row"


def test_ragged_vecs_are_refused(cli, tmp_path):
    (tmp_path / "a.ivecs").write_bytes(vecs([np.full(n, 100, "<i4") for n in (3, 2, 4)]))
    assert "row 1" in cli.error("ls", tmp_path / "a.ivecs")


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "u2"), (20240801, 7, "u4")])
def test_llmc(cli, tmp_path, magic, version, dtype):
    tokens = sample(dtype, (5000,))
    header = struct.pack("<3i1012x", magic, version, len(tokens))
    (tmp_path / "train.bin").write_bytes(header + tokens.tobytes())
    assert_holds(cli, tmp_path / "train.bin", {"data": tokens})


@pytest.mark.parametrize("lengths", [[5], [0, 3, 0, 9], range(2000)], ids=len)
@pytest.mark.parametrize("dtype", MEGATRON_CODES)
def test_megatron(cli, tmp_path, dtype, lengths):
    arrays = megatron(tmp_path / "a", dtype, lengths, documents=np.array([0, len(lengths)]))
    assert_holds(cli, tmp_path / "a.idx", arrays)


def test_megatron_multimodal_and_fairseq(cli, tmp_path):
    modes = np.array([0, 1, 0], "i1")
    arrays = megatron(tmp_path / "a", "u2", [4, 1, 6], documents=np.array([0, 1, 3]), modes=modes)
    assert_holds(cli, tmp_path / "a.idx", arrays)
    for dtype, code in ("u2", 8), ("u4", 9), ("f8", 7):
        assert_holds(cli, tmp_path / "b.idx", megatron(tmp_path / "b", dtype, [4, 1, 6], code))


def test_megatron_tokens_that_are_short_or_missing(cli, tmp_path):
    megatron(tmp_path / "a", "u2", [4, 6], documents=np.array([0, 2]))
    (tmp_path / "a.bin").write_bytes(bytes(14))
    assert "6 bytes are missing" in cli.error("ls", tmp_path / "a.idx")
    (tmp_path / "a.bin").unlink()
    assert "a.bin" in cli.error("ls", tmp_path / "a.idx")


def test_headerless_files_are_read_as_numpy_maps_them(cli, tmp_path):
    path = tmp_path / "train.bin"
    sample("u2", (1000,)).tofile(path)
    assert_holds(cli, path, {"data": np.memmap(path, "<u2", "r")}, "--raw-dtype", "uint16")
    flags = ["--raw-dtype=i32", "--raw-shape=20,7", "--raw-offset=3", "--raw-byte-order=big"]
    assert_holds(cli, path, {"data": np.memmap(path, ">i4", "r", 3, (20, 7))}, *flags)
    assert "1997 bytes" in cli.error("ls", path, "--raw-dtype", "u16", "--raw-offset", 3)


@pytest.mark.parametrize(("name", "encode"), [("a", idx), ("a.fvecs", vecs), ("a.fbin", fbin)])
def test_a_half_download_says_what_is_missing(cli, tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode(sample("f4", (9, 10)))[:-17])
    assert "17 bytes are missing" in cli.error("ls", tmp_path / name)


@pytest.mark.parametrize(("name", "encode"), [("a", idx), ("a.fvecs", vecs), ("a.fbin", fbin)])
def test_an_update_changes_the_elements_and_nothing_else(example, tmp_path, name, encode):
    array = sample("f4", (9, 10))
    (tmp_path / name).write_bytes(encode(array))
    example("scale_in_place")(tmp_path / name, "data", 2)
    assert (tmp_path / name).read_bytes() == encode(array * 2)


def test_an_update_reaches_megatrons_second_file(example, tmp_path):
    arrays = megatron(tmp_path / "a", "f4", [4, 6], documents=np.array([0, 2]))
    example("scale_in_place")(tmp_path / "a.idx", "tokens", 2)
    assert (tmp_path / "a.bin").read_bytes() == (arrays["tokens"] * 2).tobytes()
