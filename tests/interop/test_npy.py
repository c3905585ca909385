"""npy files, to and from NumPy."""

import io

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from arrays import NAMES, assert_holds, sample

OPAQUE = [
    "S5",
    "<U3",
    ">U2",
    "V2",
    "<M8[ns]",
    ">m8[25s]",
    "M8",
    np.longdouble,
    np.clongdouble,
    [("x", "<f4"), ("y", ">i2", (2, 3)), ("inner", [("a", "u1"), ("b", "S3")], (2,))],
    np.dtype([("a", "u1"), ("b", "<f8"), ("c", "u1")], align=True),
    [(("a title", "name"), "<i4"), ('it\'s "é",\n\\)]', "u1")],
    [("时间", "<M8[s]")],
    [(f"field_number_{i}", "u1") for i in range(3000)],
]

pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format")


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", NAMES)
def test_numbers_are_read_and_rewritten_as_numpy_would(cli, tmp_path, dtype, order):
    array = sample(np.dtype(dtype).newbyteorder(order), (2, 3, 4))
    for stored in array, np.asfortranarray(array):
        np.save(tmp_path / "a.npy", stored)
        assert_holds(cli, tmp_path / "a.npy", {"data": array})
        cli("convert", tmp_path / "a.npy", tmp_path / "b.npy")
        assert (tmp_path / "b.npy").read_bytes() == saved(array.astype(dtype))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (100_003,), (10**15, 0), (1,) * 64])
def test_shapes(cli, tmp_path, shape):
    array = sample("<i2", shape)
    np.save(tmp_path / "a.npy", array)
    assert_holds(cli, tmp_path / "a.npy", {"data": array})
    cli("convert", tmp_path / "a.npy", tmp_path / "b.npy")
    assert (tmp_path / "b.npy").read_bytes() == saved(array)


def test_the_header_is_padded_as_numpys_at_every_length(cli, tmp_path):
    for length in range(1, 66):
        array = sample([("n" * length, "u1")], (2,))
        np.save(tmp_path / "a.npy", array)
        cli("convert", tmp_path / "a.npy", tmp_path / "b.npy")
        assert (tmp_path / "b.npy").read_bytes() == saved(array)


@pytest.mark.parametrize("dtype", OPAQUE, ids=lambda dtype: ascii(str(np.dtype(dtype))[:30]))
def test_opaque_types_survive_a_trip_through_npz(cli, tmp_path, dtype):
    array = sample(dtype, (3, 2))
    np.save(tmp_path / "a.npy", array)
    assert_holds(cli, tmp_path / "a.npy", {"data": array})
    cli("convert", tmp_path / "a.npy", tmp_path / "b.npz")
    cli("convert", tmp_path / "b.npz", tmp_path / "c.npy")
    assert (tmp_path / "c.npy").read_bytes() == (tmp_path / "a.npy").read_bytes()


def test_records_in_fortran_order(cli, tmp_path):
    array = sample([("a", "<i2"), ("b", "S5")], (4, 3)).T
    np.save(tmp_path / "a.npy", array)
    assert_holds(cli, tmp_path / "a.npy", {"data": array})


def test_elements_of_no_size(cli, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3, "V0"))
    assert_holds(cli, tmp_path / "a.npy", {"data": np.zeros(3, "V0")})
    cli("convert", tmp_path / "a.npy", tmp_path / "b.npy")
    assert (tmp_path / "b.npy").read_bytes() == (tmp_path / "a.npy").read_bytes()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_versions(cli, tmp_path, version):
    array = sample("<f4", (2, 3))
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    assert_holds(cli, tmp_path / "a.npy", {"data": array})


@pytest.mark.filterwarnings("ignore:Reading `.npy`")
@pytest.mark.parametrize("descr", ["f4", "=i2", "<u1", "<b1", ">d", "b", "l", "uint16", "i4,f4"])
def test_headers_that_other_writers_make(cli, tmp_path, descr):
    header = f'{{"shape":(2L,3L),"fortran_order":True,u"descr":"{descr}"}}'.encode()
    data = sample(descr, (6,)).tobytes() + b"and more"
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + bytes([len(header), 0]) + header + data)
    assert_holds(cli, tmp_path / "a.npy", {"data": np.load(tmp_path / "a.npy")})


def test_bfloat16_is_saved_as_ml_dtypes_saves_it(cli, tmp_path):
    array = sample("<f4", (5, 3))
    np.save(tmp_path / "a.npy", array)
    cli("convert", tmp_path / "a.npy", tmp_path / "b.npy", "--dtype", "bf16")
    rounded = array.astype(ml_dtypes.bfloat16)
    assert (tmp_path / "b.npy").read_bytes() == saved(rounded)
    assert cli("cat", tmp_path / "b.npy", "--dtype", "f32") == rounded.astype("<f4").tobytes()


def test_what_npy_cannot_hold_is_refused_before_anything_is_written(cli, tmp_path):
    source, target = tmp_path / "a.safetensors", tmp_path / "b.npy"
    safetensors.numpy.save_file({"a": np.ones(2), "b": np.ones(2)}, source)
    assert "exactly one tensor" in cli.error("convert", source, target)
    message = cli.error("convert", source, target, "--only", "a", "--dtype", "f8_e4m3")
    assert "safetensors can hold it" in message
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("dtype", [object, [("a", "<i4"), ("b", object)]])
def test_pickles_are_named(cli, tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.zeros(2, dtype))
    assert "pickle" in cli.error("ls", tmp_path / "a.npy")


def test_a_half_download_says_what_is_missing(cli, tmp_path):
    (tmp_path / "a.npy").write_bytes(saved(np.ones(100))[:-123])
    assert "123 bytes are missing" in cli.error("ls", tmp_path / "a.npy")


@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
def test_numpy_sees_an_update(example, tmp_path, dtype, layout):
    array = np.asarray(sample(dtype, (5, 7)), order=layout)
    np.save(tmp_path / "a.npy", array)
    example("scale_in_place")(tmp_path / "a.npy", "data", 2)
    assert (tmp_path / "a.npy").read_bytes() == saved((array * 2).astype(dtype))
