"""Bare bytes as tensors, and tensors as bare bytes."""

import gzip
import io
import mmap
import os
import tempfile
import warnings

import numpy as np
import pytest
import tensorfile
import torch
from helpers import PLAIN, SMALL_FLOATS, address, sample
from tensorfile import frombuffer, fromfile

NUMBERS = np.arange(10, dtype="<i4")


@pytest.mark.parametrize("name", PLAIN + SMALL_FLOATS)
def test_frombuffer_shares_the_bytes(name):
    source = sample(name, (6,))
    tensor = frombuffer(source, getattr(torch, name), count=3, offset=source.itemsize)
    assert (address(tensor.numpy()), tensor.shape) == (address(source) + source.itemsize, (3,))
    tensor[0] = source[5]
    assert source[1] == source[5]


def test_frombuffer_takes_any_buffer_and_pins_it():
    data = bytearray(b"\xff\x00\x01\x00\x02")
    tensor = frombuffer(data, ">u2", offset=1)
    assert tensor.tolist() == [1, 2]
    with pytest.raises(BufferError):
        data.clear()
    del tensor
    data.clear()
    assert frombuffer(mmap.mmap(-1, 68), "q8_0").shape == (64,)


@pytest.mark.parametrize(
    ("buffer", "arguments", "message"),
    [
        (b"", {}, "has 0 bytes"),
        (bytes(8), {"count": 0}, "count is 0"),
        (bytes(8), {"offset": 8}, "offset 8 is outside"),
        (bytes(8), {"offset": -1}, "offset -1 is outside"),
        (bytes(8), {"offset": 1}, "7 bytes .* no multiple"),
        (bytes(8), {"count": 3}, "need 12 bytes"),
        (bytes(8), {"count": 1 << 70}, "only 8 follow"),
        ([1, 2], {}, "list does not implement the buffer protocol"),
        (NUMBERS[::2], {}, "contiguous"),
    ],
)
def test_frombuffer_errors(buffer, arguments, message):
    with pytest.raises(ValueError, match=message):
        frombuffer(buffer, "f32", **arguments)


def test_a_read_only_buffer_warns_once_on_its_way_to_torch():
    tensor = frombuffer(bytes(8), "f32")
    assert not tensor.writable and not tensor.numpy().flags.writeable
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert tensor.torch().data_ptr() == tensor.torch().data_ptr() == address(tensor)
    assert [(w.category, w.filename) for w in caught] == [(tensorfile.ReadOnlyWarning, __file__)]


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "complex64", "complex128"])
def test_requires_grad(name):
    leaf = frombuffer(sample(name, (2,)), name).torch(requires_grad=True)
    (leaf * 3).sum().real.backward()
    assert leaf.grad.tolist() == [3, 3]


def test_integers_cannot_require_grad():
    with pytest.raises(RuntimeError, match="floating point"):
        frombuffer(bytearray(4), "i32").torch(requires_grad=True)


def pipe(path):
    reading, writing = os.pipe()
    os.write(writing, path.read_bytes())
    os.close(writing)
    return open(reading, "rb", buffering=0)


def gzipped(path):
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
    return gzip.open(path.with_suffix(".gz"))


OPENERS = {
    "rb": (lambda path: path.open("rb"), False),
    "rb_raw": (lambda path: path.open("rb", buffering=0), False),
    "r+b": (lambda path: path.open("r+b"), True),
    "r+b_raw": (lambda path: path.open("r+b", buffering=0), True),
    "bytes": (lambda path: io.BytesIO(path.read_bytes()), False),
    "gzip": (gzipped, False),
    "pipe": (pipe, False),
}


@pytest.mark.parametrize(("opener", "aliases"), OPENERS.values(), ids=OPENERS)
def test_fromfile_chains_with_reads_and_aliases_what_it_can(tmp_path, opener, aliases):
    path = tmp_path / "data"
    path.write_bytes(b"abc" + NUMBERS.tobytes())
    with opener(path) as file:
        assert file.read(3) == b"abc"
        first = fromfile(file, "i32", 2)
        assert file.read(4) == NUMBERS[2].tobytes()
        swapped = fromfile(file, np.int32, 1, byte_order="big")
        rest = fromfile(file, torch.int32)
        assert file.read() == b""
    assert (first.tolist(), swapped.tolist()) == ([0, 1], [3 << 24])
    assert rest.tolist() == [4, 5, 6, 7, 8, 9] and swapped.numpy().dtype.isnative
    first[1], swapped[0] = -1, -1
    assert np.fromfile(path, "<i4", 4, offset=3).tolist() == [0, -1 if aliases else 1, 2, 3]


@pytest.mark.parametrize("make", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_fromfile_sees_buffered_writes_and_the_file_sees_ours(make):
    with make() as file:
        file.write(NUMBERS.tobytes())
        file.seek(0)
        assert file.read(4) == bytes(4)
        tensor = fromfile(file, "i32", 2)
        assert file.tell() == 12
        tensor.torch().fill_(-1)
        file.seek(4)
        assert file.read(12) == b"\xff" * 8 + NUMBERS[3].tobytes()


@pytest.mark.parametrize("kind", ["rb", "r+b", "bytes", "gzip"])
def test_a_failed_fromfile_leaves_the_cursor(tmp_path, kind):
    (tmp_path / "data").write_bytes(bytes(7))
    with OPENERS[kind][0](tmp_path / "data") as file:
        file.read(1)
        for count in (-1, 0, 2):
            with pytest.raises(ValueError):
                fromfile(file, "f32", count)
            assert file.tell() == 1
    with pytest.raises(TypeError, match="binary"):
        fromfile(io.StringIO("text"), "u8")


def test_a_tensor_opens_as_a_seekable_file():
    array = np.arange(200_000, dtype=">u4").reshape(500, 400).T
    expected = array.astype("<u4").tobytes()
    with tensorfile.as_tensor(array).open() as file:
        assert file.read(6) == expected[:6] and file.tell() == 6
        assert file.seek(-5, os.SEEK_END) == len(expected) - 5
        assert file.read() == expected[-5:]
        file.seek(0)
        assert file.read() == expected
        with pytest.raises(ValueError, match="before the start"):
            file.seek(-1)
    with pytest.raises(ValueError, match="closed"):
        file.read()
