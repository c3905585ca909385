"""pickle, dill, NumPy and PyTorch write the less usual files, and we read what they would."""

import array
import collections
import gzip
import io
import pickle
import struct
import tarfile
import zipfile

import dill
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from test_torch import assert_holds, every_form, every_protocol, raw, rewrite_zip, save
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

MATRIX = np.arange(600, dtype="f4").reshape(20, 30) - 7.5


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def tensors(arrays):
    return {name: torch.from_numpy(np.array(value, order="C")) for name, value in arrays.items()}


def unread(cli, path):
    return [(run["bytes"], run["what"]) for run in cli.listing(path)["unread"]]


@every_protocol
@pytest.mark.parametrize("module", [pickle, dill])
def test_plain_pickles(cli, tmp_path, module, protocol):
    weight, path = torch.randn(20, 30), tmp_path / "no extension"
    arrays = {
        "c": MATRIX,
        "fortran": MATRIX.T,
        "small": np.array([1, -1], "i2"),
        "none": MATRIX[:0],
    }
    own = {"w": weight, "part": weight[3:, ::2], "p": nn.Parameter(weight[0])}
    own |= {"half": weight.bfloat16(), "f8": weight.to(torch.float8_e4m3fn)}
    brain = np.array([1.5, -2], ml_dtypes.bfloat16)
    path.write_bytes(module.dumps(arrays | own | {"brain": brain, "step": 7}, protocol))
    expected = tensors(arrays) | own | {"brain": torch.tensor([1.5, -2]).bfloat16()}
    assert assert_holds(cli, path, expected) == {"step": 7}
    assert unread(cli, path) == []


def test_python_2_pickles(cli, tmp_path):
    def pickled(data):
        head = b"cnumpy.core.multiarray\n_reconstruct\n(cnumpy\nndarray\n(I0\ntS'b'\ntR"
        dtype = b"cnumpy\ndtype\n(S'u1'\nI0\nI1\ntR(I3\nS'|'\nNNNI-1\nI-1\nI0\ntb"
        return head + b"(I1\n(I2000\nt" + dtype + b"I00\n" + data + b"tb."

    for elements in (bytes(range(250)) * 8, b"a\n" * 1000):
        escaped, counted = b"S" + repr(elements)[1:].encode() + b"\n", b"T\xd0\x07\0\0" + elements
        for data in (escaped, counted):
            expected = pickle.loads(pickled(data), encoding="latin1")
            (tmp_path / "a.pkl.gz").write_bytes(gzip.compress(pickled(data)))
            assert_holds(cli, tmp_path / "a.pkl.gz", tensors({"data": expected}))


@pytest.mark.parametrize("protocol", [2, 4])
def test_several_pickles_in_one_file(cli, tmp_path, protocol):
    path = tmp_path / "a.pkl"
    path.write_bytes(b"".join(pickle.dumps(MATRIX + n, protocol) for n in (0, 1)) + b"\xfftail")
    assert_holds(cli, path, tensors({"data": MATRIX, "data#2": MATRIX + 1}))
    assert cli.listing(path)["tensors"]["data#2"]["tied_to"] is None
    assert unread(cli, path) == [(5, "after the last pickle")]


def test_the_elements_of_a_pickle_are_no_header(cli, tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([np.ones(1 << 18), torch.ones(1 << 18)], 4))
    listing = cli.listing(tmp_path / "a.pkl", "--limit", "header_bytes=20kB")
    assert [tensor["offset"] is not None for tensor in listing["tensors"].values()] == [True] * 2


@every_form
def test_dill_in_a_checkpoint(cli, tmp_path, is_zip):
    path, weight = tmp_path / "a.pt", torch.randn(3)
    state = {"w": weight, "mean": MATRIX, "list": [MATRIX[0]], "f": lambda x: x}
    torch.save(state, path, pickle_module=dill, _use_new_zipfile_serialization=is_zip)
    assert_holds(cli, path, {"w": weight} | tensors({"mean": MATRIX, "list.0": MATRIX[0]}))


