"""`dequantize=True`. tests/interop/test_quantized.py holds each scheme against its library."""

import json
import pickle

import numpy as np
import pytest
import tensorfile
import torch

SCHEME = {"quant_method": "fp8", "weight_block_size": [16, 16]}
SEEDED = torch.Generator().manual_seed(0)
CODES = torch.randn(40, 50, generator=SEEDED).to(torch.float8_e4m3fn)
SCALES = torch.rand(3, 4, generator=SEEDED)
WEIGHT = CODES.float() * torch.kron(SCALES, torch.ones(16, 16))[:40, :50]


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    tensors = {"a.weight": CODES, "a.weight_scale_inv": SCALES, "norm": torch.ones(3).half()}
    tensorfile.save(folder / "model.safetensors", tensors, max_shard_size=2000)
    (folder / "config.json").write_text(json.dumps({"n": 1, "quantization_config": SCHEME}))
    return folder


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"mode": "c"}, {"verify": True}])
def test_a_weight_reads_like_any_tensor(model, options):
    with tensorfile.open(model, dequantize=True, **options) as store:
        dtypes = {name: tensor.dtype for name, tensor in store.items()}
        assert dtypes == {"a.weight": "f32", "norm": "f16"}
        weight = store["a.weight"]
        assert torch.equal(weight.torch(), WEIGHT)
        assert torch.equal(weight.to("bf16").torch(), WEIGHT.bfloat16())
        assert np.array_equal(weight[15:33:2, 47:], WEIGHT[15:33:2, 47:])
        assert np.array_equal(weight[[39, 0, 17]], WEIGHT[[39, 0, 17]])


@pytest.mark.parametrize("mmap", [False, True])
def test_load(model, mmap):
    assert np.array_equal(tensorfile.load(model, mmap=mmap, dequantize=True)["a.weight"], WEIGHT)
    narrow = tensorfile.load(model, "torch", "bf16", mmap, dequantize=True)
    assert narrow.keys() == {"a.weight", "norm"}
    assert torch.equal(narrow["a.weight"], WEIGHT.bfloat16())


def test_pickles_stay_dequantized(model):
    store = tensorfile.open(model, dequantize=True)
    assert np.array_equal(pickle.loads(pickle.dumps(store))["a.weight"], WEIGHT)
    assert np.array_equal(pickle.loads(pickle.dumps(store["a.weight"][3:])), WEIGHT[3:])


def test_a_converted_folder_has_no_scheme(model, tmp_path):
    (model / "hf_quant_config.json").write_text("{}")
    tensorfile.convert(model, f"{tmp_path}/out/", dtype="bf16", dequantize=True)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"n": 1}
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    assert torch.equal(tensorfile.load(tmp_path / "out", "torch")["a.weight"], WEIGHT.bfloat16())


def test_shards_are_not_left_without_their_scheme(model):
    before = {file.name: file.read_bytes() for file in model.iterdir()}
    with pytest.raises(ValueError, match="name the folder to replace them"):
        tensorfile.convert(model, model / "model.safetensors", dequantize=True)
    assert {file.name: file.read_bytes() for file in model.iterdir()} == before

    tensorfile.convert(model, model, dequantize=True)
    assert json.loads((model / "config.json").read_text()) == {"n": 1}
    stored = [name for file in model.glob("*.safetensors") for name in tensorfile.load(file)]
    assert sorted(stored) == ["a.weight", "norm"]


def test_refusals(model):
    with pytest.raises(Exception, match="cannot be changed in their files"):
        tensorfile.open(model, "r+", dequantize=True)
    (model / "config.json").write_text('{"quantization_config": {"quant_method": "aqlm"}}')
    with pytest.raises(ValueError, match='"aqlm" cannot be dequantized'):
        tensorfile.load(model, dequantize=True)


def test_a_dataset_of_weights_is_not_reopened_as_their_codes(model):
    with tensorfile.edit(model) as edit:
        del edit["norm"]
    rows = tensorfile.Dataset(tensorfile.open(model, dequantize=True))
    assert np.array_equal(pickle.loads(pickle.dumps(rows))[17]["a.weight"], WEIGHT[17])
