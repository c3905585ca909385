"""PyTorch writes checkpoints of every kind, and we read what it would."""

import argparse
import collections
import dataclasses
import enum
import json
import pathlib
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "c64",
    torch.complex128: "c128",
    torch.float8_e4m3fn: "f8_e4m3",
    torch.float8_e5m2: "f8_e5m2",
    torch.float8_e4m3fnuz: "f8_e4m3fnuz",
    torch.float8_e5m2fnuz: "f8_e5m2fnuz",
    torch.float8_e8m0fnu: "f8_e8m0",
    torch.bits8: "opaque1",
    torch.bits16: "opaque2",
}

every_form = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
every_protocol = pytest.mark.parametrize("protocol", range(6))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def save(value, path, is_zip=True, protocol=2):
    torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)


def raw(tensor):
    dense = tensor.detach().resolve_conj().resolve_neg().flatten()
    return bytes(dense.clone(memory_format=torch.contiguous_format).untyped_storage())


def assert_holds(cli, path, expected):
    """The file has exactly these tensors, in this order. Returns its metadata."""
    listing = cli.listing(path)
    found = [(name, t["dtype"], t["shape"]) for name, t in listing["tensors"].items()]
    assert found == [(name, DTYPES[t.dtype], list(t.shape)) for name, t in expected.items()]
    for name, tensor in expected.items():
        assert cli("cat", path, name) == raw(tensor), name
    return listing["metadata"]


def views():
    base, waves = torch.randn(6, 4), torch.randn(2, 3, dtype=torch.complex64)
    return {
        "base": base,
        "tied": base,
        "transposed": base.T,
        "part": base[1:5:2, 1:],
        "repeated": base[2].expand(3, 4),
        "overlapping": base.flatten().unfold(0, 5, 2),
        "scalar": base[5, 3],
        "empty": base[6:],
        "nothing": torch.empty(0, 3, dtype=torch.int16),
        "channels_last": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "conjugated": waves.conj().T,
        "negated": torch._neg_view(base[3]),
        "both": torch._neg_view(waves.conj()),
        "größe\n\\u": torch.arange(300),
    }


def rewrite_zip(source, target, change=lambda name, data: data, **options):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", **options) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(1))
        self.embed = nn.Embedding(5, 4)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))] * 2)
        self.norm = nn.BatchNorm1d(4)
        self.memory = nn.LSTM(2, 1, bias=False)
        self.head = nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.head.owner = [self]
        self.register_forward_hook(self.watch)

    def watch(self, module, inputs, output):
        pass

    def forward(self, tokens):
        return self.head(self.blocks[0](self.embed(tokens))) * self.scale


class Tagged(torch.Tensor):
    pass


class Split(enum.Enum):
    TRAIN = "train"


@dataclasses.dataclass(slots=True)
class Batch:
    size: int
    inputs: torch.Tensor


Pair = collections.namedtuple("Pair", "left right")


class WritesMarker:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return pathlib.Path.touch, (self.marker,)


@every_form
@every_protocol
def test_views(cli, path, is_zip, protocol):
    tensors = views()
    save(tensors, path, is_zip, protocol)
    assert assert_holds(cli, path, tensors) == {}


@every_form
def test_dtypes(cli, path, is_zip):
    def random(dtype):
        bits = torch.randint(2 if dtype == torch.bool else 256, (3, 5 * dtype.itemsize))
        return bits.to(torch.uint8).view(dtype)[1:]

    tensors = {name: random(dtype) for dtype, name in DTYPES.items()}
    save(tensors, path, is_zip)
    assert_holds(cli, path, tensors)


