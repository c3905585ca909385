import copy
import errno
import pickle
import shutil
import struct
import sys
import threading

import gguf
import ml_dtypes
import numpy as np
import pytest
import tensorfile
import torch
from helpers import address, mapped_file
from sample_dataset import SCHEMA, assert_same, batch, row, write
from tensorfile import Dataset, Order

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(params=["plain", "parts", "joined", "unmapped"])
def dataset(request, tmp_path):
    """The same 20 rows."""
    runs = list(enumerate([range(7), range(0), range(7, 20)]))
    if request.param == "joined":
        return Dataset([write(tmp_path / str(name), numbers) for name, numbers in runs])
    if request.param == "parts":
        for part, numbers in runs:
            write(tmp_path, numbers, part)
        return Dataset(tmp_path)
    return Dataset(write(tmp_path, range(20)), mmap=request.param == "plain")


def test_rows(dataset):
    assert_same(list(dataset), [row(number) for number in range(20)])
    for index in (13, -7, np.uint8(13), np.array(13), torch.tensor(13)):
        assert_same(dataset[index], row(13))
    assert_same(dataset.view(-7), {**row(13), "id": np.array(13)})


def test_batches_by_indices(dataset):
    for rows in ([5, 1, 19, 5], [5, -19, -1, 5]):
        for form in (list, np.array, lambda rows: np.array(rows, ">i2"), torch.tensor):
            assert_same(dataset[form(rows)], batch([5, 1, 19, 5]))
    assert_same(dataset[torch.tensor([3])], batch([3]))
    assert_same(dataset[range(3, 9)], batch(range(3, 9)))
    assert_same(dataset[[]], batch([]))


def test_slices(dataset):
    for key in np.s_[:, 3:9, -4:, ::-3, 5:2, 15:99, 1 :: 2**70, -99:2]:
        assert_same(dataset[key], batch(range(20)[key]))


def test_an_index_out_of_range_names_itself_and_the_length(dataset):
    for index in (20, -21, 2**80):
        for key in (index, [0, index]):
            with pytest.raises(IndexError, match=f"row {index} .* length 20"):
                dataset[key]


@pytest.mark.parametrize("key", ["x", 1.0, None, True, (1, 2), [1.0], [True], np.ones((2, 2), int)])
def test_other_keys_are_refused(tmp_path, key):
    with pytest.raises(TypeError):
        Dataset(write(tmp_path, range(3)))[key]


def test_what_indexing_gives_is_the_callers_own(dataset):
    for got in (dataset[4], dataset[[4]], dataset[4:5], next(dataset.batches(5))):
        torch.from_numpy(got["x"]).add_(1)
        got["tokens"][-1] += 1
    assert_same(dataset[4], row(4))


@linux
def test_views_and_scans_lie_in_the_files_and_outlive_the_dataset(tmp_path):
    dataset = Dataset(write(tmp_path, range(20)))
    view, scanned = dataset.view(4), next(dataset.scan(10))
    assert address(view["x"]) == address(scanned["x"][4])
    assert address(view["tokens"]) == address(scanned["tokens"][4])
    del dataset
    assert mapped_file(view["x"]) == str(tmp_path / "x.npy")
    assert not view["x"].flags.writeable and not scanned["tokens"][4].flags.writeable
    assert_same(scanned, batch(range(10)))


def test_gather_converts_into_the_callers_buffer(dataset):
    wanted = batch([9, 2])["x"]
    for out in (np.zeros((2, 3)), np.zeros((2, 3), ml_dtypes.bfloat16), torch.zeros(2, 3).half()):
        before = address(out)
        assert dataset.gather("x", [9, 2], out) is out
        assert (address(out), out.tolist()) == (before, wanted.tolist())
    assert_same(dataset.gather("x", [9, 2]), wanted)
    assert_same(dataset.gather("tokens", [8, 5, 2], dtype="i64"), np.array([8, 9, 10, 2, 3]))
    assert dataset.lengths("tokens", [8, 5, 2]).tolist() == [3, 0, 2]
    assert dataset.lengths("boxes").tolist() == [number % 3 for number in range(20)]
    dataset.prefetch([9, 2])


