"""`load_into` for DTensors, on four gloo ranks that talk over loopback."""

import sys

import pytest

RANKS = """
import contextlib, os
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import gguf, numpy as np, tensorfile, torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tensorfile.torch import load_into
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 3))

torch.set_num_threads(1)
wholes = {str(shape): torch.randn(shape) for shape in [(8, 12), (7, 5), (2, 3), (1, 9)]}
tensorfile.save("wholes.safetensors", wholes)
tensorfile.save("network.safetensors", network().state_dict())
codes = gguf.quantize(np.random.default_rng(0).random((3, 96), "f4"), gguf.GGMLQuantizationType.Q8_0)
tensorfile.save("q.gguf", {"q": tensorfile.as_tensor(codes).view("q8_0")})

def check_placements(mesh, placements, rank):
    expected = {
        name: distribute_tensor(whole, mesh, placements, src_data_rank=None)
        for name, whole in wholes.items()
    }
    for device in ("cpu", "meta"):
        target, read = {name: torch.zeros_like(it).to(device) for name, it in expected.items()}, [0]
        # A collective would leave the ranks that come later waiting.
        for turn in range(4):
            if turn == rank:
                load_into(target, "wholes.safetensors", progress=lambda done, _: read.append(done))
            dist.barrier()
        for name, tensor in target.items():
            assert tensor.placements == expected[name].placements
            assert torch.equal(tensor.to_local(), expected[name].to_local()), (placements, name)
        assert read[-1] == sum(it.to_local().nbytes for it in target.values())

def check(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/meeting", rank=rank, world_size=4)
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for placement in (Shard(0), Shard(1), Replicate(), _StridedShard(1, split_factor=3)):
        check_placements(line, [placement], rank)
    for placements in [
        (Shard(0), Shard(1)), (Shard(0), Shard(0)), (Replicate(), Shard(1)),
        (_StridedShard(0, split_factor=2), Shard(0)),
    ]:
        check_placements(square, placements, rank)

    quantized = {"q": distribute_tensor(torch.zeros(3, 96), line, [Shard(1)])}
    load_into(quantized, "q.gguf")
    assert torch.equal(quantized["q"].full_tensor(), tensorfile.load("q.gguf", "torch")["q"])

    partial = {"(2, 3)": DTensor.from_local(torch.zeros(2, 3), line, [Partial()])}
    with contextlib.suppress(tensorfile.MismatchError):
        load_into(partial, "wholes.safetensors", strict=False)
        raise AssertionError("a partial sum was loaded")

    inputs = torch.ones(2, 6)
    for device in ("cpu", "meta"):
        model = network().to(device)
        for parameter in model.parameters():
            parameter.detach().zero_()
        parallelize_module(model, square["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=square["dp"])
        assert load_into(model, "network.safetensors") == ([], [])
        for name, tensor in network().state_dict().items():
            assert torch.equal(model.state_dict()[name].full_tensor(), tensor), name
        outputs = model(inputs)
        torch.testing.assert_close(outputs, network()(inputs))
        outputs.sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())

    # Cut one way when it is saved, and another when it is loaded.
    saved = {name: distribute_tensor(it, square, [Shard(1), Shard(0)]) for name, it in wholes.items()}
    dcp.save(saved, checkpoint_id="checkpoint")
    target = {name: distribute_tensor(it * 0, line, [Shard(0)]) for name, it in wholes.items()}
    load_into(target, "checkpoint")
    assert all(torch.equal(target[name].full_tensor(), it) for name, it in wholes.items())
    dist.barrier()

torch.multiprocessing.start_processes(check, nprocs=4, start_method="fork")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and names the loopback interface")
def test_each_rank_reads_its_own_part_and_no_more(python):
    python(RANKS)