def test_packed_floats_convert_to_what_safetensors_expects(cli, path, tmp_path):
    packed = torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).view(2, 3)
    save({"packed": packed}, path)
    cli("convert", path, tmp_path / "packed.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "packed.safetensors")["packed"]
    assert (loaded.dtype, loaded.shape, raw(loaded)) == (packed.dtype, packed.shape, raw(packed))


def test_a_tensor_or_a_storage_alone(cli, path):
    tensor = torch.randn(2, 3)
    save(tensor, path)
    assert_holds(cli, path, {"data": tensor})
    save(tensor.untyped_storage(), path)
    assert_holds(cli, path, {"data": tensor.flatten().view(torch.uint8)})


def test_zipped_again_with_compression(cli, path, tmp_path):
    tensors = views()
    save({**tensors, "array": np.arange(5)}, path, protocol=4)
    rewrite_zip(path, tmp_path / "again.bin", compression=zipfile.ZIP_DEFLATED)
    assert_holds(cli, tmp_path / "again.bin", {**tensors, "array": torch.arange(5)})


def test_big_endian(cli, path, tmp_path):
    def swap(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "u4").byteswap().tobytes()
        return b"big" if name.endswith("/byteorder") else data

    tensors = {name: tensor for name, tensor in views().items() if tensor.dtype != torch.int64}
    save(tensors, path)
    rewrite_zip(path, tmp_path / "big.pt", swap)
    assert torch.equal(torch.load(tmp_path / "big.pt")["both"], tensors["both"])
    assert_holds(cli, tmp_path / "big.pt", tensors)


def test_checksums_find_damage_and_may_be_absent(cli, path):
    tensor = torch.randn(64)
    save(tensor, path)
    cli("verify", path)
    path.write_bytes(path.read_bytes().replace(raw(tensor), raw(-tensor)))
    assert cli.run("verify", path).returncode == 1

    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        save(tensor, path)
    cli("verify", path)
    assert_holds(cli, path, {"data": tensor})


@every_form
@every_protocol
def test_a_whole_module_is_named_as_its_state_dict(cli, path, is_zip, protocol):
    net = Net()
    save(net, path, is_zip, protocol)
    metadata = assert_holds(cli, path, net.state_dict())
    assert metadata["embed.num_embeddings"] == 5
    assert not [key for key in metadata if "hook" in key or "training" in key]


@every_form
@every_protocol
def test_a_training_checkpoint(cli, path, is_zip, protocol):
    net = Net()
    optimizer = torch.optim.Adam([net.scale], lr=0.25)
    net(torch.tensor([0, 1, 2])).sum().backward()
    optimizer.step()
    args = argparse.Namespace(out=pathlib.PurePosixPath("/runs/a"), split=Split.TRAIN, resume=None)
    plain = {
        "epoch": 3,
        "seed": 2**64 - 1,
        "losses": [step / 4 for step in range(5000)],
        "device": torch.device("cuda", 1),
        "dtype": torch.bfloat16,
        "numpy_dtype": np.dtype("f2"),
        "size": torch.Size([2, 3]),
        "frozen": {"embed"},
        "counts": collections.Counter(a=2),
        "lists": collections.defaultdict(list, b=[1]),
        "recent": collections.deque([1, 2], maxlen=9),
        "scores": {"best": np.float32(0.5), "step": np.int64(-7), "name": np.str_("é")},
    }
    state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "args": args, **plain}
    save(state, path, is_zip, protocol)

    tensors = {f"model.{name}": tensor for name, tensor in net.state_dict().items()}
    tensors |= {f"optimizer.state.0.{k}": v for k, v in optimizer.state[net.scale].items()}
    metadata = assert_holds(cli, path, tensors)
    assert metadata["optimizer.param_groups.0.lr"] == 0.25
    assert metadata["optimizer.param_groups.0.betas"] == [0.9, 0.999]
    assert {key: value for key, value in metadata.items() if "param_groups" not in key} == {
        "args.out": "/runs/a",
        "args.split": "train",
        "epoch": 3,
        "seed": 2**64 - 1,
        "losses": plain["losses"],
        "device": "cuda:1",
        "dtype": "torch.bfloat16",
        "numpy_dtype": "float16",
        "size": [2, 3],
        "frozen": '["embed"]',
        "counts.a": 2,
        "lists.b": [1],
        "recent": [1, 2],
        "scores.best": 0.5,
        "scores.step": -7,
        "scores.name": "é",
    }


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_inside_other_things(cli, path, protocol):
    a, b = torch.randn(2), torch.randn(3)
    parameter = nn.Parameter(a)
    parameter.mask = b
    generator, layers = torch.Generator(), nn.Sequential(nn.Linear(1, 1, bias=False))
    objects = np.empty(1, object)
    objects[0] = b
    things = {
        "parameter": parameter,
        "tagged": a.as_subclass(Tagged),
        "pair": Pair(a, b),
        "batch": Batch(2, a),
        "generator": generator,
        "objects": objects,
        "sorted": a.sort(),
        "traced": torch.fx.symbolic_trace(layers),
    }
    save(things, path, protocol=protocol)
    expected = {"parameter": a, "parameter.mask": b, "tagged": a, "pair.0": a, "pair.1": b}
    expected |= {"batch.inputs": a, "generator.2": generator.get_state(), "objects.0": b}
    expected |= {"sorted.0": a.sort().values, "sorted.1": a.sort().indices}
    expected |= {"traced.0.weight": layers[0].weight}
    assert assert_holds(cli, path, expected)["batch.size"] == 2


