"""Stores and shared tensors pickle by reference, and tensors by value."""

import copy
import copyreg
import errno
import io
import os
import pickle
import warnings

import numpy as np
import pytest
import tensorfile
import torch
from helpers import address, raw, sample
from tensorfile import SharedTensor, as_tensor


def out_of_band(value):
    buffers = []
    stream = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    assert len(stream) < 1024
    return pickle.loads(stream, buffers=buffers)


def test_a_store_is_a_reference_that_another_process_opens(tmp_path, python, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    tensorfile.save("a.safetensors", {f"w{n}": np.full(100, n) for n in range(100)})
    stream = pickle.dumps(tensorfile.open("a.safetensors"))
    assert len(stream) < 1024
    assert python(f"import pickle; print(pickle.loads({stream!r})['w7'][0].tolist())") == "7"
    with pytest.raises(TypeError, match="mode 'r'"):
        pickle.dumps(tensorfile.open("a.safetensors", "c"))


def test_a_replaced_file_is_noticed_even_if_its_inode_recurs(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.zeros(3))
    os.utime(path, (1, 1))
    stream = pickle.dumps(tensorfile.open(path))
    path.unlink()
    with pytest.raises(FileNotFoundError):
        pickle.loads(stream)
    np.save(path, np.ones(3))
    with pytest.raises(OSError, match="replaced") as caught:
        pickle.loads(stream)
    assert caught.value.errno == errno.ESTALE


def test_a_shared_tensor_is_a_reference(python):
    shared = SharedTensor.create("i64", (10_000,))
    name, stream = shared.name, pickle.dumps(shared)
    assert len(stream) < 1024
    python(f"import pickle; pickle.loads({stream!r})[3] = 9")
    assert pickle.loads(stream)[3].tolist() == 9
    shared.unlink()
    successor = SharedTensor.create("i64", (10_000,), name)
    if os.path.isdir("/dev/shm"):
        with pytest.raises(OSError, match="replaced"):
            pickle.loads(stream)
    assert successor[3].tolist() == 0


@pytest.mark.parametrize(
    "array",
    [sample("bfloat16"), sample("int32").astype(">i4").T, sample("float32", ()), np.zeros((0, 3))]
    + [np.array(["ab", "c"])],
    ids=["bf16", "strided", "scalar", "empty", "text"],
)
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_pickle_by_value(array, protocol):
    tensor = as_tensor(array)
    back = pickle.loads(pickle.dumps(tensor, protocol))
    assert (back.dtype, back.shape, back.writable) == (tensor.dtype, array.shape, True)
    assert back.tolist() == array.tolist() and not np.shares_memory(back.numpy(), array)


def test_tensors_go_out_of_band_with_no_copy(tmp_path):
    array = sample("bfloat16", (1000, 4))
    assert address(out_of_band(as_tensor(array)).numpy()) == address(array)
    tensorfile.save(tmp_path / "a.safetensors", {"w": array})
    stored = tensorfile.open(tmp_path / "a.safetensors")["w"]
    back = out_of_band(stored)
    assert address(back.numpy()) == address(stored.numpy()) and not back.writable
    assert copy.deepcopy(stored).writable


@pytest.fixture
def reducer():
    tensorfile.register_torch_reducer()
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield caught
    del copyreg.dispatch_table[torch.Tensor]


TORCH_DTYPES = {
    value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype) and not str(value).startswith("torch.q")
}


@pytest.mark.parametrize("dtype", sorted(TORCH_DTYPES, key=str), ids=str)
def test_the_reducer_takes_every_dtype_with_no_copy(reducer, dtype):
    data = torch.ones(2000 * dtype.itemsize, dtype=torch.uint8).view(dtype)
    for tensor in (data.reshape(1000, 2), data[1], data[::2][:1], data[:0]):
        back = out_of_band(tensor)
        assert (back.dtype, back.shape, back.device) == (dtype, tensor.shape, tensor.device)
        assert back.data_ptr() == tensor.data_ptr() or not tensor.numel()


def test_the_reducer_detaches_and_warns_once_of_each_thing(reducer):
    leaf = torch.arange(6.0, requires_grad=True)
    for protocol in (4, 5):
        back = pickle.loads(pickle.dumps(leaf * 2, protocol))
        assert not back.requires_grad and raw(back) == raw(leaf * 2)
    assert [warning.category for warning in reducer] == [tensorfile.ReadOnlyWarning]
    for copied in (leaf.reshape(2, 3).T, torch.tensor([1j]).conj()):
        assert torch.equal(out_of_band(copied), copied)
    assert [warning.category for warning in reducer[1:]] == [tensorfile.CopyWarning]


def test_the_reducer_leaves_torch_save_and_sparse_tensors_working(reducer):
    file = io.BytesIO()
    torch.save({"w": torch.ones(2)}, file)
    assert torch.load(io.BytesIO(file.getvalue()))["w"].tolist() == [1, 1]
    assert copy.copy(torch.ones(2, requires_grad=True)).requires_grad and not reducer
    assert pickle.loads(pickle.dumps(torch.eye(2).to_sparse())).to_dense().trace() == 2


def test_the_reducer_names_what_it_could_not_handle(reducer):
    with pytest.raises(pickle.PicklingError, match=r"torch.float32, shape \(2,\) and device cpu"):
        torch.vmap(pickle.dumps)(torch.ones(3, 2))
    rebuild, (payload, dtype, _, device) = copyreg.dispatch_table[torch.Tensor](torch.ones(3))
    with pytest.raises(RuntimeError, match=r"torch.float32, shape \(4,\) and device cpu"):
        rebuild(payload, dtype, (4,), device)