class Buffer:
    def __init__(self, values):
        self.dtype, self.data = values.dtype, values.tobytes()


class DeviceArray:
    def __reduce__(self):
        return DeviceArray, ((2,), b"abcd")


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_unknown_arrays_are_listed_as_unreadable(cli, tmp_path, protocol):
    odd = {"buffer": Buffer(MATRIX), "device": DeviceArray()}
    odd |= {"array": array.array("f", [1, 2])} if protocol > 2 else {}
    harmless = {"bytes": b"abc", "when": np.datetime64("2020"), "buffer2": bytearray(b"abc")}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(odd | harmless | {"w": MATRIX}, protocol))
    listing = cli.listing(tmp_path / "a.pkl")
    assert list(listing["tensors"]) == ["w"]
    assert [member["name"] for member in listing["unreadable"]] == list(odd)


def test_dicts_and_lists_saved_by_numpy(cli, tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, {"conv": [MATRIX, MATRIX[0]], "lr": 0.5})
    assert assert_holds(cli, path, tensors({"conv.0": MATRIX, "conv.1": MATRIX[0]})) == {"lr": 0.5}
    np.save(path, np.array([MATRIX[0], MATRIX[1, :2]], object))
    assert_holds(cli, path, tensors({"0": MATRIX[0], "1": MATRIX[1, :2]}))
    assert cli.listing(path)["unreadable"] == []
    for nothing in (np.array(["a", None], object), {"name": "a"}):
        np.save(path, nothing)
        assert "Python objects" in cli.error("ls", path)


@pytest.mark.parametrize("name", ["a.npy", "a.pkl"])
def test_numbers_in_nested_lists_are_metadata(cli, tmp_path, name):
    def metadata(saved):
        with open(tmp_path / name, "wb") as file:
            if name == "a.pkl":
                pickle.dump(saved, file)
            else:
                np.save(file, np.array(saved, object))
        return assert_holds(cli, tmp_path / name, {})

    assert metadata([{"loss": 0.5}, {"loss": 0.25}]) == {"0.loss": 0.5, "1.loss": 0.25}
    assert metadata([[1, 2], [3]]) == {"data": "[[1,2],[3]]"}
    assert metadata({"ids": [[1, 2], [3]]}) == {"ids": "[[1,2],[3]]"}


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_dicts_in_an_npz(cli, tmp_path, savez):
    path = tmp_path / "a.npz"
    savez(path, a={"w": MATRIX, "s": np.array(["x"])}, plain=MATRIX[0], b={"w": MATRIX + 1})
    assert_holds(cli, path, tensors({"a.w": MATRIX, "plain": MATRIX[0], "b.w": MATRIX + 1}))
    assert [member["name"] for member in cli.listing(path)["unreadable"]] == ["a.s"]
    assert len(unread(cli, path)) == 2
    cli("verify", path)


def test_several_arrays_in_one_npy_are_never_lost(cli, tmp_path):
    path = tmp_path / "a.npy"
    arrays = {"data": MATRIX, "data#2": np.arange(3, dtype="u1"), "data#3": MATRIX.T}
    with open(path, "wb") as file:
        for values in arrays.values():
            np.save(file, values)
    assert_holds(cli, path, tensors(arrays))
    before = path.read_bytes()
    cli.error("convert", path, path)
    cli.error("edit", path, "--rename", "data=other")
    assert path.read_bytes() == before

    path.write_bytes(before[:-1])
    assert list(cli.listing(path)["tensors"]) == ["data", "data#2"]
    assert unread(cli, path) == [(128 + MATRIX.nbytes - 1, "after the last array")]