def test_gather_refuses_a_buffer_that_it_cannot_fill(tmp_path):
    dataset = Dataset(write(tmp_path, range(3)))
    for out, message in [
        (np.zeros((3, 2)), r"shape \[2, 3\]"),
        (np.zeros((3, 2)).T, "not contiguous"),
        (np.frombuffer(bytes(48)).reshape(2, 3), "read-only"),
        (np.zeros((2, 3), ">f4"), "byte order"),
    ]:
        with pytest.raises(ValueError, match=message):
            dataset.gather("x", [1, 2], out)
        assert not out.any()
    with pytest.raises(KeyError, match="tokens"):
        dataset.gather("token", [1])


def test_a_batch_larger_than_a_stretch_is_whole(tmp_path):
    rows = [np.full(length << 20, length, np.uint8) for length in (0, 1, 2, 3)]
    with Dataset.create(tmp_path, {"a": ("u8", (None,))}) as writer:
        writer.append({"a": rows})
    chosen = [3, 0, 1, 2, 3] * 16
    for found, number in zip(Dataset(tmp_path)[chosen]["a"], chosen, strict=True):
        assert np.array_equal(found, rows[number])


def test_select_and_windows(dataset):
    assert_same(
        dataset.select("caption", "id")[3], {"caption": row(3)["caption"], "id": np.int64(3)}
    )
    stream = np.concatenate(batch(range(20))["tokens"])
    sliding = np.lib.stride_tricks.sliding_window_view(stream, 6)
    assert_same(dataset.windows("tokens", 6, 5)[:], {"tokens": sliding[::5]})
    assert_same(dataset.windows("tokens", 6)[-1], {"tokens": sliding[::6][-1]})


def test_passes(dataset):
    order = Order(20, seed=1)
    wanted = [batch(order[start : start + 6]) for start in range(0, 20, 6)]
    assert len(dataset.batches(6, order)) == 4
    assert_same(list(dataset.batches(6, order)), wanted)
    assert_same(list(dataset.batches(6, order, worker=1, workers=2)), wanted[1::2])
    assert_same(list(dataset.scan(8)), [batch(range(20)[at : at + 8]) for at in (0, 8, 16)])
    with pytest.raises(ValueError, match="size"):
        dataset.scan(0)


def test_an_order_is_a_permutation_that_splits_and_resumes():
    order = Order(10_000, seed=7, epoch=2)
    rows = list(order)
    assert sorted(rows) == list(range(10_000)) == list(Order(10_000)) != rows
    assert rows not in (list(Order(10_000, 7, 3)), list(Order(10_000, 8, 2)))
    assert (order[-1], order[10:9000], order[::-7]) == (rows[-1], rows[10:9000], rows[::-7])
    share = order.resume(100).whole_multiple_of(64).split(1, 4)
    assert list(share) == list(pickle.loads(pickle.dumps(share))) == rows[100:9956][1::4]
    assert Order(2**62, seed=1)[2**61] in range(2**62)
    with pytest.raises(IndexError, match="no rank 4 among 4"):
        order.split(4, 4)
    with pytest.raises(ValueError, match="seed"):
        Order(5, seed=-1)


def test_any_store_whose_tensors_share_a_first_axis(tmp_path):
    arrays = {"a": np.arange(12.0).reshape(4, 3), "when": np.arange(4).astype("M8[s]")}
    np.savez_compressed(tmp_path / "t.npz", **arrays)
    with tensorfile.open(tmp_path / "t.npz") as store:
        datasets = [Dataset(tmp_path / "t.npz"), Dataset(store)]
    for dataset in datasets:
        assert_same(dataset[[3, 0]], {name: array[[3, 0]] for name, array in arrays.items()})
    np.savez(tmp_path / "uneven.npz", a=np.zeros(2), b=np.zeros(3))
    with pytest.raises(ValueError, match="share their first axis"):
        Dataset(tmp_path / "uneven.npz")


