"""The drop-in's low-level functions, overlapping views and errors, held against the stock library."""

import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import tensorfile.safetensors.numpy
import tensorfile.safetensors.torch
import torch
from tensorfile import tree

ours, stock = tensorfile.safetensors, safetensors


def test_every_public_name_is_offered():
    def defined(module):
        members = inspect.getmembers(module, callable)
        homes = {module.__name__, "builtins", "safetensors._safetensors_rust"}
        found = {name for name, value in members if value.__module__ in homes}
        return {name for name in found if not name.startswith("_")}

    assert defined(stock) == set(ours.__all__)
    for mine, theirs in [(ours.numpy, stock.numpy), (ours.torch, stock.torch)]:
        assert defined(theirs) - defined(stock) == set(mine.__all__)
    for name in ["serialize", "serialize_file", "deserialize", "TensorSpec"]:
        mine, theirs = (inspect.signature(getattr(module, name)) for module in (ours, stock))
        assert list(mine.parameters) == list(theirs.parameters)


BYTES = np.arange(64, dtype=np.uint8)
SPECS = {
    "matrix": ("float32", [2, 3], 24),
    "same bytes": ("float32", [2, 3], 24),
    "scalar": ("int64", [], 8),
    "bf16": ("bfloat16", (5,), 10),
    "fp8": ("float8_e4m3fn", [3], 3),
    "pairs": ("float4_e2m1fn_x2", [2, 3], 6),
    "empty": ("float16", [0, 2], 0),
}


def spec(module, dtype, shape, length):
    # At an odd address, since nothing asks the caller to align it.
    address = BYTES.ctypes.data + 1 if length else 0
    return module.TensorSpec(dtype=dtype, shape=shape, data_ptr=address, data_len=length)


def test_serialize_and_deserialize(tmp_path):
    mine, theirs = ({name: spec(m, *SPECS[name]) for name in SPECS} for m in (ours, stock))
    assert repr(mine) == repr(theirs)
    data = stock.serialize(theirs, {"by": "me"})
    assert ours.serialize(mine, {"by": "me"}) == data
    wanted, found = dict(stock.deserialize(data)), dict(ours.deserialize(data))
    assert found == wanted and type(found["matrix"]["data"]) is bytearray
    path = tmp_path / "a.safetensors"
    ours.serialize_file(mine, path, {"by": "me"})
    assert dict(stock.deserialize(path.read_bytes())) == wanted
    with path.open("rb") as file, ours._safe_open_handle(file, "np") as opened:
        assert opened.metadata() == {"by": "me"}


def model(views):
    """A module whose buffers are `views` of one random storage."""
    module = torch.nn.Module()
    for name, view in views(torch.randn(4, 6)).items():
        module.register_buffer(name, view)
    return module


OVERLAPPING = {
    "rows": lambda w: {"whole": w, "head": w[:1]},
    "the view sorts first": lambda w: {"z": w, "a": w[2:], "b": w[2:]},
    "reshaped": lambda w: {"a": w, "b": w.view(-1), "other": torch.randn(2)},
    "a column": lambda w: {"a": w, "b": w[:, 1]},
    "another dtype": lambda w: {"a": w, "b": w.view(torch.int32)[1]},
}


@pytest.mark.parametrize("views", OVERLAPPING.values(), ids=OVERLAPPING)
def test_overlapping_views_are_saved_and_loaded_as_it_does(tmp_path, views):
    saved, paths = model(views), [str(tmp_path / name) for name in ("ours", "stock")]
    ours.torch.save_model(saved, paths[0])
    stock.torch.save_model(saved, paths[1])
    mine, theirs = (stock.safe_open(path, "pt") for path in paths)
    assert (mine.keys(), mine.metadata()) == (theirs.keys(), theirs.metadata())
    for loader, path in [(stock, paths[0]), (ours, paths[1])]:
        loaded = model(views)
        assert loader.torch.load_model(loaded, path) == (set(), [])
        assert tree.equal(loaded.state_dict(), saved.state_dict())

    stock.torch.save_file({"stray": torch.ones(1)}, paths[1])
    mine, theirs = (m.torch.load_model(model(views), paths[1], False) for m in (ours, stock))
    assert mine == theirs
    for helper in ["_find_shared_tensors", "_remove_duplicate_names"]:
        mine, theirs = (getattr(m.torch, helper)(saved.state_dict()) for m in (ours, stock))
        assert mine == theirs
    for helper in ["storage_ptr", "storage_size", "_end_ptr", "_is_complete"]:
        mine, theirs = (list(map(getattr(m.torch, helper), saved.buffers())) for m in (ours, stock))
        assert mine == theirs


@pytest.mark.parametrize(
    ("views", "stored"),
    [
        (lambda w: {"a": w[:3], "b": w[1:], "c": w[1:]}, ["a", "b"]),
        (lambda w: {"a": w[:1]}, ["a"]),
        (lambda w: {"qkv": w, "q": w[:1], "k": w[1:2], "v": w[2:]}, ["qkv"]),
        (lambda w: {"a": w, "b": w.T}, ["a"]),
    ],
)
def test_views_that_it_refuses_are_accepted(tmp_path, views, stored):
    saved, loaded, path = model(views), model(views), str(tmp_path / "a.safetensors")
    with pytest.raises(RuntimeError):
        stock.torch.save_model(saved, path)
    ours.torch.save_model(saved, path)
    assert stock.safe_open(path, "pt").keys() == stored
    assert ours.torch.load_model(loaded, path) == (set(), [])
    assert tree.equal(loaded.state_dict(), saved.state_dict())


