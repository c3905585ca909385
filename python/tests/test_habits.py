"""What users of NumPy, PyTorch, JAX and IPython expect to work."""

import operator
import pickle
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorfile
import torch
from helpers import SMALL_FLOATS, address, mapped_file, sample
from tensorfile import Dataset, as_tensor

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
VALUES = np.arange(1, 13, dtype=np.int32).reshape(4, 3)


@pytest.fixture
def path(tmp_path):
    tensorfile.save(tmp_path / "a.safetensors", {"k": VALUES, "half": sample("bfloat16")})
    return tmp_path / "a.safetensors"


@pytest.mark.parametrize("mmap", [True, False])
def test_augmented_assignment_writes_to_the_file(path, mmap):
    expected = {"k": VALUES.copy(), "half": sample("bfloat16")}
    with tensorfile.open(path, "r+", mmap=mmap) as store:
        for target in (store, expected):
            target["k"][1] += 1
            target["k"][2, 0] -= 5
            target["k"][[3, 0]] *= 2
            target["k"][VALUES > 10] += 100
            target["k"] += np.arange(3, dtype=np.int8)
            target["half"][0] += 1.5
        store["k"][0] += torch.ones(3, dtype=torch.int32)
        expected["k"][0] += 1
        with pytest.raises(TypeError, match="cast"):
            store["k"] += 0.5
        with pytest.raises(KeyError):
            store["new"] = 1
    for name, array in tensorfile.load(path).items():
        np.testing.assert_array_equal(array, expected[name], strict=True)


@pytest.mark.parametrize(
    "name",
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
    + ["and", "or", "xor", "lshift", "rshift"],
)
def test_in_place_operators_are_numpys(name):
    operate, start = getattr(operator, f"i{name}"), VALUES / 1 if name == "truediv" else VALUES
    tensor, other = as_tensor(start.copy()), VALUES[:3] % 3 + 1 if name == "matmul" else 2
    assert operate(tensor, other) is tensor
    np.testing.assert_array_equal(tensor.numpy(), operate(start.copy(), other), strict=True)


def test_a_read_only_store_is_never_written(path):
    store = tensorfile.open(path)
    with pytest.raises(ValueError, match="read-only"):
        store["k"][0] += 1
    with pytest.raises(TypeError, match="mode 'r'"):
        store["k"] = 1
    total = store["k"]
    total += VALUES
    assert total.tolist() == (2 * VALUES).tolist() and store["k"].tolist() == VALUES.tolist()


def test_boolean_masks_are_numpys():
    rows, columns = np.array([True, False, False, True]), np.array([False, True, True])
    for key, plain in [
        (rows.tolist(), rows),
        (torch.tensor(rows), rows),
        (as_tensor(VALUES > 7), VALUES > 7),
        (rows & False, rows & False),
        ((slice(1, None), columns), (slice(1, None), columns)),
        ((rows, 0), (rows, 0)),
    ]:
        tensor, expected = as_tensor(VALUES.copy()), VALUES.copy()
        np.testing.assert_array_equal(tensor[key].numpy(), expected[plain], strict=True)
        tensor[key] = expected[plain] = -1
        assert tensor.tolist() == expected.tolist()
    with pytest.raises(IndexError, match="boolean index did not match"):
        as_tensor(VALUES)[columns]
    blocks = as_tensor(np.zeros((4, 34), np.uint8)).view("q8_0")
    assert blocks[rows].shape == (2, 32)


def test_axes_are_swapped_and_permuted_in_place():
    x = np.arange(24).reshape(2, 3, 4)
    tensor = as_tensor(x)
    for ours, theirs in [
        (tensor.swapaxes(0, -1), x.swapaxes(0, -1)),
        (tensor.permute(2, 0, 1), x.transpose(2, 0, 1)),
        (tensor.permute((-1, 0, 1)), x.transpose(2, 0, 1)),
        (tensor[0].transpose(0, 1), x[0]),
    ]:
        assert (ours.shape, ours.strides) == (theirs.shape, theirs.strides)
        assert address(ours) == address(x)
    with pytest.raises(IndexError, match="no axis 3"):
        tensor.swapaxes(0, 3)


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_numpy_takes_small_floats_without_a_copy(name):
    x = sample(name)
    array = np.asarray(as_tensor(x))
    assert array.dtype == x.dtype and np.shares_memory(array, x)
    assert np.array(as_tensor(x), np.float32).tolist() == x.astype(np.float32).tolist()


