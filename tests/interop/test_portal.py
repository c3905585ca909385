"""portal unpacks what we pack and we unpack what it packs, and shared memory crosses both ways."""

import json
import random
import struct
import subprocess
import sys
from multiprocessing import resource_tracker, shared_memory

import ml_dtypes
import msgpack
import numpy as np
import portal
import pytest

NUMBERS = ["?", "i1", "u1", "<i2", ">u2", ">i4", "<u4", "<i8", ">i8", "<u8", "<f2", ">f4", "<f8"]
OTHERS = ["<c8", ">c16", "<U3", ">U1", "S5", "V2", "V7", "u1,<f4", np.longdouble]


@pytest.fixture(scope="module")
def pipe(example):
    return example("pack_pipe")


def pack(tree):
    return b"".join(portal.pack(tree))


def framed(message):
    return struct.pack("<Q", len(message)) + message


def read_frame(stream):
    return stream.read(struct.unpack("<Q", stream.read(8))[0])


def by_hand(spec, buffer):
    """A message of one leaf, which portal itself may have no way to write."""
    buffers = [msgpack.packb(None), msgpack.packb([spec]), buffer]
    return struct.pack("<4Q", 3, *map(len, buffers)) + b"".join(buffers)


def shown(pipe, message):
    """Each tensor's name, dtype, shape and values, as we read them."""
    lines = (line.split("\t") for line in pipe("show", input=framed(message)).decode().splitlines())
    return [(name, dtype, json.loads(shape), json.loads(v)) for name, dtype, shape, v in lines]


def assert_repacked(pipe, *trees):
    messages = b"".join(framed(pack(tree)) for tree in trees)
    assert pipe("answer", input=messages) == messages


def random_tree(rng, levels):
    size = rng.choice([0, 1, 2, 3, 17 if levels == 1 else 2])
    match rng.randrange(9 if levels else 6):
        case 0:
            return rng.choice([None, True, False, float("nan"), -0.0, float("inf"), rng.random()])
        case 1:
            return rng.randrange(-(2**63), 2**64) >> rng.randrange(64)
        case 2:
            return "é🦀x" * size
        case 3:
            return rng.randbytes(size)
        case 4 | 5:
            dtype = np.dtype(rng.choice(NUMBERS + OTHERS[:-2]))
            shape = [rng.randrange(4) for _ in range(rng.randrange(4))]
            data = rng.randbytes(dtype.itemsize * int(np.prod(shape)))
            return np.frombuffer(data, dtype).reshape(shape)
        case 6:
            return rng.choice([list, tuple])(random_tree(rng, levels - 1) for _ in range(size))
        case _:
            keys = [rng.choice([str(n), b"%d" % n, "k" * 40 + str(n)]) for n in range(size)]
            rng.shuffle(keys)
            return {key: random_tree(rng, levels - 1) for key in keys}


def test_random_trees_are_repacked_byte_for_byte(pipe):
    rng = random.Random(0)
    assert_repacked(pipe, *([random_tree(rng, 4) for _ in range(3)] for _ in range(300)))


def test_every_type_that_portal_carries_is_repacked_byte_for_byte(pipe):
    shapes = [(), (0,), (2, 0, 3), (2, 3)]
    assert_repacked(pipe, *(np.zeros(s, dtype) for dtype in NUMBERS + OTHERS for s in shapes))


def test_every_width_of_length_and_key_is_repacked_byte_for_byte(pipe):
    sizes = [0, 15, 16, 31, 32, 127, 128, 255, 256, 65535, 65536]
    integers = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)]
    assert_repacked(
        pipe,
        *([None] * size for size in sizes),
        *({str(n): [] for n in range(size)} for size in sizes),
        {"k" * size: np.zeros((size, 0)) for size in sizes},
        {b"k" * size: np.zeros(size, "u1") for size in sizes},
        np.zeros((2**32, 0), "u1"),
        dict.fromkeys([*integers, -(2**63), 2**64 - 1]),
        {None: 0, True: 1, 0.5: 2},
    )


def test_we_read_the_values_that_portal_packs(pipe):
    arrays = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in NUMBERS]
    names = ["bool", *(f"{array.dtype.kind}{array.itemsize * 8}" for array in arrays[1:])]
    assert shown(pipe, pack({"skew": "odd", "arrays": tuple(arrays)})) == [
        (f"arrays.{n}", name, [2, 3], array.astype(float).ravel().tolist())
        for n, (name, array) in enumerate(zip(names, arrays, strict=True))
    ]


