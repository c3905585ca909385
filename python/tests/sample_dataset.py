"""A dataset with a column of each kind, whose rows follow from their numbers."""

import numpy as np
from tensorfile import Dataset

SCHEMA = {
    "id": ("i64", ()),
    "x": ("f32", (3,)),
    "tokens": ("u16", (None,)),
    "boxes": ("i16", (None, 2)),
    "caption": "text",
    "blob": "bytes",
}


def row(number):
    return {
        "id": np.int64(number),
        "x": np.array([number, number / 2, -number], np.float32),
        "tokens": np.arange(number, number + number % 5, dtype=np.uint16),
        "boxes": np.arange(number % 3 * 2, dtype=np.int16).reshape(-1, 2) - np.int16(number),
        "caption": "é\0" * (number % 4),
        "blob": bytes([number % 256, 0] * (number % 3)),
    }


def batch(numbers):
    rows = [row(int(number)) for number in numbers]
    columns = {name: [each[name] for each in rows] for name in SCHEMA}
    columns["id"] = np.array(columns["id"], np.int64)
    columns["x"] = np.array(columns["x"], np.float32).reshape(-1, 3)
    return columns


def write(path, numbers, part=None):
    with Dataset.appender(path, part, schema=SCHEMA) as writer:
        writer.append(batch(numbers))
    return path


def assert_same(found, wanted):
    """Equal in type, dtype, shape and value, all the way down."""
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(found, wanted, strict=True)
    else:
        assert found == wanted