def test_jax(python, path):
    """In an interpreter of its own, since JAX's threads do not survive a fork."""
    code = """
        import os, warnings
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax, jax.numpy as jnp, numpy as np, tensorfile

        def check(found, wanted):
            assert isinstance(found, jax.Array)
            np.testing.assert_array_equal(np.asarray(found), wanted, strict=True)

        warnings.simplefilter("error")
        expected, store = tensorfile.load("a.safetensors"), tensorfile.open("a.safetensors", "c")
        taken = {name: jnp.asarray(tensor) for name, tensor in store.items()}
        check(store["k"].T.jax(), expected["k"].T)
        store["k"] = 0
        tensorfile.save("b.safetensors", taken)
        message = tensorfile.pack({"k": expected["k"]})
        for arrays in (
            taken,
            tensorfile.load("b.safetensors", framework="jax"),
            tensorfile.load("b.safetensors", framework="jax", mmap=True),
            tensorfile.unpack(message, framework="jax"),
        ):
            for name, array in arrays.items():
                check(array, expected[name])
        check(jnp.asarray(tensorfile.as_tensor(np.ones(2, ">f4"))), np.ones(2, np.float32))
        try:
            tensorfile.as_tensor(np.array([2**40])).jax()
        except tensorfile.LossWarning as warning:
            print(warning)
    """
    assert python(code).startswith("JAX narrows int64 to int32")


def test_repr_shows_rows():
    assert repr(as_tensor(np.arange(70).reshape(7, 10))) == (
        "tensor([[0, 1, 2, ..., 7, 8, 9],\n"
        "        [10, 11, 12, ..., 17, 18, 19],\n"
        "        [20, 21, 22, ..., 27, 28, 29],\n"
        "        ...,\n"
        "        [40, 41, 42, ..., 47, 48, 49],\n"
        "        [50, 51, 52, ..., 57, 58, 59],\n"
        "        [60, 61, 62, ..., 67, 68, 69]], device=cpu, dtype=int64, shape=(7, 10))"
    )
    assert repr(as_tensor(np.ones((2, 1, 1), np.int8))).startswith(
        "tensor([[[1]],\n\n        [[1]]]"
    )
    for shape in [(), (3,), (5, 0), (2,) * 30]:
        tensor = as_tensor(np.broadcast_to(np.int8(1), shape))
        assert repr(tensor) == str(tensor)


def test_ipython_completes_names_and_shows_a_table(python, tmp_path):
    names = ["<script>&", *(f"layers.{n}" for n in range(300))]
    tensorfile.save(tmp_path / "<i>.npz", dict.fromkeys(names, VALUES))
    code = """
        import os
        os.environ["IPYTHONDIR"] = os.getcwd()
        import tensorfile
        from IPython.core.completer import provisionalcompleter
        from IPython.core.interactiveshell import InteractiveShell

        store = tensorfile.open("<i>.npz")
        shell, line = InteractiveShell.instance(user_ns={"store": store}), "store['layers.29"
        shell.Completer.use_jedi = False
        with provisionalcompleter():
            print(len(list(shell.Completer.completions(line, len(line)))))
        print(shell.display_formatter.format(store)[0]["text/html"])
        store.close()
        assert list(shell.display_formatter.format(store)[0]) == ["text/plain"]
    """
    completions, table = python(code).splitlines()
    caption, *rows = ElementTree.fromstring(table)
    rows = [[cell.text for cell in row] for row in rows]
    assert completions == "11" and "<i>.npz" in caption.text
    assert rows[1] == ["<script>&", "int32", "(4, 3)"] and rows[-1][0] == "and 101 more"