@every_form
@pytest.mark.parametrize("protocol", [0, 1, 2, 3, 4, 5])
def test_numpy_arrays(cli, path, is_zip, protocol):
    cube = np.arange(24, dtype="f4").reshape(2, 3, 4)
    arrays = {
        "rows": cube,
        "columns": np.asfortranarray(cube),
        "turned": cube.transpose(1, 2, 0),
        "strided": cube[:, ::2],
        "swapped": cube.astype(">i2"),
        "scalar": np.array(True),
        "empty": np.zeros((0, 2)),
        "every_byte": np.arange(256, dtype="u1"),
        "random_state": np.random.RandomState(0).get_state()[1],
    }
    save(arrays, path, is_zip, protocol)
    native = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in arrays.items()}
    assert_holds(cli, path, {name: torch.from_numpy(array) for name, array in native.items()})


@every_form
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_read_says_why_and_spoils_nothing(cli, path, is_zip):
    weight = torch.randn(2, 2)
    reasons = {
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "meta device": weight.to("meta"),
        "not a number": np.array(["text"]),
        "lazy": nn.UninitializedParameter(),
        "masked": np.ma.masked_array([1, 2], [True, False]),
    }
    save({"odd": list(reasons.values()), "weight": weight}, path, is_zip)
    assert_holds(cli, path, {"weight": weight})
    for position, reason in enumerate(reasons):
        assert reason in cli.error("cat", path, f"odd.{position}")

    converted = path.with_suffix(".safetensors")
    assert "odd.0" in cli.error("convert", path, converted)
    cli("convert", path, converted, "--exclude", "odd.*")
    assert_holds(cli, converted, {"weight": weight})


@every_form
def test_nothing_in_a_pickle_is_run(cli, path, tmp_path, is_zip):
    marker, weight = tmp_path / "marker", torch.randn(3)
    save({"trap": WritesMarker(marker), "weight": weight}, path, is_zip)
    assert_holds(cli, path, {"weight": weight})
    cli("convert", path, tmp_path / "model.safetensors")
    assert not marker.exists()

    torch.load(path, weights_only=False)
    assert marker.exists()


@every_form
def test_shards(cli, tmp_path, is_zip):
    tensors = dict(sorted(Net().state_dict().items()))
    shards = [f"pytorch_model-{number:05}-of-00002.bin" for number in (1, 2)]
    weight_map = {name: shards[position >= 6] for position, name in enumerate(tensors)}
    for shard in shards:
        part = {name: tensor for name, tensor in tensors.items() if weight_map[name] == shard}
        save(part, tmp_path / shard, is_zip)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert_holds(cli, index, tensors)
    assert_holds(cli, tmp_path, tensors)


@every_form
def test_torch_reads_what_convert_writes(cli, path, tmp_path, is_zip):
    tensors = views()
    del tensors["tied"]
    save(tensors, path, is_zip)
    cli("convert", path, tmp_path / "model.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert loaded[name].dtype == tensor.dtype and torch.equal(loaded[name], tensor), name


def test_tied_weights_survive_conversion(cli, path, tmp_path):
    net, once, twice = Net(), tmp_path / "once.safetensors", tmp_path / "twice.safetensors"
    save(net.state_dict(), path)
    cli("convert", path, once)
    cli("convert", path, twice, "--duplicate-tied")

    assert "head.weight" not in safetensors.torch.load_file(once)
    assert cli("cat", once, "head.weight") == raw(net.embed.weight)
    from_once, from_twice = Net(), Net()
    safetensors.torch.load_model(from_once, once)
    from_twice.load_state_dict(safetensors.torch.load_file(twice))
    for loaded in (from_once, from_twice):
        torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)
