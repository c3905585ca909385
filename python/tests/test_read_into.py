"""Converting into an array that the caller has."""

import numpy as np
import pytest
import tensorfile


def test_read_into_converts_swaps_and_transposes():
    source = np.arange(6, dtype=">i2").reshape(2, 3).T
    out = np.empty((3, 2), np.float32)
    assert tensorfile.as_tensor(source).read_into(out) is out
    assert out.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_read_into_refuses_another_shape_and_its_own_memory():
    source = np.arange(6, dtype=np.float32)
    with pytest.raises(ValueError, match="shape"):
        tensorfile.as_tensor(source).read_into(np.empty((2, 3), np.float32))
    with pytest.raises(ValueError, match="shares memory"):
        tensorfile.as_tensor(source).read_into(source)