def test_a_module_loads_a_store(tmp_path):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    trained, fresh = model(), model()
    trained(torch.rand(5, 3))
    tensorfile.save(tmp_path / "a.safetensors", trained.state_dict(), dtype="f64")
    store = tensorfile.open(tmp_path / "a.safetensors")
    fresh.load_state_dict(store)
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="size mismatch for 0.weight"):
        torch.nn.Sequential(torch.nn.Linear(2, 4)).load_state_dict(store, strict=False)
    assert torch.cat([store["0.bias"], store["1.bias"]], dim=0).shape == (8,)


def test_exceptions_tell_damage_from_a_bad_argument(path):
    good = path.read_bytes()
    for contents, options, expected in [
        (good[:-1] + bytes([good[-1] ^ 1]), {"verify": True}, tensorfile.DamagedError),
        (good.replace(b'"shape"', b'"shap" '), {}, tensorfile.DamagedError),
        (good[:-1], {}, tensorfile.TruncatedError),
        (b"neither this nor that", {}, tensorfile.UnknownFormatError),
        (good, {"limits": {"tensors": 1}}, tensorfile.LimitError),
        (good, {"limits": {"nonsense": 1}}, ValueError),
    ]:
        with pytest.raises(ValueError) as caught:
            tensorfile.load(contents, **options)
        assert caught.type is expected is type(pickle.loads(pickle.dumps(caught.value)))
        assert isinstance(caught.value, tensorfile.BadFileError) == (contents != good)


def test_a_writer_makes_shards(tmp_path):
    specs = {"a": ("f32", (2, 3)), "b": ("f32", (2, 3))}
    with tensorfile.writer(tmp_path / "model", specs, max_shard_size=24) as writer:
        for name in "abab":
            writer.write(name, VALUES[0])
    assert len(list((tmp_path / "model").glob("model-0000?-of-00002.safetensors"))) == 2
    assert tensorfile.load(tmp_path / "model")["b"].tolist() == [[1, 2, 3]] * 2


@linux
def test_three_thousand_stores_fit_in_1024_descriptors(python, path):
    code = """
        import resource, shutil, tensorfile
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        stores = [tensorfile.open(shutil.copy("a.safetensors", str(n))) for n in range(3000)]
        arrays = [store["k"].numpy() for store in stores]
        print(sum(int(array[0, 0]) for array in arrays), {store.fallback for store in stores})
    """
    assert python(code) == "3000 {None}"


@linux
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_datasets_arrays_lie_in_few_private_mappings(tmp_path):
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum(str(tmp_path) in line for line in maps)

    rows = np.ones((2000, 8), np.float32)
    with Dataset.create(tmp_path, {"x": ("f32", (8,))}) as appender:
        appender.append({"x": rows})
    dataset = Dataset(tmp_path)
    arrays = [dataset.view(row)["x"] for row in range(2000)]
    arrays += [batch["x"] for batch in dataset.scan(1)]
    assert mappings() <= 4
    for array in (arrays[5], arrays[-5]):
        assert mapped_file(array) and not array.flags.writeable
        assert torch.from_numpy(array).add_(1).sum() == 16
    assert (np.load(tmp_path / "x.npy") == 1).all() and (dataset[:]["x"] == 1).all()
    assert (next(dataset.scan(2000))["x"] == 1).all()


@linux
def test_a_scan_does_not_make_the_process_grow(tmp_path):
    def resident_bytes():
        total, is_ours = 0, False
        with open("/proc/self/smaps") as maps:
            for line in maps:
                key, value, *_ = line.split()
                is_ours = is_ours if key.endswith(":") else str(tmp_path) in line
                total += int(value) << 10 if is_ours and key == "Rss:" else 0
        return total

    with Dataset.create(tmp_path, {"x": ("u8", (1 << 20,))}) as appender:
        appender.append({"x": np.ones((64, 1 << 20), np.uint8)})
    sizes = [batch["x"].max() and resident_bytes() for batch in Dataset(tmp_path).scan(4)]
    assert 0 < max(sizes) <= 32 << 20