def test_a_quantized_table_is_gathered_as_floats(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.linspace(-1, 1, 128, dtype="f4").reshape(4, 32), kind)
    writer = gguf.GGUFWriter(tmp_path / "t.gguf", "test")
    writer.add_tensor("table", blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    dataset = Dataset(tmp_path / "t.gguf")
    assert_same(dataset.gather("table", [3, 1], dtype="f32"), gguf.dequantize(blocks, kind)[[3, 1]])
    with pytest.raises(TypeError, match="gather"):
        dataset[0]


def test_megatron_files(tmp_path):
    np.arange(9, dtype="<u2").tofile(tmp_path / "corpus.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 4)
    (tmp_path / "corpus.idx").write_bytes(
        header + struct.pack("<3i7q", 2, 3, 4, 0, 4, 10, 0, 1, 2, 3)
    )
    dataset = Dataset(tmp_path / "corpus.idx")
    assert [tokens.tolist() for tokens in dataset[[2, 0]]["tokens"]] == [[5, 6, 7, 8], [0, 1]]
    assert dataset.windows("tokens", 4)[:]["tokens"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_damage_is_an_error_that_names_the_column(tmp_path):
    write(tmp_path, range(2))
    with open(tmp_path / "caption.npy", "r+b") as file:
        file.seek(-2, 2)
        file.write(b"\xff")
    with pytest.raises(ValueError, match='row 1 of the column "caption" is damaged'):
        Dataset(tmp_path)[:]
    with pytest.raises(ValueError, match="caption.*CRC-32"):
        Dataset(tmp_path, verify=True)[:]


def test_other_threads_run_during_a_batch(tmp_path):
    with Dataset.create(tmp_path, {"x": ("u8", (512,))}) as writer:
        writer.append({"x": np.zeros((256, 512), "u1")})
    dataset, rows, go, ran = Dataset(tmp_path), list(range(256)), threading.Event(), []
    dataset[rows]
    interval = sys.getswitchinterval()
    # Now the other thread gets the GIL only if this one lets go of it.
    sys.setswitchinterval(1000)
    try:
        other = threading.Thread(target=lambda: ran.append(go.wait()))
        other.start()
        go.set()
        assert any(dataset[rows] and ran for _ in range(20_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_pickle_is_a_small_reference_to_the_same_rows(dataset):
    for each in (dataset, dataset.select("x"), dataset.windows("tokens", 4, 3)):
        pickled = pickle.dumps(each)
        assert len(pickled) < 1024
        assert_same(pickle.loads(pickled)[:], each[:])


@pytest.mark.parametrize("parts", [16, 40])
def test_a_pickle_stays_small_with_many_parts(tmp_path, parts):
    for part in range(parts):
        with Dataset.create(tmp_path, {"n": "u8"}, part) as writer:
            writer.append({"n": [part]})
    pickled = pickle.dumps(Dataset(tmp_path))
    assert len(pickled) < 1024
    assert pickle.loads(pickled)[:]["n"].tolist() == list(range(parts))


def test_a_pickle_or_a_copy_leaves_out_later_rows_until_it_is_refreshed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = Dataset(write("d", range(3)))
    pickled, copied = pickle.dumps(dataset), copy.copy(dataset)
    write("d", range(3, 5))
    dataset.refresh()
    monkeypatch.chdir(tmp_path.parent)
    for other in (pickle.loads(pickled), copied):
        assert (len(other), other.refresh(), len(other)) == (3, 2, 5)


def test_a_pickle_fails_clearly_if_the_dataset_was_replaced(tmp_path):
    path = write(tmp_path / "d", range(3))
    dataset = Dataset(path)
    pickled = pickle.dumps(dataset)
    shutil.rmtree(path)
    with pytest.raises(FileNotFoundError):
        pickle.loads(pickled)
    write(path, range(3))
    for attempt in (lambda: pickle.loads(pickled), dataset.refresh):
        with pytest.raises(OSError, match="replaced") as caught:
            attempt()
        assert (caught.value.errno, caught.value.filename) == (errno.ESTALE, str(path))
    assert_same(dataset[:], batch(range(3)))


def test_windows_over_bare_token_files_pickle_too(tmp_path):
    paths = [tmp_path / "0.bin", tmp_path / "1.bin"]
    for start, path in zip((0, 5), paths, strict=True):
        np.arange(start, start + 5, dtype="<u2").tofile(path)
    windows = Dataset([tensorfile.open(path, dtype="u16") for path in paths]).windows("data", 3)
    pickled = pickle.dumps(windows)
    assert pickle.loads(pickled)[:]["data"].tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    del windows
    np.arange(6, dtype="<u2").tofile(paths[1])
    with pytest.raises(OSError, match="replaced"):
        pickle.loads(pickled)


def test_datasets_need_only_numpy(python):
    said = python(f"""
        import sys
        sys.modules.update(torch=None, ray=None, ml_dtypes=None, pyarrow=None)
        import tensorfile
        with tensorfile.Dataset.create("d", {SCHEMA!r}) as writer:
            writer.append(dict(id=[1], x=[[1, 2, 3]], tokens=[[4]], boxes=[[]], caption=["a"], blob=[b""]))
        print(tensorfile.Dataset("d").__getitems__([0])[0]["tokens"])
    """)
    assert said == "[4]"