@pytest.mark.parametrize(
    ("dtype", "ours"),
    [
        (ml_dtypes.bfloat16, "bf16"),
        (ml_dtypes.float8_e4m3fn, "f8_e4m3"),
        (ml_dtypes.float8_e5m2, "f8_e5m2"),
        (ml_dtypes.float8_e4m3fnuz, "f8_e4m3fnuz"),
        (ml_dtypes.float8_e5m2fnuz, "f8_e5m2fnuz"),
        (ml_dtypes.float8_e8m0fnu, "f8_e8m0"),
    ],
)
def test_portal_unpacks_small_floats_once_ml_dtypes_is_imported(pipe, dtype, ours):
    array = np.array([0.5, 1, 4], dtype)
    message = by_hand(["array", [3], array.dtype.name], array.tobytes())
    assert shown(pipe, message) == [("data", ours, [3], [0.5, 1, 4])]
    unpacked = portal.unpack(pipe("answer", input=framed(message))[8:])
    assert (unpacked.dtype, unpacked.tolist()) == (array.dtype, [0.5, 1, 4])


@pytest.mark.parametrize(
    ("spec", "buffer", "error"),
    [
        (["tensorfile.int"], b"%d" % 2**100, NotImplementedError),
        (["array", [2], "tensorfile.f4"], b"\x21", TypeError),
    ],
)
def test_portal_refuses_the_other_extensions_rather_than_misread_them(pipe, spec, buffer, error):
    reply = pipe("answer", input=framed(by_hand(spec, buffer)))[8:]
    assert reply == by_hand(spec, buffer)
    with pytest.raises(error, match="tensorfile"):
        portal.unpack(reply)


def test_portal_unpacks_our_tree_and_writes_our_shared_memory(pipe):
    with subprocess.Popen([pipe.path, "ask"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as us:
        message = read_frame(us.stdout)
        tree = portal.unpack(message)
        shared = tree["image"]
        expected = {
            "image": shared,
            "box": np.array([[1, 3], [2, 4]], "i2"),
            "caption": "a café",
            "digest": b"\xde\xad",
            "extra": [-7, 2**64 - 1, 0.25, True, None],
        }
        assert message == pack(expected) == pack(tree)
        assert tree["box"].tolist() == [[1, 3], [2, 4]]
        assert shared.array.dtype == np.float32
        np.testing.assert_array_equal(shared.array, np.arange(256 * 256).reshape(256, 256))

        shared.array[...] *= 2
        us.communicate(framed(pack(tree)), timeout=60)
    assert us.returncode == 0
    with pytest.raises(FileNotFoundError):
        shared_memory.SharedMemory(shared.name)
    assert shared.array[0, 1] == 2, "the memory outlives its name"
    # Python took it on itself to remove the name at exit, and would warn that it is gone.
    resource_tracker.unregister(f"/{shared.name}", "shared_memory")


@pytest.mark.parametrize("dtype", ["<f4", ">i2", "u1"])
def test_we_write_portals_shared_array_and_leave_its_name(pipe, dtype):
    shared = portal.SharedArray((2, 3), dtype)
    try:
        shared.array[...] = [[1, 2, 3], [4, 5, 6]]
        assert_repacked(pipe, {"x": shared})
        assert shared.array.tolist() == [[2, 4, 6], [8, 10, 12]]
        shared_memory.SharedMemory(shared.name).close()
    finally:
        shared.close()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems round sizes up to pages")
def test_plain_shared_memory_is_attached_if_it_is_large_enough(pipe):
    memory = shared_memory.SharedMemory(create=True, size=3)
    try:
        memory.buf[:] = b"\1\2\3"
        pipe("answer", input=framed(by_hand(["sharray", [2], "|u1", memory.name], b"\0")))
        assert bytes(memory.buf) == b"\2\4\3"
        too_long = by_hand(["sharray", [4], "|u1", memory.name], b"\0")
        assert b"needs 4 bytes" in pipe.run("answer", input=framed(too_long)).stderr
    finally:
        memory.close()
        memory.unlink()


@pytest.mark.parametrize("name", ["checkpoint", "pack_pipe"])
def test_the_example_runs_by_itself(example, name):
    example(name)()
