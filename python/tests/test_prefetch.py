import os
import sys
import time

import numpy as np
import pytest
import tensorfile

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux evicts a file")

MODEL = {f"layer{number}": np.full(3_000_000, number, np.int32) for number in range(3)}


@pytest.fixture
def cold(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorfile.save(path, MODEL)
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with tensorfile.open(path) as store:
        if store["layer2"].resident_bytes():
            pytest.skip("the temporary folder lives in memory")
    return path


def wait_until_cached(path):
    deadline = time.monotonic() + 60
    with tensorfile.open(path) as store:
        while any(store[name].resident_bytes() < MODEL[name].nbytes for name in MODEL):
            assert time.monotonic() < deadline
            time.sleep(0.005)


@pytest.mark.parametrize("framework", ["numpy", "torch", "tensorfile"])
def test_a_mapped_load_goes_on_reading_after_it_returns(cold, framework):
    loaded = tensorfile.load(cold, framework, mmap=True)
    wait_until_cached(cold)
    for name, wanted in MODEL.items():
        assert np.array_equal(np.from_dlpack(loaded[name]), wanted)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_store_prefetches_in_every_mode(cold, mode):
    with tensorfile.open(cold, mode) as store:
        store.prefetch()
        wait_until_cached(cold)
