"""A file's tensors reach NumPy and PyTorch where they are."""

import gc
import hashlib
import io
import sys
import warnings

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensorfile
import torch
from helpers import PLAIN, SMALL_FLOATS, address, mapped_file, raw, sample

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

WAYS_OUT = {
    "numpy": lambda t: t.numpy(),
    "asarray": np.asarray,
    "buffer": lambda t: np.asarray(memoryview(t)),
    "numpy_dlpack": np.from_dlpack,
    "torch": lambda t: t.torch(),
    "torch_dlpack": torch.from_dlpack,
    "legacy_dlpack": lambda t: torch.from_dlpack(t.__dlpack__()),
}
each_way = pytest.mark.parametrize("way", WAYS_OUT.values(), ids=WAYS_OUT)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w": VALUES}, path)
    return path


@each_way
def test_in_update_mode_writes_reach_the_file(path, way):
    with tensorfile.open(path, "r+") as store:
        part = store["w"][1:, ::2]
        array = way(part)
        assert address(array) == address(store["w"]) + 24
        array[0, 1] = -1
        store.flush()
        assert safetensors.numpy.load_file(path)["w"][1, 2] == -1


@linux
@each_way
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_arrays_lie_in_the_mapping_and_outlive_the_store(path, way, mode):
    with tensorfile.open(path, mode) as store:
        array = way(store["w"][1:].T)
    del store
    gc.collect()
    assert mapped_file(array) == str(path)
    assert array.tolist() == VALUES[1:].T.tolist()


@pytest.mark.parametrize("way", ["numpy", "asarray", "buffer", "numpy_dlpack"])
def test_in_read_mode_arrays_are_read_only(path, way):
    array = WAYS_OUT[way](tensorfile.open(path)["w"])
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_in_read_mode_numpy_sees_one_address_every_way(path):
    store = tensorfile.open(path)
    arrays = [WAYS_OUT[way](store["w"]) for way in ("numpy", "asarray", "buffer")]
    assert {address(array) for array in arrays} == {address(store["w"])}


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("rows", [4, 100_000])
@pytest.mark.parametrize("way", ["torch", "torch_dlpack", "legacy_dlpack"])
def test_in_read_mode_what_torch_writes_is_seen_by_nothing_else(tmp_path, way, rows, mmap):
    path, shared = tmp_path / "tied.safetensors", np.ones((rows, 2), np.float32)
    tensorfile.save(path, {"w": shared, "tied": shared})
    before, store = path.read_bytes(), tensorfile.open(path, mmap=mmap)
    tensor = store["w"]
    seen = tensor.numpy()
    with warnings.catch_warnings(action="error"):
        results = [WAYS_OUT[way](t).add_(1) for t in (tensor, tensor, tensor[1:], store["tied"])]
    assert all((result == 2).all() for result in results)
    assert (seen == 1).all() and (tensor.to("f64").numpy() == 1).all()
    assert path.read_bytes() == before


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_torch_may_even_write_through_a_read_only_numpy_array(path):
    before = path.read_bytes()
    torch.from_numpy(tensorfile.open(path)["w"].numpy()).add_(1)
    assert path.read_bytes() == before


def test_a_store_whose_file_was_replaced_still_gives_the_old_bytes(path):
    store = tensorfile.open(path)
    tensorfile.save(path, {"w": VALUES + 100})
    assert store.is_stale()
    assert store["w"].torch().add_(1).tolist() == (VALUES + 1).tolist()
    assert store["w"].numpy().tolist() == VALUES.tolist()


