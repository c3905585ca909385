"""Trees: saved, packed, shared and walked."""

import collections
import math
import os
import random
import types
from multiprocessing import shared_memory

import huggingface_hub
import numpy as np
import portal
import pytest
import safetensors.torch
import tensorfile
import torch
from helpers import address, sample
from tensorfile import SharedTensor, pack, tree, unpack

Point = collections.namedtuple("Point", "x y")


def test_structure_and_plain_values_survive_a_save(tmp_path):
    saved = {
        "layers": [{"w": np.ones((2, 2), np.float32)}, (np.arange(3), None, [])],
        7: {b"k": b"\xff", None: "text", 1.5: True, False: -0.0},
        "numbers": [math.inf, math.nan, 2**128 - 1, -(2**127)],
    }
    tensorfile.save(tmp_path / "a.safetensors", saved)
    assert repr(tensorfile.load(tmp_path / "a.safetensors")) == repr(saved)
    assert set(safetensors.torch.load_file(tmp_path / "a.safetensors")) == {
        "layers.0.w",
        "layers.1.0",
    }


def test_a_bad_leaf_is_named_by_its_path(tmp_path):
    loop = []
    loop.append(loop)
    for bad, error, message in [
        ({"a": [1, object()]}, TypeError, r"at tree\['a'\]\[1\]: a object cannot"),
        ({"a": {1, 2}}, TypeError, "set cannot"),
        ({"a": 2**128}, ValueError, "128 bits"),
        ({(1, 2): 3}, TypeError, "a key is"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, ValueError, "both be named"),
        (loop, ValueError, "contain itself"),
    ]:
        with pytest.raises(error, match=message):
            tensorfile.save(tmp_path / "a.safetensors", bad)
    assert not os.listdir(tmp_path)


class Training:
    def __init__(self, seed):
        torch.manual_seed(seed)
        random.seed(seed)
        layers = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()
        self.model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 8))
        self.model[3].weight = self.model[0].weight
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=20)
        self.generator = np.random.default_rng(seed)

    def run(self, steps):
        for _ in range(steps):
            batch = torch.randn(4, 8) * random.random() + self.generator.normal()
            self.optimizer.zero_grad()
            self.model(batch).square().mean().backward()
            self.optimizer.step()
            self.scheduler.step()

    def state(self):
        parts = {name: getattr(self, name).state_dict() for name in self.PARTS}
        rng = torch.get_rng_state(), random.getstate(), self.generator.bit_generator.state
        return parts | {"rng": rng}

    def restore(self, state):
        for name in self.PARTS:
            getattr(self, name).load_state_dict(state[name])
        torch.set_rng_state(state["rng"][0])
        random.setstate(state["rng"][1])
        self.generator.bit_generator.state = state["rng"][2]

    PARTS = "model", "optimizer", "scheduler"


@pytest.mark.parametrize("mmap", [False, True])
def test_training_resumes_bit_for_bit(tmp_path, mmap):
    first = Training(seed=1)
    first.run(5)
    tensorfile.save(tmp_path / "checkpoint.safetensors", first.state())
    first.run(5)
    expected = first.state()

    second = Training(seed=2)
    second.restore(tensorfile.load(tmp_path / "checkpoint.safetensors", "torch", mmap=mmap))
    assert not tree.equal(second.state(), expected)
    second.run(5)
    assert tree.equal(second.state(), expected)
    assert all(map(torch.equal, first.model.parameters(), second.model.parameters()))


