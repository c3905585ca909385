"""Opening, loading and saving."""

import errno
import io
import os
import signal
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tensorfile
import torch
from helpers import address

W = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.safetensors"
    tensorfile.save(path, {"weight": W, "steps": np.arange(3)}, metadata={"by": "me"})
    return path


def test_a_store_is_a_mapping_and_a_context_manager(path):
    with tensorfile.open(path) as store:
        assert isinstance(store, Mapping) and set(store) == {"weight", "steps"} and len(store) == 2
        assert (store.metadata, store.format, store.path) == (
            {"by": "me"},
            "safetensors",
            str(path),
        )
        assert "weight" in store and 3 not in store and store.get("nothing") is None
        with pytest.raises(KeyError, match='did you mean "weight"'):
            store["wieght"]
        tensor = store["weight"]
    assert store.closed and tensor.tolist() == W.tolist()
    with pytest.raises(ValueError, match="closed"):
        store["weight"]


def test_bytes_file_objects_and_bare_elements_open_too(path, tmp_path):
    for source in (path.read_bytes(), io.BytesIO(path.read_bytes())):
        assert tensorfile.open(source)["weight"].torch().add_(1).tolist() == (W + 1).tolist()
    (tmp_path / "bare").write_bytes(b"xx" + W.astype(">f4").tobytes())
    bare = tensorfile.open(tmp_path / "bare", dtype="f32", shape=(3, 4), offset=2, byte_order="big")
    assert bare["data"].tolist() == W.tolist()


def test_errors_are_the_built_in_ones(path, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        tensorfile.open(tmp_path / "absent")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(tmp_path / "absent"))
    with pytest.raises(OSError) as caught:
        tensorfile.save(path / "below", {"w": W})
    assert caught.value.errno == errno.ENOTDIR
    with pytest.raises(ValueError, match="4 bytes are missing"):
        tensorfile.open(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="mode must be"):
        tensorfile.open(path, "w")
    np.savez(tmp_path / "a.npz", w=W)
    with pytest.raises(io.UnsupportedOperation, match="zip"):
        tensorfile.open(tmp_path / "a.npz", "r+")


def test_bad_arguments_are_value_errors_that_name_them(path):
    with tensorfile.Dataset.create(path.parent / "rows", {"x": "f32"}):
        pass
    for words, call in [
        ("tensorfile.Dataset", lambda: tensorfile.load(path.parent / "rows")),
        ("NUL", lambda: tensorfile.open("a\0b")),
        ("offset", lambda: tensorfile.open(path, dtype="u8", offset=-1)),
        ("axis", lambda: tensorfile.open(path, dtype="u8", shape=(-1, 2))),
        ("rank", lambda: tensorfile.open(path, limits={"rank": -1})),
        ("axis", lambda: tensorfile.writer(path, {"w": ("u8", (-1,))})),
        ("corner", lambda: tensorfile.edit(path).overwrite("weight", np.array([-1, 0]), W[:1])),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_readers_take_no_lock_unless_asked(path):
    kept = tensorfile.open(path)["weight"].numpy()
    with tensorfile.open(path, "r+") as store:
        store["weight"][0, 0] = 5
        assert kept[0, 0] == tensorfile.load(path)["weight"][0, 0] == 5
        with pytest.raises(BlockingIOError):
            tensorfile.open(path, lock=True)
    reader = tensorfile.open(path, lock=True)
    with pytest.raises(BlockingIOError):
        tensorfile.open(path, "r+")
    threading.Timer(0.1, reader.close).start()
    tensorfile.open(path, "r+", wait=True).close()


def test_only_a_writable_export_makes_a_checksum_unknown(path):
    with tensorfile.open(path, "r+") as store:
        assert store["steps"][1:].to("f32").tolist() == [1, 2] and str(store["steps"])
        store["weight"].numpy()[0] = 1
    found = {name: check.integrity for name, check in tensorfile.verify(path).tensors.items()}
    assert found == {"steps": "sound", "weight": "no_checksum"}


def test_an_unmapped_store_writes_back_at_close(path):
    with tensorfile.open(path, "r+", mmap=False) as store:
        assert store.fallback is not None
        store["weight"].torch().zero_()
    assert not safetensors.numpy.load_file(path)["weight"].any()


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.gguf"])
def test_load_gives_owned_arrays_unless_mapped(tmp_path, name):
    tensorfile.save(tmp_path / name, {"w": W.T, "n": torch.arange(3)})
    owned, mapped = tensorfile.load(tmp_path / name), tensorfile.load(tmp_path / name, mmap=True)
    assert not mapped["w"].flags.writeable and mapped["w"].tolist() == W.T.tolist()
    half = tensorfile.load(tmp_path / name, "torch", dtype=torch.bfloat16)
    assert (half["w"].dtype, half["n"].dtype) == (torch.bfloat16, torch.int64)
    os.truncate(tmp_path / name, 0)
    owned["w"] += 1
    assert owned["w"].tolist() == (W.T + 1).tolist() and half["w"].tolist() == W.T.tolist()


@pytest.mark.parametrize("mmap", [False, True])
def test_tied_tensors_stay_tied_across_shards(tmp_path, mmap):
    tensorfile.save(tmp_path, {"a": W, "b": W + 1, "c": W}, max_shard_size="0.05kB")
    assert len(list(tmp_path.glob("*.safetensors"))) == 2
    loaded = tensorfile.load(tmp_path, "torch", mmap=mmap)
    assert address(loaded["a"]) == address(loaded["c"]) != address(loaded["b"])
    loaded["b"].add_(1)
    assert tensorfile.load(tmp_path)["b"].tolist() == (W + 1).tolist()


def test_records_text_and_dates_go_to_and_from_numpy(tmp_path):
    arrays = {
        "records": np.array([(1, 2.5)], [("a", "<i4"), ("b", ">f8")]),
        "text": np.array(["ab", "c"]),
        "dates": np.array(["2020-01-02"], "datetime64[D]"),
    }
    tensorfile.save(tmp_path / "ours.npz", arrays)
    np.savez_compressed(tmp_path / "theirs.npz", **arrays, objects=np.array([{}]))
    with pytest.warns(UserWarning, match="left out: .*objects"):
        ours = tensorfile.load(tmp_path / "theirs.npz")
    for loaded in (ours, np.load(tmp_path / "ours.npz")):
        for name, array in arrays.items():
            np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_gguf_keeps_typed_metadata_and_loads_dequantized(tmp_path):
    path, kind = tmp_path / "a.gguf", gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64), kind)
    metadata = {"n": np.uint32(7), "words": ["a", "b"], "scores": np.float32([0.5]), "on": True}
    tensorfile.save(path, {"q": tensorfile.as_tensor(blocks).view("q8_0")}, metadata)
    with tensorfile.edit(path) as edit:
        edit.metadata["n"] = 8
    assert gguf.GGUFReader(path).fields["n"].types == [gguf.GGUFValueType.UINT32]
    store = tensorfile.open(path)
    assert store.metadata == {"n": 8, "words": ["a", "b"], "scores": [0.5], "on": True}
    assert store["q"][1].view("u8").numpy().tobytes() == blocks[1].tobytes()
    np.testing.assert_array_equal(tensorfile.load(path)["q"], gguf.dequantize(blocks, kind))
    with pytest.raises(TypeError, match="json.dumps"):
        tensorfile.save(path, {"w": W}, {"config": {"a": 1}})


