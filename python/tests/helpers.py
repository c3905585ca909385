import ml_dtypes
import numpy as np
import torch

PLAIN = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
SMALL_FLOATS = [
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
]


def address(array):
    if isinstance(array, torch.Tensor):
        return array.data_ptr()
    return array.__array_interface__["data"][0]


def sample(name, shape=(2, 3)):
    """Powers of two, which every dtype holds exactly."""
    values = 2 ** (np.arange(np.prod(shape, dtype=int)) % 6)
    return values.reshape(shape).astype(getattr(ml_dtypes, name, name))


def raw(tensor):
    """The bytes of a torch tensor."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def mapped_file(array):
    """The path of the file in whose mapping the array starts, or None. Linux only."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, *_, path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address(array) < end:
                return path if path.startswith("/") else None