def test_transformers_gives_identical_logits_from_our_load():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    huggingface_hub.hf_hub_download(name, "config.json")
    folder = os.path.dirname(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
    tokens = torch.tensor([[1, 4093, 198, 1780]])
    with torch.no_grad():
        expected = model(tokens).logits
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
        assert not torch.equal(model(tokens).logits, expected)
        missing, unexpected = model.load_state_dict(tensorfile.load(folder, "torch"), strict=False)
        assert (missing, unexpected) == (["lm_head.weight"], [])
        assert torch.equal(model(tokens).logits, expected)


MESSAGE = {
    "image": sample("uint8", (4, 3)),
    "nested": [sample("float16").astype(">f2"), (np.zeros((0, 2)), np.array(["ab"]))],
    "plain": [None, "héllo", b"bytes", bytearray(b"more"), 3, 2**63, 0.5, True, np.int16(4), {}],
}


def test_pack_gives_portals_bytes_and_unpack_its_values():
    message = b"".join(pack(MESSAGE))
    assert message == b"".join(portal.pack(MESSAGE))
    assert sum(map(len, pack(MESSAGE))) == len(message)
    assert repr(unpack(message)) == repr(portal.unpack(message))
    assert unpack(message, plain_scalars=True)["plain"][4:8] == [3, 2**63, 0.5, True]


def test_packing_and_unpacking_copy_no_payload():
    array, there, blob = np.ones(4), torch.ones(2, dtype=torch.bfloat16), bytearray(b"blob")
    buffers = pack(["text", array, b"", there, blob])
    addresses = {address(np.frombuffer(buffer, np.uint8)) for buffer in buffers}
    assert {address(array), address(there), address(np.frombuffer(blob, np.uint8))} <= addresses
    message = bytearray().join(buffers)
    _, first, _, second, third = unpack(message)
    first[0], third[0] = 5, ord("g")
    assert second.dtype.name == "bfloat16" and message.endswith(b"glob")
    assert unpack(message, framework="torch")[1].data_ptr() == address(first)
    assert not unpack(bytes(message))[1].flags.writeable


def test_pack_takes_what_portal_does_not():
    strided = sample("int32").astype(">i4").T
    back = unpack(pack(types.MappingProxyType({1: strided, "t": torch.tensor([1j]).conj()})))
    np.testing.assert_array_equal(back[1], strided, strict=True)
    assert back["t"].tolist() == [-1j]
    with pytest.raises(ValueError, match="cut short"):
        unpack(b"".join(pack(MESSAGE))[:-1])


def test_a_shared_tensor_travels_as_a_name():
    shared = SharedTensor.create("f32", (1000, 2))
    name, message = shared.name, b"".join(pack({"s": shared}))
    assert len(message) < 200
    with pytest.raises(ValueError, match="shared"):
        unpack(message)
    attached = unpack(message, attach_shared=True)["s"]
    attached.torch()[0, 1] = 2
    standard = shared_memory.SharedMemory(name)
    assert shared[0].tolist() == np.frombuffer(bytes(standard.buf), "f4")[:2].tolist() == [0, 2]
    assert shared.is_creator and not attached.is_creator
    standard.unlink()
    other = SharedTensor.create("u8", [1])
    name = other.name
    del other
    with pytest.raises(FileNotFoundError):
        SharedTensor.attach(name, "u8", [1])


def test_portals_shared_arrays_are_packed_by_name():
    theirs = portal.SharedArray((3,), np.int32)
    theirs.array[:] = 1, 2, 3
    assert b"".join(pack([theirs])) == b"".join(portal.pack([theirs]))
    assert unpack(portal.pack([theirs]), attach_shared=True)[0].tolist() == [1, 2, 3]
    theirs.close()


@pytest.mark.parametrize(
    "kind",
    [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType]
    + [lambda entries: collections.defaultdict(list, entries)],
)
def test_tree_functions_keep_any_mapping_type(kind):
    nested = kind({"b": [1, Point(2, None)], "a": kind({"c": (3,)})})
    leaves, structure = tree.flatten(nested)
    assert leaves == tree.leaves(nested) == [1, 2, None, 3]
    back = tree.unflatten(leaves, structure)
    assert back == nested and type(back["a"]) is type(nested) and type(back["b"][1]) is Point
    assert tree.leaves(tree.map(lambda x, y: x and x + y, nested, back)) == [2, 4, None, 6]
    is_tuple = tuple.__instancecheck__
    assert tree.flatten(nested, is_leaf=is_tuple)[0] == [1, (2, None), (3,)]


def test_a_mapping_that_cannot_be_made_from_a_dict_becomes_one(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(3))
    with np.load(tmp_path / "a.npz") as arrays:
        assert tree.map(len, {"file": arrays}) == {"file": {"w": 3}}


def test_a_mismatch_names_its_path():
    for other, message in [
        ({"a": [1, {"c": 2}]}, r"tree\['a'\]\[1\]: only one has the key 'b'"),
        ({"a": [1]}, r"tree\['a'\]: one has a list of 2 and another a list of 1"),
        ({"a": [[1], {"b": 2}]}, r"tree\['a'\]\[0\]: one has a leaf"),
    ]:
        with pytest.raises(ValueError, match=message):
            tree.map(max, {"a": [1, {"b": 2}]}, other)
    with pytest.raises(ValueError, match="2 leaves, but 1"):
        tree.unflatten([1], [None, None])


def test_equal_compares_dtypes_shapes_and_bits():
    ones = np.ones(2, np.float32)
    assert tree.equal({"a": ones, "b": math.nan}, {"b": math.nan, "a": torch.ones(2)})
    for other in (ones * 2, ones[None], ones.view(np.int32), [1.0, 1.0], 1.0):
        assert not tree.equal([ones], [other])
    assert not tree.equal([1], (1,)) and not tree.equal(0.0, -0.0)
