"""Input that could end the process raises instead."""

import contextlib
import sys
import weakref

import numpy as np
import pytest
import tensorfile
import torch


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_no_length_or_size_aborts_the_process(python):
    code = """
        import itertools, resource
        import numpy as np, tensorfile as tf

        class Liar(list):
            def __len__(self):
                return 2**40

        class Described:
            def __init__(self, **fields):
                usual = {"shape": (1,), "typestr": "<f4", "data": (4096, False), "version": 3}
                self.__cuda_array_interface__ = usual | fields

        endless, t = range(2**40), tf.as_tensor(np.ones((2, 3)))
        vast = np.broadcast_to(np.int64(0), 2**40)
        tf.save("a.safetensors", {"w": t})
        rows = tf.Dataset("a.safetensors")
        appender = tf.Dataset.create("rows", {"x": ("i64", (None,))})
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        assert t.gather(Liar([0])).shape == t[:1].reshape(Liar([1, 3])).shape == (1, 3)
        for call in '''
            t.reshape(endless)
            t.reshape(itertools.repeat(1))
            t.transpose(endless)
            t.gather(endless)
            t.gather(vast)
            t.reshape(2**62, 2**62, -1)
            tf.as_tensor(vast).copy()
            tf.as_tensor(Described(strides=endless))
            tf.pack(vast)
            tf.SharedTensor.create("u8", endless)
            tf.SharedTensor.attach("absent", "u8", endless)
            tf.open("a.safetensors", dtype="u8", shape=endless)
            tf.writer("b.npy", {"data": ("u8", endless)})
            tf.save("b.gguf", {"w": t}, {"key": vast})
            tf.edit("a.safetensors").overwrite("w", vast, t)
            tf.Order(2**40)[:]
            tf.Order(2**40)[::2]
            tf.Order(5, steps=endless)
            tf.Order(5, steps=(("resume", endless),))
            tf.Dataset.create("other", {"x": ("u8", endless)})
            appender.append({"x": endless})
            appender.append({"x": [vast]}) if False else rows[vast]
            rows.select(endless)
            rows.lengths("w", endless)
            next(rows.batches(2**40, tf.Order(2**40)))
        '''.strip().splitlines():
            try:
                eval(call.strip())
            except (MemoryError, ValueError, TypeError, IndexError):
                continue
            print(call)
    """
    assert python(code) == ""


def test_a_tensors_file_object_refuses_to_read_into_the_tensor():
    array = np.arange(64, dtype=np.uint8)
    with tensorfile.as_tensor(array[:32]).open() as file:
        with pytest.raises(ValueError, match="shares memory"):
            file.raw.readinto(array[16:])
        assert file.raw.readinto(array[32:]) == 32
    assert array.tolist() == [*range(32)] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.resize_(1 << 25),
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.set_(),
        lambda t: t.share_memory_(),
    ],
    ids=["resize", "resize_storage", "set", "share_memory"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_cannot_free_memory_that_we_keep(tmp_path, change, dtype):
    # An allocation of this size goes back to the system, so reading it afterwards would crash.
    def ones():
        return torch.ones((40 << 20) // dtype.itemsize, dtype=dtype)

    def after_change(keep):
        tensor = ones()
        keep(tensor)  # Wrapping it twice must do as well as once.
        kept = keep(tensor)
        with contextlib.suppress(RuntimeError):
            change(tensor)
        return kept

    for wrap in (tensorfile.as_tensor, tensorfile.Tensor.from_array):
        assert after_change(wrap)[-2:].to("f32").tolist() == [1, 1]
    packed = after_change(tensorfile.pack)
    assert tensorfile.unpack(packed, framework="torch")[-1] == 1
    tensorfile.save(tmp_path / "a.safetensors", {})
    with tensorfile.edit(tmp_path / "a.safetensors") as edit:
        after_change(lambda tensor: edit.update(w=tensor[-2:]))
    assert tensorfile.load(tmp_path / "a.safetensors", "torch")["w"].tolist() == [1, 1]


def test_a_wrapped_torch_tensor_is_freed_and_a_saved_one_stays_resizable(tmp_path):
    tensor = torch.ones(4)
    tensorfile.save(tmp_path / "a.safetensors", {"w": tensor})
    assert tensorfile.tree.equal(tensor, np.ones(4, np.float32))
    tensor.resize_(1000)
    wrapped = tensorfile.as_tensor(tensor)
    storages = [tensor.untyped_storage()]
    storages += [owner().storage for owner in vars(storages[0]).values()]
    alive = [weakref.ref(storage) for storage in storages]
    del tensor, wrapped, storages
    assert not any(storage() is not None for storage in alive)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("kind", ["folder", "file", "bytes"])
def test_a_dataset_refuses_to_gather_into_itself(tmp_path, kind):
    path, rows = tmp_path / "a.safetensors", np.arange(8).reshape(4, 2)
    tensorfile.save(path, {"x": rows})
    with tensorfile.Dataset.create(tmp_path / "rows", {"x": ("i64", (2,))}) as appender:
        appender.append({"x": rows})
    sources = {
        "folder": tmp_path / "rows",
        "file": path,
        "bytes": tensorfile.open(path.read_bytes()),
    }
    dataset = tensorfile.Dataset(sources[kind])
    with pytest.raises(ValueError, match="shares memory"):
        dataset.gather("x", [1, 0], out=torch.from_numpy(next(dataset.scan(2))["x"]))
    assert dataset[:]["x"].tolist() == rows.tolist()
