"""Arrays from a store in mode "r" are safe to write, and hold no descriptor."""

import os
import sys

import numpy as np
import pytest
import tensorfile
import torch
from helpers import mapped_file

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:The given NumPy array is not writable"),
]

CHANGES = {
    "saved_over": lambda path: tensorfile.save(path, {"w": np.zeros(3)}),
    "renamed": lambda path: path.rename(path.with_name("other")),
    "deleted": os.unlink,
    "touched": lambda path: os.utime(path, (1, 1)),
}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorfile.save(path, {"w": np.ones((2000, 1000), np.float32)})
    return path


@pytest.mark.parametrize("torch_first", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_arrays_can_be_written_whatever_became_of_the_file(path, change, torch_first):
    store = tensorfile.open(path)
    change(path)
    ways = [lambda t: torch.from_numpy(t.numpy()), lambda t: t.torch(), lambda t: t[1:].torch()]
    results = [way(store["w"]).add_(1) for way in (ways[::-1] if torch_first else ways)]
    assert mapped_file(results[0]).startswith(str(path.parent))
    assert all((result == 2).all() for result in results)
    assert (store["w"].copy().numpy() == 1).all()


def mapped_bytes(path):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(path) in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_a_repeated_range_maps_just_itself_and_keeps_the_lock(path):
    with tensorfile.open(path, lock=True) as store:
        whole, before = store["w"].torch(), mapped_bytes(path)
        part = store["w"][100:200].torch()
    assert mapped_file(part) == str(path)
    assert 0 <= mapped_bytes(path) - before - part.nbytes <= 2 * os.sysconf("SC_PAGE_SIZE")
    del whole
    with pytest.raises(BlockingIOError):
        tensorfile.open(path, "r+")
    del part
    tensorfile.open(path, "r+").close()


def test_distinct_tensors_share_one_mapping(tmp_path):
    path = tmp_path / "many.safetensors"
    tensorfile.save(path, {str(number): np.full(2, number) for number in range(500)})
    loaded = tensorfile.load(path, "torch", mmap=True)
    with open("/proc/self/maps") as maps:
        assert sum(str(path) in line for line in maps) <= 3
    assert mapped_file(loaded["499"]) == str(path)


def test_more_clips_and_shards_than_descriptors(python, path):
    code = """
        import os, resource, numpy as np, tensorfile

        arrays = {f"w{number}": np.full(4, number) for number in range(1100)}
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        os.mkdir("sharded")
        tensorfile.save("sharded", arrays, max_shard_size=32)
        descriptors = len(os.listdir("/proc/self/fd"))
        with tensorfile.open("model.safetensors") as store:
            clips = [np.from_dlpack(store["w"][at : at + 100]) for at in range(1100)]
        mapped, copied = tensorfile.load("sharded", mmap=True), tensorfile.load("sharded")
        assert tensorfile.tree.equal(mapped, arrays) and tensorfile.tree.equal(copied, arrays)
        assert all(clip[-1, -1] == 1 for clip in clips)
        print(len(os.listdir("sharded")), len(os.listdir("/proc/self/fd")) - descriptors)
    """
    assert python(code) == "1101 0"