def test_the_tar_form(cli, tmp_path):
    """PyTorch no longer writes it, but says whether it would read the same."""

    class Key(int):
        pass

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return str(int(value)) if isinstance(value, Key) else None

    def records(*values):
        return b"".join(v if isinstance(v, bytes) else pickle.dumps(v, 2) for v in values)

    def tensor(key, storage, shape, strides, offset):
        numbers = [len(shape), *shape, *strides, offset]
        return records(
            (key, storage, torch.FloatTensor), struct.pack(f"<{len(numbers)}q", *numbers)
        )

    state = io.BytesIO()
    Pickler(state, 2).dump(collections.OrderedDict(w=Key(10), t=Key(11), part=[Key(12)]))
    elements = struct.pack("<q", MATRIX.size) + MATRIX.tobytes()
    members = {
        "sys_info": records({"protocol_version": 1000, "little_endian": True}),
        "pickle": state.getvalue(),
        "tensors": records(3)
        + tensor(10, 1, (20, 30), (30, 1), 0)
        + tensor(11, 1, (3, 4), (1, 30), 2)
        + tensor(12, 2, (5,), (1,), 0),
        "storages": records(1, (1, "cpu", torch.FloatStorage), elements, [(2, 1, 40, 9)]),
    }
    path = tmp_path / "resnet.pth"
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            tar.addfile(info, io.BytesIO(data))
    loaded = torch.load(path, weights_only=False)
    assert_holds(cli, path, {"w": loaded["w"], "t": loaded["t"], "part.0": loaded["part"][0]})
    assert unread(cli, path) == []


def test_a_compiled_module_has_the_names_of_its_state_dict(cli, tmp_path):
    model = torch.compile(nn.Sequential(nn.Linear(3, 2)), backend="eager")
    torch.save({"model": model}, tmp_path / "a.pt")
    expected = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    assert_holds(cli, tmp_path / "a.pt", expected)


def quantized():
    weight = torch.randn(6, 5, 4)
    per_tensor = {
        str(dtype): torch.quantize_per_tensor(weight, 0.037, 3, dtype)
        for dtype in (torch.qint8, torch.quint8, torch.qint32)
    }
    per_channel = {
        f"axis {axis}": torch.quantize_per_channel(
            weight, torch.rand(n).double() / 10 + 0.01, torch.arange(n), axis, torch.qint8
        )
        for axis, n in enumerate(weight.shape)
    }
    embeddings = {
        f"float {dtype}": torch.quantize_per_channel(
            weight[..., 0].repeat(1, 4), torch.rand(6) + 0.1, torch.rand(6) + 1, 0, dtype
        )
        for dtype in (torch.quint8, torch.quint4x2, torch.quint2x4)
    }
    view = {"view": per_tensor["torch.qint8"][1:].transpose(0, 2)}
    return {
        name: (q, q.dequantize())
        for name, q in (per_tensor | per_channel | embeddings | view).items()
    }


def sparse():
    mask = torch.rand(6, 8) < 0.3
    matrix, hybrid = (
        torch.randn(6, 8).where(mask, 0),
        torch.randn(6, 8, 3).where(mask[..., None], 0),
    )
    batch = torch.stack([matrix, 2 * matrix])
    repeats = [[2, 0, 2, 1], [1, 1, 1, 0]]
    made = {
        "coo": matrix.to_sparse(),
        "hybrid": hybrid.to_sparse(2),
        "rows": hybrid.to_sparse(1),
        "repeats": torch.sparse_coo_tensor(repeats, torch.randn(4), (3, 2)),
        "ones": torch.sparse_coo_tensor(repeats, torch.ones(1).long().expand(4), (3, 2)),
        "none": torch.zeros(2, 3).to_sparse(),
        "scalar": torch.tensor(3.0).to_sparse(),
        "csr": matrix.to_sparse_csr(),
        "csc": matrix.to_sparse_csc(),
        "bsr": matrix.to_sparse_bsr((3, 2)),
        "bsc": matrix.to_sparse_bsc((2, 4)),
        "batch": batch.to_sparse_csr(),
        "batch of blocks": batch.to_sparse_bsc((3, 2)),
        "hybrid blocks": hybrid.to_sparse_bsr((2, 2), dense_dim=1),
    }
    for dtype in (torch.bool, torch.int8, torch.float16, torch.bfloat16, torch.complex128):
        made[str(dtype)] = (9 * matrix).to(dtype).to_sparse()
    return {name: (tensor, tensor.to_dense()) for name, tensor in made.items()}