def test_copy_on_write_shares_writes_but_keeps_them_from_the_file(path):
    before = path.read_bytes()
    with tensorfile.open(path, "c") as store:
        store["w"].torch().zero_()
        assert not store["w"].numpy().any()
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", [name for name in PLAIN + SMALL_FLOATS if name != "complex128"])
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 2)])
def test_every_dtype_reaches_both_libraries(tmp_path, name, shape):
    path, expected = tmp_path / "t.safetensors", sample(name, shape)
    flat = torch.tensor(list(expected.tobytes()), dtype=torch.uint8)
    safetensors.torch.save_file({"t": flat.view(getattr(torch, name)).reshape(shape)}, path)
    tensor = tensorfile.open(path)["t"]
    assert (tensor.dtype.name, tensor.shape) == (name, shape)
    array, there = tensor.numpy(), tensor.torch()
    assert (array.dtype, array.shape, array.tobytes()) == (expected.dtype, shape, raw(flat))
    assert (there.dtype, there.shape, raw(there)) == (getattr(torch, name), shape, raw(flat))


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_the_array_interface_says_why_it_cannot_name_small_floats(name):
    tensor = tensorfile.as_tensor(sample(name))
    with pytest.raises(RuntimeError, match=f"no type string for {name}"):
        _ = tensor.__array_interface__
    with pytest.raises(BufferError, match="no format"):
        memoryview(tensor)
    assert hashlib.sha256(tensor).digest() == hashlib.sha256(sample(name).tobytes()).digest()


@pytest.mark.parametrize("stored", [VALUES.astype(">f4"), np.asfortranarray(VALUES)])
def test_npy_files_keep_their_layout_for_numpy_and_suit_torch(tmp_path, stored):
    np.save(tmp_path / "a.npy", stored)
    tensor = tensorfile.open(tmp_path / "a.npy")["data"]
    assert (tensor.numpy().dtype, tensor.numpy().strides) == (stored.dtype, stored.strides)
    assert tensor.torch().tolist() == VALUES.tolist()
    assert tensor[::-1].torch().tolist() == VALUES[::-1].tolist()


def test_writable_memory_is_never_silently_copied_for_torch():
    for array, why in [(VALUES.astype(">f4"), "byte order"), (VALUES[::-1], "negative stride")]:
        tensor = tensorfile.as_tensor(array)
        with pytest.raises(BufferError, match=why):
            tensor.torch()
        assert np.from_dlpack(tensor, copy=True).tolist() == array.tolist()


def test_misaligned_weights_are_aligned_for_torch(tmp_path):
    header = b'{"w":{"dtype":"F32","shape":[4,6],"data_offsets":[0,96]}}  '
    path = tmp_path / "odd.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + VALUES.tobytes())
    tensor = tensorfile.open(path)["w"]
    assert address(tensor.numpy()) % 4 == 3 and not tensor.numpy().flags.aligned
    there = tensor.torch()
    assert there.data_ptr() % 4 == 0 and there.tolist() == VALUES.tolist()
    with pytest.raises(BufferError, match="misaligned"):
        tensor.__dlpack__(copy=False)


def test_dlpack_keywords():
    frozen = tensorfile.frombuffer(bytes(8), "f32")
    assert '"dltensor_versioned"' in repr(frozen.__dlpack__(max_version=(1, 0)))
    assert '"dltensor"' in repr(frozen.copy().__dlpack__())
    assert frozen.__dlpack_device__() == (1, 0)
    assert address(np.from_dlpack(frozen, copy=False)) == address(frozen)
    copy = np.from_dlpack(frozen, copy=True)
    assert address(copy) != address(frozen) and copy.flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__()
    with pytest.raises(BufferError, match="to_device"):
        frozen.__dlpack__(dl_device=(2, 0))


def test_the_buffer_protocol_honours_what_is_asked(path):
    tensor = tensorfile.open(path)["w"]
    view = memoryview(tensor.T)
    assert (view.format, view.shape, view.strides, view.readonly) == ("f", (6, 4), (4, 24), True)
    assert memoryview(tensor[1, 1]).tolist() == 7
    with pytest.raises(BufferError, match="not contiguous"):
        hashlib.sha256(tensor.T)
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"x").readinto(tensor)


def test_arrays_that_live_until_the_interpreter_ends_do_no_harm(path, python):
    code = """
        import numpy, sys, tensorfile
        stored = tensorfile.open(sys.argv[1])["w"]
        lent = tensorfile.as_tensor(numpy.ones(3))
        sys.kept = [stored.numpy(), numpy.from_dlpack(lent), lent.__dlpack__(), memoryview(stored)]
        sys.kept.append(sys.kept)
    """
    python(code, path)
