"""Arrays for the format tests, and the check that the command reads them as NumPy does."""

import math

import numpy as np

NAMES = {
    "bool": "bool",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
    "complex64": "c64",
    "complex128": "c128",
}


def sample(dtype, shape):
    """Seeded values that use every byte of their type. Floats are finite."""
    dtype, random = np.dtype(dtype), np.random.default_rng(list(shape))
    if dtype.kind == "b":
        values = random.integers(2, size=shape)
    elif dtype.kind in "fc":
        real, imaginary = random.normal(size=(2, *shape))
        values = real + 1j * imaginary if dtype.kind == "c" else real
    else:
        return np.ndarray(shape, dtype, bytearray(random.bytes(math.prod(shape) * dtype.itemsize)))
    return np.asarray(values).astype(dtype)


def described(array):
    """The dtype name, shape and bytes that the command should give for an array."""
    if array.dtype.name not in NAMES:
        whole_elements = array.view(f"V{array.itemsize}") if array.itemsize else array
        return f"opaque{array.itemsize}", list(array.shape), whole_elements.tobytes()
    little = array.astype(array.dtype.newbyteorder("<"))
    return NAMES[array.dtype.name], list(array.shape), little.tobytes()


def assert_holds(cli, path, arrays, *flags):
    """The file has these arrays, by name, and no others."""
    tensors = cli.listing(path, *flags)["tensors"]
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        found = tensors[name]["dtype"], tensors[name]["shape"], cli("cat", path, name, *flags)
        assert found == described(array), name