def test_a_writer_streams_and_appears_only_when_whole(tmp_path):
    path = tmp_path / "table.npy"
    with (
        pytest.raises(ValueError, match="data"),
        tensorfile.writer(path, {"data": ("f16", (3, 4))}) as writer,
    ):
        writer.write("data", W[0])
    assert not os.listdir(tmp_path)
    with tensorfile.writer(path, {"data": ("f16", (3, 4))}) as writer:
        for row in W:
            writer.write("data", row)
    np.testing.assert_array_equal(np.load(path), W.astype(np.float16), strict=True)


@pytest.fixture
def ctrl_c():
    """A shell starts its background jobs with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_a_save_and_leaves_the_old_file(path, ctrl_c):
    def interrupt_once_it_has_begun():
        begun.wait()
        signal.raise_signal(signal.SIGINT)

    before, begun = path.read_bytes(), threading.Event()
    slow = np.broadcast_to(np.arange(1024.0), (1 << 17, 1024))
    threading.Thread(target=interrupt_once_it_has_begun, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        tensorfile.save(path, {"w": slow}, dtype="f32", progress=lambda *_: begun.set())
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_ctrl_c_stops_a_long_write_and_aborts_the_writer(path, ctrl_c):
    def interrupt_once_it_has_begun():
        with open(draft, "rb", buffering=0) as file:
            while not any(os.pread(file.fileno(), 8, 1 << 16)):
                time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    before, slow = path.read_bytes(), np.broadcast_to(np.arange(1.0, 1025), (1 << 18, 1024))
    writer = tensorfile.writer(path, {"w": ("f32", slow.shape)})
    # On Linux it has no name, and only its descriptor leads to it.
    files = [*path.parent.iterdir(), *Path("/proc/self/fd").glob("*")]
    (draft,) = [f for f in files if f.resolve().parent == path.parent and f.resolve() != path]
    with open(draft, "rb") as file, pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt_once_it_has_begun, daemon=True).start()
        try:
            writer.write("w", slow)
        finally:
            file.seek(-(1 << 20), os.SEEK_END)
            near_the_end = file.read(8)
    assert near_the_end == bytes(8) and writer.closed
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_long_write_that_is_refused_leaves_the_writer_usable(path):
    ones = np.broadcast_to(np.uint8(1), (5 << 20,))
    with tensorfile.writer(path, {"w": ("u8", ones.shape)}) as writer:
        with pytest.raises(KeyError):
            writer.write("absent", ones)
        writer.write("w", ones)
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["w"], ones)


@pytest.mark.parametrize(
    "call",
    [
        tensorfile.open,
        tensorfile.load,
        tensorfile.verify,
        lambda path, limits: tensorfile.diff(path, path, limits=limits),
        lambda path, limits: tensorfile.convert(path, path, limits=limits),
    ],
)
def test_limits_can_be_changed(path, call):
    for name in ("header_bytes", "tensors", "rank"):
        with pytest.raises(ValueError, match=f"limit `{name}`"):
            call(path, limits={name: 1})
    with pytest.raises(ValueError, match="the limits are header_bytes"):
        call(path, limits={"size": 1})
    call(path, limits={"tensors": 2, "rank": 2})


def test_ctrl_c_stops_a_wait_for_a_lock(path, ctrl_c):
    with tensorfile.open(path, "r+"), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        tensorfile.open(path, wait=True)


def test_progress_ends_at_the_total(path):
    reports = []
    tensorfile.save(path, {"w": W}, progress=lambda *report: reports.append(report))
    assert reports[-1] == (W.nbytes, W.nbytes)
