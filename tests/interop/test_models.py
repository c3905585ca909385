"""Published models, downloaded by name, held against the safetensors library."""

import json
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET = "timm/resnet18.a1_in1k"


def download(name):
    return hf_hub_download(name, "model.safetensors")


def tensors(path):
    with safe_open(path, "pt") as file:
        for name in file.offset_keys():
            yield name, file.get_tensor(name)


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(name, found, wanted):
    # Apart, so that a failure does not print megabytes.
    same = (found.dtype, found.shape, raw(found)) == (wanted.dtype, wanted.shape, raw(wanted))
    assert same, name


@pytest.fixture
def scratch(tmp_path):
    """A folder that is emptied afterwards, since pytest keeps its own."""
    yield tmp_path
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.parametrize("model", [GPT2, SMOLLM, RESNET])
def test_every_tensor_has_the_librarys_bytes(cli, model):
    path = download(model)
    listed = cli.listing(path)["tensors"]
    with safe_open(path, "pt") as file:
        assert listed.keys() == set(file.keys())
        for name, found in listed.items():
            assert found["dtype"] == file.get_slice(name).get_dtype().lower()
            assert found["shape"] == file.get_slice(name).get_shape()
            same = cli("cat", path, name) == raw(file.get_tensor(name))
            assert same, name


def test_gpt2_is_misaligned_and_its_shards_are_not(cli, scratch):
    path = download(GPT2)
    assert cli.listing(path)["tensors"]["wte.weight"]["offset"] % 4 != 0
    cli("convert", path, scratch, "--max-shard-size", "200MB")
    assert all(tensor["offset"] % 4 == 0 for tensor in cli.listing(scratch)["tensors"].values())

    shards = json.loads((scratch / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) > 2
    for name, wanted in tensors(path):
        with safe_open(scratch / shards[name], "pt") as shard:
            assert_same(name, shard.get_tensor(name), wanted)


@pytest.mark.parametrize("model", [SMOLLM, RESNET])
def test_the_library_reads_our_copy(cli, scratch, model):
    path, copy = download(model), scratch / "copy.safetensors"
    cli("convert", path, copy)
    cli("diff", path, copy)
    with safe_open(copy, "pt") as file:
        for name, wanted in tensors(path):
            assert_same(name, file.get_tensor(name), wanted)


# A debug build converts floats slowly, so these take one block of each model.
@pytest.mark.parametrize(
    ("model", "block", "dtype"),
    [
        (GPT2, "h.5.attn.*", torch.float16),
        (SMOLLM, "model.layers.5.*", torch.float32),
        (RESNET, "layer3.*", torch.float16),
    ],
)
def test_numpy_reads_what_torch_would_convert_to(cli, scratch, model, block, dtype):
    path = download(model)
    cli("convert", path, scratch / "block.npz", "--only", block, "--dtype", dtype)
    wanted = {name: tensor for name, tensor in tensors(path) if fnmatchcase(name, block)}
    with np.load(scratch / "block.npz") as arrays:
        assert set(arrays) == wanted.keys()
        for name, tensor in wanted.items():
            converted = tensor.to(dtype) if tensor.is_floating_point() else tensor
            assert_same(name, torch.from_numpy(arrays[name]), converted)


def test_show_agrees_with_numpy(cli):
    path, name = download(RESNET), "fc.weight"
    values = dict(tensors(path))[name].double().numpy()
    _, _, figures, histogram = cli("show", path, name).decode().split("\n\n")
    figures = dict(line.split() for line in figures.splitlines())
    for figure in ("min", "max", "mean", "std"):
        assert float(figures[figure]) == pytest.approx(getattr(values, figure)(), rel=1e-5)
    counts = [int(line.split()[1].replace(",", "")) for line in histogram.splitlines()[1:]]
    assert counts == np.histogram(values)[0].tolist()