@pytest.mark.parametrize("form", ["zip", "legacy", "deflated", "pickle"])
@pytest.mark.parametrize("make", [quantized, sparse])
def test_quantized_and_sparse_tensors_are_dense(cli, tmp_path, make, form):
    path, pairs = tmp_path / "a.pt", make()
    saved = {name: tensor for name, (tensor, _) in pairs.items()}
    expected = {name: dense for name, (_, dense) in pairs.items()}
    save(saved, path, form != "legacy")
    if form == "deflated":
        rewrite_zip(io.BytesIO(path.read_bytes()), path, compression=zipfile.ZIP_DEFLATED)
    if form == "pickle":
        path.write_bytes(pickle.dumps(saved))
    assert cli.listing(path)["unreadable"] == []
    assert_holds(cli, path, expected)
    cli("verify", path)
    for name in (name for name, dense in expected.items() if dense.dim() > 1 and form == "zip"):
        assert cli("cat", path, name, "--slice", "1:,1::2") == raw(expected[name][1:, 1::2]), name


def test_a_sparse_tensor_costs_what_is_read_of_it(cli, tmp_path):
    path, size = tmp_path / "a.pt", 60_000
    huge = torch.sparse_coo_tensor([[size - 1], [1]], [5.0], (size, size))
    save(
        {"a": huge, "tied": huge, "b": torch.sparse_coo_tensor([[0], [0]], [1], (1 << 20,) * 2)},
        path,
    )
    assert cli("cat", path, "a", "--slice=-1,:3") == raw(torch.tensor([0.0, 5, 0]))
    assert cli.listing(path)["tensors"]["tied"]["tied_to"] == "a"
    assert "broadcast_elements" in cli.error("cat", path, "b")


@every_form
def test_damaged_sparse_indices_are_found(cli, tmp_path, is_zip):
    path = tmp_path / "a.pt"
    save(torch.sparse_coo_tensor([[0x1234]], [1.0], (0x2000,)), path, is_zip)
    # Only a checksum shows an index that is wrong and still in range.
    old, new = (struct.pack("<q", index) for index in (0x1234, 0x1235 if is_zip else 0x2000))
    path.write_bytes(path.read_bytes().replace(old, new))
    assert cli.run("verify", path).returncode == 1
    assert ("damaged" if is_zip else "sparse index 8192") in cli.error("cat", path, "data")


def test_a_quantized_model_converts(cli, tmp_path):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 4)))
    save(model.state_dict(), tmp_path / "a.pt")
    cli("convert", tmp_path / "a.pt", tmp_path / "a.safetensors")
    weight = safetensors.torch.load_file(tmp_path / "a.safetensors")[
        "0._packed_params._packed_params.0"
    ]
    assert torch.equal(weight, model[0].weight().dequantize())


@every_form
def test_what_else_a_checkpoint_holds_is_reported(cli, tmp_path, is_zip):
    path = tmp_path / "a.pt"
    save({"w": torch.ones(2)}, path, is_zip)
    assert unread(cli, path) == []
    if is_zip:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("notes.txt", "kept by hand")
    else:
        path.write_bytes(path.read_bytes() * 2)
    [(_, what)] = unread(cli, path)
    assert what == ('in the zip member "notes.txt"' if is_zip else "after the checkpoint")
    assert what in cli("ls", path).decode() and what in cli("verify", path).decode()