def test_a_broadcast_of_the_storages_size_does_not_stand_in_for_it(tmp_path):
    saved = model(lambda w: {"a": w[:1].expand(4, 6), "b": w})
    ours.torch.save_model(saved, str(tmp_path / "a"))
    assert tree.equal(stock.torch.load_file(tmp_path / "a"), {"b": saved.b})


def test_a_file_that_holds_every_view_still_loads(tmp_path):
    saved, loaded = model(OVERLAPPING["rows"]), model(OVERLAPPING["rows"])
    ours.torch.save_file(saved.state_dict(), tmp_path / "a")
    assert ours.torch.load_model(loaded, tmp_path / "a") == (set(), [])
    assert tree.equal(loaded.state_dict(), saved.state_dict())


def sliced(framework, key, **options):
    return lambda m: m.safe_open("a", framework, **options).get_slice("w")[key]


SPARSE, META = torch.eye(2).to_sparse(), torch.ones(2, device="meta")
ONE = {"w": np.ones(1)}
# What is refused, and the class that tensorfile has always raised for it.
REFUSALS = {
    "sparse": (lambda m: m.torch.save({"w": SPARSE}), TypeError),
    "sparse file": (lambda m: m.torch.save_file({"w": SPARSE}, "b"), TypeError),
    "meta": (lambda m: m.torch.save({"w": META}), ValueError),
    "meta file": (lambda m: m.torch.save_file({"w": META}, "b"), ours.SafetensorError),
    "c128": (lambda m: m.torch.save({"w": torch.ones(1).cdouble()}), ours.SafetensorError),
    "objects": (lambda m: m.numpy.save({"w": np.array([None])}), TypeError),
    "objects file": (lambda m: m.numpy.save_file({"w": np.array([None])}, "b"), TypeError),
    "list": (lambda m: m.numpy.save({"w": [1]}), ValueError),
    "no dict": (lambda m: m.numpy.save([np.ones(1)]), ValueError),
    "number for a name": (lambda m: m.numpy.save({1: np.ones(1)}), ValueError),
    "list for metadata": (lambda m: m.numpy.save(ONE, ["a"]), AttributeError),
    "file for a folder": (lambda m: m.numpy.save_file(ONE, "a/b"), OSError),
    "below a file": (lambda m: m.safe_open("a/b", "np"), OSError),
    "device": (lambda m: m.torch.load_file("a", "nonsense"), RuntimeError),
    "index": (sliced("np", (0, 9)), IndexError),
    "negative index": (sliced("np", -9), IndexError),
    "too many axes": (sliced("np", (0, 0, 0)), IndexError),
    "step of zero": (sliced("np", slice(None, None, 0)), ValueError),
    "text index": (sliced("np", "x"), IndexError),
    "torch index": (sliced("pt", 9), IndexError),
    "unmapped torch index": (sliced("pt", 9, backend="pread"), IndexError),
    "unknown dtype": (lambda m: spec(m, "nonsense", [1], 1), Exception),
    "ggml dtype": (lambda m: spec(m, "q8_0", [32], 34), Exception),
    "negative length": (lambda m: spec(m, "uint8", [-1], 1), Exception),
    "wrong length": (lambda m: m.serialize({"w": spec(m, "float32", [2], 12)}), Exception),
    "dict for a spec": (lambda m: m.serialize({"w": {"dtype": "float32"}}), Exception),
    "cut short": (lambda m: m.deserialize(m.numpy.save(ONE)[:-1]), Exception),
}


@pytest.mark.parametrize(("refused", "released"), REFUSALS.values(), ids=REFUSALS)
def test_its_except_clauses_catch_our_errors(tmp_path, monkeypatch, refused, released):
    monkeypatch.chdir(tmp_path)
    stock.numpy.save_file({"w": np.ones((2, 3))}, "a")
    with pytest.raises(Exception) as theirs:
        refused(stock)
    with pytest.raises(theirs.type) as mine:
        refused(ours)
    assert isinstance(mine.value, released)
    assert theirs.type is not stock.SafetensorError or isinstance(mine.value, ours.SafetensorError)
    from_worker = pickle.loads(pickle.dumps(mine.value))
    assert (type(from_worker), str(from_worker)) == (mine.type, str(mine.value))


@pytest.mark.parametrize("tensors", ["text", {"w": {}}, {"w": META}], ids=["text", "dict", "meta"])
def test_its_short_messages_are_ours(tensors):
    with pytest.raises(Exception) as theirs:
        stock.torch.save(tensors)
    with pytest.raises(theirs.type) as mine:
        ours.torch.save(tensors)
    assert str(mine.value).startswith(str(theirs.value).partition(";")[0])


def test_a_missing_file_has_its_message_and_an_errno(tmp_path):
    path = str(tmp_path / "absent")
    with pytest.raises(FileNotFoundError) as theirs:
        stock.safe_open(path, "np")
    with pytest.raises(FileNotFoundError) as mine:
        ours.safe_open(path, "np")
    error = pickle.loads(pickle.dumps(mine.value))
    assert (str(error), error.errno, error.filename) == (str(theirs.value), 2, path)


def test_the_stock_library_is_not_imported():
    script = """if True:
        import sys, tensorfile.safetensors as ours
        try:
            ours.deserialize(b"")
        except ours.SafetensorError:
            sys.exit("safetensors" in sys.modules)
        sys.exit(2)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
