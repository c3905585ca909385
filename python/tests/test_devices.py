"""Tensors on a GPU. Without one, a stand-in shows that its memory is described and never read."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorfile
import torch
from tensorfile import Tensor, as_tensor

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
UNMAPPED = 0x1000


class StandIn:
    """Reading its address would end the process."""

    device_index = 1

    def __init__(self, **changes):
        interface = {"shape": (4, 6), "typestr": "<f4", "data": (UNMAPPED, False), "version": 3}
        self.__cuda_array_interface__ = interface | changes


def test_a_host_tensor_says_where_it_is():
    tensor = as_tensor(np.ones(2))
    assert (tensor.device, tensor.device_index) == ("cpu", 0)
    assert tensor.to_device("cpu") is tensor.to_device(torch.device("cpu")) is tensor
    with pytest.raises(AttributeError, match="on the CPU"):
        _ = tensor.__cuda_array_interface__
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        tensor.to_device("tpu")


def test_a_cuda_array_is_wrapped_sliced_and_exported():
    tensor = Tensor.from_array(StandIn(stream=7))
    assert (tensor.device, tensor.device_index, tensor.__dlpack_device__()) == ("cuda", 1, (2, 1))
    assert tensor.to_device("cuda") is tensor.to_device("cuda", 1) is tensor
    assert str(tensor) == "tensor(..., device=cuda:1, dtype=float32, shape=(4, 6))"
    interface = tensor[1:, ::2].__cuda_array_interface__
    assert interface["data"] == (UNMAPPED + 24, False)
    assert (interface["shape"], interface["strides"], interface["stream"]) == ((3, 3), (24, 8), 7)
    assert tensor[:0].__cuda_array_interface__["data"][0] == 0
    with pytest.raises(ValueError, match="read-only"):
        Tensor.from_array(StandIn(data=(UNMAPPED, True)))


def test_a_cuda_tensor_crosses_dlpack_and_its_producer_orders_the_streams():
    inner, streams = as_tensor(StandIn()), []

    class Producer:
        def __dlpack__(self, stream=None, **keywords):
            streams.append(stream)
            return inner.__dlpack__(stream=stream, **keywords)

    tensor = as_tensor(Producer())
    assert (tensor.device, tensor.device_index, tensor.shape) == ("cuda", 1, (4, 6))
    assert tensor.__cuda_array_interface__["data"] == (UNMAPPED, False)
    for stream in (9, -1, None):
        tensor.__dlpack__(stream=stream)
    assert streams == [None, 9, 1]


def test_nothing_reads_a_cuda_tensor_from_the_host():
    tensor = as_tensor(StandIn())
    with pytest.raises(AttributeError, match="cuda:1"):
        _ = tensor.__array_interface__
    host = as_tensor(np.ones((4, 6)))
    for read in [
        tensor.numpy,
        tensor.tolist,
        tensor.open,
        tensor.prefetch,
        lambda: bool(tensor),
        lambda: tensor.gather([0]),
        lambda: host.gather(range(4), out=tensor),
        lambda: np.asarray(tensor),
        lambda: memoryview(tensor),
    ]:
        with pytest.raises((TypeError, BufferError), match="on cuda:1"):
            read()


def test_load_hands_tensors_to_pytorch_for_any_device(tmp_path):
    tensorfile.save(tmp_path / "a.safetensors", {"w": np.ones(3)})
    assert tensorfile.load(tmp_path / "a.safetensors", "torch", device="meta")["w"].is_meta
    with pytest.raises(ValueError, match="framework='torch'"):
        tensorfile.load(tmp_path / "a.safetensors", device="cuda")


@cuda
def test_torch_shares_memory_on_a_gpu():
    there = torch.arange(6.0, device="cuda")
    tensor = Tensor.from_array(there)
    for back in (tensor.torch(), torch.from_dlpack(tensor), torch.as_tensor(tensor, device="cuda")):
        assert back.data_ptr() == there.data_ptr()
    assert tensor.to("bf16").to_device("cpu").to("f32").tolist() == there.tolist()
    assert pickle.loads(pickle.dumps(tensor)).device == "cuda"


@cuda
def test_saving_from_and_loading_to_a_gpu(tmp_path):
    there = as_tensor(np.arange(6.0)).to_device("cuda")
    tensorfile.save(tmp_path / "a.safetensors", {"ours": there, "torch": there.torch() + 1})
    loaded = tensorfile.load(tmp_path / "a.safetensors", "torch", device="cuda")
    assert loaded["torch"].is_cuda and torch.equal(loaded["ours"] + 1, loaded["torch"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=cuda)])
def test_the_script_that_checks_a_gpu(device, monkeypatch, capsys):
    script = Path(__file__).parent.parent / "examples/check_cuda.py"
    monkeypatch.setattr("sys.argv", [str(script), "--device", device, "--mib", "0"])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out.count("ok: ") == 8
