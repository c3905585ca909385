"""The drop-in, held against the library that it stands in for."""

import inspect

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensorfile.safetensors.numpy
import tensorfile.safetensors.torch
import torch
from helpers import PLAIN, SMALL_FLOATS, sample
from tensorfile import as_tensor, tree

ours, real = tensorfile.safetensors, safetensors
NAMES = [name for name in PLAIN if name != "complex128"]
ARRAYS = {name: sample(name, (4, 3)) for name in NAMES}
ARRAYS |= {"é scalar": sample("float32", ()), "empty": np.zeros((0, 2), np.float32)}
TENSORS = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}
TENSORS |= {name: as_tensor(sample(name)).torch() for name in SMALL_FLOATS}
TENSORS["pairs"] = torch.ones(2, 3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
FRONTS = pytest.mark.parametrize(("front", "saved"), [("numpy", ARRAYS), ("torch", TENSORS)])


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def assert_same(mine, theirs):
    assert tree.map(type, mine) == tree.map(type, theirs) and tree.equal(mine, theirs)


def test_signatures():
    for front in ("numpy", "torch"):
        mine, theirs = getattr(ours, front), getattr(real, front)
        for name in mine.__all__:
            assert parameters(getattr(mine, name)) == parameters(getattr(theirs, name)), name
    # Its defaults are hidden in native code.
    names = [[p[:2] for p in parameters(module.safe_open)] for module in (ours, real)]
    assert names[0] == names[1]
    assert {name for name in dir(real.safe_open) if name[0] != "_"} <= set(dir(ours.safe_open))


@FRONTS
@pytest.mark.parametrize("metadata", [None, {"kéy": 'v"\n'}])
def test_each_reads_what_the_other_writes(tmp_path, front, saved, metadata):
    mine, theirs = getattr(ours, front), getattr(real, front)
    data = theirs.save(saved, metadata)
    assert mine.save(saved, metadata) == data
    assert_same(mine.load(data), saved)
    mine.save_file(saved, tmp_path / "mine.bin", metadata)
    theirs.save_file(saved, tmp_path / "theirs.bin", metadata)
    for path in tmp_path.iterdir():
        assert_same(theirs.load_file(path), saved)
        for backend in ("mmap", "pread"):
            assert_same(mine.load_file(path, backend=backend), saved)
        assert list(mine.load_file(path)) == list(theirs.load_file(path))
        assert real.safe_open(path, "np").metadata() == metadata
        assert ours.safe_open(path, "np").metadata() == metadata


@pytest.mark.parametrize("framework", ["np", "pt"])
def test_safe_open(tmp_path, framework):
    path = tmp_path / "a.safetensors"
    real.numpy.save_file(ARRAYS, path)
    before = path.read_bytes()
    with ours.safe_open(path, framework) as mine, real.safe_open(path, framework) as theirs:
        assert (mine.keys(), mine.offset_keys()) == (theirs.keys(), theirs.offset_keys())
        assert_same(mine.get_tensors(), theirs.get_tensors())
        for name in ARRAYS:
            a, b = mine.get_slice(name), theirs.get_slice(name)
            assert (a.get_shape(), a.get_dtype()) == (b.get_shape(), b.get_dtype())
        keys = [1, slice(1, 3), (slice(None), slice(1, None)), (2, 1)]
        keys += [(..., -1), slice(None, None, 2), [2, 0]] if framework == "pt" else []
        for key in keys:
            assert_same(mine.get_slice("int16")[key], theirs.get_slice("int16")[key])
        mine.get_tensor("float32")[:] = 0
        assert mine.get_tensor("float32").all() and path.read_bytes() == before


@pytest.mark.parametrize("module", [ours, real])
def test_errors(tmp_path, module):
    path = tmp_path / "a.safetensors"
    with pytest.raises(FileNotFoundError):
        module.safe_open(path, "np")
    with pytest.raises(TypeError):
        module.numpy.save(ARRAYS, {"n": 1})
    with pytest.raises(ValueError):
        module.torch.save({"a": [1]})
    module.numpy.save_file(ARRAYS, path)
    with module.safe_open(path, "np") as file, pytest.raises(module.SafetensorError):
        file.get_tensor("absent")
    for fail in (
        file.keys,
        lambda: module.safe_open(path, "nonsense"),
        lambda: module.numpy.load(path.read_bytes()[:-1]),
    ):
        with pytest.raises(module.SafetensorError):
            fail()


@pytest.mark.parametrize("arrays", [{"__metadata__": np.ones(1)}, {"a": np.ones(1, complex)}])
def test_what_the_format_cannot_hold_is_refused(tmp_path, arrays):
    with pytest.raises(ours.SafetensorError, match="safetensors (keeps|cannot hold)"):
        ours.numpy.save(arrays)
    with pytest.raises(ours.SafetensorError, match="safetensors (keeps|cannot hold)"):
        ours.numpy.save_file(arrays, tmp_path / "a.safetensors")


def test_metadata_that_the_stock_reader_found_in_our_file_can_be_saved(tmp_path):
    path = tmp_path / "a.safetensors"
    tensorfile.save(path, ARRAYS, {"by": "me"})
    metadata = real.safe_open(path, "np").metadata()
    assert len(metadata) > 1
    assert ours.numpy.save(ARRAYS, metadata) == real.numpy.save(ARRAYS, {"by": "me"})
    ours.numpy.save_file(ARRAYS, path, metadata)
    assert real.safe_open(path, "np").metadata() == {"by": "me"}


@pytest.mark.parametrize(("saver", "loader"), [(ours, real), (real, ours)])
def test_models_with_tied_weights(tmp_path, saver, loader):
    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        layers[1].weight = layers[0].weight
        return layers

    path, first, second = str(tmp_path / "a.safetensors"), model(), model()
    saver.torch.save_model(first, path)
    assert loader.torch.load_model(second, path) == (set(), [])
    assert tree.equal(first.state_dict(), second.state_dict())
    with pytest.raises(RuntimeError, match="0.bias"):
        loader.torch.load_model(torch.nn.Linear(2, 2), path)
